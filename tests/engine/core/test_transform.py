from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapsplat.core import transform
from snapsplat.core.cameras import Camera
from splat_factories import assert_splats_close, compute_colors, create_random_splats

seeded_settings = settings(derandomize=True, max_examples=25, deadline=None, database=None)
seeds = st.integers(0, 10_000)


def create_rotation(seed):
    matrix = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    return matrix * np.linalg.det(matrix)


def create_level_camera(pan, tilt, world_rotation):
    forward = np.array([np.cos(pan) * np.cos(tilt), np.sin(pan) * np.cos(tilt), np.sin(tilt)])
    right = np.array([np.sin(pan), -np.cos(pan), 0])
    pose = np.eye(4)
    pose[:3, :3] = world_rotation @ np.column_stack([right, np.cross(forward, right), forward])
    return Camera(4, 3, 4, 4, 2, 1.5, pose)


@seeded_settings
@given(seeds, st.integers(0, 3), st.sampled_from([1, -1, 0.25, -3]))
def test_similarity_preserves_covariances_and_colors(seed, degree, factor):
    splats, matrix = create_random_splats(20, degree, seed), np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = factor * create_rotation(seed), (1, -2, 3)
    assert_splats_close(transform.transform_splats(splats, matrix), splats, matrix)


@seeded_settings
@given(seeds, st.tuples(*[st.sampled_from([0.1, -0.5, 1, 1.001, 3])] * 3))
def test_nonuniform_scale_and_shear_map_covariances(seed, singular_values):
    splats, matrix = (
        create_random_splats(20, 0, seed),
        create_rotation(seed) @ np.diag(singular_values) @ create_rotation(seed + 1),
    )
    assert_splats_close(transform.transform_splats(splats, matrix), splats, matrix)


@pytest.mark.parametrize("diagonal", [(1, -1, -1), (-1, 1, -1), (-1, -1, 1), (-1, 1, 1)])
def test_180_degree_rotations_and_axis_reflections(diagonal):
    splats = create_random_splats(20)
    assert_splats_close(transform.transform_splats(splats, np.diag(diagonal)), splats, np.diag(diagonal))


def test_nonuniform_scale_maps_view_directions():
    splats, matrix = create_random_splats(), np.diag([1.3, 1, 0.8])
    scaled = transform.transform_splats(splats, matrix)
    errors = [
        [compute_colors(cloud, matrix @ direction) - compute_colors(splats, direction) for cloud in (scaled, splats)]
        for direction in np.random.default_rng(0).normal(size=(30, 3))
    ]
    fitted_error, untransformed_error = np.square(errors).mean((0, 2, 3))
    assert fitted_error < 0.6 * untransformed_error  # the residual needs SH above degree 3


def test_large_translation_is_stored_in_origin():
    splats, matrix = create_random_splats(origin=np.array([5e5, 4e6, 100])), np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = create_rotation(1), (7e5, 0, 0)
    assert_splats_close(transform.transform_splats(splats, matrix), splats, matrix)


def test_origin_is_chosen_only_for_distant_points_at_any_scale():
    points = np.random.default_rng(0).uniform(-5, 5, (9, 3))
    for unit in (1e-3, 1, 1e3):
        assert not transform.choose_origin((points + 100) * unit).any()
        distant_points = (points + np.array([512_345, 5_432_109, 300])) * unit
        assert np.abs(distant_points - transform.choose_origin(distant_points)).max() < 15 * unit


@seeded_settings
@given(seeds)
def test_rotation_to_z_up_is_proper_and_maps_up_to_z(seed):
    for up in (create_rotation(seed)[0], (0, 0, -1), (0, 0, 1), (1e-4, 0, -1)):
        rotation = transform.compute_rotation_to_z_up(up)
        np.testing.assert_allclose(rotation @ up, [0, 0, 1], atol=1e-6)
        np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-6)
        assert np.linalg.det(rotation) > 0


@pytest.mark.parametrize(("pans", "tilt"), [([0, 3], 0), ([-35, 0, 35], -30), ([0, 120, 240], -60)])
def test_up_vector_is_estimated_from_pitched_cameras_without_roll(pans, tilt):
    world_rotation = create_rotation(3)
    up = transform.estimate_up_vector(
        [create_level_camera(np.radians(pan), np.radians(tilt), world_rotation) for pan in pans]
    )
    assert np.degrees(np.arccos(min(1, up @ world_rotation[:, 2]))) < 3


def test_merge_pads_sh_and_rebases_origins():
    diffuse, specular = (
        create_random_splats(5, 0),
        replace(create_random_splats(7, 2, seed=1), origin=np.array([10.0, 0, 0])),
    )
    merged = transform.merge_splats([diffuse, specular])
    assert_splats_close(transform.select_splats(merged, np.arange(5)), diffuse)
    assert_splats_close(transform.select_splats(merged, np.arange(5, 12)), specular)
