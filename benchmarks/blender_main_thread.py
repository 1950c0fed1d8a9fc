"""The CPU time for which the add-on holds Blender's main thread, with many splats and many cameras.

    taskset -c 0 .venv/bpy-5.3/bin/python benchmarks/blender_main_thread.py [LABEL_SUBSTRING...]

Operators run as if the user had invoked them. The splats are a procedural scene and the views share one image file.
A step includes the depsgraph update that follows it, but no drawing. The interval is the CPU time of all threads from
the end of one step to the end of the next: on one core, it also shows a worker thread that holds the GIL.
"""

import json
import runpy
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
SPLAT_COUNT = 2_000_000
VIEW_COUNT = 1000


class DepsgraphTimer:
    """Sums the main thread's CPU time in depsgraph updates, which include the evaluation of modifiers."""

    seconds = start = 0.0

    def start_update(self):
        self.start = time.thread_time()

    def end_update(self):
        self.seconds += time.thread_time() - self.start


depsgraph_timer = DepsgraphTimer()


def report_steps(label, action, *, is_required=False, until=lambda: False):
    """Run `action` and the work that it starts, and print a table row. Skip it if the arguments exclude `label`."""
    import bpy
    from bl_ext.user_default.snapsplat.addon.client import jobs

    if not is_required and not any(text in label for text in sys.argv[1:] or [""]):
        return
    bpy.context.view_layer.update()
    steps, intervals, interval_start = [], [], time.process_time()
    while not steps or (jobs.has_pending_work() and not until()):
        time.sleep(jobs.POLL_INTERVAL_SECONDS)
        start, depsgraph_start = time.thread_time(), depsgraph_timer.seconds
        (jobs.process_messages if steps else action)()
        bpy.context.view_layer.update()
        steps.append((time.thread_time() - start, depsgraph_timer.seconds - depsgraph_start))
        intervals.append(time.process_time() - interval_start)
        interval_start = time.process_time()
    columns = (
        max(steps)[0],
        max(seconds - depsgraph_seconds for seconds, depsgraph_seconds in steps),
        max(intervals),
        sum(seconds for seconds, _ in steps),
    )
    print(f"| {label} | {' | '.join(f'{1000 * seconds:,.0f}' for seconds in columns)} |", flush=True)


def write_capture(directory):
    import synthetic

    path = synthetic.write_capture(directory, 2, (32, 24))
    frame = json.loads(path.read_text())["frames"][0]
    frames = [frame | {"file_path": f"images/view{index}.png", "k1": 0.05} for index in range(VIEW_COUNT)]
    for item in frames:
        (directory / item["file_path"]).hardlink_to(directory / frame["file_path"])
    path.write_text(json.dumps({"frames": frames}))
    return path


def create_splats():
    """Return SPLAT_COUNT splats of SH degree 3: those of a small scene, each split into many."""
    import numpy as np

    from snapsplat.core.transform import quaternions_to_matrices, select_splats
    from surface_splats import create_surface_splats

    rng, (scene, _) = np.random.default_rng(0), create_surface_splats()
    indices = np.arange(SPLAT_COUNT) * len(scene) // SPLAT_COUNT
    splats, axes = select_splats(scene, indices), quaternions_to_matrices(scene.rotations).astype(np.float32)
    offsets = np.einsum("nij,nj->ni", axes[indices], splats.scales * rng.standard_normal((SPLAT_COUNT, 3), np.float32))
    return replace(
        splats,
        means=splats.means + offsets,
        scales=splats.scales * (len(scene) / SPLAT_COUNT) ** 0.5,
        sh=splats.sh[:1] * np.float32([1] + [0.01] * 15)[:, None, None],
        contributions=rng.random(SPLAT_COUNT, np.float32),
    )


def measure_cameras(directory):
    """Import the cameras, and return a reconstruction object whose request is canceled."""
    import bpy
    from bl_ext.user_default.snapsplat.addon.cameras import view_selection
    from bl_ext.user_default.snapsplat.addon.client import jobs

    def count_views():
        view_selection.count_views(view_selection.get_selected_cameras(bpy.context), bpy.context.scene)

    operators, path = bpy.ops.snapsplat, write_capture(directory)
    jobs.warm_up_engine = lambda: None
    report_steps(
        f"Import {VIEW_COUNT:,} cameras", lambda: operators.import_cameras(filepath=str(path)), is_required=True
    )
    report_steps("Count them, on each redraw of the panel", count_views)
    report_steps("Look through one", lambda: operators.look_through(camera="view7"))
    report_steps("Add Shot to Batch", lambda: operators.add_shot(filepath=str(directory / "shots.toml")))
    report_steps("Reconstruct", operators.reconstruct, is_required=True, until=lambda: jobs.active_jobs)
    jobs.stop_engine()
    obj = bpy.context.object
    report_steps("Blender's own depsgraph rebuild with them", lambda: setattr(obj, "parent", None))
    return obj


