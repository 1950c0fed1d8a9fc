"""The CPU time of each part of Blender 5.2's viewport drawing, except for the draw calls, which a GPU executes.

taskset -c 0 .venv/bpy-5.2/bin/python benchmarks/blender_viewport.py
"""

import runpy
import sys
import time

from blender_main_thread import REPOSITORY_ROOT, SPLAT_COUNT, create_splats


def report_steps(label, run_step):
    """Call `run_step` until it returns true, and print a table row."""
    steps, process_start, is_finished = [], time.process_time(), False
    while not is_finished:
        start = time.thread_time()
        is_finished = run_step()
        steps.append(time.thread_time() - start)
    print(f"| {label} | {1000 * max(steps):,.0f} | {1000 * (time.process_time() - process_start):,.0f} |", flush=True)


def main():
    runpy.run_path(str(REPOSITORY_ROOT / "tests/blender/conftest.py"))
    sys.path.append(str(REPOSITORY_ROOT / "tests/support"))

    import bpy
    import gpu
    from bl_ext.user_default.snapsplat.addon.splats.viewport import cloud_cache, draw_handler, draw_order, session
    from mathutils import Matrix

    from splat_scenes import add_cloud

    gpu.init()
    bpy.ops.wm.read_homefile(use_empty=True)
    draw_handler.has_window, draw_handler.session = True, session.DrawSession()
    cloud_cache.RECHECK_DEBOUNCE_SECONDS = 0
    obj, sorter = add_cloud(create_splats()), draw_order.DepthSorter()

    def evaluate_modifiers():
        return bpy.context.evaluated_depsgraph_get()

    def load_instances(timeout_seconds=session.UPLOAD_TIMEOUT_SECONDS):
        return draw_handler.session.cache.load_instances([obj], evaluate_modifiers(), timeout_seconds)

    def sort_splats():
        time.sleep(draw_handler.POLL_INTERVAL_SECONDS)
        return sorter.update_order(load_instances()[0], Matrix.Rotation(1, 4, "X"), session.SORT_TIMEOUT_SECONDS)

    print(f"| {SPLAT_COUNT:,} splats, milliseconds | Longest step | All threads |\n|---|---|---|")
    report_steps("Evaluating the modifiers", evaluate_modifiers)
    report_steps("Uploading", lambda: load_instances()[1])
    report_steps("Sorting", sort_splats)
    bpy.ops.snapsplat.add_crop_box()
    evaluate_modifiers()
    bpy.context.object.scale *= 0.9
    report_steps("Evaluating them with a crop box", evaluate_modifiers)
    report_steps("Reading the kept indices", lambda: load_instances(0))
    report_steps("Verifying that the points are unchanged", lambda: load_instances()[1])
    draw_handler.session = None


if __name__ == "__main__":
    main()
