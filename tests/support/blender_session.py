"""Drive the installed add-on in bpy, with the real engine."""

import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import bpy
import numpy as np
from bl_ext.user_default.snapsplat.addon.client import jobs, operations
from bl_ext.user_default.snapsplat.addon.splats import point_cloud
from bl_ext.user_default.snapsplat.operators import reporting

import synthetic

IMAGE_SIZE = (96, 72)
MAX_SURFACE_ERROR = 0.05  # in scene units, for `compute_surface_error`


@cache
def get_shared_capture():
    """Return one capture for all tests that do not modify its files, so that they hit the engine's cache."""
    directory = Path(bpy.utils.user_resource("DATAFILES", path="capture", create=True))
    return synthetic.write_capture(directory, size=IMAGE_SIZE)


def import_cameras(path=None):
    bpy.context.scene.snapsplat.refine = 2
    bpy.ops.snapsplat.import_cameras(filepath=str(path or get_shared_capture()))
    return sorted(bpy.context.selected_objects, key=lambda obj: obj.name)


def reconstruct_capture(path=None):
    import_cameras(path)
    bpy.ops.snapsplat.reconstruct()
    return bpy.context.object


def select_objects(*objects):
    bpy.context.view_layer.update()
    for obj in bpy.context.view_layer.objects:
        obj.select_set(obj in objects)
    bpy.context.view_layer.objects.active = objects[0]


def get_positions(obj):
    return point_cloud.read_cloud(obj).means


def get_world_positions(obj):
    bpy.context.view_layer.update()
    matrix = np.array(obj.matrix_world)
    return get_positions(obj) @ matrix[:3, :3].T + matrix[:3, 3]


def compute_surface_error(points):
    """Return the median distance to the synthetic scene's ball, floor or wall. The cameras are 4 units away."""
    ball_distance = np.linalg.norm(points - synthetic.BALL_CENTER, axis=1) - synthetic.BALL_RADIUS
    return np.median(np.abs([ball_distance, points[:, 2], points[:, 1] - synthetic.WALL_Y]).min(0))


@contextmanager
def nonblocking_jobs():
    """Run jobs asynchronously, as in a window. bpy runs no timers, so `wait_for_jobs` polls in their place."""
    jobs.is_blocking = False
    try:
        yield
    finally:
        jobs.finish_steps()
        jobs.is_blocking = True
        jobs.cancel_jobs(lambda job: True)


def wait_for_jobs(until=lambda: not jobs.has_pending_work(), timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not until():
        assert time.monotonic() < deadline, f"the engine did not respond within {timeout_seconds} s"
        time.sleep(0.01)
        jobs.process_messages()


@contextmanager
def interactive_operators():
    """Run operators as if the user had invoked them, which bpy cannot do: their steps run in `wait_for_jobs`."""
    with nonblocking_jobs(), patch.object(reporting, "is_interactive", return_value=True):
        try:
            yield
        finally:
            operations.cancel_operations()
