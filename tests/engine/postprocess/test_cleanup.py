"""Floaters, the subject, the crop box and the splat budget."""

from dataclasses import replace

import numpy as np
import pytest

import surface_splats as scene
from snapsplat import InputError, read_splats, write_splats
from snapsplat.cli.entry_point import run_command
from snapsplat.core.postprocess_options import Filters
from snapsplat.core.subject import compute_subject_masks, fit_crop_box
from snapsplat.core.thinning import reduce_splats
from snapsplat.core.transform import compute_rotation_to_z_up, merge_splats, select_splats, transform_splats
from snapsplat.postprocess.filters import filter_splats
from splat_factories import create_random_splats

SPLATS, LABELS = scene.create_surface_splats(floater_count=150)
IMPORTED_SPLATS = replace(SPLATS, background=None, levels=LABELS.astype(np.float32))  # selection keeps `levels`


def count_labels(splats):
    return np.bincount(splats.levels.astype(int), minlength=scene.FLOATER + 1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_floaters_are_removed_and_surfaces_are_kept_at_any_scale(scale):
    splats = transform_splats(IMPORTED_SPLATS, scale * np.eye(3))
    fractions = count_labels(filter_splats(splats, Filters(remove_floaters=True))) / count_labels(splats)
    assert (fractions[: scene.FLOATER] == 1).all() and fractions[scene.FLOATER] <= 0.05


@pytest.mark.parametrize("count", [1, 30, 500])
def test_a_cloud_without_surfaces_has_no_floaters(count):
    assert len(filter_splats(create_random_splats(count, size=1e-3), Filters(remove_floaters=True))) == count


@pytest.mark.parametrize("poses", [scene.create_orbit_poses(), None], ids=["cameras", "no cameras"])
def test_the_subject_is_the_ball_and_its_ground_is_the_floor_under_it(poses):
    is_subject, is_ground = compute_subject_masks(IMPORTED_SPLATS, poses)
    assert is_subject[(LABELS == scene.BALL) & (SPLATS.means[:, 2] > 0.07)].all()
    assert not is_subject[np.isin(LABELS, (scene.FLOOR, scene.POST, scene.SKY))].any()
    distances = np.linalg.norm(SPLATS.means, axis=1)
    assert is_ground[(LABELS == scene.FLOOR) & (distances < 0.6)].all() and not is_ground[distances > 1.2].any()


def test_cameras_that_look_outward_have_no_subject():
    with pytest.raises(InputError, match="no subject"):
        compute_subject_masks(SPLATS, scene.create_orbit_poses() @ np.diag([-1, 1, -1, 1]))


def test_the_crop_box_is_tight_and_level_with_a_sloping_floor():
    rotation = compute_rotation_to_z_up((0.2, 0.1, 1))
    box = fit_crop_box(replace(transform_splats(SPLATS, rotation), up=SPLATS.up))
    half_extents = np.linalg.norm(box[:3, :3], axis=0)
    assert ((half_extents > scene.BALL_RADIUS) & (half_extents < 1.2 * scene.BALL_RADIUS)).all()
    np.testing.assert_allclose(box[:3, 2] / half_extents[2], rotation[:, 2], atol=0.01)
    np.testing.assert_allclose(box[:3, 3], rotation @ scene.BALL_CENTER, atol=0.05)


def test_a_budget_keeps_the_measured_or_estimated_highest_contributions():
    splats = create_random_splats(100, contributions=np.arange(100, dtype=np.float32))
    np.testing.assert_array_equal(reduce_splats(splats, 10, 1).sh, splats.sh[:4, 90:])
    faint_splats = replace(select_splats(splats, np.arange(50)), opacities=np.full(50, 1e-4, np.float32))
    np.testing.assert_array_equal(reduce_splats(merge_splats([faint_splats, splats]), 100, None).means, splats.means)


def test_convert_applies_the_filters_the_budget_and_the_sh_degree(tmp_path):
    write_splats(replace(SPLATS, sh=np.tile(SPLATS.sh, (4, 1, 1))), tmp_path / "in.ply")

    def convert(*options):
        assert run_command(["convert", str(tmp_path / "in.ply"), str(tmp_path / "out.ply"), *options]) == 0
        return read_splats(tmp_path / "out.ply")

    cleaned = convert("--remove-floaters", "--crop", "--max-splats", "5000", "--sh-degree", "0")
    assert (len(cleaned), cleaned.sh_degree) == (5000, 0) and np.abs(cleaned.means - scene.BALL_CENTER).max() < 0.62
    assert len(convert("--crop=-3,-3,-0.00001,3,3,0.00001")) == (SPLATS.means[:, 2] == 0).sum()
    assert len(convert("--max-size", "1")) == (LABELS != scene.SKY).sum()
    assert len(convert("--isolate-subject")) < len(convert("--isolate-subject", "--keep-ground")) < len(SPLATS) / 1.5


@pytest.mark.parametrize(
    ("option", "message"),
    [("--crop=1,2,3", "6 numbers"), ("--crop=5,5,5,6,6,6", "remove all"), ("--keep-ground", "--isolate-subject")],
)
def test_convert_refuses_invalid_filters_and_writes_nothing(tmp_path, capsys, option, message):
    write_splats(create_random_splats(), tmp_path / "in.ply")
    assert run_command(["convert", str(tmp_path / "in.ply"), str(tmp_path / "out.ply"), option]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out.ply").exists()
