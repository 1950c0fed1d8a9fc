"""Non-destructive crop boxes and erase volumes, each a modifier that reads an empty."""

from typing import Any

import bpy
from bpy.app.handlers import persistent
from mathutils import Matrix

from ..common.attributes import is_splat_cloud
from . import nodes, point_cloud
from .nodes import Graph, Socket

VOLUME_ROLE = "Trim Volume"
BOUNDS_PERCENTILES = 0.5, 99.5  # the cloud's bounds ignore floaters beyond these
ERASE_SIZE_FRACTION = 0.2  # a new erase volume's size over the longest side of the cloud's bounds


def get_volume_modifiers(obj: bpy.types.Object) -> list[bpy.types.Modifier]:
    return nodes.get_modifiers(obj, VOLUME_ROLE)


def get_volume_empty(modifier: bpy.types.Modifier) -> bpy.types.Object | None:
    return nodes.get_modifier_input(modifier, "Volume").value


def find_cloud_object(obj: bpy.types.Object | None) -> Any:
    """Return `obj` if it is a splat cloud, its parent cloud if it is a volume's empty, and otherwise None."""
    if obj is None or is_splat_cloud(obj):
        return obj
    is_volume = is_splat_cloud(obj.parent) and obj in map(get_volume_empty, get_volume_modifiers(obj.parent))
    return obj.parent if is_volume else None


def place_erase_volume(context: bpy.types.Context, obj: bpy.types.Object) -> Matrix:
    """Return the world matrix of a new erase volume: at the 3D cursor if that is inside the cloud."""
    context.view_layer.update()
    center, half_extents = _compute_bounds(obj)
    cursor = context.scene.cursor.location
    center = cursor if (abs(center - cursor[:]) <= half_extents).all() else center
    return Matrix.LocRotScale(center, None, [ERASE_SIZE_FRACTION * max(half_extents) or 1] * 3)


def add_volume(obj: bpy.types.Object, matrix: Matrix, *, erase: bool, sphere: bool) -> bpy.types.Object:
    """Add an empty with the world matrix `matrix`, which hides the splats outside it or, with `erase`, inside it."""
    name = ("Erase " if erase else "Crop ") + ("Sphere" if sphere else "Box")
    empty = bpy.data.objects.new(name, None)
    empty.empty_display_type, empty.show_in_front = "SPHERE" if sphere else "CUBE", True
    empty.matrix_basis = matrix
    empty.parent, empty.matrix_parent_inverse = obj, obj.matrix_world.inverted(Matrix())
    (obj.users_collection or [bpy.context.collection])[0].objects.link(empty)

    modifier = nodes.add_modifier(obj, name, nodes.ensure_node_group(VOLUME_ROLE, _build_volume_tree))
    for key, value in {"Volume": empty, "Erase": erase, "Sphere": sphere}.items():
        nodes.set_modifier_input(modifier, key, value)
    # Apply Scale on an empty multiplies `empty_display_size` by the scale, so the volume must follow that too.
    driver = nodes.get_modifier_input(modifier, "Size").driver_add("value").driver
    driver.type = "SUM"
    target = driver.variables.new().targets[0]
    target.id, target.data_path = empty, "empty_display_size"
    return empty


def remove_volume(obj: bpy.types.Object, modifier: bpy.types.Modifier) -> None:
    """Remove `modifier`, and its empty unless another modifier uses it, as on a duplicate of the cloud."""
    empty = get_volume_empty(modifier)
    nodes.get_modifier_input(modifier, "Size").driver_remove("value")
    obj.modifiers.remove(modifier)
    used_empties = {get_volume_empty(other) for user in bpy.data.objects for other in get_volume_modifiers(user)}
    if empty is None or empty.type != "EMPTY" or empty in used_empties:
        return
    if empty.parent == obj or not empty.users_collection:
        bpy.data.objects.remove(empty)


def _compute_bounds(obj: bpy.types.Object) -> tuple[Any, Any]:
    """Return the center and half extents of a world-axis-aligned box around the splats, without outliers."""
    import numpy as np

    points, matrix = point_cloud.read_positions(obj), np.array(obj.matrix_world)
    if not len(points):
        return matrix[:3, 3], np.ones(3)
    world_points = points[:: 1 + len(points) // 20_000] @ matrix[:3, :3].T + matrix[:3, 3]
    low, high = np.nanpercentile(world_points, BOUNDS_PERCENTILES, axis=0)
    return (low + high) / 2, (high - low) / 2


def _build_volume_tree(graph: Graph, points: Socket) -> Socket:
    volume = graph.add_input("Volume", "Object", description="An empty drawn as a cube or a sphere")
    erase = graph.add_input("Erase", "Bool", description="Exclude the splats inside, rather than those outside")
    sphere = graph.add_input("Sphere", "Bool")
    size = graph.add_input("Size", "Float", default_value=1, description="The size at which the empty is drawn")
    placement = graph.add_node("GeometryNodeObjectInfo", volume, transform_space="RELATIVE")
    inverse = graph.add_node("FunctionNodeInvertMatrix", placement)
    local_position = graph.add_node("FunctionNodeTransformPoint", graph.add_node("GeometryNodeInputPosition"), inverse)
    distance = graph.add_switch(sphere, local_position.compute_max_abs(), graph.add_math("LENGTH", local_position))
    is_inside = distance < size
    is_excluded = graph.add_node("FunctionNodeBooleanMath", is_inside, erase, operation="XNOR")
    return graph.delete_points(points, is_excluded * graph.has_object(volume))


@persistent
def _remove_deleted_volumes(scene: bpy.types.Scene, *_: object) -> None:
    """Remove the modifiers of deleted volumes: Blender's Delete only unlinks an empty that a modifier uses."""
    if not any(tree.get(nodes.ROLE_KEY) == VOLUME_ROLE and tree.users for tree in bpy.data.node_groups):
        return
    for obj in scene.objects:
        if obj.type == "POINTCLOUD" and not (obj.library or obj.override_library):
            for modifier in get_volume_modifiers(obj):
                if (empty := get_volume_empty(modifier)) and not empty.users_collection:
                    remove_volume(obj, modifier)


handlers = {"depsgraph_update_pre": _remove_deleted_volumes}
