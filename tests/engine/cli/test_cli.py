"""The command line: outputs, error messages, exit statuses and signals."""

import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from plyfile import PlyData

import synthetic
from commands import (
    IMAGE_SIZE,
    TIMEOUT_SECONDS,
    read_directory_contents,
    run_cli,
    start_cli,
    wait_until,
    write_captures,
)
from snapsplat.capture.sequences import find_sequence_for_outputs
from snapsplat.cli.arguments import build_parser
from snapsplat.cli.entry_point import run_command
from snapsplat.core.settings import Settings
from snapsplat.core.splats import Splats
from snapsplat.core.system.output_validation import is_disk_full
from snapsplat.core.system.ranges import format_frames, parse_frames, parse_views
from snapsplat.export.image_sequence import open_png_writer
from snapsplat.export.splat_writer import write_splats
from snapsplat.interface.options import parse_settings
from snapsplat.pipeline import api

FAST_OPTIONS = ["--refine", "0", "--subpixel", "1"]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or terminals")


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_captures(tmp_path, ["scene"], view_count=3)


@pytest.fixture
def single_splat_file(scene):
    ones = np.ones((1, 4), np.float32)
    write_splats(Splats(ones[:, :3], ones[:, :3], ones / 2, ones[:, 0] / 2, ones[None, :, :3]), "a.ply")


def test_option_defaults_equal_the_settings_defaults():
    assert parse_settings(build_parser().parse_args(["reconstruct", "in", "-o", "out.ply"])) == Settings()


def test_help_imports_no_numpy_and_invalid_input_imports_no_torch():
    script = """
import sys
from snapsplat.cli.entry_point import build_parser, run_command
build_parser().format_help()
assert not {"numpy", "rich"} & set(sys.modules)
assert run_command(["reconstruct", "scene", "-o", "out.ply"]) == 2
assert "torch" not in sys.modules
"""
    os.truncate("scene/images/01.png", 0)
    subprocess.run([sys.executable, "-c", script], check=True)


def test_reconstruct_output_equals_the_api_output(tmp_path, capsys):
    assert (
        run_command(
            ["reconstruct", "scene", "-o", "new/cli.ply", "--views", "0,01", "--sparsity", "0.2", *FAST_OPTIONS]
        )
        == 0
    )
    splats = api.reconstruct("scene", "api.ply", views=[0, 1], sparsity=0.2, refine=0, subpixel=1)
    assert (tmp_path / "new/cli.ply").read_bytes() == (tmp_path / "api.ply").read_bytes()
    assert f"{len(splats):,} splats" in capsys.readouterr().out


def test_converted_splats_render_the_input_images(tmp_path):
    assert run_command(["reconstruct", "scene", "-o", "a.ply", *FAST_OPTIONS]) == 0
    assert run_command(["convert", "a.ply", "a.splat"]) == 0
    assert (tmp_path / "a.splat").stat().st_size == 32 * PlyData.read("a.ply")["vertex"].count
    assert run_command(["render", "a.splat", "--cameras", "scene/transforms.json", "-o", "renders"]) == 0
    assert sorted(read_directory_contents(tmp_path / "renders")) == ["0000.png", "0001.png", "0002.png"]
    for index in range(3):
        render = np.asarray(Image.open(f"renders/000{index}.png"), float)
        errors = [np.abs(render - np.asarray(Image.open(f"scene/images/0{i}.png"))).mean() for i in range(3)]
        assert np.argmin(errors) == index
        assert errors[index] < 20


@pytest.mark.parametrize(("axes", "expects_warning"), [("y-up", True), ("z-up", False), ("capture", False)])
def test_render_warns_if_the_up_vectors_of_splats_and_cameras_differ(single_splat_file, axes, expects_warning, capsys):
    assert run_command(["convert", "a.ply", "b.ply", "--axes", axes]) == 0  # the scene's up vector is +z
    assert run_command(["render", "b.ply", "--cameras", "scene", "-o", "renders"]) == 0
    assert ("different up vector" in capsys.readouterr().err) == expects_warning


