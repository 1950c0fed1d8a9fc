"""Staging of a task's outputs: all are written to temporary paths before any replaces an existing file."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from snapsplat.core.system.atomic_write import replace_file


def get_state_path(output: Path, suffix: str) -> Path:
    """Return the path of the cache record or the lock of the task whose first output is `output`."""
    return output.parent / ".snapsplat" / f"{_hash_name(output.name)}{suffix}"


@contextmanager
def stage_outputs(outputs: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a path in a hidden directory beside each output. If the block succeeds, move the files to `outputs`."""
    targets = [output.resolve() for output in outputs]
    temp_directories = [target.with_name(_get_staging_prefix(outputs) + secrets.token_hex(4)) for target in targets]
    temp_paths = [directory / output.name for directory, output in zip(temp_directories, outputs, strict=True)]
    try:
        for directory in temp_directories:
            directory.mkdir(parents=True)
        yield temp_paths
        for temp_path, target in zip(temp_paths, targets, strict=True):
            replace_file(temp_path, target)
    finally:
        for directory in temp_directories:
            shutil.rmtree(directory, ignore_errors=True)


def strip_staging_directories(message: str) -> str:
    """Return `message` with each temporary path replaced by the path of its output."""
    return re.sub(r"\.partial-[0-9a-f]+-[0-9a-f]+[/\\]", "", message)


def remove_partial_outputs(outputs: Sequence[Path]) -> None:
    """Delete the staging directories that a killed worker left beside `outputs`. Hold the task's lock."""
    for target in (Path(os.path.realpath(output)) for output in outputs):
        for directory in target.parent.glob(f"{_get_staging_prefix(outputs)}*"):
            shutil.rmtree(directory, ignore_errors=True)


def _get_staging_prefix(outputs: Sequence[Path]) -> str:
    """Return a prefix that only tasks with the same lock share."""
    return f".partial-{_hash_name(str(Path(os.path.realpath(outputs[0].parent), outputs[0].name)))}-"


def _hash_name(name: str) -> str:
    """Return 16 hex digits for use in derived file names, since the name itself may be at the length limit."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
