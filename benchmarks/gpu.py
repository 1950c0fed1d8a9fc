"""Check an NVIDIA machine from a bare checkout, with no network and no installation. It ends with one table.

python benchmarks/gpu.py [--scenes DIRECTORY] [--dense SCENE ...] [--only SECTION ...] [--device cpu] [--quick]

Run it with a Python that has torch, numba, OpenCV, Pillow, jaxtyping, safetensors and pytest. Each section is a
process of its own, so that the others run after a crash or a timeout. gsplat, if installed, is built in the background.
The exit status is 1 if a row has failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# In order of execution. The timed sections are last, so that gsplat's build does not disturb them.
SECTIONS = {
    "kernels": "each backend's probe against its reference",
    "scenes": "each case's PSNR against the CPU's",
    "count": "operations and host synchronizations",
    "tests": "the tests that need a GPU",
    "stages": "time per stage, and peak memory",
    "dense": "quality, time and peak memory of a dense scene",
    "rasterizers": "forward and backward time of each rasterizer",
    "interpreted": "a tiny reconstruction in Triton's interpreter, against numba's; only with --only, and needs no GPU",
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name != "interpreted"]
GSPLAT_SECTIONS = {"tests", "rasterizers"}
MAX_SECTION_TIME_FRACTION = 0.6  # of the remaining time, unless the section is the last


def parse_options() -> argparse.Namespace:
    epilog = "sections:\n" + "\n".join(f"  {name:12} {description}" for name, description in SECTIONS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--scenes", type=Path, help="a directory of scenes, each with a cases.json (default: generated)"
    )
    parser.add_argument("--dense", type=Path, nargs="+", help="scenes with a case `dense` (default: generated)")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=DEFAULT_SECTIONS, metavar="SECTION")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--timeout", type=float, default=570, help="seconds for the whole run (default: 570)")
    parser.add_argument("--quick", action="store_true", help="tiny inputs and few steps, to try this script")
    options = parser.parse_args()
    for path in filter(None, [options.scenes, *(options.dense or ())]):
        if not path.is_dir():
            parser.error(f"{path} is not a directory")
    return options


def start_section(name: str, options: argparse.Namespace, directory: Path) -> subprocess.Popen[bytes]:
    """Start the section `name`, which appends its rows to `name`.jsonl in `directory`."""
    search_path = os.pathsep.join(filter(None, [str(ROOT / "engine"), os.environ.get("PYTHONPATH")]))
    arguments = name, directory, json.dumps(vars(options), default=str)
    command = [sys.executable, "-u", "-X", "faulthandler", ROOT / "benchmarks/gpu_sections.py", *arguments]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}, start_new_session=True)


def kill_section(process: subprocess.Popen[bytes]) -> None:
    """Kill `process` and, except on Windows, the compilers and workers that it has started."""
    with suppress(ProcessLookupError):
        process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def finish_section(name: str, process: subprocess.Popen[bytes], timeout: float, directory: Path) -> list[list[str]]:
    """Wait for `process`, and return its rows: section, measurement, value and status."""
    try:
        error = process.wait(timeout) and f"exit status {process.returncode}"
    except subprocess.TimeoutExpired:
        error = "timeout"
    finally:
        kill_section(process)
    rows_path = directory / f"{name}.jsonl"
    rows = [json.loads(line) for line in rows_path.read_text().splitlines()] if rows_path.exists() else []
    return [[name, *row] for row in rows + [["process", error, "FAILED"]] * bool(error)]


def main() -> int:
    options, rows = parse_options(), []
    names, deadline = [name for name in SECTIONS if name in options.only], time.monotonic() + options.timeout
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        needs_gsplat = options.device == "cuda" and GSPLAT_SECTIONS.intersection(names)
        gsplat_build = start_section("gsplat", options, directory) if needs_gsplat else None
        try:
            for name in names:
                start_time = time.monotonic()
                timeout = (deadline - start_time) * (1 if name == names[-1] else MAX_SECTION_TIME_FRACTION)
                print(f"\n== {name}: {SECTIONS[name]}", flush=True)
                rows += finish_section(name, start_section(name, options, directory), timeout, directory)
                rows.append([name, "section time, s", f"{time.monotonic() - start_time:.0f}", ""])
        finally:
            if gsplat_build:
                rows += finish_section("gsplat", gsplat_build, 1, directory)
    print("\n| Section | Measurement | Value | Status |\n|---|---|---|---|")
    for row in rows:
        print("|", " | ".join(cell.replace("|", "/") for cell in row), "|")
    return any(row[-1] == "FAILED" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