def test_cameras_command_has_no_view_limit(tmp_path):
    source = synthetic.write_capture(tmp_path / "many", view_count=70, size=(8, 6))
    assert run_command(["cameras", "many", "-o", "copy.json"]) == 0
    output_frames, input_frames = (json.loads(path.read_text())["frames"] for path in (tmp_path / "copy.json", source))
    poses = [[frame["transform_matrix"] for frame in frames] for frames in (output_frames, input_frames)]
    np.testing.assert_allclose(*poses, atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("", "COMMAND"),
        ("reconstruct scene", "--output"),
        ("reconstruct nowhere -o a.ply", "nowhere"),
        ("reconstruct scene -o a.ply --subpixel 3", "1, 2 or 4"),
        ("reconstruct scene -o a.ply --sparsity nan", "sparsity"),
        ("reconstruct scene -o a.ply --sparsity 0,1", "--sparsity"),
        ("reconstruct scene -o a.ply --refin 1", "--refin"),
        ("reconstruct scene -o a.ply --views 0,9", "view 9"),
        ("reconstruct scene -o a.ply --frames 9-2", "9-2"),
        ("reconstruct scene -o a.obj", "a.obj"),
        ("reconstruct scene -o scene", "directory"),
        ("reconstruct scene -o scene/transforms.json/a.ply", "transforms.json"),
        (f"reconstruct scene -o {'a' * 300}.ply", "cannot be written"),
        ("reconstruct scene -o ####.ply", "no numbered directories"),
        ("reconstruct scene/images -o a.ply --weights mine.safetensors", "weights file is missing"),
        ("reconstruct scene/images -o a.ply --prior depth", "no such directory"),
        ("views scene/images -o out --weights mine.safetensors", "weights file is missing"),
        ("views scene/images -o out --prior depth", "no such directory"),
        ("cameras scene -o scene/transforms.json", "one of the inputs"),
        ("cameras scene -o scene/images/00.png", "JSON"),
        ("convert nowhere.ply a.spz", "nowhere.ply"),
        ("render a.ply --cameras scene -o scene/transforms.json", "cannot be written"),
        ("demo -o scene/transforms.json", "cannot be written"),
        ("batch nowhere.toml", "nowhere.toml"),
    ],
    ids=lambda value: value[:50],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(arguments, expected_text, tmp_path, capsys):
    def read_all_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    original_files = read_all_files()
    assert run_command(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line
    assert read_all_files() == original_files


def test_control_characters_in_file_names_are_escaped(capsys):
    assert run_command(["reconstruct", "a\nb\x1b[2J", "-o", "a.ply"]) == 2
    assert capsys.readouterr().err.startswith(r"snapsplat: a\nb\x1b[2J")


@requires_posix
def test_output_that_links_to_an_input_is_rejected(tmp_path, capsys):
    (tmp_path / "a.ply").write_text("original")
    (tmp_path / "link.ply").symlink_to("a.ply")
    (tmp_path / "renders").mkdir()
    (tmp_path / "renders/0001.png").symlink_to(tmp_path / "scene/images/00.png")
    assert run_command(["convert", "a.ply", "link.ply"]) == 2
    assert run_command(["render", "a.ply", "--cameras", "scene", "-o", "renders"]) == 2
    assert capsys.readouterr().err.count("one of the inputs") == 2


def test_views_do_not_overwrite_prior_maps(tmp_path, capsys):
    (tmp_path / "scene/images/01.png").rename("scene/images/0001.png")
    cameras = tmp_path / "scene/transforms.json"
    cameras.write_text(cameras.read_text().replace("01.png", "0001.png"))
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth/0001.png").write_text("original")
    assert run_command(["views", "scene", "--prior", "depth", "-o", "depth"]) == 2
    assert "one of the inputs" in capsys.readouterr().err


def test_write_error_of_the_last_png_is_raised(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    with pytest.raises(OSError), open_png_writer() as write:
        write(tmp_path / "good.png", pixels)
        write(tmp_path / "scene/transforms.json/bad.png", pixels)
    np.testing.assert_array_equal(Image.open("good.png"), pixels)


def test_is_disk_full_distinguishes_error_codes():
    assert is_disk_full(OSError(errno.ENOSPC, ""))
    assert not is_disk_full(OSError(errno.EACCES, ""))


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_terminates_the_process_and_preserves_the_existing_output(signal_number, single_splat_file, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/b.ply").write_text("old")
    (tmp_path / "b.ply.hang").touch()
    with start_cli("convert", "a.ply", "out/b.ply", fault_directory=tmp_path) as process:
        wait_until((tmp_path / "b.ply.hung").exists)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stderr.splitlines()[-1]) == (-signal_number, "snapsplat: stopped")
    assert "Traceback" not in stderr
    assert read_directory_contents(tmp_path / "out") == {"b.ply": b"old"}


@requires_posix
def test_progress_bar_is_shown_only_on_a_tty(single_splat_file, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    master_fd, slave_fd = os.openpty()
    assert "splats" in run_cli("convert", "a.ply", "b.ply", stderr=slave_fd).stdout
    assert b"\x1b[" in os.read(master_fd, 1 << 16)
    os.close(master_fd), os.close(slave_fd)
    assert "\x1b" not in run_cli("convert", "a.ply", "b.ply").stderr


def test_exit_handlers_of_libraries_run_and_the_exit_status_is_preserved():
    script = """
import atexit, sys
from snapsplat.cli import commands, entry_point

def handle_doctor(options):
    atexit.register(print, "cleanup ran")
    return 2

commands.COMMAND_HANDLERS["doctor"] = handle_doctor
sys.argv[1:] = ["doctor"]
entry_point.main()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "cleanup ran\n")


def test_doctor_prints_all_checks_and_fails_if_one_fails(capsys):
    from snapsplat.diagnostics.checks import run_checks

    expected = run_checks()
    assert run_command(["doctor"]) == (0 if all(check.ok for check in expected) else 1)
    stdout = capsys.readouterr().out
    assert all(check.name in stdout for check in expected)


def test_frame_and_view_lists_are_parsed_and_formatted():
    assert parse_frames("0010 - 0012") == parse_frames("12,10-11") == range(10, 13)
    assert parse_frames("7") == range(7, 8)
    assert parse_frames("8,1-3") == (1, 2, 3, 8)
    assert format_frames((1, 2, 3, 8)) == "1-3,8"
    assert format_frames(range(2, 7, 2)) == "2,4,6"
    assert parse_views("0, 4-6,0012,left-1.jpg") == (0, 4, 5, 6, "0012", "left-1.jpg")


class TestSequences:
    @pytest.fixture(autouse=True)
    def sequence(self, tmp_path):
        write_captures(tmp_path / "sequence", ["frame_9", "frame_10", "frame_11"])

    def test_chunks_equal_one_run_and_a_scene_cut_is_solved_from_scratch(self, tmp_path):
        assert run_command(["reconstruct", "sequence", "-o", "whole/sequence#2_###.ply", *FAST_OPTIONS]) == 0
        for frames in ("0-9", "10-19"):
            assert (
                run_command(
                    ["reconstruct", "sequence", "-o", "parts/sequence#2_###.ply", "--frames", frames, *FAST_OPTIONS]
                )
                == 0
            )
        assert run_command(["reconstruct", "sequence/frame_10", "-o", "alone.ply", *FAST_OPTIONS]) == 0
        expected = read_directory_contents(tmp_path / "whole")
        assert sorted(expected) == ["sequence#2_009.ply", "sequence#2_010.ply", "sequence#2_011.ply"]
        assert read_directory_contents(tmp_path / "parts") == expected
        assert expected["sequence#2_010.ply"] == (tmp_path / "alone.ply").read_bytes() != expected["sequence#2_009.ply"]

    def test_invalid_frame_does_not_stop_the_other_frames(self, tmp_path, capsys):
        (tmp_path / "sequence/frame_10/images/01.png").unlink()
        assert run_command(["reconstruct", "sequence", "-o", "out/##.ply", *FAST_OPTIONS]) == 2
        assert sorted(read_directory_contents(tmp_path / "out")) == ["09.ply", "11.ply"]
        assert "frame 10" in capsys.readouterr().err

    def test_full_disk_aborts_the_remaining_frames(self, monkeypatch, capsys):
        def raise_disk_full(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", raise_disk_full)
        assert run_command(["reconstruct", "sequence", "-o", "out/##.ply", *FAST_OPTIONS]) == 1
        assert capsys.readouterr().err.count("No space left") == 1

    @pytest.mark.parametrize("arguments", ["reconstruct sequence -o ##.ply", "views sequence -o out"])
    @pytest.mark.parametrize("invalid_option", ["--prior sequence", "--weights mine.safetensors", "--device cuda"])
    def test_error_that_affects_every_frame_is_printed_once(self, arguments, invalid_option, monkeypatch, capsys):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        assert run_command(f"{arguments} {invalid_option}".split()) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1

    def test_output_without_a_frame_pattern_is_rejected(self, capsys):
        assert run_command(["reconstruct", "sequence", "-o", "a.ply"]) == 2
        assert "####" in capsys.readouterr().err

    def test_missing_frames_are_rejected(self, capsys):
        assert run_command(["reconstruct", "sequence", "-o", "##.ply", "--frames", "1-5"]) == 2
        assert "it has 9-11" in capsys.readouterr().err

    def test_duplicate_frame_numbers_are_rejected(self, tmp_path, capsys):
        synthetic.write_capture(tmp_path / "sequence/frame_09", size=IMAGE_SIZE)
        assert run_command(["reconstruct", "sequence", "-o", "##.ply"]) == 2
        assert "frame_09 and frame_9" in capsys.readouterr().err

    def test_frames_without_cameras_are_rejected(self, tmp_path, capsys):
        (tmp_path / "sequence/frame_11/transforms.json").unlink()
        assert run_command(["reconstruct", "sequence", "-o", "out/##.ply"]) == 2
        assert "no cameras" in capsys.readouterr().err
        assert not (tmp_path / "out").exists()

    def test_numbered_image_directories_are_not_a_sequence(self, tmp_path):
        for factor in (2, 4):
            (tmp_path / f"scene/images_{factor}").mkdir()
        assert not find_sequence_for_outputs(tmp_path / "scene", ["a.ply"])
