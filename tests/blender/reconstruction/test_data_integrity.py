"""No data is lost through saving, undo, manual edits, scene changes during a job, or an engine crash."""

import os
import shutil
import signal
import subprocess
import sys
import time

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.client import jobs
from bl_ext.user_default.snapsplat.addon.common import scheduler, status
from bl_ext.user_default.snapsplat.addon.common.properties import FORMAT_VERSION, is_draft
from bl_ext.user_default.snapsplat.addon.reconstruction import controller, results
from bl_ext.user_default.snapsplat.addon.reconstruction.cache_key import is_up_to_date
from bl_ext.user_default.snapsplat.addon.splats import edit_tracking, point_cloud

import synthetic
from blender_session import (
    IMAGE_SIZE,
    get_positions,
    get_world_positions,
    import_cameras,
    nonblocking_jobs,
    reconstruct_capture,
    select_objects,
    wait_for_jobs,
)

ENDLESS_STEP_COUNT = 1_000_000


def start_endless_refinement(obj):
    obj.snapsplat.refine = ENDLESS_STEP_COUNT
    wait_for_jobs()
    bpy.ops.snapsplat.refine()
    wait_for_jobs(until=lambda: jobs.get_visible_jobs()[0].fraction)


def save_and_reopen(path):
    bpy.ops.wm.save_as_mainfile(filepath=str(path))
    bpy.ops.wm.read_homefile(use_empty=True)
    bpy.ops.wm.open_mainfile(filepath=str(path))
    return bpy.context.view_layer.objects.active


def get_last_message():
    return status.messages[-1][0]


def test_the_sliders_work_after_reopening_a_moved_project_with_a_fresh_engine(tmp_path):
    obj = reconstruct_capture(synthetic.write_capture(tmp_path / "café 写真", size=IMAGE_SIZE))
    fingerprint = point_cloud.compute_fingerprint(obj)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "café 写真/shot.blend"))
    bpy.ops.file.make_paths_relative()
    bpy.ops.wm.save_mainfile()
    jobs.stop_engine()
    (tmp_path / "café 写真").rename(tmp_path / "moved")
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "moved/shot.blend"))
    obj = bpy.context.view_layer.objects.active
    count = len(obj.data.points)
    assert point_cloud.compute_fingerprint(obj) == fingerprint and not is_draft(obj)
    obj.snapsplat.sparsity = 0.4
    assert 0 < len(obj.data.points) < count


def test_the_cloud_stays_when_its_images_are_deleted(tmp_path):
    obj = reconstruct_capture(synthetic.write_capture(tmp_path, size=IMAGE_SIZE))
    shutil.rmtree(tmp_path / "images")
    obj.snapsplat.sparsity = 0.3  # the engine has this geometry cached
    fingerprint = point_cloud.compute_fingerprint(obj)
    assert is_up_to_date(obj)
    obj.snapsplat.resolution = 80
    assert point_cloud.compute_fingerprint(obj) == fingerprint and "00.png" in get_last_message()


def test_an_image_that_changed_on_disk_is_read_again(tmp_path):
    obj = reconstruct_capture(synthetic.write_capture(tmp_path, size=IMAGE_SIZE))
    obj.snapsplat.sparsity = 0.2
    fingerprint = point_cloud.compute_fingerprint(obj)
    synthetic.write_capture(tmp_path, size=IMAGE_SIZE, seed=1)
    obj.snapsplat.sparsity = 0.3
    obj.snapsplat.sparsity = 0.2
    assert point_cloud.compute_fingerprint(obj) != fingerprint


def test_the_sliders_work_after_the_cameras_are_deleted(tmp_path):
    obj = reconstruct_capture()
    bpy.data.batch_remove([*bpy.data.cameras])
    obj = save_and_reopen(tmp_path / "shot.blend")
    obj.snapsplat.sparsity = 0.4
    assert is_up_to_date(obj)


def test_a_saved_cloud_renders_without_the_add_on(tmp_path):
    reconstruct_capture()
    scene = bpy.context.scene
    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 4, False
    scene.view_settings.view_transform, scene.render.filepath = "Standard", str(tmp_path / "render.png")
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    script = (
        "import bpy, sys; bpy.ops.wm.open_mainfile(filepath=sys.argv[1]);"
        "assert not hasattr(bpy.types.Object, 'snapsplat'); bpy.ops.render.render(write_still=True)"
    )
    environment = os.environ | {"BLENDER_USER_RESOURCES": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script, tmp_path / "shot.blend"], env=environment, check=True)
    render = np.reshape(bpy.data.images.load(scene.render.filepath).pixels, (IMAGE_SIZE[1], IMAGE_SIZE[0], 4))[
        ::-1, :, :3
    ]
    expected = synthetic.trace_scene(synthetic.create_camera(0, IMAGE_SIZE))[0] / 255
    assert np.abs(render - expected).mean() < 0.06


