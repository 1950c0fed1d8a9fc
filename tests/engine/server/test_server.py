"""The server's request queue, its reconstruction cache, and its tasks."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import synthetic
from snapsplat.capture.loader import read_capture
from snapsplat.core.background_image import BackgroundView
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import Settings
from snapsplat.interface.protocol import (
    WIRE_TYPES,
    Cancel,
    Codec,
    DraftRequest,
    Handshake,
    ReconstructSequenceRequest,
    Request,
    Response,
    TaskRequest,
    WarmUpRequest,
)
from snapsplat.server.cache import CacheEntry, ReconstructionCache
from snapsplat.server.reconstruction_tasks import decode_draft
from snapsplat.server.sequence_tasks import reconstruct_sequence
from snapsplat.server.tasks import create_task_handlers, warm_up
from snapsplat.server.worker import Worker
from synthetic_sequence import write_sequence


@dataclass
class CallRequest:
    """A test task that returns `function(progress)`."""

    function: Callable


@pytest.fixture
def running_worker():
    """A worker that also handles CallRequest, and a function that returns its next response."""
    responses = queue.Queue()
    worker = Worker(lambda message: isinstance(message, Response) and responses.put(message))
    worker.task_handlers[CallRequest] = lambda request, progress: request.function(progress)
    threading.Thread(target=worker.process_requests, daemon=True).start()
    return worker, lambda: responses.get(timeout=300)


@pytest.fixture
def background_views(tmp_path):
    capture = read_capture(synthetic.write_capture(tmp_path, 2, (96, 72)))
    return [BackgroundView(view) for view in capture.views]


def test_every_request_type_has_a_handler():
    request_types = {wire_type for wire_type in WIRE_TYPES.values() if issubclass(wire_type, TaskRequest)}
    assert set(create_task_handlers(ReconstructionCache())) == request_types


def test_newest_request_replaces_its_slot_and_a_running_request_can_be_canceled(running_worker):
    worker, get_response = running_worker
    started_event = threading.Event()

    def run_until_canceled(progress):
        while True:
            started_event.set()
            progress.step("working", 0, 1)

    worker.handle_message(Request(1, CallRequest(run_until_canceled), "a"))
    assert started_event.wait(60)
    for request_id, slot in [(2, "a"), (3, "b"), (4, None), (5, None), (6, "a")]:
        worker.handle_message(Request(request_id, CallRequest(lambda progress: "result"), slot))
    worker.handle_message(Cancel(5))
    worker.handle_message(Cancel(1))
    expected = [Response(i, "canceled") for i in (2, 5, 1)] + [Response(i, "done", "result") for i in (3, 4, 6)]
    assert [get_response() for _ in expected] == expected


def test_errors_are_one_line_and_do_not_stop_the_worker(running_worker):
    import torch

    def raise_input_error(progress):
        raise InputError("a.jpg: is missing")

    worker, get_response = running_worker
    for function, expected_status, expected_text in [
        (raise_input_error, "invalid_input", "a.jpg: is missing"),
        (lambda progress: torch.empty(1 << 58), "failed", "out of memory"),
        (lambda progress: np.empty(1 << 58), "failed", "out of memory"),
        (lambda progress: 1 / 0, "failed", "ZeroDivisionError"),
    ]:
        worker.handle_message(Request(1, CallRequest(function)))
        response = get_response()
        assert response.status == expected_status and expected_text in response.error and "\n" not in response.error


def test_response_names_the_invalid_parameter(running_worker, background_views):
    worker, get_response = running_worker
    worker.handle_message(Request(1, DraftRequest(background_views, Settings(weights="none", max_splats=1))))
    response = get_response()
    assert (response.status, response.parameter) == ("invalid_input", "max_splats")
    assert response.error.startswith("max_splats must be at least")


def test_process_exits_and_deletes_its_directory_when_stdin_closes(tmp_path):
    (temp_directory := tmp_path / "private").mkdir()
    (temp_directory / "unread.npy").touch()
    command = [sys.executable, "-m", "snapsplat.server", temp_directory]
    stdout = subprocess.run(command, input=b"", capture_output=True, check=True, timeout=120).stdout
    assert isinstance(Codec(temp_directory).decode(stdout), Handshake) and not list(tmp_path.iterdir())


def test_warm_up_names_the_selected_device(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "a GPU")
    device_names = [warm_up(WarmUpRequest(device), NULL_PROGRESS).device_name for device in ("cpu", "auto")]
    assert device_names == ["the CPU", "a GPU"]


def test_cache_key_includes_the_weights(background_views, tmp_path):
    cache = ReconstructionCache()
    decode_draft(cache, DraftRequest(background_views, Settings(weights="none")), NULL_PROGRESS)
    missing_weights = Settings(weights=str(tmp_path / "missing.safetensors"))
    with pytest.raises(InputError, match="missing"):
        decode_draft(cache, DraftRequest(background_views, missing_weights), NULL_PROGRESS)


@pytest.mark.skipif(os.name != "posix", reason="ctime is the creation time on Windows")
def test_cache_detects_a_modified_image_with_the_same_size_and_mtime(background_views):
    cache, request = ReconstructionCache(), DraftRequest(background_views, Settings(weights="none"))
    decode_draft(cache, request, NULL_PROGRESS)
    image_path = background_views[0].view.photo
    file_status = image_path.stat()
    image_path.write_bytes(bytes(file_status.st_size))
    os.utime(image_path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    with pytest.raises(InputError, match=image_path.name):
        decode_draft(cache, request, NULL_PROGRESS)


def test_cache_evicts_the_least_recently_used_entry_but_never_the_newest():
    def create_entry(size_bytes):
        return CacheEntry(SimpleNamespace(nbytes=size_bytes), {}, {})

    cache = ReconstructionCache(capacity_bytes=100)
    for key, size_bytes in [("a", 40), ("b", 40), ("a", None), ("c", 40)]:
        cache.put_entry(key, create_entry(size_bytes)) if size_bytes else cache.get_entry(key, {})
    assert [cache.get_entry(key, {}) is not None for key in "abc"] == [True, False, True]
    cache.put_entry("huge", create_entry(1000))
    assert [cache.get_entry(key, {}) is not None for key in ("a", "c", "huge")] == [False, False, True]


def test_sequence_task_solves_each_keyframe_once_and_reports_missing_frames_last(tmp_path, monkeypatch):
    from snapsplat.pipeline import reconstruction

    solve_geometry, solved_directories = reconstruction.solve_geometry, []

    def record_solve(capture, *arguments):
        solved_directories.append(capture.views[0].photo.parent.parent.name)
        return solve_geometry(capture, *arguments)

    monkeypatch.setattr(reconstruction, "solve_geometry", record_solve)
    source = write_sequence(tmp_path / "sequence", [8, 9])
    request = ReconstructSequenceRequest(source, [7, 8, 9], None, tmp_path / "#.ply", Settings(refine=0, subpixel=1))
    with pytest.raises(InputError, match=r"1 of 3 frames failed \(7\)"):
        reconstruct_sequence(request, NULL_PROGRESS)
    assert sorted(path.name for path in tmp_path.glob("*.ply")) == ["8.ply", "9.ply"]
    assert solved_directories == ["frame_8"]
