"""A dense capture is optimized live, can be stopped and continued, and never falls back to a draft."""

from functools import cache
from pathlib import Path

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon import command
from bl_ext.user_default.snapsplat.addon.client import jobs
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.common.properties import is_draft, is_optimized, is_unfinished
from bl_ext.user_default.snapsplat.addon.reconstruction import controller
from bl_ext.user_default.snapsplat.addon.reconstruction.cache_key import is_up_to_date
from bl_ext.user_default.snapsplat.addon.splats import edit_tracking, point_cloud

import synthetic
from blender_session import (
    get_world_positions,
    import_cameras,
    nonblocking_jobs,
    wait_for_jobs,
)
from snapsplat import read_splats
from snapsplat.core.settings import DEFAULT_SPARSITY, MIN_DENSE_VIEW_COUNT

DENSE_IMAGE_SIZE = (64, 48)
SHORT_STEP_COUNT, ENDLESS_STEP_COUNT = 8, 50_000


@cache
def get_dense_capture():
    directory = Path(bpy.utils.user_resource("DATAFILES", path="dense", create=True))
    return synthetic.write_capture(directory, MIN_DENSE_VIEW_COUNT, DENSE_IMAGE_SIZE)


def start_reconstruction(step_count):
    bpy.context.scene.snapsplat.refine = step_count
    bpy.ops.snapsplat.reconstruct()
    return bpy.context.object


@pytest.fixture
def cloud():
    import_cameras(get_dense_capture())
    return start_reconstruction(SHORT_STEP_COUNT)


@pytest.fixture
def draft_requests(monkeypatch):
    """The list of the DraftRequests that are sent from now on."""
    from snapsplat.interface.protocol import DraftRequest

    requests, start_job = [], jobs.start_job

    def record_request(request, **options):
        if isinstance(request, DraftRequest):
            requests.append(request)
        start_job(request, **options)

    monkeypatch.setattr(jobs, "start_job", record_request)
    return requests


def export_splats(path):
    bpy.ops.snapsplat.export_splats(filepath=str(path), axes="capture")
    return read_splats(path)


def test_the_sliders_thin_by_contribution_without_the_engine_and_are_reversible(cloud, tmp_path, monkeypatch):
    assert is_optimized(cloud) and is_up_to_date(cloud) and not is_draft(cloud) and not is_unfinished(cloud)
    splats = point_cloud.read_cloud(cloud)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "shot.blend"))
    monkeypatch.setattr(jobs, "ensure_engine", lambda: pytest.fail("thinning must not use the engine"))
    cloud = bpy.context.view_layer.objects.active

    cloud.snapsplat.budget = 100
    expected_indices = np.sort(np.argsort(-splats.contributions, kind="stable")[:100])
    assert np.allclose(export_splats(tmp_path / "budget.ply").means, splats.means[expected_indices], atol=1e-4)
    assert cloud.snapsplat.sparsity > DEFAULT_SPARSITY
    cloud.snapsplat.sparsity = 2 * DEFAULT_SPARSITY
    assert cloud.snapsplat.budget == 0 and len(export_splats(tmp_path / "half.ply")) == (len(splats) + 1) // 2
    cloud.snapsplat.sparsity = DEFAULT_SPARSITY
    assert len(export_splats(tmp_path / "whole.ply")) == len(splats)
    assert is_up_to_date(cloud) and not edit_tracking.is_edited(cloud) and not status.messages


@pytest.mark.parametrize(("name", "value"), [("subpixel", "1"), ("quality", "high"), ("sh_degree", 2)])
def test_a_setting_continues_the_optimization(cloud, draft_requests, name, value):
    setattr(cloud.snapsplat, name, value)
    assert is_optimized(cloud) and is_up_to_date(cloud) and not draft_requests


def test_a_new_engine_continues_from_the_transformed_points_of_a_reopened_file(cloud, draft_requests, tmp_path):
    cloud.location, cloud.rotation_euler = (1, 2, 3), (0.5, 0, 1)
    bpy.ops.snapsplat.apply_transform()
    expected_center = np.median(get_world_positions(cloud), axis=0)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    jobs.stop_engine()
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "shot.blend"))
    cloud = bpy.context.view_layer.objects.active
    cloud.snapsplat.subpixel = "4"
    assert is_optimized(cloud) and is_up_to_date(cloud) and not draft_requests
    assert np.median(get_world_positions(cloud), axis=0) == pytest.approx(expected_center, abs=0.2)


def disable_view(settings):
    settings.views[0].use = False


def select_draft_quality(settings):
    settings.quality, settings.use_refine = "draft", False


@pytest.mark.parametrize("change_settings", [disable_view, select_draft_quality])
def test_settings_that_need_a_draft_keep_the_cloud_until_start_over(cloud, change_settings):
    change_settings(cloud.snapsplat)
    assert is_optimized(cloud) and "keeps its optimized splats" in status.messages[-1][0]
    bpy.ops.snapsplat.overwrite_edits()
    assert is_up_to_date(cloud) and not is_optimized(cloud)


def test_previews_stop_undo_and_continue(tmp_path):
    import_cameras(get_dense_capture())
    bpy.ops.ed.undo_push()
    with nonblocking_jobs():
        name = start_reconstruction(ENDLESS_STEP_COUNT).name
        cloud = bpy.data.objects[name]
        wait_for_jobs(until=lambda: is_draft(cloud))
        bpy.ops.ed.undo_push()  # as after an unrelated edit: this step holds the draft
        wait_for_jobs(until=lambda: is_optimized(cloud))
        (job,) = jobs.get_visible_jobs()
        assert is_unfinished(cloud) and job.remaining_seconds > 0 and job.psnr > 15

        bpy.ops.snapsplat.cancel()
        wait_for_jobs()
        fingerprint, completion = point_cloud.compute_fingerprint(cloud), cloud.data.snapsplat.completion
        assert 0 < completion < 1 and point_cloud.read_cloud(cloud).sh_degree == 3
        assert cloud.data.snapsplat.input_psnr > 20
        export_splats(tmp_path / "stopped.ply")
        assert "unfinished optimization" in status.messages[-1][0]

        for step in ("undo", "undo", "redo"):  # to the draft, to no object, and to the draft
            getattr(bpy.ops.ed, step)()
            wait_for_jobs()
            assert (
                name not in bpy.data.objects or point_cloud.compute_fingerprint(bpy.data.objects[name]) == fingerprint
            )
        controller.run_scheduled_refinements()
        assert not jobs.has_pending_work()

        cloud = bpy.data.objects[name]
        bpy.ops.snapsplat.refine()
        wait_for_jobs(until=lambda: cloud.data.snapsplat.completion != completion)
        assert cloud.data.snapsplat.completion > completion
        assert point_cloud.read_cloud(cloud).sh_degree == 3  # a preview does not discard the stored coefficients


def test_the_command_thins_as_the_cloud_does_and_add_shot_carries_the_quality(cloud, tmp_path):
    import tomllib

    cloud.snapsplat.quality, cloud.snapsplat.budget = "high", 500
    assert command.run_command(["reconstruct", "--object", cloud.name, "-o", str(tmp_path / "out.ply")]) == 0
    assert 0 < len(read_splats(tmp_path / "out.ply")) <= 500
    bpy.ops.snapsplat.add_shot(filepath=str(tmp_path / "shots.toml"))
    (shot,) = tomllib.loads((tmp_path / "shots.toml").read_text())["shot"]
    assert (shot["quality"], shot["max_splats"]) == ("high", 500) and "sh_degree" not in shot
