"""Dense captures: every view trains, and the optimization can be previewed, stopped and resumed."""

import os
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from metrics import are_splats_equal, compute_novel_view_psnr, compute_psnr, create_capture
from progress_recorder import ProgressRecorder
from snapsplat import Cancelled, Film, InputError, Reconstruction, Settings, Stopped, View, render
from snapsplat.capture import video
from snapsplat.pipeline import api, checkpoint, dense_optimization
from snapsplat.pipeline import reconstruction as reconstruction_module
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.training_images import TrainingImages
from snapsplat.pipeline.view_selection import select_keyframes, split_holdout
from snapsplat.stereo.view_graph import NO_OVERLAP, WRONG_CAMERA
from synthetic import create_camera, trace_scene

IMAGE_SIZE = 64, 48
SETTINGS = Settings(resolution=64, refine=60, max_splats=3000, weights="none", device="cpu")
CAMERAS = [create_camera(degrees, IMAGE_SIZE) for degrees in np.linspace(-30, 30, 16)]
PASSERBY_INDICES, PASSERBY_REGION = (5, 9), np.s_[14:34, 26:36]


class InterruptingProgress(ProgressRecorder):
    """Raises `error_type` at optimization step `stop_step`, and records the steps."""

    def __init__(self, stop_step=None, error_type=Cancelled):
        super().__init__()
        self.stop_step, self.error_type, self.steps = stop_step, error_type, []

    def step(self, stage, done, total):
        if stage == "Optimizing":
            if done == self.stop_step:
                raise self.error_type
            self.steps.append(done)


@pytest.fixture(scope="module")
def reconstruction(tmp_path_factory):
    """16 views, of which 5 are keyframes and 2 show a magenta passer-by."""
    images = [trace_scene(camera)[0] for camera in CAMERAS]
    for index in PASSERBY_INDICES:
        images[index][PASSERBY_REGION] = 255, 0, 255
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(reconstruction_module, "KEYFRAME_COUNT", 5)
        return Reconstruction(create_capture(tmp_path_factory.mktemp("dense"), CAMERAS, images), SETTINGS)


@pytest.fixture(scope="module")
def expected_splats(reconstruction):
    return reconstruction.create_splats(SETTINGS)


@pytest.fixture
def saved_checkpoint(reconstruction, tmp_path):
    """The checkpoint of a run that was canceled at step 25."""
    with pytest.raises(Cancelled):
        reconstruction.create_splats(SETTINGS, InterruptingProgress(25), Checkpoint(tmp_path / "out.ply"))
    return Checkpoint(tmp_path / "out.ply")


def test_all_views_train_and_a_passerby_leaves_no_ghost(reconstruction):
    assert (len(reconstruction.images), reconstruction.view_count) == (5, 16)
    splats = reconstruction.create_splats(replace(SETTINGS, refine=400))
    assert len(splats) <= 3000
    assert compute_novel_view_psnr(splats, create_camera(0, IMAGE_SIZE)) > 28
    for camera in (CAMERAS[index] for index in PASSERBY_INDICES):
        assert compute_psnr(render(splats, camera)[PASSERBY_REGION], trace_scene(camera)[0][PASSERBY_REGION]) > 25


def test_only_keyframes_with_a_wrong_camera_are_excluded_from_training(reconstruction, monkeypatch):
    def solve_geometry(capture, settings, progress):
        left_out = {"01.png": NO_OVERLAP, "02.png": WRONG_CAMERA}
        for name, reason in left_out.items():
            progress.note(f"{name} is left out: {reason}")
        return replace(reconstruction.geometry, left_out=left_out)

    monkeypatch.setattr(reconstruction_module, "solve_geometry", solve_geometry)
    progress = ProgressRecorder()
    result = Reconstruction(reconstruction.capture, SETTINGS, progress)
    assert (result.left_out, result.view_count) == ({"02.png": WRONG_CAMERA}, 15)
    assert progress.text == f"02.png is left out: {WRONG_CAMERA}\n"


def test_sparsity_and_background_select_from_the_optimized_cloud(reconstruction, expected_splats):
    thinned = reconstruction.create_splats(replace(SETTINGS, sparsity=0.07, background=False))
    is_kept = expected_splats.contributions >= np.median(expected_splats.contributions)
    np.testing.assert_array_equal(thinned.means, expected_splats.means[is_kept & ~expected_splats.background])


