"""A low-contrast floor, seen at a grazing angle from an orbit around a textured ball."""

import numpy as np
import pytest

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import LoadedImage
from snapsplat.ops.devices import CPU
from snapsplat.stereo.ground_plane import estimate_ground_plane, project_plane
from snapsplat.stereo.solve import estimate_geometry
from synthetic import BALL_CENTER, BALL_RADIUS, create_camera, trace_scene

FLOOR = np.array([0, 0, 1.0, 0])
CAMERAS = [create_camera(degrees, (128, 96)) for degrees in range(0, 80, 10)]
NEIGHBORS = {i: [abs(i - 1)] for i in range(len(CAMERAS))}
BALL_POINTS = BALL_CENTER + BALL_RADIUS * np.random.default_rng(0).uniform(-0.57, 0.57, (200, 3))


def trace_floor(camera, floor_contrast):
    """Return the image, the depth, and the mask of the floor up to the depth at which its texture aliases."""
    pixels, depth = trace_scene(camera, has_wall=False)
    a, b, c = project_plane(FLOOR, camera)
    rows, columns = np.indices(depth.shape) + 0.5
    is_floor = np.isclose(depth * (a + b * columns + c * rows), 1)
    pixels[is_floor] = (100 + (pixels[is_floor] - 100.0) * floor_contrast).round()
    pixels[depth > 12] = 100
    return pixels, depth, is_floor & (depth < 7)


def test_the_floor_is_found_below_the_feature_points():
    gray_images = [trace_floor(camera, 0.1)[0][..., 1] for camera in CAMERAS]
    plane = estimate_ground_plane(CAMERAS, gray_images, NEIGHBORS, BALL_POINTS)
    np.testing.assert_allclose(plane, FLOOR, atol=0.05)


@pytest.mark.parametrize(("floor_contrast", "lowest_z"), [(0, 0.3), (0.1, -1)], ids=["uniform", "points below it"])
def test_a_plane_without_evidence_is_rejected(floor_contrast, lowest_z):
    gray_images = [trace_floor(camera, floor_contrast)[0][..., 1] for camera in CAMERAS]
    points = np.vstack([BALL_POINTS, np.tile([0, 0, lowest_z], (20, 1))])
    assert estimate_ground_plane(CAMERAS, gray_images, NEIGHBORS, points) is None


def test_a_floor_without_features_gets_its_true_depth(tmp_path):
    traces = [trace_floor(camera, 0.1) for camera in CAMERAS]
    images = [LoadedImage(str(i), CAMERAS[i], pixels, None) for i, (pixels, _, _) in enumerate(traces)]
    geometry = estimate_geometry(tmp_path, images, 128, CPU, NULL_PROGRESS)
    for view, (_, depth, is_floor) in zip(geometry.views, traces, strict=True):
        relative_error = np.abs(geometry.unit / view.inverse_depth.numpy() / depth - 1)
        assert np.mean(relative_error[is_floor] < 0.05) > 0.9
