"""Runs tasks on a dask.distributed cluster. All machines must see the same files at the same paths."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from snapsplat import __version__
from snapsplat.batch.execution import run_task
from snapsplat.batch.locking import clean_up_crashed_task
from snapsplat.batch.results import TaskResult
from snapsplat.batch.tasks import Task
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.pipeline.sequence_solver import SequenceSolver

CONNECT_TIMEOUT_SECONDS = 10


def run_on_cluster(
    tasks: Sequence[Task], address: str, retry_count: int, progress: Progress
) -> Iterator[tuple[Task, TaskResult]]:
    """Submit `tasks` to the scheduler at `address`, and yield each with its result as it finishes."""
    try:
        from distributed import Client, KilledWorker, as_completed
        from distributed.utils import silence_logging_cmgr
    except ImportError as error:
        raise InputError('--scheduler needs dask; install it with: pip install "dask[distributed]"') from error
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise InputError(f"{address}: --scheduler must be an address such as tcp://host:8786") from error
    except OSError as error:
        raise OSError(f"{address}: no dask scheduler responded within {CONNECT_TIMEOUT_SECONDS} s") from error

    def submit_task(task: Task) -> Any:
        return client.submit(_run_task_on_worker, task, __version__, retries=retry_count, pure=False)

    def get_result(task: Task, future: Any) -> TaskResult:
        try:
            return future.result()
        except KilledWorker as error:
            clean_up_crashed_task(task)
            return TaskResult.from_worker_exit(f"last at {error.last_worker.address}")
        except CancelledError as error:
            raise OSError(
                f"{address}: the scheduler disconnected or canceled the batch; rerun to compute the remaining tasks"
            ) from error
        except Exception as error:
            return TaskResult.from_exception(error)

    # If the scheduler disconnects, dask logs a traceback for each reconnection attempt.
    with silence_logging_cmgr(logging.CRITICAL), client:
        worker_count = len(client.nthreads())
        concurrency = f"{worker_count} at a time" if worker_count else "waiting for a worker to join"
        progress.note(f"{len(tasks)} to compute, {concurrency}")
        futures = {submit_task(task): task for task in tasks}
        retry_tasks = []
        for future in as_completed(futures, loop=client.loop):
            task = futures.pop(future)
            if future.status == "error" and isinstance(future.exception(), KilledWorker):
                retry_tasks.append(task)
            else:
                yield task, get_result(task, future)
            future.release()  # otherwise dask recomputes the task if the worker that holds its result dies
        # dask fails every task queued on a dead worker. Resubmitted one at a time, only the one that crashes it fails.
        for task in retry_tasks:
            yield task, get_result(task, submit_task(task))


def _run_task_on_worker(task: Task, engine_version: str) -> TaskResult:
    """Run `task` with a solver that is stored on the dask worker, so that its tasks share the cached keyframe."""
    from distributed import get_worker

    solver = vars(get_worker()).setdefault("snapsplat_solver", SequenceSolver())
    return run_task(task, engine_version, solver)
