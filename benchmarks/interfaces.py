"""Time each feature through the command line, the Python API and a batch, on inputs of every size.

python benchmarks/interfaces.py DIRECTORY [--inputs small medium ...] [--features reconstruct views ...] [--everything]

The inputs are generated once, into DIRECTORY (1.5 GB). The 12-megapixel images and the 1080p video are traced at 2016
and 1280 pixels and upsampled, and noise is added. Unless --everything is given, long jobs run through one interface
only, and the two longest, which repeat other rows' work, are skipped.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from interface_inputs import ensure_input
from scenes import measure_process

from snapsplat.core.settings import Settings
from snapsplat.interface.batch_file import append_shot

INPUTS = {
    "small": "2 views, 256 px",
    "medium": "5 views, 1024 px",
    "large": "30 views, 12 MP",
    "huge": "50 views, 12 MP",
    "video": "A minute of 1080p",
    "rig": "Two-camera rig, a minute at 320 px",
    "cloud": "5M splats, SH 3",
}
COLUMNS = ("Input", "Feature", "Command: s", "peak MB", "API: first call, s", "warm, s", "Batch: s per shot")
SPARSITY = Settings().sparsity
NOVEL_VIEW_COUNT = 5  # along the camera path
FRAME_RANGES = (range(896, 904), range(896, 944))  # of the rig: equal peaks show that memory use is constant
# The first call includes its imports. Fast calls are repeated for one second, and their median is reported.
TIMER_SCRIPT = """
import json, statistics, sys, time, snapsplat
setup, calls = json.loads(sys.argv[1])
exec(setup)
def time_call(before, call):
    exec(before, globals())
    start = time.perf_counter()
    exec(call, globals())
    return time.perf_counter() - start
for call in calls:
    first, warm = time_call(*call), []
    while sum(warm) < 1 and len(warm) < 9:
        warm.append(time_call(*call))
    print(first, statistics.median(warm))
"""


@dataclass(frozen=True, eq=False)
class Row:
    """One table row. It runs in a temporary directory, where `in` is the input's directory and in.ply its splats."""

    feature: str
    command: str = ""
    call: str = ""
    before: str = ""  # untimed, before each call
    setup: str = ""  # untimed; rows that share one share a process
    batch: tuple[int, dict[str, str | int]] | None = None  # the shot count, and each shot's keys
    is_slow: bool = False
    is_cold: bool = False  # runs with an empty numba cache


def create_reconstruction_rows(source: str, shot_count: int) -> Iterator[Row]:
    default_step_count = Settings().resolve_few_view_defaults().refine
    for feature, step_count in ("reconstruct --refine 0", 0), ("reconstruct", default_step_count):
        command = f"reconstruct {source} -o {'in' if step_count else 'out'}.ply --refine {step_count}"
        call = f"snapsplat.reconstruct({source!r}, 'out.ply', refine={step_count})"
        yield Row(feature, command, call, batch=(shot_count, {"input": source, "refine": step_count}))


def create_slider_rows() -> Iterator[Row]:
    setup = (
        f"result = snapsplat.Reconstruction(snapsplat.read_capture('in'), snapsplat.Settings()); sparsity = {SPARSITY}"
    )
    yield Row(
        "sparsity step",
        call="result.decode(2, sparsity)",
        before="result.decode(2, sparsity); sparsity += 0.001",
        setup=setup,
    )
    yield Row(
        "sub-pixel step, 2 to 4", call=f"result.decode(4, {SPARSITY})", before="result.decode(2, sparsity)", setup=setup
    )


def create_cameras_row(source: str) -> Row:
    call = f"snapsplat.write_transforms(snapsplat.read_capture({source!r}), 'out.json')"
    return Row("cameras", f"cameras {source} -o out.json", call)


def create_views_row() -> Row:
    call = f"snapsplat.Film('in', length={NOVEL_VIEW_COUNT}).write('out.mp4')"
    return Row(f"views, {NOVEL_VIEW_COUNT} frames", f"views in --length {NOVEL_VIEW_COUNT} -o out.mp4", call)


def create_splat_file_rows(*suffixes: str) -> Iterator[Row]:
    for suffix in suffixes:
        call = f"snapsplat.write_splats(snapsplat.read_splats('in.ply'), 'out{suffix}')"
        yield Row(f"convert to {suffix}", f"convert in.ply out{suffix}", call)
    call = (
        "splats = snapsplat.read_splats('in.ply')\n"
        "for view in read_cameras('in').views: snapsplat.render(splats, view.camera.limit_size(1920))"
    )
    command = "render in.ply --cameras in --size 1920 -o out"
    yield Row("render, every camera", command, f"from snapsplat.capture.loader import read_cameras\n{call}")


