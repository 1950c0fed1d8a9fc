"""The engine's entry point for writing splat files."""

from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.format_catalog import get_format_suffix
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.formats import dispatch

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


def write_splats(
    splats: "Splats", path: Path | str, *, axes: str = "capture", progress: Progress = NULL_PROGRESS
) -> None:
    """Write `splats` atomically, in the format of the suffix of `path`. Raise InputError if that is impossible.

    `axes` is "capture", "y-down", "y-up" or "z-up". glTF is always y-up, and so is SPZ unless "y-down".
    `progress.note` is told of anything that the format cannot store.
    """
    writer = _write_sog if get_format_suffix(path) == ".sog" else None
    dispatch.write_splats(splats, path, axes=axes, progress=progress, writer=writer)


def _write_sog(splats: "Splats", path: Path) -> None:
    from snapsplat.export.sog.writer import write_sog

    write_sog(splats, path)
