"""Reconstruct from cameras, and update the points when a setting changes."""

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import captures
from bl_ext.user_default.snapsplat.addon.client import jobs
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.common.attributes import is_splat_cloud
from bl_ext.user_default.snapsplat.addon.common.properties import is_draft
from bl_ext.user_default.snapsplat.addon.reconstruction import controller
from bl_ext.user_default.snapsplat.addon.reconstruction.cache_key import is_up_to_date
from bl_ext.user_default.snapsplat.addon.splats import point_cloud
from mathutils import Euler, Matrix

from blender_session import (
    MAX_SURFACE_ERROR,
    compute_surface_error,
    get_positions,
    get_world_positions,
    import_cameras,
    nonblocking_jobs,
    reconstruct_capture,
    select_objects,
    wait_for_jobs,
)


def test_the_reconstruction_is_on_the_true_surface_and_is_refined():
    obj = reconstruct_capture()
    assert is_splat_cloud(obj) and obj.select_get()
    assert not is_draft(obj)
    assert compute_surface_error(get_world_positions(obj)) < MAX_SURFACE_ERROR
    assert obj.data.snapsplat.input_psnr > 20
    assert getattr(obj.data, "type", "GAUSSIAN_SPLAT") == "GAUSSIAN_SPLAT"


def test_the_root_can_be_transformed_before_or_after_reconstruction():
    root_matrix = Matrix.LocRotScale((5, -3, 2), Euler((0.4, 1.0, 2.0)), (3, 2, 4))
    moved_afterward = reconstruct_capture()
    moved_afterward.parent.matrix_world = root_matrix
    cameras = import_cameras()
    cameras[0].parent.matrix_world = root_matrix
    bpy.ops.snapsplat.reconstruct()
    world_to_root = np.array(root_matrix.inverted())
    for obj in (moved_afterward, bpy.context.object):
        assert (
            compute_surface_error(get_world_positions(obj) @ world_to_root[:3, :3].T + world_to_root[:3, 3])
            < MAX_SURFACE_ERROR
        )


def test_a_setting_change_gives_a_draft_and_refine_replaces_it():
    obj = reconstruct_capture()
    splat_counts = []
    for sparsity in (0.0, 0.1, 0.4):
        obj.snapsplat.sparsity = sparsity
        splat_counts.append(len(obj.data.points))
        assert is_draft(obj)
    assert splat_counts[0] > splat_counts[1] > splat_counts[2] > 0
    draft_fingerprint = point_cloud.compute_fingerprint(obj)
    bpy.ops.snapsplat.refine()
    assert not is_draft(obj) and point_cloud.compute_fingerprint(obj) != draft_fingerprint


def test_a_higher_subpixel_factor_adds_splats():
    bpy.context.scene.snapsplat.resolution = 64
    obj = reconstruct_capture()
    obj.snapsplat.subpixel = "1"
    coarse_count = len(obj.data.points)
    obj.snapsplat.subpixel = "2"
    assert len(obj.data.points) > coarse_count


def test_without_refinement_the_first_result_is_not_a_draft():
    import_cameras()
    bpy.context.scene.snapsplat.refine = 0
    bpy.ops.snapsplat.reconstruct()
    assert len(bpy.context.object.data.points) and not is_draft(bpy.context.object)


def test_a_budget_sets_the_sparsity_and_a_sparsity_change_clears_it():
    obj = reconstruct_capture()
    obj.snapsplat.sparsity = 0
    obj.snapsplat.budget = budget = len(obj.data.points) // 2
    assert 0.8 * budget < len(obj.data.points) <= budget
    assert obj.snapsplat.sparsity > 0 and is_up_to_date(obj)
    obj.snapsplat.sparsity = 0
    assert obj.snapsplat.budget == 0 and len(obj.data.points) > budget


def test_an_infeasible_budget_keeps_the_points_and_names_the_budget():
    obj = reconstruct_capture()
    fingerprint = point_cloud.compute_fingerprint(obj)
    obj.snapsplat.budget = 1
    assert point_cloud.compute_fingerprint(obj) == fingerprint and status.messages[-1][1] == "ERROR"
    assert status.messages[-1][0].startswith("Budget: ")


