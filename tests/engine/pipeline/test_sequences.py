"""Sequences: their input layouts, and the propagation of geometry from keyframes."""

import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

import snapsplat
import synthetic
from commands import read_directory_contents
from metrics import SHARED_DIRECTORY
from progress_recorder import ProgressRecorder
from snapsplat import Film, InputError, reconstruct, reconstruct_frames
from snapsplat.batch.execution import get_cached_result, run_task
from snapsplat.batch.tasks import plan_tasks
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.sequences import find_sequence, find_sequence_for_outputs
from snapsplat.capture.video import DecoderPool
from snapsplat.cli.entry_point import run_command
from snapsplat.export.image_sequence import open_video_writer
from snapsplat.interface.batch_file import append_shot, read_shots
from synthetic_sequence import (
    CENTER_CAMERA,
    RIG_CAMERAS,
    compute_cropped_psnr,
    render_frame,
    render_noisy_frame,
    trace_frame,
    write_sequence,
)

FRAMES = range(6, 10)  # 6 and 8 are keyframes
FAST_SETTINGS = {"refine": 0, "subpixel": 1}


@pytest.fixture(scope="module")
def sequence_path(tmp_path_factory):
    return write_sequence(tmp_path_factory.mktemp("sequence"), FRAMES)


@pytest.fixture(scope="module")
def renders(sequence_path):
    return dict(zip(FRAMES, Film(sequence_path, [CENTER_CAMERA]), strict=True))


def test_moving_objects_are_updated_and_static_regions_do_not_flicker(sequence_path, renders):
    for frame, image in renders.items():
        assert compute_cropped_psnr(image, render_frame(CENTER_CAMERA, frame)) > 25
    independent_renders = {
        frame: Film(sequence_path / f"frame_{frame}", [CENTER_CAMERA]).picture(0) for frame in (8, 9)
    }
    np.testing.assert_array_equal(independent_renders[8], renders[8])
    assert (
        compute_cropped_psnr(renders[9], render_frame(CENTER_CAMERA, 9))
        > compute_cropped_psnr(independent_renders[9], render_frame(CENTER_CAMERA, 9)) - 1
    )
    flicker, independent_flicker = (
        np.abs(images[9].astype(int) - images[8])[:14].mean() for images in (renders, independent_renders)
    )
    assert flicker < 0.2 * independent_flicker


@pytest.mark.skipif(not SHARED_DIRECTORY.exists(), reason="needs ../shared")
def test_propagation_matches_an_independent_solve_on_real_footage(tmp_path):
    for name in "frame_000", "frame_004":
        capture = snapsplat.read_capture(SHARED_DIRECTORY / "scenes" / "person_basketball" / name)
        snapsplat.write_transforms(
            replace(capture, views=capture.views[2:4] + capture.views[5:7]), tmp_path / name / "transforms.json"
        )
    target = capture.views[4]
    expected, path = load_image(target, 1 << 16).pixels, [target.camera]
    propagated, independent = Film(tmp_path, path).picture(4), Film(tmp_path / name, path).picture(0)
    assert not np.array_equal(propagated, independent)
    assert compute_cropped_psnr(propagated, expected) > compute_cropped_psnr(independent, expected) - 0.3


def test_chunk_that_starts_between_keyframes_equals_the_full_run(sequence_path, renders):
    np.testing.assert_array_equal(Film(sequence_path, [CENTER_CAMERA], frames=[7]).picture(7), renders[7])
    np.testing.assert_array_equal(
        Film(sequence_path, frames=[9]).get_camera(9).pose, Film(sequence_path).get_camera(9).pose
    )


def test_frozen_frame_is_rendered_from_every_camera(sequence_path, renders):
    film = Film(sequence_path, [RIG_CAMERAS[0], CENTER_CAMERA], freeze=9)
    assert film.numbers == [0, 1]
    np.testing.assert_array_equal(film.picture(1), renders[9])
    with pytest.raises(InputError, match="2 cameras for 4 frames"):
        Film(sequence_path, RIG_CAMERAS)
    with pytest.raises(InputError, match="it has 6-9"):
        Film(sequence_path, freeze=3)


