"""Planning and validation of batch_path tasks, without computing them."""

import pytest

import synthetic
from commands import write_batch, write_captures
from snapsplat.batch.local import choose_cpu_worker_count, create_worker_environments
from snapsplat.batch.tasks import plan_tasks, select_tasks
from snapsplat.cli.entry_point import run_command
from snapsplat.core.errors import InputError
from snapsplat.core.settings import Settings
from snapsplat.interface.batch_file import read_shots

MINIMAL_BATCH = '[[shot]]\nname = "fountain"\ninput = "captures/fountain"\noutput = "out/fountain.ply"\n'


@pytest.fixture
def batch_path(tmp_path):
    (tmp_path / "job [v2] ##").mkdir()
    return tmp_path / "job [v2] ##" / "shots.toml"


def write_and_plan(batch_path, text):
    batch_path.write_bytes(text.encode())
    return plan_tasks(batch_path, read_shots(batch_path))


def create_directories(batch_path, *names):
    for name in names:
        (batch_path.parent / name).mkdir(parents=True)


def get_outputs_by_label(batch_path, tasks):
    return {task.label: [path.relative_to(batch_path.parent).as_posix() for path in task.outputs] for task in tasks}


@pytest.mark.parametrize(
    "text",
    [MINIMAL_BATCH, "\ufeff" + MINIMAL_BATCH.replace("\n", "\r\n"), MINIMAL_BATCH.replace('"', "'").replace("/", "\\")],
    ids=["plain", "notepad", "backslashes"],
)
def test_minimal_batch_file_gives_one_task(batch_path, text):
    (task,) = write_and_plan(batch_path, text)
    assert (task.input, task.shot.settings) == (batch_path.parent / "captures/fountain", Settings())
    assert get_outputs_by_label(batch_path, [task]) == {"fountain": ["out/fountain.ply"]}


def test_shot_overrides_the_defaults(batch_path):
    (task,) = write_and_plan(
        batch_path, f'[defaults]\nrefine = 3\nsubpixel = 4\naxes = "y-up"\n{MINIMAL_BATCH}subpixel = 1\nviews = "1-2"'
    )
    assert (task.shot.settings, task.shot.axes, task.shot.views) == (Settings(refine=3, subpixel=1), "y-up", (1, 2))


