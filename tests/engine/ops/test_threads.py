import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from metrics import create_capture
from snapsplat import Reconstruction, Settings
from snapsplat.core.errors import Cancelled
from snapsplat.ops.cpu.threads import map_views, parallel_map
from snapsplat.ops.devices import CPU
from synthetic import create_camera


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    with torch.no_grad():
        yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(
    ("thread_count", "view_count", "threads_per_view"), [(1, 3, 1), (2, 5, 1), (8, 2, 4), (8, 3, 2), (32, 30, 4)]
)
def test_threads_are_divided_among_views(set_thread_count, thread_count, view_count, threads_per_view):
    set_thread_count(thread_count)
    results = map_views(lambda i: (i, torch.get_num_threads()), view_count, CPU)
    assert results == [(i, threads_per_view) for i in range(view_count)]
    with ThreadPoolExecutor() as new_pool:
        assert torch.get_num_threads() == new_pool.submit(torch.get_num_threads).result() == thread_count


def test_nested_parallel_calls_run_concurrently(set_thread_count):
    set_thread_count(4)
    barrier = threading.Barrier(4, timeout=30)
    arrival_indices = map_views(lambda _: parallel_map(lambda _: barrier.wait(), range(2)), 2, CPU)
    assert sorted(arrival_indices[0] + arrival_indices[1]) == [0, 1, 2, 3]


@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_views_run_in_calling_thread_only_with_autograd(set_thread_count, is_grad_enabled):
    set_thread_count(2)
    caller_id = threading.get_ident()
    with torch.set_grad_enabled(is_grad_enabled):
        states = map_views(lambda _: (torch.is_grad_enabled(), threading.get_ident() == caller_id), 3, CPU)
    assert states == [(is_grad_enabled, is_grad_enabled)] * 3


def test_cancellation_skips_pending_views(set_thread_count):
    set_thread_count(2)
    started_indices, canceled = [], threading.Event()

    def cancel_after_first_view(done_count):
        if done_count:
            raise Cancelled

    with pytest.raises(Cancelled):
        map_views(lambda i: started_indices.append(i) or (i and canceled.wait(30)), 20, CPU, cancel_after_first_view)
    canceled.set()
    map_views(abs, 2, CPU)  # drains the pool's queue
    assert set(started_indices) <= {0, 1, 2}


def test_depth_is_independent_of_thread_count(set_thread_count, tmp_path):
    capture, planes = create_capture(tmp_path, [create_camera(degrees) for degrees in (-9, 0, 9)]), []
    for thread_count in 1, 3:
        set_thread_count(thread_count)
        views = Reconstruction(capture, Settings(device="cpu")).geometry.views
        planes.append(torch.stack([view.planes for view in views]))
    assert torch.equal(*planes)
