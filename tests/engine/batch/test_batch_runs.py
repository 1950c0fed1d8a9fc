"""Batch runs in local processes and on a loopback dask cluster, with injected faults."""

import base64
import io
import json
import os
import shutil
import signal
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image
from plyfile import PlyData

from commands import (
    IMAGE_SIZE,
    TIMEOUT_SECONDS,
    create_fault_environment,
    has_exited,
    read_directory_contents,
    read_report_values,
    run_cli,
    start_cli,
    wait_until,
    write_batch,
    write_captures,
)
from snapsplat.batch import cache
from snapsplat.batch.execution import get_cached_result, run_task
from snapsplat.batch.report import write_report
from snapsplat.batch.results import TaskResult, TaskStats
from snapsplat.batch.tasks import plan_tasks
from snapsplat.cli.entry_point import run_command
from snapsplat.interface.batch_file import read_shots
from snapsplat.pipeline import api

resource = pytest.importorskip("resource", reason="the faults need POSIX signals and limits")

SHOT_NAMES = ["a", "b", "c"]
FILE_SIZE_LIMIT_BYTES = 50_000  # enough for a report, but not for a splat file


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    """The directory of a local run without injected errors."""
    batch_path = write_batch(tmp_path_factory.mktemp("finished"), SHOT_NAMES)
    result = run_cli("batch", batch_path)
    assert result.returncode == 0, result.stderr
    return batch_path.parent


@pytest.fixture
def copied_batch(reference_directory, tmp_path):
    return shutil.copytree(reference_directory, tmp_path / "copy") / "shots.toml"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import dask
    from distributed import LocalCluster

    fault_directory = tmp_path_factory.mktemp("faults")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in create_fault_environment(fault_directory).items():
            patch.setenv(name, value)
        with (
            # LocalCluster would retire a worker that crashes again soon after its first crash.
            dask.config.set(
                {"distributed.scheduler.allowed-failures": 1, "distributed.deploy.lost-worker-timeout": "1h"}
            ),
            LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **loopback) as local_cluster,
            local_cluster.get_client() as client,
        ):
            yield SimpleNamespace(
                options=["--scheduler", local_cluster.scheduler_address], fault_directory=fault_directory, client=client
            )


@pytest.fixture(params=["local", "cluster"])
def executor(request, tmp_path):
    if request.param == "cluster":
        return request.getfixturevalue("cluster")
    return SimpleNamespace(options=["--workers", "2", "--retries", "1"], fault_directory=tmp_path, client=None)


def test_outputs_equal_a_single_reconstruction(reference_directory, tmp_path):
    api.reconstruct(reference_directory / "in/b", tmp_path / "b.ply", refine=1, subpixel=1)
    assert (reference_directory / "out/b.ply").read_bytes() == (tmp_path / "b.ply").read_bytes()
    batch_path = reference_directory / "shots.toml"
    assert read_report_values(batch_path, "splats")["b"] == PlyData.read(tmp_path / "b.ply")["vertex"].count
    assert read_report_values(batch_path, "sizes")["b"] == [(tmp_path / "b.ply").stat().st_size]


def test_invalid_shots_and_worker_crashes_do_not_stop_other_tasks(executor, reference_directory, tmp_path):
    batch_path = write_batch(
        tmp_path, [*SHOT_NAMES, "corrupt", "crashing"], '[[shot]]\ninput = "x"\noutput = "shots.toml/x.ply"'
    )
    write_captures(tmp_path, ["x"])
    os.truncate(tmp_path / "in/corrupt/images/01.png", 2000)
    (executor.fault_directory / "b.ply.die-once").touch()
    (executor.fault_directory / "crashing.ply.die").touch()
    result = run_cli("batch", batch_path, *executor.options, fault_directory=executor.fault_directory)
    assert not (executor.fault_directory / "b.ply.die-once").exists()
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(reference_directory / "out")
    errors = read_report_values(batch_path, "error")
    assert "01.png" in errors["corrupt"] and "worker died" in errors["crashing"] and "x.ply" in errors["x"]
    assert result.returncode == 1
    assert "3 done, 3 failed" in result.stdout


