"""A rerun or a second batch never loses a file, and never keeps a stale one."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from snapsplat import __version__
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.execution import run_task
from snapsplat.batch.locking import clean_up_crashed_task, lock_task
from snapsplat.batch.publishing import publish_outputs
from snapsplat.batch.results import TaskStats
from snapsplat.batch.staging import stage_outputs
from snapsplat.batch.tasks import plan_tasks
from snapsplat.capture.loader import find_unposed_files
from snapsplat.interface.batch_file import read_shots


def create_task(directory, batch_name="shots.toml", output="'out/a.ply'"):
    (directory / "photos").mkdir(exist_ok=True)
    for name in ("a.jpg", "b.jpg"):
        (directory / "photos" / name).write_text(name)
    (directory / batch_name).write_text(f"[[shot]]\ninput = 'photos'\noutput = {output}")
    return plan_tasks(directory / batch_name, read_shots(directory / batch_name))[0]


def compute_fingerprint(task):
    return CacheRecord(task).compute_fingerprint((), find_unposed_files(task.input))


def publish_text(task, text):
    """Finish `task` with `text` in place of a reconstruction, and return its warnings."""
    record = CacheRecord(task)
    published = publish_outputs(task, record, lambda paths: [path.write_text(text) for path in paths])
    stats = TaskStats(1, published.sizes, 1, 2, 1, {}, [], "cpu", "node", backups=published.backups)
    record.save(compute_fingerprint(task), published.digests, stats, "")
    return stats.warnings


def read_backups(directory):
    return [path.read_text() for path in sorted(directory.glob("out/backups/*/a.ply"))]


def test_only_edited_and_unknown_files_are_backed_up(tmp_path):
    task = create_task(tmp_path)
    (output := task.outputs[0]).parent.mkdir()
    output.write_text("unknown")
    publish_text(task, "first")
    assert publish_text(task, "second") == []
    output.write_text("edited")
    (warning,) = publish_text(task, "third")
    assert str(tmp_path / "out/backups/2/a.ply") in warning
    assert output.read_text() == "third" and read_backups(tmp_path) == ["unknown", "edited"]


def test_output_of_another_batch_file_is_backed_up_once(tmp_path):
    tasks = {name: create_task(tmp_path, f"{name}.toml") for name in ("final", "preview")}
    for name in [*tasks] * 3:
        publish_text(tasks[name], name)
    assert read_backups(tmp_path) == ["final", "preview"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_output_and_its_backup_keep_the_mode(tmp_path):
    publish_text(task := create_task(tmp_path), "first")
    task.outputs[0].write_text("edited")
    task.outputs[0].chmod(0o600)
    publish_text(task, "second")
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("a.ply")] == [0o600, 0o600]


@pytest.mark.parametrize("mask_name", ["masks/a.png", "a_mask.png"])
def test_fingerprint_of_unposed_images_depends_on_their_masks(tmp_path, mask_name):
    task = create_task(tmp_path)
    fingerprints = [compute_fingerprint(task)]
    (mask := task.input / mask_name).parent.mkdir(exist_ok=True)
    for content in ("first", "second"):
        mask.write_text(content)
        fingerprints.append(compute_fingerprint(task))
    mask.unlink()
    assert len(set(fingerprints)) == 3 and compute_fingerprint(task) == fingerprints[0]


def test_second_batch_waits_for_the_first_and_reuses_its_result(tmp_path):
    task = create_task(tmp_path)
    with ThreadPoolExecutor() as pool:
        with lock_task(task):
            second_run = pool.submit(run_task, task, __version__)
            assert not wait([second_run], timeout=1).done
            publish_text(task, "first")
        assert second_run.result().status == "skipped"


def test_cleanup_keeps_the_partial_outputs_of_a_running_task(tmp_path):
    task = create_task(tmp_path, output="['one/a.ply', 'web/a.spz']")
    other_task = create_task(tmp_path, "other.toml", "['two/a.ply', 'web/a.spz']")
    with lock_task(task), stage_outputs(task.outputs) as temp_paths:
        for path in temp_paths:
            path.write_text("new")
        clean_up_crashed_task(task)
        clean_up_crashed_task(other_task)
    assert [path.read_text() for path in task.outputs] == ["new", "new"]
