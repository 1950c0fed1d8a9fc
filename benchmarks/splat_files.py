"""Time reading and writing every splat format, and compare PLY with gsply (`pip install gsply`).

python benchmarks/splat_files.py [--splats 1000000] [--degrees 0 1 3] [--formats .ply .spz] [--repeats 5]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gsply

from snapsplat import read_splats, write_splats
from snapsplat.core.format_catalog import FORMATS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from splat_factories import create_random_splats

SKIPPED_SUFFIXES = (".usd", ".usda")  # .usd equals .usdc, and .usda is a text format for small clouds


def measure_min_seconds(function: Callable[[], object], repeat_count: int) -> float:
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def write_with_gsply(path: Path, data: gsply.GSData, *, durable: bool) -> None:
    """Write `data` with gsply. `durable` adds the fsync that SnapSplat always performs before it replaces a file."""
    gsply.plywrite(path, data)
    if durable:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def print_gsply_rows(path: Path, snapsplat_times: tuple[float, float], repeat_count: int) -> None:
    """Print gsply's read and write times, relative to `snapsplat_times`.

    `plyread` returns log scales and logits as strided views. SnapSplat returns contiguous, activated arrays.
    """
    copy = path.with_name("gsply.ply")
    raw_data = gsply.plyread(path)
    arrays = gsply.GSData.from_arrays(*(part.copy() for part in raw_data.unpack()))
    rows = {
        "gsply, the file's bytes": (
            partial(gsply.plyread, path),
            partial(write_with_gsply, copy, raw_data, durable=False),
        ),
        "gsply, arrays": (
            lambda: gsply.plyread(path).make_contiguous().denormalize(),
            partial(write_with_gsply, copy, arrays, durable=False),
        ),
        "gsply, arrays, synced": (None, partial(write_with_gsply, copy, arrays, durable=True)),
    }
    for name, functions in rows.items():
        times = [function and measure_min_seconds(function, repeat_count) for function in functions]
        cells = [
            f"{time:.3f} (SnapSplat {baseline / time:.1f} x)" if time else ""
            for time, baseline in zip(times, snapsplat_times, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splats", type=int, default=1_000_000)
    parser.add_argument("--degrees", type=int, nargs="+", default=[0, 1, 3])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--formats", nargs="+", default=[suffix for suffix in FORMATS if suffix not in SKIPPED_SUFFIXES]
    )
    options = parser.parse_args()
    for degree in options.degrees:
        splats = create_random_splats(options.splats, degree)
        print(f"\n| {options.splats:,} splats, SH{degree} | read s | write s | MB |\n|---|---|---|---|")
        for suffix in options.formats:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, f"splats{suffix}")
                write_seconds = measure_min_seconds(partial(write_splats, splats, path), options.repeats)
                read_seconds = (
                    measure_min_seconds(partial(read_splats, path), options.repeats)
                    if FORMATS[suffix].is_readable
                    else 0
                )
                read_cell = f"{read_seconds:.3f}" if read_seconds else ""
                print(f"| {suffix} | {read_cell} | {write_seconds:.3f} | {path.stat().st_size / 1e6:.0f} |")
                if suffix == ".ply":
                    print_gsply_rows(path, (read_seconds, write_seconds), options.repeats)


if __name__ == "__main__":
    main()
