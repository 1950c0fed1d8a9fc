"""Read and write splat files in Blender's process, or through the engine for a format that needs it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.format_catalog import FORMATS, get_format_suffix
from snapsplat.core.progress import Progress

from ..client.auxiliary_engine import create_task_runner
from ..common.scheduler import Steps, compute_in_thread

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


class _WarningBuffer(Progress):
    """Collects the warnings of a worker thread, which must not access the UI."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def note(self, message: str) -> None:
        self.messages.append(message)


def create_reader(path: Path) -> "Callable[[Progress], Splats]":
    """Return a function that reads `path` in any thread."""
    from snapsplat.formats import dispatch
    from snapsplat.interface.protocol import ReadSplatsRequest

    if _needs_engine(path):
        return partial(create_task_runner(), ReadSplatsRequest(path))
    return lambda progress: dispatch.read_splats(path, progress=progress)


def create_writer(path: Path, axes: str) -> "Callable[[Splats, Progress], None]":
    """Return a function that writes splats to `path` in any thread."""
    from snapsplat.formats import dispatch
    from snapsplat.interface.protocol import WriteSplatsRequest

    if _needs_engine(path):
        run_task = create_task_runner()
        return lambda splats, progress: run_task(WriteSplatsRequest(splats, path, axes), progress)
    return lambda splats, progress: dispatch.write_splats(splats, path, axes=axes, progress=progress)


def run_in_thread[Result](function: Callable[[Progress], Result], progress: Progress) -> Steps[Result]:
    """Return the result of `function`, and pass its warnings to `progress` on the main thread."""
    warnings = _WarningBuffer()
    result = yield from compute_in_thread(function, warnings)
    for message in warnings.messages:
        progress.note(message)
    return result


def _needs_engine(path: Path) -> bool:
    suffix = get_format_suffix(path)
    return suffix is not None and FORMATS[suffix].needs_engine
