"""A turntable camera: the child of an empty that makes one turn about the world's Z axis in the scene's frame range."""

import math
from typing import Any

import bpy
from mathutils import Matrix, Vector

from ..common.properties import is_reconstruction
from . import animation
from .optics import parse_optics

MAX_VIEW_COUNT = 200  # a sample that locates the center of the views
DEFAULT_DISTANCE_RATIO = 4.0  # without views: the orbit's radius over the points' median distance from the center
DEFAULT_ELEVATION = math.radians(20)
DEFAULT_FOCAL_RATIO = 1.0  # the focal length over the image's long side
CLIP_START_RATIO, CLIP_END_RATIO = 1e-3, 1e4  # of the orbit's radius


def add_orbit_camera(scene: bpy.types.Scene, cloud: bpy.types.Object, positions: Any) -> bpy.types.Object:
    """Add a scene camera that orbits `cloud`, of which `positions` are a sample in local coordinates. Return it."""
    center, start_position, focal_ratio = _plan_orbit(cloud, positions)
    offset = Vector(start_position - center)
    pivot = bpy.data.objects.new("Orbit Center", None)
    pivot.location, pivot.empty_display_size = center, offset.length / 10
    # The turn ends one frame after the range, so that the animation loops.
    frames = [scene.frame_start, scene.frame_end + 1]
    animation.insert_keyframes(pivot, "rotation_euler", frames, [(0, 0, 0), (0, 0, math.tau)])
    camera = bpy.data.objects.new("Orbit Camera", bpy.data.cameras.new("Orbit Camera"))
    camera.parent, camera.matrix_basis = pivot, Matrix.LocRotScale(offset, offset.to_track_quat("Z", "Y"), None)
    data = camera.data
    data.lens, data.display_size = focal_ratio * data.sensor_width, offset.length / 10
    data.clip_start, data.clip_end = CLIP_START_RATIO * offset.length, CLIP_END_RATIO * offset.length
    for obj in (pivot, camera):
        scene.collection.objects.link(obj)
    scene.camera = camera
    return camera


def get_world_views(cloud: bpy.types.Object) -> tuple[list[Any], Any]:
    """Return a sample of the used views' cameras, and their camera-to-world matrices or None if there are none."""
    import numpy as np

    views = [view for view in cloud.snapsplat.views if view.use] if is_reconstruction(cloud) else []
    cameras = [parse_optics(view.optics).camera for view in views[:: 1 + len(views) // MAX_VIEW_COUNT]]
    to_world = np.array(cloud.matrix_world) @ np.reshape(cloud.data.snapsplat.baked, (4, 4))
    return cameras, to_world @ np.array([camera.pose for camera in cameras]) if cameras else None


def _plan_orbit(cloud: bpy.types.Object, positions: Any) -> tuple[Any, Any, float]:
    """Return the center, the start position and the focal ratio. A reconstruction is orbited as it was captured."""
    import numpy as np

    from snapsplat.core.subject import intersect_optical_axes

    matrix = np.array(cloud.matrix_world)
    points = positions @ matrix[:3, :3].T + matrix[:3, 3]
    median = np.nanmedian(points, axis=0)
    cameras, poses = get_world_views(cloud)
    if not cameras:
        distance = DEFAULT_DISTANCE_RATIO * np.nanmedian(np.linalg.norm(points - median, axis=1)) or 1.0
        direction = np.array([0, -math.cos(DEFAULT_ELEVATION), math.sin(DEFAULT_ELEVATION)])
        return median, median + distance * direction, DEFAULT_FOCAL_RATIO
    origins, center = poses[:, :3, 3], intersect_optical_axes(poses, median)
    index = np.argsort(np.linalg.norm(origins - center, axis=1))[len(origins) // 2]
    camera = cameras[index]
    return center, origins[index], camera.fx / max(camera.width, camera.height)
