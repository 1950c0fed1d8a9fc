"""Remove Floaters, Isolate Subject, the threshold filters and the initial crop box."""

from dataclasses import replace

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.common.attributes import GAP_ATTRIBUTE
from bl_ext.user_default.snapsplat.addon.splats import edit_tracking, filters, point_cloud
from mathutils import Matrix

import surface_splats as scene
from blender_session import nonblocking_jobs, reconstruct_capture, wait_for_jobs
from snapsplat.core.transform import select_splats, transform_splats
from snapsplat.formats.dispatch import read_splats
from splat_factories import assert_splats_close, create_random_splats
from splat_scenes import add_cloud, export_and_read

SPLATS, LABELS = scene.create_surface_splats(floater_count=50)
Y_DOWN_MATRIX = Matrix.Rotation(-np.pi / 2, 4, "X") @ Matrix.Scale(3, 4)


def add_scene_cloud():
    """Add the scene with local coordinates that differ from the world's, as an imported file has them."""
    return add_cloud(transform_splats(SPLATS, Y_DOWN_MATRIX.inverted()), Y_DOWN_MATRIX)


def count_kept_splats(obj):
    return filters.count_kept_splats(obj, bpy.context.evaluated_depsgraph_get())


def test_remove_floaters_hides_them_in_one_undo_step_and_deletes_nothing(tmp_path):
    fingerprint = point_cloud.compute_fingerprint(add_scene_cloud())
    bpy.ops.ed.undo_push()
    bpy.ops.snapsplat.remove_floaters()
    bpy.ops.ed.undo_push()
    expected_count = (LABELS != scene.FLOATER).sum()
    assert count_kept_splats(bpy.context.object) == len(export_and_read(tmp_path)) == expected_count
    assert point_cloud.compute_fingerprint(bpy.context.object) == fingerprint
    bpy.ops.ed.undo()
    assert count_kept_splats(bpy.data.objects["Cloud"]) == len(SPLATS)


def test_isolate_subject_keeps_the_ball_with_or_without_its_ground(tmp_path):
    obj = add_scene_cloud()
    bpy.ops.snapsplat.isolate_subject()
    means = export_and_read(tmp_path).means
    assert len(means) > 0.9 * (LABELS == scene.BALL).sum() and means[:, 2].min() > 0.01 and means.max() < 1.2
    filters.SUBJECT.enable(obj, True)
    assert (np.abs(export_and_read(tmp_path).means[:, 2]) < 1e-4).sum() > 500
    bpy.ops.snapsplat.remove_filter(role=filters.SUBJECT.role)
    assert count_kept_splats(obj) == len(SPLATS)


def test_the_crop_box_starts_around_the_subject():
    add_scene_cloud()
    bpy.ops.snapsplat.add_crop_box()
    box = bpy.context.object
    np.testing.assert_allclose(box.matrix_world.translation, scene.BALL_CENTER, atol=0.05)
    assert scene.BALL_RADIUS < min(box.scale) <= max(box.scale) < 1.2 * scene.BALL_RADIUS


def test_size_confidence_and_background_filters_combine(tmp_path):
    rng, matrix = np.random.default_rng(0), Matrix.Scale(2, 4)
    splats = create_random_splats(confidence=rng.random(300, np.float32), background=rng.random(300) < 0.3)
    display = add_cloud(splats, matrix).snapsplat_display
    display.use_max_size = True
    assert len(export_and_read(tmp_path)) == len(splats) - 1
    display.max_size, display.min_confidence, display.show_background = 0.12, 0.4, False
    keep_mask = (splats.scales.max(1) <= 0.06) & (splats.confidence >= 0.4) & ~splats.background
    assert_splats_close(export_and_read(tmp_path), select_splats(splats, keep_mask), matrix)
    display.use_max_size, display.show_background = False, True
    point_cloud.write_cloud(bpy.context.object, replace(splats, confidence=None))
    assert len(export_and_read(tmp_path)) == len(splats)


def test_floaters_are_found_again_after_a_slider_replaces_the_points():
    obj = reconstruct_capture()
    with nonblocking_jobs():
        with bpy.context.temp_override(window=bpy.context.window_manager.windows[0]):
            bpy.ops.snapsplat.remove_floaters()
        wait_for_jobs()
    assert GAP_ATTRIBUTE in obj.data.attributes and not edit_tracking.is_edited(obj)
    point_count, obj.snapsplat.sparsity = len(obj.data.points), 0.3
    assert len(obj.data.points) < point_count and GAP_ATTRIBUTE in obj.data.attributes


def test_floaters_are_found_again_in_an_undo_step_or_a_file_from_before_they_arrived(tmp_path):
    obj = reconstruct_capture()
    bpy.ops.snapsplat.remove_floaters()
    obj.data.attributes.remove(obj.data.attributes[GAP_ATTRIBUTE])
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    bpy.ops.ed.undo_push()
    bpy.ops.ed.undo_push()
    bpy.ops.ed.undo()
    assert GAP_ATTRIBUTE in bpy.context.object.data.attributes
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    assert GAP_ATTRIBUTE in bpy.context.object.data.attributes


def test_an_export_waits_for_the_floaters_of_replaced_points(tmp_path):
    obj = add_scene_cloud()
    bpy.ops.snapsplat.remove_floaters()
    edit_tracking.write_reconstruction(obj, point_cloud.read_cloud(obj))
    assert len(export_and_read(tmp_path)) == (LABELS != scene.FLOATER).sum()


def test_a_cloud_without_a_subject_is_left_unchanged():
    obj = add_cloud(create_random_splats(size=1e-3))
    with pytest.raises(RuntimeError, match="no subject"):
        bpy.ops.snapsplat.isolate_subject()
    assert count_kept_splats(obj) == 300


def test_the_export_takes_a_budget_and_an_sh_degree(tmp_path):
    add_cloud(splats := create_random_splats(contributions=np.arange(300, dtype=np.float32)))
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "a.ply"), axes="z-up", max_splats=20, sh_degree=1)
    assert_splats_close(
        read_splats(tmp_path / "a.ply"), select_splats(replace(splats, sh=splats.sh[:4]), range(280, 300))
    )
