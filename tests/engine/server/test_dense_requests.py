"""Stop and Continue of a dense optimization, and its place in the server's cache."""

import queue
import threading
from dataclasses import replace

import numpy as np
import pytest

import synthetic
from metrics import compute_novel_view_psnr
from snapsplat import Progress, Settings, read_capture
from snapsplat.core.background_image import BackgroundView
from snapsplat.core.errors import InputError
from snapsplat.interface.protocol import DraftRequest, PreviewMessage, RefineRequest, Request, Response, Stop
from snapsplat.pipeline import dense_optimization, reconstruction
from snapsplat.server.cache import ReconstructionCache
from snapsplat.server.reconstruction_tasks import decode_draft, refine_splats
from snapsplat.server.worker import Worker

IMAGE_SIZE = 96, 72
SETTINGS = Settings(resolution=64, subpixel=1, refine=80, max_splats=3000, weights="none", device="cpu")


class StepRecorder(Progress):
    def __init__(self):
        self.steps = []

    def step(self, stage, done, total):
        self.steps += [done] if stage == "Optimizing" else []


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """12 views. Their geometry is solved once, from 4 keyframes."""
    capture = read_capture(synthetic.write_capture(tmp_path_factory.mktemp("dense"), 12, IMAGE_SIZE))
    with pytest.MonkeyPatch.context() as monkeypatch:
        geometry = reconstruction.solve_geometry(replace(capture, views=capture.views[1::3]), SETTINGS)
        monkeypatch.setattr(reconstruction, "solve_geometry", lambda *_: geometry)
        yield [BackgroundView(view) for view in capture.views]


def run_refinement(cache, views, resume_from=None, **changes):
    """Return the splats, and the optimization steps that ran."""
    progress, request = StepRecorder(), RefineRequest(views, replace(SETTINGS, **changes), resume_from=resume_from)
    return refine_splats(cache, request, progress).splats, progress.steps


def test_stop_responds_with_the_result_so_far_and_continue_finishes_it(views, monkeypatch):
    monkeypatch.setattr(dense_optimization, "PREVIEW_INTERVAL_SECONDS", 0)
    responses = queue.Queue()

    def handle_message(message):
        if isinstance(message, PreviewMessage):
            worker.handle_message(Stop(message.id))
        elif isinstance(message, Response):
            responses.put(message)

    worker = Worker(handle_message)
    threading.Thread(target=worker.process_requests, daemon=True).start()
    worker.handle_message(Request(1, RefineRequest(views, SETTINGS, send_previews=True)))
    stopped = responses.get(timeout=300).result
    assert not stopped.is_finished and stopped.splats.completion == 1 / 80
    worker.handle_message(Request(2, RefineRequest(views, SETTINGS, resume_from=stopped.splats)))
    finished = responses.get(timeout=300).result
    assert finished.is_finished
    np.testing.assert_array_equal(finished.splats.means, run_refinement(ReconstructionCache(), views)[0].means)


def test_sliders_and_other_drafts_never_discard_an_optimization(views):
    cache = ReconstructionCache(capacity_bytes=0)
    splats, steps = run_refinement(cache, views)
    assert steps == list(range(80))
    for settings in SETTINGS, replace(SETTINGS, refine=0), replace(SETTINGS, refine=0, resolution=65):
        assert decode_draft(cache, DraftRequest(views, settings), Progress()).splats.contributions is None
    for resume_from, changes in (None, {"sparsity": 0.5}), (splats, {"max_splats": 10}):
        same_splats, steps = run_refinement(cache, views, resume_from, **changes)
        assert steps == [] and len(same_splats) == len(splats)
    assert run_refinement(cache, views, splats, subpixel=2)[1] == list(range(80, 100))


def test_optimization_continues_from_stored_splats_after_a_restart(views):
    camera, (splats, _) = synthetic.create_camera(0, IMAGE_SIZE), run_refinement(ReconstructionCache(), views)
    continued, steps = run_refinement(ReconstructionCache(), views, splats, subpixel=2, max_splats=10)
    assert len(steps) == 20 and len(continued) > 0.9 * len(splats)
    assert compute_novel_view_psnr(continued, camera) > compute_novel_view_psnr(splats, camera)
    with pytest.raises(InputError, match="continuing an optimization needs"):
        run_refinement(ReconstructionCache(), views, splats, refine=0)
