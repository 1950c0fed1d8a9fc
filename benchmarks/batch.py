"""Time a batch of small shots against separate commands, and measure its memory use.

python benchmarks/batch.py [--shots 100] [--separate 100] [-- more options for `snapsplat batch`]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import synthetic

COMMAND = [sys.executable, "-m", "snapsplat"]
IMAGE_SIZE = (160, 120)  # of each of a shot's three images


def time_command(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def get_child_cpu_seconds() -> float:
    """Return the CPU time of all finished child processes and their workers. Always zero on Windows."""
    return os.times().children_user + os.times().children_system


def measure_batch(batch_path: Path, options: list[str]) -> tuple[float, list[float]]:
    """Run a batch. Return its wall time in seconds, and the total RSS of its processes in MB after each shot."""
    start, megabytes = time.perf_counter(), []
    with psutil.Popen([*COMMAND, "batch", batch_path, *options], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith("[") and "100%" not in line:  # after the last shot the workers are exiting
                megabytes.append(sum(member.memory_info().rss for member in [process, *process.children()]) / 1e6)
        if process.wait():
            sys.exit("the batch failed")
    return time.perf_counter() - start, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shots", type=int, default=100)
    parser.add_argument("--separate", type=int, help="time only this many separate commands, and scale up")
    parser.add_argument("options", nargs="*", help="for `snapsplat batch`")
    arguments = parser.parse_args()
    shot_count, timed_count = arguments.shots, arguments.separate or arguments.shots

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        inputs = [
            synthetic.write_capture(directory / f"in/shot{seed}", size=IMAGE_SIZE, seed=seed)
            for seed in range(shot_count)
        ]
        batch_path = directory / "shots.toml"
        batch_path.write_text('[[shot]]\ninput = "in/*"\noutput = "out/{name}.ply"\n')
        time_command(
            "reconstruct", inputs[0], "-o", directory / "warm.ply"
        )  # compiles the kernels, if this is the first use

        cpu_start = get_child_cpu_seconds()
        batch_seconds, megabytes = measure_batch(batch_path, arguments.options)
        batch_cpu_seconds = get_child_cpu_seconds() - cpu_start
        rerun_seconds, check_seconds = time_command("batch", batch_path), time_command("batch", batch_path, "--check")
        cpu_start = get_child_cpu_seconds()
        separate_seconds = (
            sum(time_command("reconstruct", path, "-o", directory / "one.ply") for path in inputs[:timed_count])
            * shot_count
            / timed_count
        )
        separate_cpu_seconds = (get_child_cpu_seconds() - cpu_start) * shot_count / timed_count

    quarter_length = len(megabytes) // 4
    peaks = (f"{max(megabytes[index * quarter_length : (index + 1) * quarter_length]):.0f}" for index in range(4))
    print(
        f"{shot_count} separate commands: {separate_seconds:.1f} s"
        + (f" (scaled up from {timed_count})" if timed_count != shot_count else "")
    )
    print(f"one batch: {batch_seconds:.1f} s, {separate_seconds / batch_seconds:.2f} times as fast")
    print(f"CPU time: {separate_cpu_seconds:.0f} s separately, {batch_cpu_seconds:.0f} s as a batch")
    print(f"peak memory in each quarter of the batch: {', '.join(peaks)} MB")
    print(f"rerun with nothing to do: {rerun_seconds:.2f} s")
    print(f"--check: {check_seconds:.2f} s")


if __name__ == "__main__":
    main()
