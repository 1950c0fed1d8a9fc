"""A capture in the scene: cameras parented to one empty, the capture's root.

The root's local coordinates are the capture's coordinates minus its origin. The root's matrix aligns the capture with
gravity and takes the user's transforms, so its children never need to change.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy
from mathutils import Matrix, Vector

from snapsplat.core.errors import InputError

from ..common.scheduler import Steps, compute_in_thread

if TYPE_CHECKING:
    from snapsplat.interface.protocol import ViewPreview

ORIGIN_PROPERTY = "snapsplat_origin"  # a custom property, because only those store float64
# In units of the capture's extent: the diagonal of the bounding box of its camera positions.
RELATIVE_DISPLAY_SIZE = 0.25
RELATIVE_CLIP_START, RELATIVE_CLIP_END = 1e-3, 1e4
MIN_GROUND_ANGLE_SINE = 1e-3  # three ground points with a smaller angle count as collinear


def find_root(obj: bpy.types.Object | None) -> bpy.types.Object | None:
    """Return the capture root that is `obj` or its nearest such ancestor, or None."""
    while obj is not None and ORIGIN_PROPERTY not in obj:
        obj = obj.parent
    return obj


def find_common_root(objects: Sequence[bpy.types.Object]) -> bpy.types.Object | None:
    """Return the capture root that all `objects` share, or None."""
    roots = {find_root(obj) for obj in objects}
    return roots.pop() if len(roots) == 1 else None


def get_roots(scene: bpy.types.Scene) -> list[bpy.types.Object]:
    return [obj for obj in scene.objects if ORIGIN_PROPERTY in obj]


def get_origin(root: bpy.types.Object) -> Any:
    """Return the position of the root in the capture's coordinates, as a float64 array."""
    import numpy as np

    return np.array(root[ORIGIN_PROPERTY], float)


def get_cameras(root: bpy.types.Object) -> list[bpy.types.Object]:
    """Return the cameras below `root`, the animated ones last."""
    cameras = (obj for obj in root.children_recursive if obj.type == "CAMERA")
    return sorted(cameras, key=lambda camera: camera.animation_data is not None)


def get_local_matrix(root: bpy.types.Object | None, obj: bpy.types.Object) -> Any:
    """Return the 4 x 4 matrix of `obj` relative to `root`, or to the world if `root` is None.

    Multiplying along the parent chain avoids the precision loss of inverting the root's float32 matrix.
    """
    import numpy as np

    if root is None:
        return np.array(obj.matrix_world, float)
    matrix = np.eye(4)
    while obj != root:
        matrix = np.array(obj.matrix_parent_inverse @ obj.matrix_basis) @ matrix
        obj = obj.parent
    return matrix


def select_objects(context: bpy.types.Context, objects: Sequence[bpy.types.Object]) -> None:
    """Select only `objects` and make the first one active. Do nothing outside Object Mode."""
    view_layer = context.view_layer
    if objects and (view_layer.objects.active is None or view_layer.objects.active.mode == "OBJECT"):
        view_layer.update()
        selection = set(objects)
        for obj in view_layer.objects:
            obj.select_set(obj in selection)
        if objects[0].name in view_layer.objects:
            view_layer.objects.active = objects[0]


