"""Decorators for numba kernels that release the GIL, and the thread pools that run them."""

import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

f32 = np.float32  # numba promotes any expression with a bare Python float to float64
Float32Array = NDArray[np.float32]

CHUNKS_PER_THREAD = 4  # balances the load when chunks differ in cost
MAX_CONCURRENT_VIEWS = 8  # bounds memory: each view holds its own cost volumes

jit_inline: Callable[[Callable[..., Any]], Any] = numba.njit(inline="always", fastmath=True, error_model="numpy")


_thread_local_pools, _thread_count_lock = threading.local(), threading.Lock()


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` without the GIL, and cache it on disk.

    numba's cache notices changes only in the kernel's own file, so its name gets a checksum of what else it uses.
    """
    dependencies = {str(Path(__file__).with_name("simd.py")): ""}
    _collect_dependencies(function, dependencies)
    values = (value or _compute_file_checksum(name) for name, value in dependencies.items())
    function.__qualname__ += f"_{zlib.crc32(' '.join(values).encode()):08x}"
    return numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")(function)


def _collect_dependencies(function: Any, dependencies: dict[str, str]) -> None:
    """Add the numeric constants that `function` uses, and with empty values the files of the functions it calls."""
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float):
            dependencies[f"{function.__module__}.{name}"] = repr(value)
        elif hasattr(value, "py_func"):
            dependencies[value.py_func.__code__.co_filename] = ""
            _collect_dependencies(value.py_func, dependencies)


@cache
def _compute_file_checksum(path: str) -> str:
    return str(zlib.crc32(Path(path).read_bytes()))


def _get_thread_pool(threads_per_worker: int) -> ThreadPoolExecutor:
    """Return a pool that is local to the calling thread, so that nested parallel calls cannot deadlock."""
    # numba's threading layers conflict with torch's OpenMP runtime on some systems, and triple the compile time.
    pools, thread_count = vars(_thread_local_pools), torch.get_num_threads()
    if (key := f"{thread_count} {threads_per_worker}") not in pools:
        worker_count = thread_count // threads_per_worker
        pools[key] = ThreadPoolExecutor(worker_count, "snapsplat", _set_worker_thread_count, (threads_per_worker,))
        # Start all workers now, so that none is changing torch's default count when the caller starts another thread.
        list(pools[key].map(threading.Barrier(worker_count).wait, [None] * worker_count))
    return pools[key]


def _set_worker_thread_count(thread_count: int) -> None:
    """Set torch's thread count for this thread only.

    `torch.set_num_threads` also sets the default for future threads, which a temporary thread restores.
    """
    with _thread_count_lock:
        restore_thread = threading.Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
        torch.set_num_threads(thread_count)
        restore_thread.start()
        restore_thread.join()


def _map_on_pool[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int
) -> Iterator[Result]:
    """Map `function` over `items` in order, with torch's threads divided among at most `max_workers` workers."""
    thread_count = torch.get_num_threads()
    if min(max_workers, thread_count, len(items)) <= 1:
        return map(function, items)
    return _get_thread_pool(max(thread_count // len(items), -(-thread_count // max_workers))).map(function, items)


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function` over `items` on up to `torch.get_num_threads()` threads."""
    return list(_map_on_pool(function, items, torch.get_num_threads()))


def map_views[Result](
    function: Callable[[int], Result],
    view_count: int,
    device: torch.device,
    progress_callback: Callable[[int], None] = lambda _: None,
) -> list[Result]:
    """Call `function` for each view index. `progress_callback` gets the finished count, and may raise to cancel.

    One view's tensors are too small to occupy several cores, so on the CPU the views run in parallel. With autograd
    enabled they run serially: the gradient accumulation order would vary and make training nondeterministic.
    """
    is_parallel, indices, results = device.type == "cpu" and not torch.is_grad_enabled(), range(view_count), []
    progress_callback(0)
    for result in (
        _map_on_pool(torch.no_grad()(function), indices, MAX_CONCURRENT_VIEWS)
        if is_parallel
        else map(function, indices)
    ):
        results.append(result)
        if len(results) < view_count:
            progress_callback(len(results))
    return results


def parallel_for(kernel: Callable[..., None], count: int, *arguments: object) -> None:
    """Call `kernel(start, stop, *arguments)` in parallel on chunks that cover `range(count)`."""
    chunk_size = max(1, -(-count // (CHUNKS_PER_THREAD * torch.get_num_threads())))
    parallel_map(lambda start: kernel(start, min(start + chunk_size, count), *arguments), range(0, count, chunk_size))


def _allocate_flat(size: int) -> Float32Array:
    """Return `size` uninitialized floats, 64-byte aligned: a vector that spans two cache lines loads at half speed."""
    buffer = np.empty(size + 16, np.float32)  # numpy, unlike torch, requests huge pages
    offset = -np.intp(buffer.ctypes.data) % 64 // 4
    return buffer[offset : offset + size]


allocate_scratch = jit_inline(_allocate_flat)  # for use inside kernels


def allocate_aligned(*shape: int) -> Float32Array:
    """Return an uninitialized, 64-byte aligned array of `shape`, for use outside kernels."""
    return _allocate_flat(math.prod(shape)).reshape(shape)
