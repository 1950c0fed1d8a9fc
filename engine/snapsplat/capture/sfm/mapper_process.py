"""Execution of COLMAP's mapper in a child process, which runs this module.

A separate process can be canceled immediately, contains the abort of a failed native assertion, and keeps pycolmap's
OpenMP runtime apart from torch's. The two processes exchange files in a temporary directory.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.progress import Progress

PROBLEM_FILE_NAME = "problem.npz"
SOLUTION_FILE_NAME = "solution.npz"
REGISTERED_MARKER = "<registered>"  # the child prints it for each registered image
POLL_INTERVAL_SECONDS = 0.2
PROGRESS_STAGE = "Solving cameras"


def run_mapper(problem: Mapping[str, Any], progress: Progress) -> dict[str, NDArray[Any]] | None:
    """Return `mapper.map_images(problem)`, computed in a child process. An exception from `progress` kills it."""
    image_count = len(problem["camera_indices"])
    with TemporaryDirectory(prefix="snapsplat-") as directory_name:
        directory = Path(directory_name)
        log_path = directory / "log"
        np.savez(directory / PROBLEM_FILE_NAME, **problem)
        # The child inherits `sys.path`, so that it imports the same packages however the parent found them.
        command = [sys.executable, "-P", "-m", __name__, directory_name]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with (
            log_path.open("wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
        ):
            try:
                while not _wait_for_exit(process, POLL_INTERVAL_SECONDS):
                    registered_count = log_path.read_bytes().count(REGISTERED_MARKER.encode())
                    progress.step(PROGRESS_STAGE, min(registered_count, image_count - 1), image_count)
            finally:
                process.kill()
        if process.returncode:
            last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"COLMAP's mapper exited with status {process.returncode}: {last_line}")
        progress.step(PROGRESS_STAGE, image_count, image_count)
        if not (directory / SOLUTION_FILE_NAME).exists():
            return None
        with np.load(directory / SOLUTION_FILE_NAME) as solution:
            return dict(solution)


def _wait_for_exit(process: subprocess.Popen[bytes], timeout_seconds: float) -> bool:
    """Return whether `process` exits within `timeout_seconds`."""
    try:
        process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _run_child(directory: Path) -> None:
    """Solve the problem file in `directory`, and write the solution file if there is a solution."""
    from snapsplat.capture.sfm.mapper import map_images

    problem = dict(np.load(directory / PROBLEM_FILE_NAME))
    if solution := map_images(problem, directory, lambda: print(REGISTERED_MARKER, flush=True)):
        np.savez(directory / SOLUTION_FILE_NAME, **solution)


if __name__ == "__main__":
    _run_child(Path(sys.argv[1]))