def test_the_draft_shows_first_and_the_refined_cloud_replaces_it():
    import_cameras()
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct()
        obj = bpy.context.object
        assert not obj.data.points and jobs.get_visible_jobs()
        wait_for_jobs(until=lambda: obj.data.points)
        draft_fingerprint = point_cloud.compute_fingerprint(obj)
        assert is_draft(obj)
        wait_for_jobs()
    assert not is_draft(obj) and point_cloud.compute_fingerprint(obj) != draft_fingerprint


@pytest.mark.parametrize("auto_refine", [True, False])
def test_the_last_value_of_a_drag_is_applied_and_refined_after_the_debounce(auto_refine):
    obj = reconstruct_capture()
    obj.snapsplat.sparsity = 0.3
    expected = get_positions(obj)
    bpy.context.scene.snapsplat.auto_refine = auto_refine
    with nonblocking_jobs():
        for value in [*np.linspace(0, 0.5, 40), 0.3]:
            obj.snapsplat.sparsity = value
        wait_for_jobs()
        assert np.array_equal(get_positions(obj), expected) and is_draft(obj)
        controller.run_scheduled_refinements()
        wait_for_jobs()
    assert is_draft(obj) != auto_refine


def test_a_slider_interrupts_a_refinement():
    obj = reconstruct_capture()
    obj.snapsplat.refine = 1_000_000
    with nonblocking_jobs():
        bpy.ops.snapsplat.refine()
        wait_for_jobs(until=lambda: jobs.get_visible_jobs()[0].fraction)
        obj.snapsplat.sparsity = 0.3
        wait_for_jobs()
    assert is_draft(obj) and is_up_to_date(obj)


def test_canceling_the_first_reconstruction_restores_the_scene():
    cameras = import_cameras()
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct()
        bpy.ops.snapsplat.cancel()
        assert not jobs.get_visible_jobs()
    assert not bpy.data.pointclouds and set(bpy.context.selected_objects) == set(cameras)


def test_disabling_a_view_reconstructs_without_it():
    obj = reconstruct_capture()
    obj.snapsplat.views[0].use = False
    expected = get_positions(obj)
    cameras = sorted(captures.get_cameras(obj.parent), key=lambda camera: camera.name)
    cameras[0].snapsplat.use = False
    select_objects(*cameras)
    bpy.context.scene.snapsplat.refine = 0
    bpy.ops.snapsplat.reconstruct()
    assert np.array_equal(get_positions(bpy.context.object), expected)


def test_a_camera_with_a_wrong_pose_is_excluded_with_a_reason():
    cameras = import_cameras()
    cameras[2].rotation_quaternion.rotate(Euler((0, 0, np.pi)))
    bpy.ops.snapsplat.reconstruct()
    assert [bool(view.reason) for view in bpy.context.object.snapsplat.views] == [False, False, True]


def test_invalid_input_reports_one_line_and_leaves_no_object():
    cameras = import_cameras()
    select_objects(cameras[0])
    with pytest.raises(RuntimeError, match="Two or more views"):
        bpy.ops.snapsplat.reconstruct()
    select_objects(*cameras)
    for camera in cameras:
        camera.location = cameras[0].location
    with pytest.raises(RuntimeError) as exception_info:
        bpy.ops.snapsplat.reconstruct()
    assert "selected views" in str(exception_info.value) and "Traceback" not in str(exception_info.value)
    assert not bpy.data.pointclouds


@pytest.mark.parametrize("draft", [True, False])
def test_rendering_a_draft_warns_with_its_name(draft):
    obj = reconstruct_capture()
    if draft:
        obj.snapsplat.sparsity = 0.4
    scene = bpy.context.scene
    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 1, False
    scene.render.resolution_percentage = 10
    bpy.ops.render.render()
    assert any("draft" in text and obj.name in text for text, _ in status.messages) == draft
