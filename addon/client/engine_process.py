"""The engine subprocess and its temporary directory. Two threads serve its pipes, so Blender never blocks on one."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snapsplat.core.system.closed_pipe import suppress_closed_pipe

SHUTDOWN_TIMEOUT_SECONDS = 0.05  # from closing the engine's stdin to killing it


@dataclass(frozen=True)
class EngineExit:
    """The last item of an inbox: why the engine is no longer usable."""

    reason: str


class EngineProcess:
    """Runs `snapsplat.server` with the interpreter `python`. Decoded messages arrive in `inbox`."""

    def __init__(self, python: Path) -> None:
        self.python = python
        self.temp_directory = Path(tempfile.mkdtemp(prefix="snapsplat-"))
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.previews: dict[int, Any] = {}  # by request id, the latest splats only: they are too large to queue
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # messages, (path, bytes) pairs, or None to close
        self._packed_paths: set[Path] = set()
        self._log_path = self.temp_directory / "engine.log"
        try:
            with self._log_path.open("wb") as log_file:
                self.process = subprocess.Popen(
                    [python, "-P", "-X", "utf8", "-m", "snapsplat.server", self.temp_directory],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log_file,
                    env={name: value for name, value in os.environ.items() if name not in {"PYTHONHOME", "PYTHONPATH"}},
                    start_new_session=True,  # Ctrl+C in Blender's terminal must not kill it before it cleans up
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
        except OSError:
            shutil.rmtree(self.temp_directory)
            raise
        for target in (self._read_messages, self._write_messages):
            threading.Thread(target=target, daemon=True).start()

    def send_message(self, message: object) -> None:
        self._outbox.put(message)

    def write_packed_file(self, name: str, packed_file: Any) -> Path:
        """Queue `packed_file` for writing, once per `name`, and return its path. It precedes the next message."""
        path = self.temp_directory / name
        if path not in self._packed_paths:
            self._packed_paths.add(path)
            self._outbox.put((path, packed_file.data))
        return path

    def terminate_process(self) -> None:
        """Close the engine's stdin, kill it after SHUTDOWN_TIMEOUT_SECONDS, and remove the temporary directory."""
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.temp_directory, ignore_errors=True)

    def _write_messages(self) -> None:
        from snapsplat.interface.protocol import Codec

        assert self.process.stdin
        codec = Codec(self.temp_directory)
        try:
            # After a closed pipe the engine has exited, and `_read_messages` reports the cause.
            with suppress_closed_pipe(), self.process.stdin as pipe:
                while (item := self._outbox.get()) is not None:
                    if isinstance(item, tuple):
                        path, data = item
                        path.parent.mkdir(exist_ok=True)
                        path.write_bytes(data)
                    else:
                        pipe.write(codec.encode(item))
                        pipe.flush()
        except Exception as error:
            self.inbox.put(EngineExit(f"The request could not be sent to the engine ({error})"))

    def _read_messages(self) -> None:
        from snapsplat.interface.protocol import Codec, PreviewMessage, Response, VersionError

        assert self.process.stdout
        codec, reason = Codec(self.temp_directory), None
        try:
            with self.process.stdout as pipe:
                for line in pipe:
                    if not line.startswith(b"{"):  # a wrapper script around the interpreter may print other lines
                        continue
                    message = codec.decode(line)
                    if isinstance(message, PreviewMessage):
                        self.previews[message.id] = message.splats
                        continue
                    if isinstance(message, Response):
                        self.previews.pop(message.id, None)
                    self.inbox.put(message)
        except VersionError as error:
            reason = f"The engine at {self.python} is incompatible with this add-on ({error}): install the engine again"
        except Exception as error:
            reason = f"The engine's response could not be decoded ({error})"
        if reason:
            self.process.kill()
        self.process.wait()
        self.inbox.put(EngineExit(reason or self._describe_exit()))
        self._outbox.put(None)
        shutil.rmtree(self.temp_directory, ignore_errors=True)

    def _describe_exit(self) -> str:
        """Return an error message from the exit status and the last line of the engine's log."""
        if sys.platform != "win32" and self.process.returncode == -signal.SIGKILL:
            return (
                "The engine was killed (SIGKILL), as the system does when memory runs out. "
                "Try again, with a lower resolution or fewer views if it recurs"
            )
        log_text = ""
        with suppress(OSError):
            log_text = self._log_path.read_text("utf-8", errors="replace").strip()
        last_line = log_text.rpartition("\n")[2] or "no message"
        return f"The engine stopped with exit status {self.process.returncode} ({last_line})"
