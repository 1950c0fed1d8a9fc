"""The thread that runs an install or uninstall job, with its subprocesses, log and progress."""

import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from snapsplat.core.errors import Cancelled, InputError

from . import watchdog
from .install_directory import InstallDirectory

POLL_INTERVAL_SECONDS = 1.0  # between measurements of a command's progress
LOG_TAIL_BYTES = 4096
# Inherited from Blender or its shell, these would direct uv or the engine to another Python or torch build.
EXCLUDED_VARIABLES = {"PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_TORCH_BACKEND"}


class CommandError(Exception):
    """A command exited with a nonzero status. The message is extracted from its output."""


class InstallThread(threading.Thread):
    """Runs `job` on `directory`. The main thread reads the public attributes, and may call `request_cancel`."""

    def __init__(self, directory: InstallDirectory, job: Callable[["InstallThread"], None]) -> None:
        super().__init__(daemon=True)
        self.directory = directory
        self.stage, self.fraction, self.detail = "Starting", 0.0, ""
        self.error = ""
        self.is_canceled = False
        self._job = job
        self._process: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        try:
            self._job(self)
        except Cancelled:
            self.error = "Canceled. Install Engine reuses what has been downloaded"
        except InputError as error:
            self.error = str(error)
        except CommandError as error:
            self.error = f"{self.stage} failed: {error}"
        except OSError as error:
            self.error = f"{error.filename or self.directory.path}: {error.strerror or error}"
        except Exception as error:
            traceback.print_exc()
            self.error = f"{self.stage} failed: {error!r}"

    def request_cancel(self) -> None:
        self.is_canceled = True
        if self._process and self._process.stdin:
            self._process.stdin.close()  # the watchdog then kills the command

    def begin_stage(self, stage: str, fraction: float) -> None:
        self.stage, self.fraction, self.detail = stage, fraction, ""
        self.write_log(f"\n== {stage}")

    def write_log(self, line: str) -> None:
        with self.directory.log.open("a", encoding="utf-8", errors="replace") as log:
            print(line, file=log)

    def read_log_tail(self, start_offset: int = 0) -> str:
        """Return at most the last LOG_TAIL_BYTES of the log, and nothing before `start_offset`."""
        with suppress(OSError), self.directory.log.open("rb") as log:
            log.seek(max(start_offset, self.directory.log.stat().st_size - LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""

    def run_command(self, *command: str | Path, on_poll: Callable[[], None] = lambda: None, **variables: str) -> None:
        """Run `command` with the extra environment `variables`, log its output, and call `on_poll` periodically."""
        self.write_log(f"$ {subprocess.list2cmdline(command)}")
        start_offset = self.directory.log.stat().st_size
        with (
            self.directory.log.open("ab") as log,
            subprocess.Popen(
                [sys.executable, "-I", "-B", "-X", "utf8", watchdog.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.directory.temp_directory,
                env=get_command_environment() | variables,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            ) as self._process,
        ):
            if self.is_canceled:  # requested between two commands
                self.request_cancel()
            while self._process.returncode is None:
                on_poll()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(POLL_INTERVAL_SECONDS)
        if self.is_canceled:
            raise Cancelled
        if self._process.returncode:
            raise CommandError(extract_error_message(self.read_log_tail(start_offset)))


def get_command_environment() -> dict[str, str]:
    """Return the environment variables for uv and the engine."""
    variables = {name: value for name, value in os.environ.items() if name not in EXCLUDED_VARIABLES}
    # Unless the user has set it, Blender points SSL_CERT_FILE at its own bundle. uv then ignores the system's store.
    certificate_path = Path(variables.get("SSL_CERT_FILE", "")).resolve()
    if certificate_path.match("certifi/cacert.pem") and certificate_path.is_relative_to(Path(sys.prefix).resolve()):
        del variables["SSL_CERT_FILE"]
    # The ANSI code page of Windows cannot encode every user name. Isolated interpreters also need `-X utf8`.
    return variables | {"PYTHONUTF8": "1"}


def extract_error_message(output: str) -> str:
    """Return, as one line, uv's text between "error:" and "hint:", or else the last line of `output`."""
    _, marker, message = output.partition("error: ")
    message = message.partition("hint:")[0] if marker else output.strip().rpartition("\n")[2]
    return " ".join(message.split()) or "the process was killed, possibly because memory ran out"
