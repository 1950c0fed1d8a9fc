"""Write files atomically."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snapsplat.core.system.output_validation import is_disk_full


class WriteError(OSError):
    """An operating system error whose message names the output instead of a temporary file."""

    def __str__(self) -> str:
        return f"{self.filename}: cannot be written: {self.strerror}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the directory and suffix of `path`, which replaces `path` on success.

    Missing directories are created. The permissions of an existing file are preserved.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")
    try:
        yield temp_path
        with temp_path.open("r+b") as file:
            os.fsync(file.fileno())
        replace_file(temp_path, target)
    except OSError as error:
        is_about_another_file = error.filename and Path(error.filename) != temp_path  # which the block was reading
        if is_about_another_file and not is_disk_full(error):
            raise
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temp_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with the group and the permissions of an existing `target`."""
    with suppress(OSError):  # `target` does not exist, or the file system has no permission bits
        status = target.stat()
        source.chmod(status.st_mode & 0o777)
        if hasattr(os, "chown"):
            os.chown(source, -1, status.st_gid)
    source.replace(target)
