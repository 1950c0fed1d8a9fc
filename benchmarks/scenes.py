"""Quality, size, wall time and peak memory of `snapsplat reconstruct`, a fresh process per case.

python benchmarks/scenes.py SCENES [--only WORD ...] [--program baseline.py | --warm] [--keep DIR] [-- options]
"""

import tuned  # noqa: F401

# isort: split
import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from cases import find_cases

from snapsplat import read_splats, write_transforms
from snapsplat.cli import entry_point

COLUMNS = ("PSNR", "SSIM", "whole", "undilated", "covered", "splats/px", "seconds", "CPU s", "peak MB")
DECIMAL_COUNTS = (2, 3, 2, 2, 3, 2, 1, 1, 0)


def measure_process(*command: str | Path) -> tuple[float, float, float]:
    """Run Python with `command`. Return wall seconds, CPU seconds and peak RSS in MB. Needs Linux."""
    # A child's ru_maxrss starts at its parent's RSS, so a small intermediate process spawns and measures it.
    launcher_script = (
        "import os,sys; use=os.wait4(os.spawnv(os.P_NOWAIT,sys.argv[1],sys.argv[1:]),0); print(use[1],*use[2][:3])"
    )
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-S", "-c", launcher_script, sys.executable, *command], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    status, user, system, kilobytes = map(float, process.stdout.splitlines()[-1].split())
    if status:
        sys.exit(process.stderr)
    return seconds, user + system, kilobytes / 1e3


def measure_warm_command(*arguments: str | Path) -> tuple[float, float, float]:
    """Run a CLI command twice in this process. Return the second run's wall and CPU seconds, and NaN for the RSS."""
    for _ in range(2):
        wall, cpu = time.perf_counter(), time.process_time()
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as output:
            status = entry_point.run_command([*map(str, arguments)])
        if status:
            sys.exit(output.getvalue())
    return time.perf_counter() - wall, time.process_time() - cpu, np.nan


def print_row(label: str, values: list[float]) -> None:
    print(
        f"| {label} |",
        *(f"{value:.{digits}f} |" for value, digits in zip(values, DECIMAL_COUNTS, strict=True)),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="cases whose scene or name contains one of these words")
    parser.add_argument("--program", type=Path, help="measure `python PROGRAM INPUT OUT.ply` instead")
    parser.add_argument("--warm", action="store_true", help="time each case's second run in this process")
    parser.add_argument("--keep", type=Path, help="a directory for the results")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options, rows = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :], {}

    print("| case |", *(f"{column} |" for column in COLUMNS), "\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for case in find_cases(arguments.scenes, arguments.only):
        with tempfile.TemporaryDirectory() as directory:
            output = (arguments.keep or Path(directory)) / f"{case.scene.name}-{case.name}.ply"
            output.parent.mkdir(parents=True, exist_ok=True)
            write_transforms(case.read_views(case.inputs), Path(directory, "transforms.json"))
            cli_arguments = ["reconstruct", directory, "-o", output, *options]
            command = (
                [arguments.program, directory, output] if arguments.program else ["-m", "snapsplat", *cli_arguments]
            )
            cost = measure_warm_command(*cli_arguments) if arguments.warm else measure_process(*command)
            splats = read_splats(output)
        rows[case.label] = [*case.score_splats(splats).values(), len(splats) / case.input_pixels, *cost]
        print_row(case.label, rows[case.label])
    for name in [*sorted({label.split()[-1] for label in rows}), ""]:
        print_row(f"mean {name}".strip(), np.mean([row for label, row in rows.items() if label.endswith(name)], 0))


if __name__ == "__main__":
    main()