def test_refine_keeps_to_the_count_of_sparsity_for(reconstruction):
    splats = reconstruction.refine(2, reconstruction.sparsity_for(2, max_splats=2000), steps=30, sh_degree=1)
    assert len(splats) <= 2000 and splats.sh_degree == 1 and splats.input_psnr > 20


def test_previews_start_with_the_draft_and_do_not_change_the_result(reconstruction, expected_splats, monkeypatch):
    for name, value in (
        ("PREVIEW_INTERVAL_SECONDS", 0),
        ("MAX_PREVIEW_TIME_FRACTION", np.inf),
        ("ESTIMATE_INTERVAL_SECONDS", 0),
    ):
        monkeypatch.setattr(dense_optimization, name, value)
    progress, previews, estimates = ProgressRecorder(), [], []
    progress.accepts_previews, progress.preview = True, previews.append
    progress.update_estimate = lambda *estimate: estimates.append(estimate)
    assert are_splats_equal(reconstruction.create_splats(SETTINGS, progress), expected_splats)
    assert [preview.completion for preview in previews] == [None, *(step / 60 for step in range(1, 60))]
    assert {preview.sh_degree for preview in previews} == {0}
    assert estimates and all(seconds >= 0 and psnr > 10 for seconds, psnr in estimates)


def test_stopped_optimization_returns_its_result_and_continues(reconstruction):
    optimization = reconstruction.start_optimization(SETTINGS)
    stopped = optimization.run(InterruptingProgress(15, Stopped))
    assert stopped.completion == 0.25 and compute_novel_view_psnr(stopped, CAMERAS[7]) > 18
    expected = reconstruction.start_optimization(SETTINGS).run(ProgressRecorder())
    assert are_splats_equal(optimization.run(ProgressRecorder()), expected)


def test_resumed_run_equals_an_uninterrupted_one(reconstruction, expected_splats, saved_checkpoint):
    progress = InterruptingProgress()
    assert are_splats_equal(reconstruction.create_splats(SETTINGS, progress, saved_checkpoint), expected_splats)
    assert progress.steps == list(range(25, 60)) and "Resuming" in progress.text


