"""Skips the tasks that are up to date, and distributes the rest to local workers or a cluster."""

from collections.abc import Generator, Sequence

from snapsplat.batch.execution import get_cached_result
from snapsplat.batch.results import TaskResult
from snapsplat.batch.tasks import Task
from snapsplat.core.progress import Progress


def run_tasks(
    tasks: Sequence[Task],
    scheduler_address: str | None,
    worker_count: int | None,
    retry_count: int,
    force: bool,
    progress: Progress,
) -> Generator[tuple[Task, TaskResult]]:
    """Yield each task with its result as it finishes. `force` ignores the cache records.

    Closing the generator stops the workers. No worker is started if all tasks are up to date.
    """
    pending_tasks = []
    for task in tasks:
        if task.error:
            yield task, TaskResult("failed", error=task.error, is_invalid_input=True)
        elif not force and (result := get_cached_result(task)):
            yield task, result
        else:
            pending_tasks.append(task)
    if not pending_tasks:
        return
    if scheduler_address:
        from snapsplat.batch.cluster import run_on_cluster

        yield from run_on_cluster(pending_tasks, scheduler_address, retry_count, progress)
    else:
        from snapsplat.batch.local import run_on_local_workers

        yield from run_on_local_workers(pending_tasks, worker_count, retry_count, progress)
