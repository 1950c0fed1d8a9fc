"""What happens to a shot after its reconstruction: cleanup, the proxy mesh, and a result that is reported as failed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

import surface_splats as scene
import synthetic
from snapsplat import Camera, __version__, read_splats
from snapsplat.batch import execution, local, preview
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.tasks import plan_tasks
from snapsplat.cli import reconstruct
from snapsplat.cli.entry_point import run_command
from snapsplat.interface.batch_file import read_shots
from snapsplat.pipeline.job import FrameResult

SPLATS, LABELS = scene.create_surface_splats(floater_count=20)
SHOT = '[[shot]]\ninput = "in"\noutput = "out.ply"\n'


@pytest.fixture(autouse=True)
def input_psnrs(tmp_path, monkeypatch):
    """Run shots in this process, with SPLATS as their result. Each takes its input PSNR from the returned list."""
    monkeypatch.chdir(tmp_path)
    cameras = [Camera(16, 16, 16, 16, 8, 8, pose) for pose in scene.create_orbit_poses(6)]
    synthetic.write_views(tmp_path / "in", cameras, [np.zeros((16, 16, 3), np.uint8)] * len(cameras))
    reconstruction = SimpleNamespace(images=[], view_count=len(cameras), agreement=1, left_out={}, device="cpu")
    values = [30.0]

    def reconstruct_frame(*_):
        return FrameResult(reconstruction, replace(SPLATS, input_psnr=values.pop(0)))

    def run_tasks(tasks, *_):
        return ((task, execution.run_task(task, __version__)) for task in tasks)

    for module in (execution, reconstruct):
        monkeypatch.setattr(module, "reconstruct_frame", reconstruct_frame)
    monkeypatch.setattr(preview, "render_preview_jpeg", lambda *_: "")
    monkeypatch.setattr(local, "run_on_local_workers", run_tasks)
    return values


def run_batch(directory, text):
    """Return the exit status and the first shot of the report."""
    (directory / "shots.toml").write_text(text)
    exit_status = run_command(["batch", "shots.toml"])
    return exit_status, json.loads((directory / "shots.report.json").read_text())["shots"][0]


def test_the_subject_is_isolated_in_the_splat_file_and_in_the_mesh(tmp_path):
    text = f'{SHOT}remove_floaters = true\nisolate_subject = true\nmesh = "mesh.glb"\nmax_faces = 1000'
    exit_status, shot = run_batch(tmp_path, text)
    means, mesh = read_splats("out.ply").means, trimesh.load_mesh("mesh.glb")
    assert (exit_status, shot["splats"], shot["filters"]["isolate_subject"]) == (0, len(means), True)
    assert len(means) > 0.9 * (LABELS == scene.BALL).sum() and 800 < len(mesh.faces) <= 1000
    np.testing.assert_allclose(np.linalg.norm(means - scene.BALL_CENTER, axis=1), scene.BALL_RADIUS, atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices - (0, 0.5, 0), axis=1), scene.BALL_RADIUS, atol=0.03)
    assert run_batch(tmp_path, text)[1]["status"] == "skipped"
    (tmp_path / "mesh.glb").unlink()
    (task,) = plan_tasks(tmp_path / "shots.toml", read_shots(tmp_path / "shots.toml"))
    assert execution.get_cached_result(task) is None


def test_crop_corners_are_in_the_frame_of_the_capture_whatever_the_axes(tmp_path):
    _, shot = run_batch(tmp_path, f'{SHOT}axes = "y-up"\ncrop = [-3, -3, -1e-5, 3, 3, 1e-5]')
    assert shot["splats"] == (SPLATS.means[:, 2] == 0).sum()


def test_filters_that_remove_everything_fail_and_keep_the_earlier_output(tmp_path):
    (tmp_path / "out.ply").write_text("earlier")
    exit_status, shot = run_batch(tmp_path, f"{SHOT}max_size = 1e-9")
    assert exit_status == 2 and "remove all" in shot["error"] and (tmp_path / "out.ply").read_text() == "earlier"


def test_each_key_changes_the_fingerprint_unless_it_has_its_default(tmp_path):
    def compute_fingerprint(keys):
        (tmp_path / "shots.toml").write_text(SHOT + keys)
        (task,) = plan_tasks(tmp_path / "shots.toml", read_shots(tmp_path / "shots.toml"))
        return CacheRecord(task).compute_fingerprint((), [])

    variants = ["", "remove_floaters = true", "isolate_subject = true", "isolate_subject = true\nkeep_ground = true"]
    variants += ["crop = true", "crop = [0, 0, 0, 1, 1, 1]", "crop = [0, 0, 0, 1, 1, 2]", "max_size = 1"]
    variants += ['mesh = "a.glb"', 'mesh = "a.glb"\nmax_faces = 500']
    assert len(set(map(compute_fingerprint, variants))) == len(variants)
    assert compute_fingerprint("remove_floaters = false\ncrop = false\nmesh = false") == compute_fingerprint("")


def test_a_shot_with_a_low_input_psnr_is_written_and_stays_failed_without_being_computed_again(tmp_path, input_psnrs):
    input_psnrs[:] = [14.9]
    for _ in range(2):
        exit_status, shot = run_batch(tmp_path, SHOT)
        assert (exit_status, shot["status"], shot["input_psnr"]) == (3, "failed", 14.9) and "14.9 dB" in shot["error"]
        assert len(read_splats("out.ply")) == len(SPLATS)
    assert '<article class="failed">' in (tmp_path / "shots.report.html").read_text("utf-8")
    assert run_batch(tmp_path, f'{SHOT}[[shot]]\ninput = "missing"\noutput = "other.ply"')[0] == 2


@pytest.mark.parametrize(("input_psnr", "expected_status"), [(14.9, 3), (15.0, 0)])
def test_reconstruct_writes_its_output_and_exits_with_3_for_a_low_input_psnr(input_psnrs, input_psnr, expected_status):
    input_psnrs[:] = [input_psnr]
    assert run_command(["reconstruct", "in", "-o", "out.ply"]) == expected_status
    assert len(read_splats("out.ply")) == len(SPLATS)