def test_tilde_is_expanded_in_every_path(batch_path, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (task,) = write_and_plan(batch_path, '[[shot]]\ninput = "~/a"\noutput = "~/a.ply"\nweights = "~/w"\nprior = "~/p"')
    paths = task.input, *task.outputs, task.shot.settings.weights, task.shot.settings.prior
    assert list(map(str, paths)) == [str(tmp_path / name) for name in ("a", "a.ply", "w", "p")]


def test_glob_gives_one_task_per_match(batch_path):
    create_directories(
        batch_path, "props/chair", "props/lamp.v2", "props/.cache", "sets/a/colmap", "sets/b/colmap", "sequence [old]"
    )
    (batch_path.parent / "props/chair.ply").touch()
    text = """
        [defaults]
        output = "out/{name}.ply"
        [[shot]]
        name = "prop"
        input = "props/*"
        output = ["{name}.ply", "web/{input}.spz"]
        [[shot]]
        input = "sets/*/colmap"
        [[shot]]
        input = "sequence [old]"
    """
    tasks = write_and_plan(batch_path, text)
    assert get_outputs_by_label(batch_path, tasks) == {
        "prop_chair": ["prop_chair.ply", "web/chair.spz"],
        "prop_lamp.v2": ["prop_lamp.v2.ply", "web/lamp.v2.spz"],
        "a": ["out/a.ply"],
        "b": ["out/b.ply"],
        "sequence [old]": ["out/sequence [old].ply"],
    }
    assert [task.name for task in select_tasks(batch_path, tasks, ["prop", "b"], None)] == [
        "prop_chair",
        "prop_lamp.v2",
        "b",
    ]
    with pytest.raises(InputError, match="did you mean 'prop_chair'"):
        select_tasks(batch_path, tasks, ["prop_chiar"], None)


def test_decomposed_directory_name_matches_its_composed_form(batch_path):
    create_directories(batch_path, "in/cafe\u0301", "in/hall")
    tasks = write_and_plan(batch_path, '[[shot]]\ninput = "in/*"\noutput = "{name}.ply"')
    assert select_tasks(batch_path, tasks, ["caf\xe9"], None) == tasks[:1]


def test_frame_chunks_contain_every_task_once(batch_path):
    create_directories(batch_path, *(f"sequence/f{frame}" for frame in range(8, 14)))
    tasks = write_and_plan(
        batch_path,
        f'{MINIMAL_BATCH}[[shot]]\nname = "#1"\ninput = "sequence"\nframes = "9-12"\noutput = "{{name}}/###.ply"',
    )
    chunks = [select_tasks(batch_path, tasks, [], range(start, start + 3)) for start in (7, 10)]
    assert chunks[0] + chunks[1] == tasks
    assert get_outputs_by_label(batch_path, chunks[0]) == {
        "fountain": ["out/fountain.ply"],
        "#1, frame 9": ["#1/009.ply"],
    }
    with pytest.raises(InputError, match="none of the selected shots"):
        select_tasks(batch_path, tasks, ["fountain"], range(1))


def test_missing_requested_frame_fails_its_shot(batch_path):
    create_directories(batch_path, "sequence/1", "sequence/3")
    (task,) = write_and_plan(batch_path, '[[shot]]\ninput = "sequence"\nframes = "1-3"\noutput = "##.ply"')
    assert "only 1,3" in task.error


@pytest.mark.parametrize(
    ("second_shot", "expected_text"),
    [
        (MINIMAL_BATCH.replace("out/", "other/"), "two shots are named"),
        ('[[shot]]\ninput = "b"\noutput = "x/../OUT/fountain.ply"', "fountain and b would both write"),
    ],
    ids=["name", "output"],
)
def test_conflicting_shots_are_rejected(batch_path, second_shot, expected_text):
    with pytest.raises(InputError, match=rf"shots\.toml: .*{expected_text}"):
        write_and_plan(batch_path, MINIMAL_BATCH + second_shot)


def test_check_reports_every_invalid_shot_and_writes_nothing(tmp_path, capsys):
    extra_text = '[[shot]]\nname = "none"\ninput = "no/*"\n[[shot]]\ninput = "unwritable"\noutput = "shots.toml/a.ply"'
    batch_path = write_batch(tmp_path, ["valid", "missing", "corrupt"], extra_text)
    write_captures(tmp_path, ["unwritable"])
    (tmp_path / "in/missing/images/01.png").unlink()
    (tmp_path / "in/corrupt/images/01.png").write_text("corrupt")
    original_paths = set(tmp_path.rglob("*"))
    assert run_command(["batch", str(batch_path), "--check"]) == 2
    captured = capsys.readouterr()
    assert [line.split(": ")[1] for line in captured.err.splitlines()] == ["corrupt", "missing", "none", "unwritable"]
    assert "1 of 5 ready" in captured.out
    assert run_command(["batch", str(batch_path), "--check", "--shot", "valid"]) == 0
    assert set(tmp_path.rglob("*")) == original_paths


@pytest.mark.parametrize(
    ("visible_devices", "expected"), [(None, ["0", "1", "0"]), ("5, GPU-a1", ["5", "GPU-a1", "5"])]
)
def test_visible_gpus_are_assigned_round_robin(visible_devices, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert [
        environment["CUDA_VISIBLE_DEVICES"] for environment in create_worker_environments(3, gpu_count=2)
    ] == expected


def test_default_frames_apply_only_to_videos_and_sequences(batch_path):
    create_directories(batch_path, "in/still", "sequence/1", "sequence/2", "sequence/3")
    (batch_path.parent / "in/clip.MP4").touch()
    text = '[defaults]\nframes = "2-3"\n[[shot]]\ninput = "in/*"\noutput = "{name}.ply"\n'
    tasks = write_and_plan(batch_path, text + '[[shot]]\ninput = "sequence"\noutput = "#.ply"')
    expected = {"clip": range(2, 4), "still": None, "sequence, frame 2": None, "sequence, frame 3": None}
    assert {task.label: task.video_frames for task in tasks} == expected


def test_several_cpu_workers_are_used_only_for_many_small_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    batch_path = write_batch(tmp_path, ["a"])
    synthetic.write_capture(tmp_path / "in/b", view_count=2, size=(512, 384))
    small, large = plan_tasks(batch_path, read_shots(batch_path))
    assert [choose_cpu_worker_count(tasks) for tasks in ([small] * 20, [small] * 3, [small] * 20 + [large])] == [
        3,
        1,
        1,
    ]