def add_capture(
    scene: bpy.types.Scene, name: str, source: Path, previews: "list[ViewPreview]", up_vector: Any
) -> Steps[list[bpy.types.Object]]:
    """Add a collection with a root that rotates `up_vector` to +Z and one camera per preview. Return the cameras."""
    import numpy as np

    from snapsplat.core.transform import choose_origin, compute_rotation_to_z_up

    from . import conversion

    positions = np.array([preview.view.camera.position for preview in previews])
    origin = yield from compute_in_thread(choose_origin, positions)  # its first call imports numpy.ma
    extent = float(np.linalg.norm(np.ptp(positions, axis=0))) or 1.0
    collection = bpy.data.collections.new(name)
    root = bpy.data.objects.new(name, None)
    root[ORIGIN_PROPERTY], root.snapsplat.source = origin.tolist(), str(source)
    root.matrix_world = Matrix(compute_rotation_to_z_up(up_vector).tolist()).to_4x4()
    root.empty_display_size = RELATIVE_DISPLAY_SIZE * extent
    collection.objects.link(root)
    cameras = []
    for preview in previews:
        view = preview.view
        camera_name = Path(view.name).stem if view.frame is None else view.name
        camera = bpy.data.objects.new(camera_name, bpy.data.cameras.new(camera_name))
        camera.parent = root
        camera.data.display_size = RELATIVE_DISPLAY_SIZE * extent / len(previews) ** 0.5
        camera.data.clip_start, camera.data.clip_end = RELATIVE_CLIP_START * extent, RELATIVE_CLIP_END * extent
        conversion.apply_pinhole_camera(camera, view.camera.with_origin(origin))
        conversion.attach_image(camera, preview, view.camera.fx / view.camera.fy, scene)
        collection.objects.link(camera)
        cameras.append(camera)
        yield
    scene.collection.children.link(collection)  # last, so that the dependency graph is rebuilt once
    return cameras


def set_scene_camera(scene: bpy.types.Scene, camera: bpy.types.Object) -> None:
    """Make `camera` the scene camera. If it is calibrated, give the scene its image size and pixel aspect ratio."""
    from . import conversion, previews

    scene.camera = camera
    if conversion.is_calibrated(camera, scene):
        set_render_size(scene, camera.data.snapsplat.size, camera.data.snapsplat.pixel_aspect)
    for obj in scene.objects:
        if obj.type == "CAMERA" and obj.data.is_editable:
            conversion.fit_background(obj, scene)
    previews.request_preview(camera, scene)


def set_render_size(scene: bpy.types.Scene, size: Sequence[int], pixel_aspect: float) -> None:
    """Set the render's width and height in pixels, and its pixel aspect ratio (height / width)."""
    render = scene.render
    render.resolution_x, render.resolution_y = size
    render.pixel_aspect_x, render.pixel_aspect_y = max(1, 1 / pixel_aspect), max(1, pixel_aspect)


def look_through_camera(scene: bpy.types.Scene) -> None:
    """Switch each window's largest 3D viewport to camera view, which shows a capture of any position and scale."""
    for window in bpy.context.window_manager.windows:
        viewports = [area for area in window.screen.areas if area.type == "VIEW_3D" and window.scene == scene]
        if viewports and not bpy.app.background:
            area = max(viewports, key=lambda area: area.width * area.height)
            area.spaces.active.region_3d.view_perspective = "CAMERA"
            with bpy.context.temp_override(window=window, area=area, region=area.regions[-1]):
                bpy.ops.view3d.view_center_camera()


def set_ground(root: bpy.types.Object, points: Sequence[Vector], above: Vector) -> None:
    """Rotate and translate `root` so that three world `points` lie at z = 0 and the point `above` at z > 0."""
    a, b, c = points
    normal = (b - a).cross(c - a)
    if normal.length <= MIN_GROUND_ANGLE_SINE * (b - a).length * (c - a).length:
        raise InputError("The three points lie on one line: pick them well apart, as a triangle")
    if normal.dot(above - a) < 0:
        normal.negate()
    rotation = normal.rotation_difference((0, 0, 1)).to_matrix().to_4x4()
    root.matrix_world = Matrix.Translation((a.x, a.y, 0)) @ rotation @ Matrix.Translation(-a) @ root.matrix_world


def set_scale(root: bpy.types.Object, points: Sequence[Vector], distance: float) -> None:
    """Scale `root` so that two world `points` are `distance` apart. The plane z = 0 stays fixed."""
    a, b = points
    if a == b:
        raise InputError("The two points are the same: pick both ends of something whose length you know")
    pivot = Matrix.Translation((a.x, a.y, 0))
    root.matrix_world = pivot @ Matrix.Scale(distance / (b - a).length, 4) @ pivot.inverted() @ root.matrix_world
