"""Runs tasks in persistent worker processes on this machine, one per GPU. They use pipes, so no port is opened."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue

from snapsplat import __version__
from snapsplat.batch.execution import is_small_task, run_task
from snapsplat.batch.locking import clean_up_crashed_task
from snapsplat.batch.results import TaskResult
from snapsplat.batch.tasks import Task
from snapsplat.core.errors import Cancelled
from snapsplat.core.progress import Progress
from snapsplat.core.system.process import tune_process
from snapsplat.pipeline.sequence_solver import SequenceSolver

MAX_DEFAULT_CPU_WORKERS = 4  # each uses about 0.5 GB
MIN_TASKS_PER_CPU_WORKER = 4  # fewer tasks do not amortize a worker's start-up time


class WorkerProcess:
    """A process that starts on first use and restarts after a crash.

    A ProcessPoolExecutor would fail every running task when one worker dies, and cannot stop a running task.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._is_closed = False
        self._connection: tuple[BaseProcess, Connection] | None = None

    def run_task(self, task: Task, retry_count: int, progress: Progress) -> TaskResult:
        """Run `task`, and repeat it in a new process up to `retry_count` times after a crash."""
        while True:
            process, pipe = self._ensure_started()
            try:
                pipe.send(task)
                result, is_final = pipe.recv()
            except (EOFError, OSError):
                result, is_final = None, False
            if is_final:
                return result
            self.kill_process()  # a CUDA error leaves the process's context unusable
            clean_up_crashed_task(task)
            result = result or TaskResult.from_worker_exit(f"exit status {process.exitcode}")
            if not retry_count or self._is_closed:
                return result
            retry_count -= 1
            progress.note(f"{task.label}: {result.error}; retrying")

    def kill_process(self, *, prevent_restart: bool = False) -> None:
        with self._lock:
            self._is_closed |= prevent_restart
            connection, self._connection = self._connection, None
            if connection:
                process, _ = connection
                process.kill()
                process.join()

    def _ensure_started(self) -> tuple[BaseProcess, Connection]:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if not self._connection:
                context = multiprocessing.get_context("spawn")  # a CUDA context is invalid after a fork
                parent_pipe, child_pipe = context.Pipe()
                process = context.Process(target=_serve_tasks, args=(child_pipe, self._environment))
                process.start()
                child_pipe.close()
                self._connection = process, parent_pipe
            return self._connection


def run_on_local_workers(
    tasks: Sequence[Task], worker_count: int | None, retry_count: int, progress: Progress
) -> Iterator[tuple[Task, TaskResult]]:
    """Yield each task with its result as it finishes. `worker_count=None` starts one worker per GPU."""
    may_use_several_gpus = len(tasks) > 1 and any(task.shot.settings.device != "cpu" for task in tasks)
    gpu_count = _count_gpus() if may_use_several_gpus else 0
    worker_count = min(worker_count or gpu_count or choose_cpu_worker_count(tasks), len(tasks))
    workers = [WorkerProcess(environment) for environment in create_worker_environments(worker_count, gpu_count)]
    progress.note(f"{len(tasks)} to compute, {len(workers)} at a time")
    idle_workers: SimpleQueue[WorkerProcess] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_on_idle_worker(task: Task) -> TaskResult:
        worker = idle_workers.get()
        try:
            return worker.run_task(task, retry_count, progress)
        finally:
            idle_workers.put(worker)

    thread_pool = ThreadPoolExecutor(len(workers))
    try:
        futures = {thread_pool.submit(run_on_idle_worker, task): task for task in tasks}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        thread_pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill_process(prevent_restart=True)
        thread_pool.shutdown()


def choose_cpu_worker_count(tasks: Sequence[Task]) -> int:
    """Return 1, unless there are many tasks and all are too small to use several cores efficiently."""
    worker_count = min(_count_available_cores(), MAX_DEFAULT_CPU_WORKERS, len(tasks) // MIN_TASKS_PER_CPU_WORKER)
    return worker_count if worker_count > 1 and all(map(is_small_task, tasks)) else 1


def create_worker_environments(worker_count: int, gpu_count: int) -> list[dict[str, str]]:
    """Return each worker's environment: an equal part of the cores, and a visible GPU in round-robin order."""
    if worker_count == 1:
        return [{}]
    thread_variables = {"OMP_NUM_THREADS": str(max(1, _count_available_cores() // worker_count))}
    if not gpu_count:
        return [thread_variables] * worker_count
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    device_ids = visible_devices.split(",") if visible_devices else range(gpu_count)
    return [
        thread_variables | {"CUDA_VISIBLE_DEVICES": str(device_ids[index % gpu_count]).strip()}
        for index in range(worker_count)
    ]


def _count_available_cores() -> int:
    """Return the core count, as limited by OMP_NUM_THREADS or the CPU affinity that a render farm sets."""
    if (thread_limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(thread_limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count_gpus() -> int:
    """Return the number of GPUs that torch can use, which may be fewer than the driver reports."""
    if "+cpu" in version("torch") or sys.platform == "darwin" or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0  # avoids importing torch, which takes a second
    import torch

    return torch.cuda.device_count()


def _serve_tasks(pipe: Connection, environment: dict[str, str]) -> None:
    """The worker's main loop: receive a task, and send `(result, is_final)`. A result that is not final is retried."""
    os.environ.update(environment)  # torch reads these when the first task imports it
    tune_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the process group; the parent kills its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError), SequenceSolver() as solver:
        while True:
            task = pipe.recv()
            try:
                response = run_task(task, __version__, solver), True
            except Exception as error:
                traceback.print_exc()
                response = TaskResult.from_exception(error), False
            pipe.send(response)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
