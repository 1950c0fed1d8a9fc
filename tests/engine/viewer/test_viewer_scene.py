"""The viewer's initial camera, and the conversion of splats for viser."""

from dataclasses import replace

import numpy as np
import pytest

import surface_splats as scene
from snapsplat import read_splats, write_splats
from snapsplat.core.format_catalog import READABLE_SUFFIXES
from snapsplat.core.transform import select_splats, transform_splats
from snapsplat.viewer.scene import CAMERA_DISTANCE, build_viewer_scene
from splat_factories import compute_covariances, create_random_splats

SPLATS, LABELS = scene.create_surface_splats()
ANCHOR_OFFSET = np.array([2.0, 0.0, 1.5])
SPLATS = replace(SPLATS, anchor=scene.BALL_CENTER + ANCHOR_OFFSET, background=None)
VIEWER_SCALE = CAMERA_DISTANCE / np.linalg.norm(ANCHOR_OFFSET)


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_every_format_is_upright_and_centered_on_the_subject(tmp_path, suffix):
    write_splats(SPLATS, tmp_path / f"in{suffix}", axes="y-down")
    result = build_viewer_scene(read_splats(tmp_path / f"in{suffix}"))
    ball_centers = result.centers[np.abs(result.colors - scene.BALL_COLOR).max(1) < 0.02]
    floor_heights = result.centers[np.abs(result.colors - scene.FLOOR_COLOR).max(1) < 0.02, 2]
    ball_radius = np.median(np.linalg.norm(ball_centers, axis=1))
    assert np.linalg.norm(ball_centers.mean(0)) < 0.1 * ball_radius
    np.testing.assert_allclose(floor_heights, -ball_radius, rtol=0.15)
    assert 0.5 < ball_radius / (CAMERA_DISTANCE * np.tan(result.fov / 2)) < 1


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_covariances_survive_float16_and_the_camera_is_the_anchor_at_any_scale(scale):
    result = build_viewer_scene(transform_splats(SPLATS, scale * np.eye(3)))
    expected = VIEWER_SCALE**2 * compute_covariances(SPLATS)
    errors = np.linalg.norm(result.covariances - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    assert errors.max() < 0.05
    np.testing.assert_allclose(result.camera_position, VIEWER_SCALE * ANCHOR_OFFSET, atol=0.02 * CAMERA_DISTANCE)


def test_a_distant_background_is_moved_closer_with_the_same_angular_size():
    factors = np.where(LABELS == scene.SKY, 1e5, 1).astype(np.float32)[:, None]
    result = build_viewer_scene(replace(SPLATS, means=factors * SPLATS.means, scales=factors * SPLATS.scales))
    distances = np.linalg.norm(result.centers[LABELS == scene.SKY], axis=1)
    sigmas = np.linalg.eigvalsh(result.covariances[LABELS == scene.SKY].astype(float))[:, 2] ** 0.5
    assert distances.max() < 40 * CAMERA_DISTANCE
    np.testing.assert_allclose(sigmas / distances, SPLATS.scales.max() / scene.SKY_RADIUS, rtol=0.01)


@pytest.mark.parametrize("is_room", [True, False])
def test_without_an_anchor_the_camera_is_on_the_side_that_has_the_detail(is_room):
    directions = scene.create_sphere_directions(3000).astype(np.float32)
    detailed_count, haze_radius = 2500, 1.5 if is_room else 0.5
    order = np.random.default_rng(0).permutation(len(directions))
    is_haze = (order >= detailed_count)[:, None]
    splats = create_random_splats(len(directions), 0, means=directions * np.where(is_haze, np.float32(haze_radius), 1))
    splats = replace(splats, scales=np.where(is_haze, np.float32(0.2 * haze_radius), np.full((1, 3), 0.02, np.float32)))
    splats.opacities[:], splats.sh[0, is_haze[:, 0]] = 0.95, 0
    result = build_viewer_scene(splats)
    shell_radius = np.median(np.linalg.norm(result.centers, axis=1))
    assert (np.linalg.norm(result.camera_position) < shell_radius) == is_room


def test_a_single_splat_is_shown():
    result = build_viewer_scene(replace(select_splats(SPLATS, np.array([0])), anchor=None))
    assert np.abs(result.centers).max() < 1e-3 and np.isfinite(result.covariances).all() and result.covariances.any()
