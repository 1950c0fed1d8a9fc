"""Cooperative scheduling on Blender's main thread: long work is a generator that yields between short steps.

Tasks run in order of submission. They may hold references to data-blocks across steps, because `finish_tasks` runs
before undo and `discard_tasks` before a file is loaded.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

SLICE_SECONDS = 0.012  # no further step is started after this time
THREAD_WAIT_SECONDS = 0.005  # per step

type Steps[Result] = Generator[None, None, Result]


@dataclass(frozen=True)
class Task:
    steps: Steps[Any]
    tag: Any = None  # identifies the task to the code that started it
    on_finished: Callable[[], None] | None = None  # called after the task has left the queue, unless it raised


tasks: deque[Task] = deque()


def run_to_completion[Result](steps: Steps[Result]) -> Result:
    """Run all `steps` now and return their result."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def compute_in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Steps[Result]:
    """Return `function(*arguments)`, which must not access Blender's data, and yield while it runs."""
    from concurrent.futures import ThreadPoolExecutor, wait

    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *arguments)
    executor.shutdown(wait=False)  # closing the steps must not wait for the thread
    while not wait([future], THREAD_WAIT_SECONDS).done:
        yield
    return future.result()


def run_time_slice() -> None:
    """Advance the tasks for about SLICE_SECONDS."""
    deadline = time.perf_counter() + SLICE_SECONDS
    while tasks and time.perf_counter() < deadline:
        _run_step()


def finish_tasks() -> None:
    while tasks:
        _run_step()


def discard_tasks() -> None:
    while tasks:
        tasks.popleft().steps.close()


def _run_step() -> None:
    # The task is out of the queue during its step, so that an exception drops it and an operator cannot reenter it.
    task = tasks.popleft()
    with suppress(ReferenceError):  # the user has deleted the task's data-block
        try:
            next(task.steps)
            tasks.appendleft(task)
        except StopIteration:
            if task.on_finished:
                task.on_finished()