def test_a_cloud_from_a_newer_release_is_not_modified():
    obj = reconstruct_capture()
    fingerprint, obj.snapsplat.format = point_cloud.compute_fingerprint(obj), FORMAT_VERSION + 1
    obj.snapsplat.sparsity = 0.4
    assert point_cloud.compute_fingerprint(obj) == fingerprint and "newer SnapSplat" in get_last_message()


def move_point(obj):
    obj.data.points[5].co.x += 0.01


def add_attribute(obj):
    obj.data.attributes.new("mask", "FLOAT", "POINT").data[3].value = 1


def delete_points(obj):
    obj.data.resize(100)


@pytest.mark.parametrize("edit", [move_point, add_attribute, delete_points])
def test_manual_edits_are_overwritten_only_on_request(edit, tmp_path):
    edit(reconstruct_capture())
    obj = save_and_reopen(tmp_path / "shot.blend")
    fingerprint = point_cloud.compute_fingerprint(obj)
    obj.snapsplat.sparsity = 0.4
    assert point_cloud.compute_fingerprint(obj) == fingerprint and "edited by hand" in get_last_message()
    with pytest.raises(RuntimeError, match="edited by hand"):
        bpy.ops.snapsplat.refine()
    bpy.ops.snapsplat.overwrite_edits()
    assert (
        point_cloud.compute_fingerprint(obj) != fingerprint and is_up_to_date(obj) and not edit_tracking.is_edited(obj)
    )


def test_a_failed_overwrite_keeps_the_edits(tmp_path):
    obj = reconstruct_capture(synthetic.write_capture(tmp_path, size=IMAGE_SIZE))
    add_attribute(obj)
    shutil.rmtree(tmp_path / "images")
    obj.snapsplat.resolution = 80
    with pytest.raises(RuntimeError, match=r"00\.png"):
        bpy.ops.snapsplat.overwrite_edits()
    assert obj.data.attributes["mask"].data[3].value == 1 and edit_tracking.is_edited(obj)


def test_overwrite_edits_does_not_cover_a_later_edit():
    obj = reconstruct_capture()
    add_attribute(obj)
    with nonblocking_jobs():
        bpy.ops.snapsplat.overwrite_edits()
        jobs.finish_steps()
        move_point(obj)
        wait_for_jobs()
    assert "mask" in obj.data.attributes and "edited by hand" in get_last_message()


def test_exporting_outdated_points_warns(tmp_path):
    obj = reconstruct_capture()
    obj.snapsplat.budget = 1  # infeasible, so the points stay
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "out.ply"))
    assert f"outdated splats of {obj.name}" in get_last_message()


@pytest.mark.parametrize("delete_midway", [False, True])
def test_a_large_result_is_written_in_steps_and_swapped_in_whole(delete_midway, monkeypatch):
    obj = reconstruct_capture()
    obj.snapsplat.sparsity = 0.4
    expected_fingerprint = point_cloud.compute_fingerprint(obj)
    obj.snapsplat.sparsity = 0.1
    previous_fingerprint, data_name = point_cloud.compute_fingerprint(obj), obj.data.name
    obj.data.materials.append(material := bpy.data.materials.new("User"))
    monkeypatch.setattr(results, "MAX_SINGLE_STEP_POINT_COUNT", 0)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 1e-4)
    with nonblocking_jobs():
        obj.snapsplat.sparsity = 0.4
        wait_for_jobs(until=lambda: len(bpy.data.pointclouds) == 2)
        assert point_cloud.compute_fingerprint(obj) == previous_fingerprint and controller.is_busy(obj)
        if delete_midway:
            bpy.data.pointclouds.remove(obj.data)
        wait_for_jobs()
    assert [points.name for points in bpy.data.pointclouds] == ([] if delete_midway else [data_name])
    if not delete_midway:
        assert point_cloud.compute_fingerprint(obj) == expected_fingerprint and not edit_tracking.is_edited(obj)
        assert is_up_to_date(obj) and list(obj.data.materials) == [material]


def test_an_edit_during_a_job_is_kept():
    obj = reconstruct_capture()
    with nonblocking_jobs():
        obj.snapsplat.sparsity = 0.4
        move_point(obj)
        edited_fingerprint = point_cloud.compute_fingerprint(obj)
        wait_for_jobs()
    assert point_cloud.compute_fingerprint(obj) == edited_fingerprint and "edited by hand" in get_last_message()


