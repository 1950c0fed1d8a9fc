"""Helpers that run the `snapsplat` executable on small synthetic captures."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import synthetic

TIMEOUT_SECONDS = 300  # the first run compiles the kernels
IMAGE_SIZE = (96, 72)
BATCH_DEFAULTS = '[defaults]\nrefine = 1\nsubpixel = 1\noutput = "out/{name}.ply"\n'


def create_fault_environment(fault_directory):
    """Return the environment variables that activate faults/sitecustomize.py."""
    paths = [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")]
    return {"FAULTS": str(fault_directory), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def start_cli(*arguments, fault_directory=None, **popen_options):
    """Yield the running process, and kill it when the block ends."""
    environment = os.environ | (create_fault_environment(fault_directory) if fault_directory else {})
    command = [sys.executable, "-m", "snapsplat", *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **streams | popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_cli(*arguments, **options):
    with start_cli(*arguments, **options) as process:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def write_captures(directory, names, view_count=2):
    for seed, name in enumerate(names):
        synthetic.write_capture(directory / name, view_count=view_count, size=IMAGE_SIZE, seed=seed)


def write_batch(directory, names, extra_text=""):
    """Write a capture per name, and a batch file whose first shot matches them all. Return the file's path."""
    write_captures(directory / "in", names)
    batch_path = directory / "shots.toml"
    batch_path.write_text(f'{BATCH_DEFAULTS}[[shot]]\ninput = "in/*"\n{extra_text}', encoding="utf-8")
    return batch_path


def read_report_values(batch_path, key="status"):
    report = json.loads(batch_path.with_suffix(".report.json").read_text())
    return {shot["name"]: shot[key] for shot in report["shots"]}


def read_directory_contents(directory):
    """Return each entry's bytes by name (False for a subdirectory), excluding the cache records."""
    paths = (path for path in directory.iterdir() if path.name != ".snapsplat")
    return {path.name: path.is_file() and path.read_bytes() for path in paths}
