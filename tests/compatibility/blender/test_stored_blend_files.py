""".blend files of data format 1, saved by each supported Blender version and opened from a copied project."""

import hashlib
import json
import shutil
from pathlib import Path

import bpy
import pytest
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.common.properties import is_draft, suppress_updates
from bl_ext.user_default.snapsplat.addon.reconstruction.cache_key import is_up_to_date
from bl_ext.user_default.snapsplat.addon.splats import crop
from bl_ext.user_default.snapsplat.addon.splats.edit_tracking import is_edited
from bl_ext.user_default.snapsplat.addon.splats.point_cloud import read_cloud

from blender_session import IMAGE_SIZE, MAX_SURFACE_ERROR, compute_surface_error, get_world_positions, select_objects
from snapsplat import read_splats

PROJECT_DIRECTORY = Path(__file__).parents[1] / "data" / "project"
SPLAT_COUNT, TRIMMED_SPLAT_COUNT = 1558, 904
CAMERA_NAMES = ["00.001", "01.001", "02"]


@pytest.fixture(params=["blender_5.2.blend", "blender_5.3.blend"])
def cloud(request, tmp_path):
    shutil.copytree(PROJECT_DIRECTORY, tmp_path, dirs_exist_ok=True)
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / request.param))
    status.clear_messages()
    return bpy.data.objects["capture Splats"]


def test_cloud_opens_refined_unedited_and_up_to_date(cloud):
    splats, settings = read_cloud(cloud), cloud.snapsplat
    assert (len(splats), splats.sh_degree) == (SPLAT_COUNT, 1)
    assert is_up_to_date(cloud) and not is_edited(cloud) and not is_draft(cloud)
    assert (settings.subpixel, settings.sparsity, settings.budget) == ("1", 0.25, 0)
    assert (settings.resolution, settings.refine, settings.sh_degree) == (64, 2, 1)
    assert [view.camera for view in settings.views if view.use] == CAMERA_NAMES


@pytest.mark.parametrize("view_count", [3, 20])
def test_default_settings_of_format_1_become_automatic_and_stay_up_to_date(cloud, view_count, tmp_path):
    with suppress_updates():
        settings = cloud.snapsplat
        settings.format, settings.refine, settings.sh_degree = 1, 100, 1
        while len(settings.views) < view_count:
            settings.views.add().optics = settings.views[0].optics
    # The key as release 0.1.0 computed it.
    geometry_hash = hashlib.sha256(repr([64, *(view.optics for view in settings.views)]).encode()).hexdigest()[:16]
    cloud.data.snapsplat.recipe = f"{geometry_hash} (1, 0.25, None, 100, 1)"
    bpy.ops.wm.save_mainfile()
    bpy.ops.wm.revert_mainfile()
    cloud = bpy.data.objects["capture Splats"]
    settings = cloud.snapsplat
    assert (settings.format, settings.quality, settings.refine, settings.sh_degree) == (2, "standard", -1, -1)
    assert is_up_to_date(cloud) and not is_edited(cloud) and len(cloud.data.points) == SPLAT_COUNT


@pytest.mark.usefixtures("cloud")
def test_scene_and_sequence_keep_their_settings():
    settings, sequence = bpy.context.scene.snapsplat, bpy.data.objects["sequence"].snapsplat_take
    assert (settings.resolution, settings.refine, settings.frame_step, settings.auto_refine) == (64, 2, 7, False)
    assert (sequence.path, sequence.frames, sequence.offset, sequence.views) == ("//sequence", "1-2", 0, 2)


def test_trim_modifiers_remove_the_same_splats(cloud, tmp_path):
    volume_names = [crop.get_volume_empty(modifier).name for modifier in crop.get_volume_modifiers(cloud)]
    assert volume_names == ["Crop Box", "Erase Sphere"]
    assert (cloud.snapsplat_display.min_opacity, cloud.snapsplat_display.overlay) == (0.5, "CONFIDENCE")
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "trimmed.ply"))
    assert len(read_splats(tmp_path / "trimmed.ply")) == TRIMMED_SPLAT_COUNT


def test_slider_regenerates_the_cloud_from_its_stored_views(cloud):
    stored_cache_key = cloud.data.snapsplat.recipe
    cloud.snapsplat.sparsity = 0.0
    assert not [text for text, level in status.messages if level == "ERROR"]
    assert len(cloud.data.points) > SPLAT_COUNT and is_up_to_date(cloud)
    assert not any(view.reason for view in cloud.snapsplat.views)
    # MAX_SURFACE_ERROR holds at IMAGE_SIZE. The depth per pixel of disparity is inversely proportional to resolution.
    max_error = MAX_SURFACE_ERROR * max(IMAGE_SIZE) / cloud.snapsplat.resolution
    assert compute_surface_error(get_world_positions(cloud)) < max_error
    cloud.snapsplat.sparsity = 0.25
    assert cloud.data.snapsplat.recipe == stored_cache_key


@pytest.mark.usefixtures("cloud")
def test_cameras_keep_their_calibration_images_and_mask(tmp_path):
    select_objects(*(bpy.data.objects[name] for name in CAMERA_NAMES))
    bpy.ops.snapsplat.add_shot(filepath=str(tmp_path / "new.toml"), name="ball")
    actual, expected = (
        json.loads((tmp_path / directory / "ball" / "transforms.json").read_text())["frames"]
        for directory in ("new.cameras", "shots.cameras")
    )
    for actual_frame, expected_frame in zip(actual, expected, strict=True):
        actual_pose, expected_pose = (frame.pop("transform_matrix") for frame in (actual_frame, expected_frame))
        assert actual_pose == [pytest.approx(row, abs=1e-6) for row in expected_pose]
        assert actual_frame == pytest.approx(expected_frame)