def test_cli_batch_and_api_give_identical_splats(sequence_path, tmp_path):
    shutil.copytree(sequence_path, tmp_path / "sequence")
    batch_path = tmp_path / "shots.toml"
    batch_path.write_text(
        '[[shot]]\ninput = "sequence"\noutput = "batch/#.ply"\nframes = "9"\nrefine = 0\nsubpixel = 1'
    )
    (task,) = plan_tasks(batch_path, read_shots(batch_path))
    assert run_task(task, snapsplat.__version__).status == "done"
    options = ["--frames", "8-9", "--refine", "0", "--subpixel", "1"]
    assert run_command(["reconstruct", str(sequence_path), "-o", str(tmp_path / "cli/#.ply"), *options]) == 0
    assert read_directory_contents(tmp_path / "cli")["9.ply"] == read_directory_contents(tmp_path / "batch")["9.ply"]
    ((_, splats),) = reconstruct_frames(sequence_path, frames=[9], **FAST_SETTINGS)
    np.testing.assert_array_equal(splats.means, snapsplat.read_splats(tmp_path / "cli/9.ply").means)

    assert get_cached_result(task)
    synthetic.write_png(tmp_path / "sequence/frame_8/images/00.png", render_noisy_frame(0, 7))
    assert not get_cached_result(task)


def test_each_frame_uses_its_prior_in_every_interface(sequence_path, tmp_path, capsys):
    for frame in (8, 9):
        (tmp_path / f"depth{frame}").mkdir()
        for view, camera in enumerate(RIG_CAMERAS):
            np.save(tmp_path / f"depth{frame}/{view:02}.npy", trace_frame(camera, frame)[1])
    prior, batch_path = str(tmp_path / "depth#"), tmp_path / "shots.toml"
    options = ["--frames", "9", "--prior", prior, "--refine", "0", "--subpixel", "1"]
    assert run_command(["reconstruct", str(sequence_path), "-o", str(tmp_path / "cli/#.ply"), *options]) == 0
    shot = {"input": str(sequence_path), "output": "batch/#.ply", "frames": "9", "prior": "depth#"}
    batch_path.write_text(append_shot("", shot | FAST_SETTINGS))
    assert run_task(*plan_tasks(batch_path, read_shots(batch_path)), snapsplat.__version__).status == "done"
    assert read_directory_contents(tmp_path / "cli") == read_directory_contents(tmp_path / "batch")

    def reconstruct_means():
        return next(reconstruct_frames(sequence_path, frames=[9], prior=prior, **FAST_SETTINGS))[1].means

    np.testing.assert_array_equal(
        original_means := reconstruct_means(), snapsplat.read_splats(tmp_path / "cli/9.ply").means
    )
    shutil.copytree(tmp_path / "depth8", tmp_path / "depth9", dirs_exist_ok=True)
    assert not np.array_equal(reconstruct_means(), original_means)

    shutil.rmtree(tmp_path / "depth9")
    capsys.readouterr()
    assert (
        run_command(["views", str(sequence_path), "--frames", "8-9", "--prior", prior, "-o", str(tmp_path / "a.mp4")])
        == 2
    )
    (line,) = capsys.readouterr().err.splitlines()  # no progress line: it fails before rendering frame 8
    assert "depth9" in line


def test_invalid_keyframe_does_not_fail_its_dependent_frames(sequence_path, tmp_path, capsys):
    shutil.copytree(sequence_path, tmp_path / "sequence")
    (tmp_path / "sequence/frame_8/images/00.png").write_bytes(b"")
    assert run_command(["views", str(tmp_path / "sequence"), "--frames", "8-9", "-o", str(tmp_path / "out")]) == 2
    assert list(read_directory_contents(tmp_path / "out")) == ["0009.png"] and "frame 8" in capsys.readouterr().err
    assert run_command(["views", str(tmp_path / "sequence"), "-o", str(tmp_path / "out/a.mp4")]) == 2
    assert list(read_directory_contents(tmp_path / "out")) == ["0009.png"]


