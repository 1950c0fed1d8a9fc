"""The up vector and the capture's frame survive every chain of formats and axis presets."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from progress_recorder import ProgressRecorder
from snapsplat import Camera, read_splats, write_splats
from snapsplat.core.format_catalog import AXES, READABLE_SUFFIXES
from snapsplat.core.transform import match_cameras_to_splats, transform_splats
from splat_factories import create_random_splats

UP = np.array([0.6, 0, 0.8])
ORIGIN = np.array([512_345.0, 5_432_109.0, 300.5])


def create_camera(position, down, forward=(0, 1, 0)):
    pose = np.eye(4)
    pose[:3] = np.column_stack([np.cross(down, forward), down, forward, position])
    return Camera(64, 64, 50, 50, 32, 32, pose)


def compute_sorted_view_coordinates(splats, camera):
    return np.sort((splats.means + (splats.origin - camera.position)) @ camera.pose[:3, :3], axis=0)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    chain=st.lists(st.tuples(st.sampled_from(READABLE_SUFFIXES), st.sampled_from(AXES)), min_size=1, max_size=3),
    is_georeferenced=st.booleans(),
    is_nadir=st.booleans(),
)
def test_chain_of_conversions_keeps_heights_and_the_captures_views(tmp_path_factory, chain, is_georeferenced, is_nadir):
    origin, directory = ORIGIN * is_georeferenced, tmp_path_factory.mktemp("chain")
    position = origin + np.array([1, -4, 2])
    camera = create_camera(position, (0, -1, 0), -UP) if is_nadir else create_camera(position, -UP)
    splats = source = create_random_splats(degree=0, up=UP, anchor=position, origin=origin)
    for suffix, axes in chain:
        write_splats(splats, directory / f"a{suffix}", axes=axes)
        splats = read_splats(directory / f"a{suffix}")
    np.testing.assert_allclose(np.sort(splats.means @ splats.up), np.sort(source.means @ UP), atol=0.005)
    (matched_camera,) = match_cameras_to_splats(splats, [camera])
    np.testing.assert_allclose(
        compute_sorted_view_coordinates(splats, matched_camera),
        compute_sorted_view_coordinates(source, camera),
        atol=0.005,
    )


@pytest.mark.parametrize("anchor", [None, np.zeros(3), np.ones(3)])
def test_cameras_away_from_the_anchor_are_matched_by_their_up_vector(tmp_path, anchor):
    write_splats(source := create_random_splats(up=UP, anchor=anchor), tmp_path / "a.ply", axes="y-down")
    splats = read_splats(tmp_path / "a.ply")
    file_camera, capture_camera = create_camera((0, 0, -4), (0, 1, 0), (0, 0, 1)), create_camera((0, -4, 0), -UP)
    assert match_cameras_to_splats(splats, [file_camera]) == [file_camera]
    np.testing.assert_allclose(
        compute_sorted_view_coordinates(splats, *match_cameras_to_splats(splats, [capture_camera])),
        compute_sorted_view_coordinates(source, capture_camera),
        atol=1e-5,
    )


def test_nonuniform_scale_ends_the_link_to_the_capture():
    splats = transform_splats(create_random_splats(anchor=np.ones(3)), np.diag([1, 2, 3]))
    assert splats.anchor is splats.capture_anchor is splats.capture_transform is None


@pytest.mark.parametrize("axes", ["capture", "y-up", "z-up"])
def test_spz_is_y_up_for_a_reader_without_extensions(tmp_path, axes):
    write_splats(create_random_splats(1, up=UP, means=np.float32([UP / 2])), tmp_path / "a.spz", axes=axes)
    data = gzip.decompress((tmp_path / "a.spz").read_bytes())
    position = [
        int.from_bytes(data[start : start + 3], "little", signed=True) / 2 ** data[13] for start in (16, 19, 22)
    ]
    assert data[14] == 0 and position == pytest.approx([0, 0.5, 0], abs=1e-6)


def test_splat_metadata_keeps_the_rows_and_is_invalidated_by_an_edit(tmp_path):
    write_splats(splats := create_random_splats(up=UP), path := tmp_path / "a.splat")
    rows = np.fromfile(path, np.float32).reshape(len(splats), 8)
    np.testing.assert_array_equal(rows[:, :3], splats.means)
    np.testing.assert_allclose(rows[:, 3:6], splats.scales, rtol=2**-15)
    rows[:, :3] *= -1
    rows.tofile(path)
    np.testing.assert_array_equal(read_splats(path).up, [0, -1, 0])


def test_small_splat_file_keeps_its_up_vector_or_warns(tmp_path):
    splats, recorder = create_random_splats(30, 0, up=UP, anchor=ORIGIN / 7), ProgressRecorder()
    write_splats(splats, path := tmp_path / "a.splat", progress=recorder)
    np.testing.assert_array_equal(read_splats(path).up, UP)
    assert not recorder.text
    write_splats(replace(create_random_splats(3, 0), up=UP), path, progress=recorder)
    assert "too few" in recorder.text
