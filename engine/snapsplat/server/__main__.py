"""Serve requests from stdin until it closes. The pipe also closes if the parent process crashes."""

import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import BinaryIO

from snapsplat import __version__
from snapsplat.core.system.process import tune_process
from snapsplat.interface.protocol import Codec, Handshake
from snapsplat.server.worker import Worker


def _detach_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Return copies of stdin and stdout, and redirect the originals so that no library corrupts the protocol."""
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


def _exit_process(temp_directory: Path) -> None:
    """Delete `temp_directory` and exit immediately, even while a task is running."""
    for descriptor in (1, 2):  # both point to a log in `temp_directory`, and Windows cannot delete an open file
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # Rename first, so that the running task cannot create a file during the deletion.
    try:
        temp_directory = temp_directory.rename(temp_directory.with_name(f"{temp_directory.name}-ended"))
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
        os._exit(0)


def main(temp_directory: Path) -> None:
    tune_process()
    input_pipe, output_pipe = _detach_standard_streams()
    codec, output_lock = Codec(temp_directory), threading.Lock()

    def send_message(message: object) -> None:
        line = codec.encode(message)
        with output_lock:
            try:
                output_pipe.write(line)
                output_pipe.flush()
            except OSError:
                _exit_process(temp_directory)

    def read_messages() -> None:
        try:
            for line in input_pipe:
                worker.handle_message(codec.decode(line))
        except Exception:
            traceback.print_exc()
        _exit_process(temp_directory)

    os.environ["TMPDIR"] = str(temp_directory)  # so that the temporary files of libraries are deleted with it
    worker = Worker(send_message)
    send_message(Handshake(__version__))
    threading.Thread(target=read_messages, daemon=True).start()
    worker.process_requests()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
