"""Run a command, and kill it when stdin closes: on Cancel, or when Blender exits or crashes."""

import os
import subprocess
import sys
import threading


def main() -> None:
    child = subprocess.Popen(
        sys.argv[1:],
        stdin=subprocess.DEVNULL,
        stdout=sys.stdout,  # on Windows, only explicit streams are inherited
        stderr=sys.stderr,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )

    def kill_on_stdin_close() -> None:
        os.read(sys.stdin.fileno(), 1)
        child.kill()

    threading.Thread(target=kill_on_stdin_close, daemon=True).start()
    os._exit(1 if child.wait() else 0)


if __name__ == "__main__":
    main()
