"""The add-on's features in Blender, timed on captures and splat files, as Markdown tables.

    .venv/bpy-5.3/bin/python benchmarks/blender_speed.py CAPTURE... SPLATS.ply...

Jobs run as in a window. Times include the depsgraph but no drawing. The longest step is the longest that a job, or
starting one, held Blender's main thread; splat files are read and written on that thread throughout.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEAT_COUNT = 5
SPARSITY_STEP = 0.001
ENABLE_SCRIPT = """
import sys, time, bpy, addon_utils
start = time.perf_counter()
addon_utils.enable(sys.argv[1], default_set=True)
print("enabled", time.perf_counter() - start)
"""


def time_action(action, *arguments, **options):
    import bpy

    start = time.perf_counter()
    action(*arguments, **options)
    bpy.context.view_layer.update()
    return time.perf_counter() - start


def measure_enabling(extension):
    """Time enabling the add-on, in a new Blender process each time. Only the first run compiles the modules."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", ENABLE_SCRIPT, extension]
    outputs = (subprocess.check_output(command, env=environment, text=True) for _ in range(1 + REPEAT_COUNT))
    first, *later = (float(output.partition("enabled")[2].split()[0]) for output in outputs)
    return {"Enable, the first time": first, "Enable": statistics.median(later)}


def measure_capture(path, output):
    import bpy
    from bl_ext.user_default.snapsplat.addon.cameras import captures
    from bl_ext.user_default.snapsplat.addon.client import jobs
    from bl_ext.user_default.snapsplat.addon.common import status

    step_seconds, ops, scene = [], bpy.ops.snapsplat, bpy.context.scene

    def time_job(action, *arguments, **options):
        """Return the seconds until the result of `action` is in the scene, or the error message if it fails."""
        start = time.perf_counter()
        step_seconds.append(time_action(action, *arguments, **options))
        while jobs.has_pending_work():
            time.sleep(jobs.POLL_INTERVAL_SECONDS)
            step_seconds.append(time_action(jobs.process_messages))
        return next((text for text, level in status.messages if level == "ERROR"), time.perf_counter() - start)

    jobs.is_blocking = False
    jobs.stop_engine()
    row = {"Import cameras, engine start included": time_job(ops.import_cameras, filepath=str(path))}
    cameras = bpy.context.selected_objects
    refine_steps, scene.snapsplat.refine = scene.snapsplat.refine, 0
    jobs.stop_engine()
    row["Reconstruct to a draft, engine start included"] = time_job(ops.reconstruct)
    cameras[0].name += " again"  # a new view name bypasses the engine's cache
    captures.select_objects(bpy.context, cameras)
    row["Reconstruct to a draft, warm"] = time_job(ops.reconstruct)
    settings, splat_count = bpy.context.object.snapsplat, len(bpy.context.object.data.points)
    row["Splats"], default_sparsity, default_subpixel = f"{splat_count:,}", settings.sparsity, settings.subpixel
    values = [default_sparsity + SPARSITY_STEP * step for step in reversed(range(REPEAT_COUNT))]
    row["Sparsity step"] = statistics.median([time_job(setattr, settings, "sparsity", value) for value in values])
    for subpixel in ("1", "4"):
        time_job(setattr, settings, "subpixel", default_subpixel)
        row[f"Sub-pixel factor {default_subpixel} to {subpixel}"] = time_job(setattr, settings, "subpixel", subpixel)
    time_job(setattr, settings, "subpixel", default_subpixel)
    time_job(setattr, settings, "refine", refine_steps)
    row["Refine"] = time_job(ops.refine)
    return row | {
        "Export": time_action(ops.export_splats, filepath=output),
        "Longest main-thread step": max(step_seconds),
    }


def measure_splat_file(path, output):
    import bpy

    row = {"Import": time_action(bpy.ops.snapsplat.import_splats, filepath=str(path))}
    row["Splats"] = f"{len(bpy.context.object.data.points):,}"
    row["Export"] = time_action(bpy.ops.snapsplat.export_splats, filepath=output)
    if path.suffixes[-2:] == [".ply"]:
        bpy.ops.wm.read_homefile(use_empty=True)
        row["Blender's own import"] = time_action(bpy.ops.wm.ply_import, filepath=str(path))
    return row


def print_table(title, columns):
    """Print a Markdown table. `columns` maps each heading to a dict from row label to seconds or text."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for label in dict.fromkeys(label for column in columns.values() for label in column):
        cells = (column.get(label, "") for column in columns.values())
        print(f"| {label} | {' | '.join(cell if isinstance(cell, str) else f'{cell:.3f} s' for cell in cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("inputs", nargs="*", type=Path, help="directories or camera files, and splat files")
    inputs = [path.absolute() for path in parser.parse_args().inputs]
    conftest = runpy.run_path(str(Path(__file__).resolve().parents[1] / "tests/blender/conftest.py"))

    import bpy

    from snapsplat.core.format_catalog import get_format_suffix

    tables = {"Add-on": {"": measure_enabling(conftest["EXTENSION_ID"])}, "Captures": {}, "Splat files": {}}
    with tempfile.TemporaryDirectory() as directory:
        for path in inputs:
            title, measure = (
                ("Splat files", measure_splat_file) if get_format_suffix(path) else ("Captures", measure_capture)
            )
            bpy.ops.wm.read_homefile(use_empty=True)
            name = path.name if path.is_dir() or get_format_suffix(path) else path.parent.name
            tables[title][name] = measure(path, str(Path(directory, "out.ply")))
    for title, columns in tables.items():
        if columns:
            print_table(f"{title}, Blender {bpy.app.version_string}", columns)


if __name__ == "__main__":
    main()