def test_killed_run_resumes_from_the_periodic_checkpoint_and_removes_it(reconstruction, tmp_path, monkeypatch):
    monkeypatch.setattr(dense_optimization, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(dense_optimization, "MAX_CHECKPOINT_TIME_FRACTION", np.inf)
    monkeypatch.setattr(reconstruction_module, "solve_geometry", lambda *_: reconstruction.geometry)
    arguments, settings = (reconstruction.capture, tmp_path / "out.ply"), vars(replace(SETTINGS, refine=5))
    with pytest.raises(KeyboardInterrupt):
        api.reconstruct(*arguments, progress=InterruptingProgress(3, KeyboardInterrupt), **settings)
    progress = InterruptingProgress()
    api.reconstruct(*arguments, progress=progress, **settings)
    assert progress.steps == [3, 4] and [path.name for path in tmp_path.iterdir()] == ["out.ply"]


@pytest.mark.parametrize(
    ("change", "expected_note"),
    [("truncated", "corrupt"), ("bit_flip", "corrupt"), ("settings", "differ"), ("image", "differ")],
)
def test_corrupt_or_foreign_checkpoint_is_ignored(reconstruction, saved_checkpoint, change, expected_note):
    content, progress = saved_checkpoint.path.read_bytes(), ProgressRecorder()
    if change == "truncated":
        saved_checkpoint.path.write_bytes(content[:-100])
    elif change == "bit_flip":
        saved_checkpoint.path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif change == "image":
        os.utime(reconstruction.capture.views[3].photo, (1, 1))
    settings = replace(SETTINGS, refine=61) if change == "settings" else SETTINGS
    assert saved_checkpoint.load_state(reconstruction.capture, settings, progress) is None
    assert expected_note in progress.text


def test_unwritable_checkpoint_does_not_fail_the_job(reconstruction, tmp_path):
    (tmp_path / ".out.ply.checkpoint").touch()
    progress = InterruptingProgress(2, Stopped)
    assert reconstruction.create_splats(SETTINGS, progress, Checkpoint(tmp_path / "out.ply")).completion == 2 / 60
    assert "cannot be written" in progress.text


def test_checkpoint_keeps_solved_cameras(reconstruction, tmp_path, monkeypatch):
    solved_sources, source = [], reconstruction.capture.views[0].photo.parent
    monkeypatch.setattr(checkpoint, "find_unposed_files", lambda path: sorted(path.iterdir()))
    monkeypatch.setattr(
        checkpoint, "read_capture", lambda path, **_: solved_sources.append(path) or reconstruction.capture
    )

    def run_until_canceled(views):
        job_checkpoint, progress = Checkpoint(tmp_path / "out.ply"), InterruptingProgress(2)
        capture = job_checkpoint.read_capture(source, views=views, frames=None, progress=progress)
        with pytest.raises(Cancelled):
            Reconstruction(capture, SETTINGS).create_splats(SETTINGS, progress, job_checkpoint)
        return len(solved_sources), progress.steps

    monkeypatch.setattr(reconstruction_module, "solve_geometry", lambda *_: reconstruction.geometry)
    assert [run_until_canceled(views) for views in (None, None)] == [(1, [0, 1]), (1, [])]
    assert run_until_canceled(range(16))[0] == 2


def test_holdout_excludes_every_nth_view(reconstruction):
    training_capture, holdout_views = split_holdout(reconstruction.capture, 8)
    assert [view.name for view in holdout_views] == ["00.png", "08.png"]
    assert len(training_capture.views) == 14 and not set(holdout_views) & set(training_capture.views)
    with pytest.raises(InputError, match="holdout=2 leaves 1 of 3 views"):
        split_holdout(replace(training_capture, views=training_capture.views[:3]), 2)


def test_video_is_decoded_in_one_pass(reconstruction, tmp_path, monkeypatch):
    path = tmp_path / "clip.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 30, width=64, height=48)
        for index in range(24):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 10 * index, np.uint8))))
        container.mux(stream.encode())
    decode_frames, first_frames = video.decode_frames, []
    monkeypatch.setattr(
        video, "decode_frames", lambda path, frames: first_frames.append(frames[0]) or decode_frames(path, frames)
    )
    frame_indices = [20, 2, 11, 7]
    views = [View(str(index), CAMERAS[0], path, frame=index) for index in frame_indices]
    images = TrainingImages(views, reconstruction.geometry)
    images.transcode_images(64, ProgressRecorder())
    levels = [images.load_image(index, 32).pixels.mean() for index in range(4)]
    assert levels == pytest.approx([10 * index for index in frame_indices], abs=4) and first_frames == [2]


def test_transcoded_image_keeps_its_colors_mask_and_camera(reconstruction, tmp_path):
    Image.fromarray(np.indices((48, 64))[1] >= 16).save(tmp_path / "mask.png")
    views = [replace(reconstruction.capture.views[0], mask=tmp_path / "mask.png")]
    images = TrainingImages(views, reconstruction.geometry)
    expected = images.load_image(0, 16)
    images.transcode_images(32, ProgressRecorder())
    (tmp_path / "mask.png").unlink()
    actual = images.load_image(0, 16)
    np.testing.assert_array_equal(actual.mask, expected.mask)
    np.testing.assert_allclose(actual.camera.projection, expected.camera.projection)
    assert compute_psnr(actual.pixels, expected.pixels) > 35


def test_novel_views_of_a_large_capture_use_64_views(reconstruction):
    cameras = [create_camera(degrees, IMAGE_SIZE) for degrees in np.linspace(-30, 30, 3000)]
    views = tuple(replace(reconstruction.capture.views[0], camera=camera) for camera in cameras)
    capture, progress = replace(reconstruction.capture, views=views), ProgressRecorder()
    assert len(select_keyframes(capture, progress=progress).views) == 64 and "64 of the 3000" in progress.text
    np.testing.assert_allclose(Film(capture).get_camera(0).position, cameras[0].position, atol=0.01)


@pytest.mark.parametrize(("max_splats", "refine"), [(1, 30), (10, 1), (10**12, 2)])
def test_extreme_budgets_give_a_finite_result(reconstruction, max_splats, refine):
    splats = reconstruction.create_splats(replace(SETTINGS, max_splats=max_splats, refine=refine))
    assert 1 <= len(splats) <= max_splats and np.isfinite(splats.means).all()