def create_sequence_rows(frames: range) -> Iterator[Row]:
    span, label = f"{frames[0]}-{frames[-1]}", f"{len(frames)} frames"
    yield Row(
        f"reconstruct --refine 0, {label}",
        f"reconstruct in --frames {span} --refine 0 -o out/####.ply",
        f"for _, splats in snapsplat.reconstruct_frames('in', frames={frames}, refine=0): "
        "snapsplat.write_splats(splats, 'out.ply')",
        batch=(1, {"input": "in", "frames": span, "refine": 0, "output": "out/####.ply"}),
    )
    call = f"snapsplat.Film('in', frames={frames}).write('out.mp4')"
    yield Row(f"views, {label}", f"views in --frames {span} -o out.mp4", call)


def mark_slow(*rows: Row) -> list[Row]:
    return [replace(row, is_slow=True) for row in rows]


def create_rows(name: str, everything: bool) -> list[Row]:
    draft, default = create_reconstruction_rows(
        "in/clip.mp4" if name == "video" else "in", {"small": 8, "medium": 2}.get(name, 1)
    )
    common_rows = [*create_slider_rows(), create_cameras_row("in/photos"), *create_splat_file_rows(".spz")]
    match name:
        case "small":
            cold = Row("reconstruct, no kernel compiled", default.command, is_cold=True)
            return [Row("--help", "--help"), cold, draft, default, *common_rows, create_views_row()]
        case "medium":
            return [draft, *mark_slow(default), *common_rows, *mark_slow(create_views_row())]
        case "large":
            return mark_slow(draft, default, *common_rows, *[create_views_row()] * everything)
        case "huge":
            return mark_slow(default)
        case "video":
            return mark_slow(create_cameras_row("in/clip.mp4"), draft, *[default] * everything)
        case "rig":
            return [*create_sequence_rows(FRAME_RANGES[0]), *mark_slow(*create_sequence_rows(FRAME_RANGES[1]))]
    return [*create_splat_file_rows(".ply", ".spz")]


def measure_command(arguments: str) -> tuple[float, float]:
    """Return a CLI command's wall time in seconds and peak RSS in MB. Both are NaN if it fails."""
    try:
        seconds, _, megabytes = measure_process("-m", "snapsplat", *arguments.split())
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return math.nan, math.nan
    return seconds, megabytes


def measure_cli_row(row: Row) -> list[float]:
    if "in.ply" in row.command.split()[:2] and not Path("in.ply").exists():
        measure_command("reconstruct in -o in.ply")
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        patch.dict(os.environ, {"NUMBA_CACHE_DIR": empty_cache} if row.is_cold else {}),
    ):
        return [*measure_command(row.command)]


def measure_api_rows(rows: list[Row]) -> dict[Row, list[float]]:
    job = json.dumps([rows[0].setup, [(row.before, row.call) for row in rows]])
    stdout = subprocess.run(
        [sys.executable, "-c", TIMER_SCRIPT, job], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    return {row: [*map(float, line.split())] for row, line in zip(rows, stdout.splitlines(), strict=True)}


def measure_batch_row(shot_count: int, keys: dict[str, str | int]) -> list[float]:
    text = ""
    for shot in range(shot_count):
        text = append_shot(text, {"name": f"shot{shot}", "output": "{name}.ply", **keys})
    Path("shots.toml").write_text(text)
    return [measure_command("batch shots.toml --force")[0] / shot_count]


def measure_rows(rows: list[Row], everything: bool) -> Iterator[list[str]]:
    api_times: dict[Row, list[float]] = {}
    for row in rows:
        uses_all_interfaces = everything or not row.is_slow
        times: list[float | None] = [*measure_cli_row(row)] if row.command else [None, None]
        if row.call and (uses_all_interfaces or not row.command) and row not in api_times:
            api_times = measure_api_rows([other for other in rows if other.setup == row.setup] if row.setup else [row])
        times += api_times.get(row, [None, None])
        times += measure_batch_row(*row.batch) if row.batch and uses_all_interfaces else [None]
        yield [row.feature, *map(format_value, times)]


def format_value(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.{2 if value < 1 else 3}g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=[*INPUTS])
    parser.add_argument("--features", nargs="+", default=[""], help="rows whose feature contains one of these words")
    parser.add_argument("--everything", action="store_true")
    options = parser.parse_args()
    input_directory = options.directory.resolve()
    input_directory.mkdir(parents=True, exist_ok=True)
    directories = {name: ensure_input(input_directory, name) for name in ["small", *options.inputs]}
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        chdir(temp_directory),
    ):  # compiles the kernels, if this is their first use
        Path("in").symlink_to(directories["small"])
        measure_command("reconstruct in -o out.ply --refine 2")
        measure_command("views in --length 2 -o out")

    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in options.inputs:
        rows = [
            row
            for row in create_rows(name, options.everything)
            if any(word in row.feature for word in options.features)
        ]
        with tempfile.TemporaryDirectory(dir=input_directory) as temp_directory, chdir(temp_directory):
            Path("in").symlink_to(directories[name])
            if name == "cloud":
                Path("in.ply").symlink_to("in/splats.ply")
            for line in measure_rows(rows, options.everything):
                print("|", " | ".join([INPUTS[name], *line]), "|", flush=True)


if __name__ == "__main__":
    main()
