"""Operators that the user invokes return at once, and their steps tolerate whatever the user does meanwhile."""

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.client import jobs, operations
from bl_ext.user_default.snapsplat.addon.common import scheduler, status
from bl_ext.user_default.snapsplat.addon.splats import edit_tracking, filters, point_cloud
from mathutils import Matrix

import surface_splats as surfaces
from blender_session import import_cameras, interactive_operators, select_objects, wait_for_jobs
from snapsplat.core.transform import select_splats
from snapsplat.formats.dispatch import read_splats, write_splats
from splat_factories import assert_splats_close, create_random_splats
from splat_scenes import MIRRORED_MATRIX, add_cloud, export_and_read, get_splats_and_matrix

SPLATS, LABELS = surfaces.create_surface_splats()
INTERRUPTIONS = {
    "delete": lambda: bpy.ops.object.delete(),
    "undo": lambda: bpy.ops.ed.undo(),
    "load": lambda: bpy.ops.wm.read_homefile(use_empty=True),
    "stop": lambda: bpy.ops.snapsplat.cancel(),
}


def run_steps(step_count):
    """Run exactly `step_count` steps of the first operation."""
    for _ in range(step_count):
        operations._run_step(operations.pending_operations[0])


def run_until_idle():
    """Poll as the timer does, which reports errors in the panel."""
    while jobs._poll_engine():
        pass


def add_undoable_cloud(splats, matrix=None):
    bpy.ops.ed.undo_push()
    obj = add_cloud(splats, matrix)
    obj.data.materials.append(bpy.data.materials.new("User"))
    bpy.ops.ed.undo_push()
    return obj


def summarize_file():
    """Return the numbers of objects, point clouds and modifiers, and each object's matrix."""
    objects = bpy.data.objects
    counts = len(objects), len(bpy.data.pointclouds), sum(len(obj.modifiers) for obj in objects)
    return counts, [obj.matrix_basis.copy() for obj in objects]


@pytest.mark.parametrize("name", ["isolate_subject", "add_crop_box", "apply_transform", "remove_floaters"])
def test_an_operation_changes_the_file_later_and_in_one_undo_step(name):
    add_undoable_cloud(SPLATS, Matrix.Translation((1, 0, 0)))
    initial_summary = summarize_file()
    with interactive_operators():
        getattr(bpy.ops.snapsplat, name)()
        assert summarize_file() == initial_summary and jobs.get_visible_jobs()
        wait_for_jobs()
        assert (final_summary := summarize_file()) != initial_summary and len(bpy.data.pointclouds) == 1
        bpy.ops.ed.undo()
        assert summarize_file() == initial_summary
        bpy.ops.ed.redo()
        assert summarize_file() == final_summary


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
@pytest.mark.parametrize("name", ["isolate_subject", "add_crop_box", "apply_transform"])
def test_an_interrupted_operation_leaves_nothing_and_says_so(name, interruption):
    add_undoable_cloud(SPLATS, Matrix.Translation((1, 0, 0)))
    initial_summary = summarize_file()
    with interactive_operators():
        getattr(bpy.ops.snapsplat, name)()
        run_steps(2)
        INTERRUPTIONS[interruption]()
        run_until_idle()
    assert any("was canceled" in text for text, _ in status.messages)
    if interruption == "stop":
        assert summarize_file() == initial_summary
    else:
        assert not bpy.data.objects and len(bpy.data.pointclouds) == (interruption == "delete")


def replace_points():
    edit_tracking.write_reconstruction(bpy.context.object, create_random_splats(50, seed=5))
    bpy.context.view_layer.update()


def move_points():
    bpy.context.object.data.attributes["radiance:sh_14"].data[0].vector = 9, 9, 9
    bpy.context.object.location.x += 1
    bpy.context.view_layer.update()


@pytest.mark.parametrize("change", [*INTERRUPTIONS.values(), replace_points, move_points])
def test_an_export_has_the_cloud_as_it_was_when_it_started(change, tmp_path):
    add_undoable_cloud(splats := create_random_splats(), MIRRORED_MATRIX)
    with interactive_operators():
        bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "a.ply"), axes="z-up")
        run_steps(3)
        assert not any(tmp_path.iterdir())
        change()
        wait_for_jobs()
    assert_splats_close(read_splats(tmp_path / "a.ply"), splats, MIRRORED_MATRIX)


def test_disabling_the_add_on_completes_an_export(tmp_path):
    add_cloud(create_random_splats())
    with interactive_operators():
        bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "a.ply"))
        run_steps(1)
        jobs.unregister()
        jobs.register()
    assert len(read_splats(tmp_path / "a.ply")) == 300