def measure_results(obj, splats):
    from bl_ext.user_default.snapsplat.addon.client import jobs
    from bl_ext.user_default.snapsplat.addon.reconstruction import results
    from bl_ext.user_default.snapsplat.addon.reconstruction.cache_key import PendingRequest
    from bl_ext.user_default.snapsplat.addon.splats import edit_tracking

    from snapsplat.interface.protocol import ReconstructionResult

    request, result = PendingRequest.from_object(obj, "refine"), ReconstructionResult(splats, 0, {}, {})
    for label in (f"The first result of {SPLAT_COUNT:,} splats", "The next result"):
        report_steps(label, lambda: jobs.start_steps(results.apply_result(request, result)))
    report_steps("Read a result for Continue", lambda: jobs.start_steps(edit_tracking.read_reconstruction(obj.data)))
    report_steps("Thin a result to a half", lambda: setattr(obj.snapsplat, "budget", SPLAT_COUNT // 2))


def measure_operators(path):
    import bpy
    from bl_ext.user_default.snapsplat.addon.splats import picking
    from mathutils import Matrix

    from blender_session import select_objects

    operators = bpy.ops.snapsplat
    report_steps("Import a PLY", lambda: operators.import_splats(filepath=str(path)), is_required=True)
    obj = bpy.context.object
    actions = {
        f"Export {suffix}": lambda suffix=suffix: operators.export_splats(filepath=str(path.with_name(f"out{suffix}")))
        for suffix in (".ply", ".compressed.ply", ".spz", ".splat", ".glb", ".usdc", ".sog")
    } | {
        "Pick a point for Set Ground": lambda: picking.pick_point(obj, Matrix(), (1000, 1000), (500, 500)),
        "Add Orbit Camera": operators.add_orbit_camera,
        "Limit Size": lambda: setattr(obj.snapsplat_display, "use_max_size", True),
        "Remove Floaters": operators.remove_floaters,
        "Isolate Subject": operators.isolate_subject,
        "Crop": operators.add_crop_box,
        "Erase": operators.add_erase_volume,
        "Shadow Catcher": lambda: operators.make_proxy_mesh(role="SHADOW_CATCHER"),
        "Light from Capture": lambda: operators.light_from_capture(position=(0, -1, 1)),
        "Apply Transform": operators.apply_transform,
    }
    modifiers = set(obj.modifiers.keys())
    for label, action in actions.items():
        report_steps(label, action)
        select_objects(obj)
        for name in set(obj.modifiers.keys()) - modifiers:
            obj.modifiers.remove(obj.modifiers[name])


def main():
    runpy.run_path(str(REPOSITORY_ROOT / "tests/blender/conftest.py"))
    sys.path.append(str(REPOSITORY_ROOT / "tests/support"))

    import bpy

    from blender_session import interactive_operators
    from snapsplat.formats.dispatch import write_splats

    print(
        "| Milliseconds | Longest step | Without the depsgraph | Longest interval | All steps |\n|---|---|---|---|---|"
    )
    bpy.app.handlers.depsgraph_update_pre.append(bpy.app.handlers.persistent(lambda *_: depsgraph_timer.start_update()))
    bpy.app.handlers.depsgraph_update_post.append(bpy.app.handlers.persistent(lambda *_: depsgraph_timer.end_update()))
    with tempfile.TemporaryDirectory() as directory, interactive_operators():
        bpy.ops.wm.read_homefile(use_empty=True)
        obj = measure_cameras(Path(directory))
        bpy.data.batch_remove(bpy.data.cameras)
        measure_results(obj, splats := create_splats())
        write_splats(splats, path := Path(directory, "scene.ply"))
        del splats
        bpy.ops.wm.read_homefile(use_empty=True)
        measure_operators(path)


if __name__ == "__main__":
    main()
