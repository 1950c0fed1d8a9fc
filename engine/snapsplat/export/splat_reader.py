"""The engine's entry point for reading splat files."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.format_catalog import SOG_METADATA_NAME, get_format_suffix
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.formats import dispatch

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


def read_splats(path: Path | str, *, progress: Progress = NULL_PROGRESS) -> "Splats":
    """Return the finite splats of a file, in its own coordinates. Raise InputError if it is invalid.

    `progress.note` is told of anything in the file that is neither applied nor kept.
    """
    is_sog = get_format_suffix(path) == ".sog" or Path(path).name.lower() == SOG_METADATA_NAME
    return dispatch.read_splats(path, progress=progress, reader=_read_sog if is_sog else None)


def _read_sog(path: Path, warn: Callable[[str], None]) -> "Splats":
    from snapsplat.export.sog.reader import read_sog

    return read_sog(path, warn)