def test_killed_batch_resumes(executor, reference_directory, tmp_path):
    batch_path = write_batch(tmp_path, SHOT_NAMES)
    hang_marker, hung_marker = executor.fault_directory / "c.ply.hang", executor.fault_directory / "c.ply.hung"
    hang_marker.touch()
    with start_cli("batch", batch_path, *executor.options, fault_directory=executor.fault_directory) as process:
        assert [process.stdout.readline()[:5] for _ in range(2)] == ["[1/3]", "[2/3]"]
        wait_until(hung_marker.exists)
        workers = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: all(map(has_exited, workers)))
    assert sorted(path.name for path in (tmp_path / "out").glob("*.ply")) == ["a.ply", "b.ply"]
    hang_marker.unlink()  # a cluster worker now finishes the orphaned task, concurrently with the rerun
    assert run_cli("batch", batch_path, *executor.options).returncode == 0
    assert [read_report_values(batch_path)[name] for name in "ab"] == ["skipped", "skipped"]
    wait_until(lambda: not any((tmp_path / "out").glob(".partial*")))
    assert read_directory_contents(tmp_path / "out") == read_directory_contents(reference_directory / "out")


def test_full_disk_preserves_existing_outputs(executor, reference_directory, copied_batch):
    def limit_file_size(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    options = ["--force", "--shot", "b", "--report", copied_batch.with_suffix(".report.json")]
    if executor.client:
        executor.client.wait_for_workers(2, timeout=60)
        executor.client.run(limit_file_size, FILE_SIZE_LIMIT_BYTES)
    try:
        result = run_cli(
            "batch",
            copied_batch,
            *options,
            *executor.options,
            preexec_fn=lambda: limit_file_size(FILE_SIZE_LIMIT_BYTES),
        )
    finally:
        if executor.client:
            executor.client.run(limit_file_size, resource.getrlimit(resource.RLIMIT_FSIZE)[0])
    assert result.returncode == 1
    assert "disk is full" in read_report_values(copied_batch, "error")["b"]
    assert read_directory_contents(copied_batch.parent / "out") == read_directory_contents(reference_directory / "out")


def test_invalid_scheduler_address_is_reported(copied_batch, capsys):
    assert run_command(["batch", str(copied_batch), "--force", "--scheduler", "nonsense://127.0.0.1:x"]) == 2
    assert "tcp://host:8786" in capsys.readouterr().err


def test_worker_rejects_another_engine_version(copied_batch):
    assert "install the same" in run_task(plan_tasks(copied_batch, read_shots(copied_batch))[0], "0.0.0").error


def test_sigterm_stops_the_workers_and_writes_the_report(reference_directory, copied_batch, tmp_path):
    (copied_batch.parent / "out/c.ply").unlink()
    (tmp_path / "c.ply.hang").touch()
    with start_cli("batch", copied_batch, fault_directory=tmp_path) as process:
        wait_until((tmp_path / "c.ply.hung").exists)
        workers = psutil.Process(process.pid).children()
        process.terminate()
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == -signal.SIGTERM
    assert "Traceback" not in stderr
    wait_until(lambda: all(map(has_exited, workers)))
    assert read_report_values(copied_batch) == {"a": "skipped", "b": "skipped", "c": "stopped"}
    assert sorted(read_directory_contents(copied_batch.parent / "out")) == ["a.ply", "b.ply"]


def test_concurrent_frame_chunks_equal_one_run(reference_directory, tmp_path):
    batch_path = write_batch(tmp_path, [])
    write_captures(tmp_path / "in/sequence", ["f1", "f2", "f3"])
    batch_path.write_text(batch_path.read_text() + 'output = ["out/##.ply", "web/##.splat"]')
    with start_cli("batch", batch_path, "--shot", "sequence", "--frames", "1-2") as first_chunk:
        assert (
            run_cli("batch", batch_path, "--shot", "sequence", "--frames", "3-4").returncode
            == first_chunk.wait(TIMEOUT_SECONDS)
            == 0
        )
    expected = read_directory_contents(reference_directory / "out")
    assert read_directory_contents(tmp_path / "out") == {
        f"0{frame}.ply": expected[f"{name}.ply"] for frame, name in enumerate(SHOT_NAMES, 1)
    }
    assert len(read_directory_contents(tmp_path / "web")) == 3
    assert len(list(tmp_path.glob("shots.reports/*.json"))) == 2
    assert "3 up to date" in run_cli("batch", batch_path).stdout


def test_report_uses_the_documented_keys(reference_directory):
    shot = json.loads((reference_directory / "shots.report.json").read_text())["shots"][0]
    task_keys = {"name", "frame", "input", "outputs", "settings", "filters", "max_faces", "status", "error", "warnings"}
    stats_keys = {"splats", "sizes", "seconds", "views", "agreement", "left_out", "notes", "device", "host"}
    score_keys = {"input_psnr", "holdout_psnr", "holdout_ssim"}
    assert shot.keys() == task_keys | stats_keys | score_keys | {"device_name", "backends"}


def flip_bit(path):
    """Modify the file, but preserve its size and mtime."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def move_camera(path):
    document = json.loads(path.read_text())
    document["frames"][0]["transform_matrix"][0][3] += 0.001
    path.write_text(json.dumps(document))


def create_appender(text):
    return lambda path: path.write_text(path.read_text() + text)


@pytest.mark.parametrize(
    ("file", "modify", "expected_stale_names"),
    [
        ("in/a/images/00.png", os.utime, ""),
        ("shots.toml", create_appender("# a comment"), ""),
        ("in/a/images/00.png", flip_bit, "a"),
        ("in/a/images/00.png", os.unlink, "a"),
        ("in/b/transforms.json", move_camera, "b"),
        ("out/c.ply", flip_bit, "c"),
        ("out/c.ply", os.unlink, "c"),
        ("out/.snapsplat", shutil.rmtree, "abc"),
        ("shots.toml", create_appender("sparsity = 0.123"), "abc"),
        ("shots.toml", create_appender("views = [0, 1]"), "abc"),
        ("shots.toml", create_appender('axes = "z-up"'), "abc"),
        ("shots.toml", create_appender('output = ["out/{name}.ply", "out/{name}.spz"]'), "abc"),
    ],
)
def test_only_tasks_with_modified_dependencies_are_stale(copied_batch, file, modify, expected_stale_names):
    def get_stale_names():
        return "".join(
            task.name for task in plan_tasks(copied_batch, read_shots(copied_batch)) if not get_cached_result(task)
        )

    assert get_stale_names() == ""
    modify(copied_batch.parent / file)
    assert get_stale_names() == expected_stale_names


def test_fingerprint_depends_on_the_weights_content(copied_batch):
    copied_batch.write_text(copied_batch.read_text() + 'weights = "custom.safetensors"')
    task, fingerprints = plan_tasks(copied_batch, read_shots(copied_batch))[0], set()
    for content in ("first", "second", "first"):
        copied_batch.with_name("custom.safetensors").write_text(content)
        fingerprints.add(cache.CacheRecord(task).compute_fingerprint([], []))
    assert len(fingerprints) == 2


def test_another_engine_version_invalidates_the_cache(copied_batch, monkeypatch):
    monkeypatch.setattr(cache, "__version__", "99.0")
    assert not any(map(get_cached_result, plan_tasks(copied_batch, read_shots(copied_batch))))


class HtmlPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_html_report_of_a_rerun_contains_the_cached_previews(copied_batch):
    assert run_command(["batch", str(copied_batch)]) == 0
    assert set(read_report_values(copied_batch).values()) == {"skipped"}
    sources = [
        attributes["src"]
        for _, attributes in HtmlPage(copied_batch.with_suffix(".report.html")).tags
        if "src" in attributes
    ]
    for name, source in zip(SHOT_NAMES, sources, strict=True):
        preview = Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/jpeg;base64,"))))
        assert preview.size == (3 * IMAGE_SIZE[0], IMAGE_SIZE[1])
        input_image = np.asarray(Image.open(copied_batch.parent / f"in/{name}/images/00.png"), float)
        input_error, render_error, novel_error = (
            np.abs(panel - input_image).mean() for panel in np.hsplit(np.asarray(preview), 3)
        )
        assert input_error < 15 and render_error < 20 and novel_error > render_error


def test_html_report_lists_failures_first_and_escapes_names(copied_batch):
    name = '"><script>alert(1)</script> 噴水 {{ 7 * 7 }}'
    copied_batch.write_text(
        copied_batch.read_text() + f"name = '{name}'\noutput = 'out/{{input}}.ply'", encoding="utf-8"
    )
    good_task, warned_task, failed_task = plan_tasks(copied_batch, read_shots(copied_batch))
    results = {
        good_task: TaskResult("done", TaskStats(1234, [2_000_000], 1.5, 3, 0.8, {}, [name], "cpu", "node")),
        warned_task: TaskResult("done", TaskStats(1234, [2_000_000], 1.5, 3, 0.1, {}, [], "cpu", "node")),
        failed_task: TaskResult("failed", error=name),
    }
    write_report(copied_batch, results, 3.0, copied_batch.with_name("r.json"), copied_batch.with_name("r.html"))
    page = HtmlPage(copied_batch.with_name("r.html"))
    assert [attributes["class"] for tag, attributes in page.tags if tag == "article"] == ["failed", "warned", "done"]
    assert "script" not in dict(page.tags)
    assert [attributes["alt"][-len(name) - 2 :] for tag, attributes in page.tags if tag == "img"] == [
        f"{name}_b",
        f"{name}_a",
    ]
    assert page.text.count("agree poorly (10%)") == 1
    assert "1,234 splats · 2.0 MB · 1.5 s" in page.text
