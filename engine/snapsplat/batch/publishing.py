"""Replace a task's outputs, after backing up each existing file that the task did not write itself."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from snapsplat.batch.cache import CacheRecord, compute_file_digest
from snapsplat.batch.staging import stage_outputs
from snapsplat.batch.tasks import Task
from snapsplat.core.system.atomic_write import write_atomically

BACKUP_DIRECTORY_NAME = "backups"


@dataclass(frozen=True)
class PublishedOutputs:
    digests: list[str]
    sizes: list[int]  # in bytes
    backups: dict[str, str]  # output -> the copy of the file that it replaced


def publish_outputs(task: Task, record: CacheRecord, write_outputs: Callable[[list[Path]], None]) -> PublishedOutputs:
    """Call `write_outputs` with a temporary path for each output. No output changes unless the call succeeds."""
    backups = {}
    with stage_outputs(task.outputs) as temp_paths:
        write_outputs(temp_paths)
        digests = [compute_file_digest(temp_path) for temp_path in temp_paths]
        sizes = [temp_path.stat().st_size for temp_path in temp_paths]
        for output, digest in zip(task.outputs, digests, strict=True):
            if output.exists() and (old_digest := compute_file_digest(output)) not in (digest, *record.own_digests):
                backups[str(output)] = str(_back_up_file(output, old_digest))
    return PublishedOutputs(digests, sizes, backups)


def _back_up_file(path: Path, digest: str) -> Path:
    """Copy `path` to backups/N/ beside it, for the first N that is unused or holds the same content."""
    candidates = (path.parent / BACKUP_DIRECTORY_NAME / str(number) / path.name for number in count(1))
    backup_path = next(item for item in candidates if not item.exists() or compute_file_digest(item) == digest)
    with write_atomically(backup_path) as temp_path:
        shutil.copy2(path, temp_path)
    return backup_path
