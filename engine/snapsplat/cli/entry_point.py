"""The `snapsplat` executable: parse the arguments, run one command and exit with its status."""

import atexit
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from snapsplat.cli.arguments import build_parser
from snapsplat.core.system.process import ensure_unicode_paths, tune_process
from snapsplat.interface.console import EXIT_FAILURE, print_error, run_with_exit_status

SHUTDOWN_TIMEOUT_SECONDS = 8.0  # Docker and most render farms send SIGKILL 10 s after SIGTERM


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run one command in this process, and return its exit status."""

    def parse_and_dispatch() -> int | None:
        options = build_parser().parse_args(arguments)
        from snapsplat.cli.commands import COMMAND_HANDLERS  # late: --help and usage errors need no numpy

        return COMMAND_HANDLERS[options.command](options)

    return run_with_exit_status(parse_and_dispatch)


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit the process."""
    ensure_unicode_paths()
    tune_process()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # an unencodable file name must not fail the job
    received_signals: list[int] = []
    exit_status: int | None = None

    def handle_signal(signal_number: int, _frame: object) -> NoReturn:
        received_signals.append(signal_number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C skips the cleanup
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # farms send it to the process, and again to its group
        # Python discards an exception raised in a destructor or a C callback, so a timer enforces the exit.
        timer = threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, os._exit, [EXIT_FAILURE])
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt

    def exit_before_teardown() -> None:
        """Skip the destruction of modules, which takes 0.4 s once torch is imported."""
        if exit_status is None:  # an unhandled exception or --help: the interpreter sets the status
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        if received_signals and os.name == "posix":
            # A shell aborts its loop only if the child process was terminated by the signal.
            signal.signal(received_signals[0], signal.SIG_DFL)
            signal.raise_signal(received_signals[0])
        os._exit(exit_status)

    # Exit handlers run in reverse order, so this one follows those of every library that the command imports.
    atexit.register(exit_before_teardown)
    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    try:
        exit_status = run_command()
    except BaseException:  # a library that is interrupted during its import may raise another exception type
        if not received_signals:
            raise
        exit_status = EXIT_FAILURE
        print_error("stopped")
    sys.exit(exit_status)
