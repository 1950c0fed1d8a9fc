"""Validate output paths before a job starts, and summarize its output afterward."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.errors import InputError

if TYPE_CHECKING:
    from snapsplat.core.views import Capture


def check_writable(path: Path) -> None:
    """Raise InputError unless a regular file can be written at `path`.

    It creates a temporary file in the nearest existing directory: permission bits are unreliable on shared storage.
    """
    target = Path(os.path.realpath(path))
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise InputError(f"{path}: this is a directory or a device; name a file")
            if not os.access(target, os.W_OK):
                raise InputError(f"{path}: the file is read-only; choose another name")
        # On Windows before Python 3.14, `tempfile` retries a PermissionError 2**31 times.
        directory = next((parent for parent in target.parents if parent.exists()), target)
        (probe_path := directory / f".probe-{secrets.token_hex(6)}").touch(exist_ok=False)
        with suppress(OSError):  # a virus scanner may hold it open
            probe_path.unlink()
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}); choose another path") from error


def check_outputs_differ_from_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise InputError if an output is an input. File ids are compared, since links and case folding alias paths."""
    existing_outputs = {file_id: path for path in outputs if (file_id := _get_file_id(path))}
    for path in inputs if existing_outputs else ():
        if (file_id := _get_file_id(path)) in existing_outputs:
            output = existing_outputs[file_id]
            raise InputError(f"{output}: this is one of the inputs, and would be overwritten; choose another output")


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` or its cause is a space or quota error. Writers wrap those in InputError too."""
    cause = error if isinstance(error, OSError) else error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def list_capture_files(capture: "Capture") -> list[Path]:
    """Return `capture.source`, followed by the image, mask and depth map of each view."""
    return [capture.source, *(path for view in capture.views for path in (view.photo, view.mask, view.depth) if path)]


def format_output_summary(splat_count: int, size_bytes: int, seconds: float) -> str:
    return f"{splat_count:,} splats, {size_bytes / 1e6:,.1f} MB, {seconds:.1f} s"


def _get_file_id(path: Path) -> tuple[int, int | str] | None:
    """Return (device, inode), or None if `path` is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino or os.path.realpath(path)  # some network drives report inode 0 for all files
