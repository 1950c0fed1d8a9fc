"""A thread pool map with bounded memory, progress and cancellation."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import cv2

from snapsplat.core.progress import Progress

MAX_THREADS = 8  # each may hold a SIFT pyramid of about 300 MB


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], item_count: int, stage: str, progress: Progress
) -> list[Result]:
    """Return `function(item)` for each of the `item_count` `items`, in order, and report progress as `stage`.

    `items` is consumed in the calling thread, at most two items per thread ahead. An exception cancels pending items.
    """
    thread_count = min(MAX_THREADS, cv2.getNumberOfCPUs())  # it respects CPU affinity and container limits
    results: list[Result] = []
    pending: deque[Future[Result]] = deque()

    def collect_results(max_pending_count: int) -> None:
        while len(pending) > max_pending_count:
            results.append(pending.popleft().result())
            progress.step(stage, len(results), item_count)

    progress.step(stage, 0, item_count)
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            collect_results(2 * thread_count)
        collect_results(0)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