def test_the_sliders_keep_an_applied_transform():
    obj = reconstruct_capture()
    obj.location, obj.rotation_euler, obj.scale = (1, 2, 3), (0.5, 0, 1), (2, 1, -3)
    obj.snapsplat.sparsity = 0.3
    expected = get_world_positions(obj)
    obj.snapsplat.sparsity = 0.2
    bpy.ops.snapsplat.apply_transform()
    obj.snapsplat.sparsity = 0.3
    assert np.allclose(get_positions(obj), expected, atol=1e-3) and np.allclose(
        get_world_positions(obj), expected, atol=1e-3
    )


def test_undo_and_redo_request_the_points_missing_from_the_undo_step():
    obj = reconstruct_capture()
    name, refined_fingerprint = obj.name, point_cloud.compute_fingerprint(obj)
    bpy.ops.ed.undo_push()
    with nonblocking_jobs():
        obj.snapsplat.sparsity = 0.4
        bpy.ops.ed.undo_push()  # as when the slider is released: the points have not arrived
        wait_for_jobs()
        sparse_fingerprint = point_cloud.compute_fingerprint(obj)
        bpy.data.objects[name].location.x += 1
        bpy.ops.ed.undo_push()
        for step, expected in [
            ("undo", sparse_fingerprint),
            ("undo", refined_fingerprint),
            ("redo", sparse_fingerprint),
        ]:
            getattr(bpy.ops.ed, step)()
            wait_for_jobs()
            assert point_cloud.compute_fingerprint(bpy.data.objects[name]) == expected


def test_undo_and_redo_during_a_job():
    import_cameras()
    bpy.ops.ed.undo_push()
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct()
        bpy.ops.ed.undo_push()
        bpy.ops.ed.undo()
        assert not jobs.get_visible_jobs() and not bpy.data.pointclouds
        bpy.ops.ed.redo()
        wait_for_jobs()
        controller.run_scheduled_refinements()
        wait_for_jobs()
    obj = bpy.context.view_layer.objects.active
    assert len(obj.data.points) and not is_draft(obj)


def test_undoing_a_slider_during_its_job_discards_the_result():
    obj = reconstruct_capture()
    name, refined_fingerprint = obj.name, point_cloud.compute_fingerprint(obj)
    bpy.ops.ed.undo_push()
    with nonblocking_jobs():
        obj.snapsplat.sparsity = 0.4
        bpy.ops.ed.undo_push()
        bpy.ops.ed.undo()
        wait_for_jobs()
    assert point_cloud.compute_fingerprint(bpy.data.objects[name]) == refined_fingerprint


def test_deleting_the_cloud_cancels_its_job():
    obj = reconstruct_capture()
    with nonblocking_jobs():
        start_endless_refinement(obj)
        bpy.ops.object.delete()
        bpy.context.view_layer.update()
        assert not jobs.get_visible_jobs()
    assert len(reconstruct_capture().data.points)


def test_a_result_follows_the_object_and_not_its_name():
    other, obj = reconstruct_capture(), reconstruct_capture()
    other_fingerprint = point_cloud.compute_fingerprint(other)
    with nonblocking_jobs():
        obj.snapsplat.sparsity = 0.4
        name, obj.name = obj.name, "Renamed"
        other.name = name
        wait_for_jobs()
    assert is_up_to_date(obj) and point_cloud.compute_fingerprint(other) == other_fingerprint


@pytest.mark.parametrize("linked", [False, True])
def test_a_copy_made_during_a_job_gets_the_result_too(linked):
    import_cameras()
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct()
        original = bpy.context.object
        bpy.ops.object.duplicate(linked=linked)
        wait_for_jobs()
    copy = bpy.context.object
    assert copy != original and len(copy.data.points) and not is_draft(copy)
    assert np.array_equal(get_positions(copy), get_positions(original))
    copy.snapsplat.sparsity = 0.4
    assert (len(original.data.points) == len(copy.data.points)) == linked
    assert is_up_to_date(original)


def test_a_result_never_goes_to_another_shot_of_the_same_rig(tmp_path):
    first, second = (
        reconstruct_capture(),
        reconstruct_capture(synthetic.write_capture(tmp_path, size=IMAGE_SIZE, seed=1)),
    )
    first.snapsplat.sparsity = second.snapsplat.sparsity = 0.2
    draft_fingerprint = point_cloud.compute_fingerprint(first)
    bpy.ops.snapsplat.refine()
    assert not is_draft(second) and point_cloud.compute_fingerprint(first) == draft_fingerprint


