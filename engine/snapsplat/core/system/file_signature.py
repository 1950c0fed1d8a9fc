"""Detect changes to a file without reading it."""

from pathlib import Path

FileSignature = tuple[int, int, int]


def get_file_signature(path: Path) -> FileSignature:
    """Return (size, mtime, ctime), with times in nanoseconds. Copy tools can restore mtime, but not ctime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