def test_an_export_waits_for_earlier_operations_and_results(tmp_path):
    obj = add_cloud(create_random_splats())
    with interactive_operators():
        jobs.start_steps(edit_tracking.replace_points(obj.data, edit_tracking.prepare_update(SPLATS, np.eye(4))))
        bpy.ops.snapsplat.isolate_subject()
        bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "a.ply"))
        assert scheduler.tasks
        wait_for_jobs()
    assert len(read_splats(tmp_path / "a.ply")) == pytest.approx((LABELS == surfaces.BALL).sum(), rel=0.1)


def test_the_subject_is_found_again_if_the_points_are_replaced_meanwhile(tmp_path):
    obj = add_cloud(SPLATS)
    with interactive_operators():
        bpy.ops.snapsplat.isolate_subject()
        run_steps(2)
        edit_tracking.write_reconstruction(obj, select_splats(SPLATS, np.arange(len(SPLATS))[::-1]))
        wait_for_jobs()
    assert np.abs(export_and_read(tmp_path).means).max() < 1.2


def test_an_instanced_cloud_is_exported_without_its_hidden_splats(tmp_path):
    obj = add_cloud(SPLATS)
    bpy.ops.snapsplat.isolate_subject()
    expected_count = filters.count_kept_splats(obj, bpy.context.evaluated_depsgraph_get())
    edit_tracking.write_reconstruction(obj, SPLATS)
    instancer = bpy.data.objects.new("Instancer", None)
    instancer.instance_type, instancer.instance_collection = "COLLECTION", bpy.data.collections.new("Source")
    instancer.instance_collection.objects.link(obj)
    bpy.context.collection.objects.link(instancer)
    select_objects(instancer)
    assert len(export_and_read(tmp_path)) == expected_count


@pytest.mark.parametrize("is_edited", [False, True])
def test_apply_transform_swaps_in_whole_points_and_keeps_a_concurrent_edit(is_edited):
    obj = add_cloud(splats := create_random_splats(), MIRRORED_MATRIX)
    with interactive_operators():
        bpy.ops.snapsplat.apply_transform()
        run_steps(5)
        if is_edited:
            obj.data.points[0].co = splats.means[0] = 7, 7, 7
        run_until_idle()
    actual, matrix = get_splats_and_matrix(obj)
    assert_splats_close(actual, splats, np.linalg.inv(matrix) @ MIRRORED_MATRIX)
    assert np.allclose(matrix, np.eye(4)) != is_edited and [points.name for points in bpy.data.pointclouds] == ["Cloud"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_import_appears_whole_or_not_at_all(is_stopped, tmp_path):
    write_splats(splats := create_random_splats(), tmp_path / "a.ply")
    with interactive_operators():
        bpy.ops.snapsplat.import_splats(filepath=str(tmp_path / "a.ply"))
        while not bpy.data.pointclouds:
            run_steps(1)
        assert not bpy.data.objects
        if is_stopped:
            bpy.ops.snapsplat.cancel()
        wait_for_jobs()
    assert len(bpy.data.pointclouds) == len(bpy.data.objects) == (not is_stopped)
    if not is_stopped:
        assert_splats_close(point_cloud.read_cloud(bpy.context.object), splats)


def test_a_failed_operation_is_reported_and_the_next_one_runs(tmp_path):
    write_splats(create_random_splats(), tmp_path / "a.ply")
    with interactive_operators():
        bpy.ops.snapsplat.import_splats(filepath=str(tmp_path / "missing.ply"))
        bpy.ops.snapsplat.import_splats(filepath=str(tmp_path / "a.ply"))
        run_until_idle()
    assert "missing.ply" in status.messages[0][0] and bpy.context.object.name == "a"


def test_cameras_and_a_collider_are_added_to_their_scene_after_the_user_has_left_it():
    scene, cloud = bpy.context.scene, add_cloud(select_splats(SPLATS, LABELS == surfaces.POST))
    with interactive_operators():
        bpy.ops.snapsplat.make_proxy_mesh(role="COLLIDER", max_faces=500)
        import_cameras()
        bpy.context.window.scene = bpy.data.scenes.new("Other")
        wait_for_jobs()
    assert scene.camera and cloud.children[0].rigid_body and scene.rigidbody_world and not bpy.context.scene.objects


def test_reconstruct_adds_its_cloud_to_the_scene_in_which_it_was_pressed():
    cameras, scene = import_cameras(), bpy.context.scene
    scene.snapsplat.refine = 0
    with interactive_operators():
        bpy.ops.snapsplat.reconstruct()
        assert not bpy.data.pointclouds
        bpy.context.window.scene = bpy.data.scenes.new("Other")
        wait_for_jobs()
    cloud = scene.view_layers[0].objects.active
    assert len(cloud.snapsplat.views) == len(cameras) and cloud.data.points and not bpy.context.scene.objects