@pytest.mark.parametrize("corrupt_file", ["images/00.png", "transforms.json"])
def test_unreadable_keyframe_gives_a_warning_and_an_independent_solve(sequence_path, tmp_path, corrupt_file):
    copy_path = shutil.copytree(sequence_path, tmp_path / "sequence")
    (copy_path / "frame_8" / corrupt_file).write_bytes(b"")
    progress = ProgressRecorder()
    ((_, splats),) = reconstruct_frames(copy_path, frames=[9], progress=progress, **FAST_SETTINGS)
    assert "keyframe" in progress.text and "frame_8" in progress.text
    np.testing.assert_array_equal(splats.means, reconstruct(copy_path / "frame_9", **FAST_SETTINGS).means)


def test_frame_with_different_cameras_is_solved_from_scratch(tmp_path):
    moved_cameras = [synthetic.create_camera(degrees, (96, 72)) for degrees in (-5.9, 6.1)]
    write_sequence(tmp_path, [0])
    synthetic.write_views(tmp_path / "frame_1", moved_cameras, [render_frame(camera, 0) for camera in moved_cameras])
    ((_, splats),) = reconstruct_frames(tmp_path, frames=[1], **FAST_SETTINGS)
    np.testing.assert_array_equal(splats.means, reconstruct(tmp_path / "frame_1", **FAST_SETTINGS).means)


def write_rig(directory, listed_pattern, file_pattern, fps=(25, 25)):
    """Write a rig whose camera file lists `listed_pattern`, and whose frames are at `file_pattern`."""
    path = synthetic.write_views(directory, RIG_CAMERAS, [render_noisy_frame(view, 6) for view in range(2)])
    shutil.rmtree(directory / "images")
    document = json.loads(path.read_text())
    for view, entry in enumerate(document["frames"]):
        entry["file_path"] = listed_pattern.format(view)
        if file_pattern.endswith(".mp4"):
            with open_video_writer(directory / file_pattern.format(view), fps[view]) as append_frame:
                for frame in FRAMES:
                    append_frame(render_noisy_frame(view, frame))
        for number, frame in () if file_pattern.endswith(".mp4") else enumerate(FRAMES):
            (image_path := directory / file_pattern.format(view, number)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(render_noisy_frame(view, frame)).save(image_path)
    path.write_text(json.dumps(document))
    return directory


@pytest.mark.parametrize(
    ("listed_pattern", "file_pattern"),
    [
        ("cam{}.mp4", "cam{}.mp4"),
        ("images/cam{}.png", "videos/Cam{}.mp4"),
        ("cam{}", "cam{}/{:04}.png"),
        ("cam{}.png", "images/cam{}/take2_{}.png"),
        ("cam{}/f0.png", "cam{}/f{}.png"),
    ],
)
def test_footage_is_found_for_each_camera(tmp_path, listed_pattern, file_pattern):
    sequence = find_sequence_for_outputs(write_rig(tmp_path, listed_pattern, file_pattern), ["####.ply"])
    assert list(sequence.frame_directories) == [0, 1, 2, 3] and sequence.fps == (25 if ".mp4" in file_pattern else None)
    with DecoderPool() as decoders:
        for number in (0, 1, 3, 2, 3):
            for view_index, view in enumerate(sequence[number].read_capture().views):
                assert (
                    compute_cropped_psnr(
                        load_image(view, 96, decoders).pixels, render_noisy_frame(view_index, FRAMES[number])
                    )
                    > 28
                )


def test_output_video_has_the_input_frame_rate(tmp_path):
    rig = str(write_rig(tmp_path, "cam{}.mp4", "cam{}.mp4"))
    assert run_command(["views", rig, "--frames", "0-1", "-o", str(tmp_path / "out/a.mp4")]) == 0
    with av.open(tmp_path / "out/a.mp4") as container:
        assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (2, 25)
        assert (
            compute_cropped_psnr(
                next(container.decode(video=0)).to_ndarray(format="rgb24"), render_frame(RIG_CAMERAS[0], 6)
            )
            > 26
        )
    assert run_command(["views", rig, "-o", str(tmp_path / "cam1.mp4")]) == 2
    with pytest.raises(InputError, match="put ####"):
        find_sequence_for_outputs(tmp_path, ["a.ply"])


def test_videos_with_different_frame_rates_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"29\.97 fps"):
        find_sequence(write_rig(tmp_path, "cam{}.mp4", "cam{}.mp4", (30, 30000 / 1001)))


def test_static_capture_is_not_a_sequence(tmp_path):
    assert find_sequence(synthetic.write_capture(tmp_path).parent) is None
