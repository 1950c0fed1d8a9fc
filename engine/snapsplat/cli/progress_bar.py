"""Progress display: a bar if stderr is a terminal, and log lines otherwise."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from snapsplat.core.progress import Progress
from snapsplat.interface.console import LineProgress, escape_nonprintable

if TYPE_CHECKING:
    import rich.progress


class BarProgress(LineProgress):
    """Shows the current stage in one progress bar, and prints warnings as lines."""

    def __init__(self, display: "rich.progress.Progress") -> None:
        super().__init__()
        self._display = display
        self._task_id = display.add_task("Starting", total=None, estimate="")

    def step(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage, self._estimate_text = stage, ""
        description, estimate = escape_nonprintable(stage), self._estimate_text.removeprefix(", ")
        self._display.update(
            self._task_id, description=description, completed=done, total=total or 1, estimate=estimate
        )


@contextmanager
def open_progress_display() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield LineProgress()
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[estimate]}", markup=False),
        console=console.Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as display:
        yield BarProgress(display)
