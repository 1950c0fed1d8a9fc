"""A batch file and its cache records, both of format 1, in a copied project."""

import json
import shutil
from pathlib import Path

import pytest

from snapsplat import read_splats
from snapsplat.batch import cache
from snapsplat.batch.execution import get_cached_result
from snapsplat.batch.tasks import plan_tasks
from snapsplat.cli.entry_point import run_command
from snapsplat.interface.batch_file import read_shots

PROJECT_DIRECTORY = Path(__file__).parents[1] / "data" / "project"


@pytest.fixture
def batch_path(tmp_path, monkeypatch):
    """The copied batch file. A record is valid only for the engine version that wrote it, so that is pinned."""
    monkeypatch.setattr(cache, "__version__", "0.1.0")
    return shutil.copytree(PROJECT_DIRECTORY, tmp_path / "project") / "shots.toml"


def find_outdated_tasks(batch_path):
    tasks = plan_tasks(batch_path, read_shots(batch_path))
    return [(task.name, task.frame) for task in tasks if get_cached_result(task) is None]


def test_batch_file_keeps_its_settings(batch_path):
    ball, walk = (shot.settings for shot in read_shots(batch_path))
    assert (ball.subpixel, ball.sparsity, ball.refine, ball.resolution, ball.sh_degree) == (1, 0.25, 2, 64, 1)
    assert (walk.max_splats, walk.refine, walk.weights) == (400, 0, "none")


def test_rerun_skips_every_task_and_reports_the_recorded_stats(batch_path):
    assert run_command(["batch", str(batch_path)]) == 0
    shots = json.loads(batch_path.with_suffix(".report.json").read_text())["shots"]
    assert [(shot["name"], shot["frame"], shot["status"], shot["splats"], shot["views"]) for shot in shots] == [
        ("ball", None, "skipped", 1558, 3),
        ("walk", 1, "skipped", 400, 2),
        ("walk", 2, "skipped", 400, 2),
    ]
    assert (shots[0]["sizes"], shots[0]["seconds"], shots[0]["host"]) == ([34623, 49856], 1.866, "render-01")
    for shot in shots:
        for output in map(Path, shot["outputs"]):
            assert output.read_bytes() == (PROJECT_DIRECTORY / "out" / output.name).read_bytes()
            assert len(read_splats(output)) == shot["splats"]


def test_records_of_an_earlier_engine_version_open_but_are_outdated(batch_path, monkeypatch):
    monkeypatch.undo()
    records = [cache.CacheRecord(task) for task in plan_tasks(batch_path, read_shots(batch_path))]
    assert all(record.exists and record.preview_jpeg for record in records)
    assert find_outdated_tasks(batch_path) == [("ball", None), ("walk", 1), ("walk", 2)]


def test_html_report_shows_the_recorded_previews(batch_path):
    assert run_command(["batch", str(batch_path)]) == 0
    previews = [json.loads(path.read_text())["picture"] for path in PROJECT_DIRECTORY.glob("out/.snapsplat/*.json")]
    html = batch_path.with_suffix(".report.html").read_text(encoding="utf-8")
    assert len(previews) == 3 and all(preview in html for preview in previews)


@pytest.mark.parametrize(
    ("changed_file", "expected"),
    [
        ("capture/images/01.png", [("ball", None)]),
        ("capture/mask.png", [("ball", None)]),
        ("out/ball.splat", [("ball", None)]),
        ("sequence/0002/images/00.png", [("walk", 2)]),
        ("sequence/0001/images/00.png", [("walk", 1), ("walk", 2)]),  # frame 1 is the keyframe of frame 2
    ],
)
def test_changed_file_invalidates_only_its_dependent_tasks(batch_path, changed_file, expected):
    with (batch_path.parent / changed_file).open("ab") as file:
        file.write(b"\0")
    assert find_outdated_tasks(batch_path) == expected
