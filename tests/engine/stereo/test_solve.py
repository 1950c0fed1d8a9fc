from dataclasses import replace

import numpy as np
import pytest

from metrics import create_capture
from progress_recorder import ProgressRecorder
from snapsplat import InputError, Reconstruction, Settings
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.ops.devices import CPU
from snapsplat.procedural.scenes import generate_scene
from snapsplat.stereo.background_mask import compute_background_mask
from snapsplat.stereo.solve import estimate_geometry
from synthetic import create_camera, trace_scene

ANALYTIC_SETTINGS = Settings(weights="none", device="cpu")
LARGE_IMAGE_SIZE = (320, 240)  # gives enough features to distinguish a wrong camera from missing overlap


def compute_inlier_fraction(directory, cameras):
    """Return the fraction of the first view's pixels, unverified ones included, within 3% of the true depth."""
    geometry = Reconstruction(create_capture(directory, cameras), ANALYTIC_SETTINGS).geometry
    depth = geometry.unit / geometry.views[0].inverse_depth.numpy()
    return np.mean(np.abs(depth / trace_scene(cameras[0])[1] - 1) < 0.03)


@pytest.mark.parametrize(
    ("source_cameras", "min_inlier_fraction"),
    [
        pytest.param([create_camera(8)], 0.9, id="narrow baseline"),
        pytest.param([create_camera(25)], 0.8, id="wide baseline"),
        pytest.param([create_camera(10, roll=60)], 0.85, id="rolled"),
        pytest.param([create_camera(3, distance=3.1)], 0.7, id="forward motion"),
        pytest.param([create_camera(-10, (120, 160)), create_camera(10, (200, 120))], 0.93, id="mixed sizes"),
    ],
)
def test_depth_matches_the_ground_truth(tmp_path, source_cameras, min_inlier_fraction):
    assert compute_inlier_fraction(tmp_path, [create_camera(0), *source_cameras]) > min_inlier_fraction


def test_exposure_and_white_balance_are_compensated(tmp_path):
    cameras = [create_camera(0), create_camera(8)]
    images = [trace_scene(cameras[0])[0], (trace_scene(cameras[1])[0] * [0.6, 0.7, 0.85]).astype(np.uint8)]
    first, second = Reconstruction(create_capture(tmp_path, cameras, images), ANALYTIC_SETTINGS).geometry.views
    np.testing.assert_allclose((first.gain / second.gain).flatten(), [0.6, 0.7, 0.85], rtol=0.02)
    np.testing.assert_allclose(first.gain * second.gain, 1, rtol=1e-4)


def test_foreground_that_only_one_view_sees_is_not_merged_into_the_background(tmp_path):
    geometry = estimate_geometry(tmp_path, generate_scene(22, 160, kind="object").inputs, 160, CPU, NULL_PROGRESS)
    for view, depth_range in zip(geometry.views, geometry.depth_ranges, strict=True):
        is_at_background_depth = view.inverse_depth < 0.75 * depth_range.far
        assert is_at_background_depth[compute_background_mask(view.posed_image)].float().mean() > 0.8
        assert is_at_background_depth[view.posed_image.image.amax(0) > 0.25].float().mean() < 0.005


def tilt_camera(camera, degrees=4):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return replace(camera, pose=camera.pose @ [[1, 0, 0, 0], [0, cos, -sin, 0], [0, sin, cos, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize("azimuth_degrees", [0, 1e-4])
def test_cameras_without_a_baseline_are_rejected(tmp_path, azimuth_degrees):
    cameras = [create_camera(0), tilt_camera(create_camera(azimuth_degrees))]
    with pytest.raises(InputError, match=r"transforms\.json.*one point"):
        Reconstruction(create_capture(tmp_path, cameras), ANALYTIC_SETTINGS)


def test_images_of_different_scenes_are_rejected(tmp_path):
    cameras = [create_camera(0), create_camera(8)]
    images = [trace_scene(cameras[0])[0], trace_scene(cameras[1], seed=1)[0][::-1]]
    with pytest.raises(InputError, match=r"transforms\.json.*00\.png.*01\.png.*overlap"):
        Reconstruction(create_capture(tmp_path, cameras, images), ANALYTIC_SETTINGS)


def test_wrong_cameras_are_rejected(tmp_path):
    cameras = [create_camera(0, LARGE_IMAGE_SIZE), create_camera(8, LARGE_IMAGE_SIZE)]
    images = [trace_scene(camera)[0] for camera in cameras]
    with pytest.raises(InputError, match=r"transforms\.json.*epipolar"):
        Reconstruction(create_capture(tmp_path, [cameras[0], tilt_camera(cameras[1])], images), ANALYTIC_SETTINGS)


@pytest.mark.parametrize("expected_reason", ["epipolar", "overlap"])
def test_one_inconsistent_view_is_left_out_with_a_warning(tmp_path, expected_reason):
    cameras = [create_camera(degrees, LARGE_IMAGE_SIZE) for degrees in (-8, 0, 8, 16)]
    images = [trace_scene(camera)[0] for camera in cameras]
    if expected_reason == "epipolar":
        cameras[2] = tilt_camera(cameras[2])
    else:
        images[2] = trace_scene(cameras[2], seed=1)[0]
    progress, settings = ProgressRecorder(), replace(ANALYTIC_SETTINGS, resolution=256)
    reconstruction = Reconstruction(create_capture(tmp_path, cameras, images), settings, progress)
    [(name, reason)] = reconstruction.left_out.items()
    assert name.endswith("02.png")
    assert expected_reason in reason
    assert progress.text == f"{name} is left out: {reason}\n"
    assert len(reconstruction.images) == 3
