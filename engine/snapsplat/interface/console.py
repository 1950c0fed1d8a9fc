"""Console output and exit statuses. Results go to stdout; progress, warnings and errors go to stderr."""

import math
import sys
import time
from collections.abc import Callable, Iterable
from typing import TextIO

from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import describe_failure
from snapsplat.core.system.closed_pipe import suppress_closed_pipe
from snapsplat.core.system.output_validation import is_disk_full

EXIT_FAILURE, EXIT_INVALID_INPUT = 1, 2
EXIT_FAILED_RECONSTRUCTION = 3  # the output is written, but its input PSNR is too low
LOG_INTERVAL_SECONDS = 2.0


def run_with_exit_status(job: Callable[[], int | None]) -> int:
    """Run `job` and return its exit status. Input, OS and memory errors print one line instead of a traceback."""
    try:
        return job() or 0
    except (InputError, OSError) as error:
        print_error(str(error))
        return EXIT_INVALID_INPUT if isinstance(error, InputError) and not is_disk_full(error) else EXIT_FAILURE
    except UnicodeEncodeError as error:
        print_error(
            f"{error.object!r} is not representable in the locale's encoding, {error.encoding}; set PYTHONUTF8=1"
        )
        return EXIT_INVALID_INPUT
    except MemoryError:
        print_error("out of memory; lower --resolution or --subpixel, or select fewer views")
        return EXIT_FAILURE


def get_reconstruction_exit_status(input_psnr: float | None) -> int:
    return EXIT_FAILED_RECONSTRUCTION if describe_failure(input_psnr) else 0


def combine_exit_statuses(statuses: Iterable[int]) -> int:
    """Return the most severe of `statuses`, which is the lowest above 0, or 0 if all are."""
    return min(filter(None, statuses), default=0)


def print_message(text: str, stream: TextIO | None = None) -> None:
    """Print and flush one line to `stream` (default stdout). Control characters from users' files are escaped."""
    with suppress_closed_pipe():  # a closed pipe, as with `| head`, must not abort the job
        print(escape_nonprintable(text), file=stream or sys.stdout, flush=True)


def print_error(text: str) -> None:
    print_message(f"snapsplat: {text}", sys.stderr)


def escape_nonprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class LineProgress(Progress):
    """Progress for log files: one line when a stage starts, and then at most one per LOG_INTERVAL_SECONDS."""

    def __init__(self) -> None:
        self._stage, self._next_log_time, self._estimate_text = "", 0.0, ""

    def step(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._estimate_text = ""
        if stage != self._stage or time.monotonic() >= self._next_log_time:
            self._stage, self._next_log_time = stage, time.monotonic() + LOG_INTERVAL_SECONDS
            print_message(f"{stage}: {done}/{total}{self._estimate_text}" if total else stage, sys.stderr)

    def update_estimate(self, remaining_seconds: float, psnr: float | None) -> None:
        minutes, seconds = divmod(math.ceil(remaining_seconds), 60)
        self._estimate_text = f", {minutes}:{seconds:02} left" + ("" if psnr is None else f", {psnr:.1f} dB")

    def note(self, message: str) -> None:
        print_message(f"note: {message}", sys.stderr)