def test_loading_a_file_cancels_the_job(tmp_path):
    obj = reconstruct_capture()
    saved_fingerprint = point_cloud.compute_fingerprint(obj)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    with nonblocking_jobs():
        start_endless_refinement(obj)
        bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "shot.blend"))
        assert not jobs.active_jobs
    obj = bpy.context.view_layer.objects.active
    assert point_cloud.compute_fingerprint(obj) == saved_fingerprint
    obj.snapsplat.sparsity = 0.4
    assert is_up_to_date(obj)


def test_a_killed_engine_keeps_the_cloud_reports_the_cause_and_restarts():
    obj = reconstruct_capture()
    with nonblocking_jobs():
        start_endless_refinement(obj)
        fingerprint, engine = point_cloud.compute_fingerprint(obj), jobs.ensure_engine()
        engine.process.kill()
        wait_for_jobs()
    assert point_cloud.compute_fingerprint(obj) == fingerprint and not engine.temp_directory.exists()
    assert ("killed" if os.name == "posix" else "stopped") in get_last_message()
    obj.snapsplat.refine = 2
    bpy.ops.snapsplat.refine()
    assert not is_draft(obj)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory with prlimit")
def test_running_out_of_memory_keeps_the_cloud_and_reports_it(tmp_path):
    import resource

    cameras = [synthetic.create_camera(degrees, (2048, 1536)) for degrees in (-5, 5)]
    images = [synthetic.trace_scene(camera.with_size(128, 96))[0].repeat(16, 0).repeat(16, 1) for camera in cameras]
    bpy.context.scene.snapsplat.resolution = 64
    obj = reconstruct_capture(synthetic.write_views(tmp_path, cameras, images))
    fingerprint, pid = point_cloud.compute_fingerprint(obj), jobs.ensure_engine().process.pid
    with open(f"/proc/{pid}/statm") as statm_file:  # noqa: PTH123
        used_bytes = int(statm_file.read().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (used_bytes + (16 << 20), resource.RLIM_INFINITY))
    obj.snapsplat.resolution = 2048
    assert point_cloud.compute_fingerprint(obj) == fingerprint and "memory" in get_last_message()
    resource.prlimit(jobs.ensure_engine().process.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    obj.snapsplat.resolution = 72
    assert is_up_to_date(obj)


@pytest.mark.parametrize(("python", "cause"), [("/nowhere/python", "cannot be started"), (sys.executable, "snapsplat")])
def test_an_unusable_interpreter_is_reported(python, cause, monkeypatch):
    obj = reconstruct_capture()
    select_objects(obj)
    monkeypatch.setenv("SNAPSPLAT_PYTHON", python)
    monkeypatch.setattr(jobs, "_engine", None)  # keeps the running engine for the other tests
    with pytest.raises(RuntimeError, match=cause):
        bpy.ops.snapsplat.reconstruct()
    assert list(bpy.data.pointclouds) == [obj.data]


@pytest.mark.skipif(os.name != "posix", reason="looks for the process with signal 0")
@pytest.mark.parametrize("exit_statement", ["pass", f"os.kill(os.getpid(), {int(signal.SIGTERM)})"])
def test_no_process_or_file_outlives_blender(exit_statement, tmp_path):
    script = f"""
import os, pathlib, sys, bpy
bpy.ops.preferences.addon_enable(module="bl_ext.user_default.snapsplat")
from bl_ext.user_default.snapsplat.addon.client import jobs
from snapsplat.interface.protocol import ThumbnailRequest
jobs.run_task(ThumbnailRequest(path=pathlib.Path(sys.argv[1]), frame=None, long_side=8))
jobs.is_blocking = False
jobs.warm_up_engine()
print("engine", jobs.ensure_engine().process.pid, len(list(pathlib.Path(sys.argv[2]).glob("snapsplat-*"))), flush=True)
{exit_statement}
"""
    image_path = synthetic.write_capture(tmp_path / "capture", 2, (16, 12)).parent / "images/00.png"
    command = [sys.executable, "-c", script, image_path, tmp_path]
    output = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True).stdout
    pid, directory_count = map(int, next(line for line in output.splitlines() if line.startswith("engine")).split()[1:])
    assert directory_count == 1

    def has_process_or_files():
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        return state.strip()[:1] not in {"", "Z"} or any(tmp_path.glob("snapsplat-*"))

    deadline = time.monotonic() + 60
    while has_process_or_files() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not has_process_or_files()
