"""The lock that keeps two batches, on any machines, from computing the same output at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from snapsplat.batch.staging import get_state_path, remove_partial_outputs
from snapsplat.batch.tasks import Task
from snapsplat.core.system.output_validation import check_writable

POLL_INTERVAL_SECONDS = 0.2


@contextmanager
def lock_task(task: Task) -> Iterator[bool]:
    """Hold the lock of the first output, and yield whether another process held it first. A crash releases it."""
    check_writable(task.outputs[0])
    lock, has_waited = _create_lock(task), False
    try:
        lock.acquire(blocking=False)
    except Timeout:
        has_waited = True
        lock.acquire(poll_interval=POLL_INTERVAL_SECONDS)
    try:
        remove_partial_outputs(task.outputs)
        yield has_waited
    finally:
        lock.release()


def clean_up_crashed_task(task: Task) -> None:
    """Delete the partial outputs of `task`, unless another batch has taken it over."""
    with suppress(OSError), _create_lock(task).acquire(blocking=False):  # Timeout is an OSError
        remove_partial_outputs(task.outputs)


def _create_lock(task: Task) -> FileLock:
    return FileLock(get_state_path(task.outputs[0], ".lock"), mode=0o666)  # a farm may run as another user
