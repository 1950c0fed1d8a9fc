"""The two modifiers that replace the quads in the viewport while the add-on draws a cloud.

The first numbers the stored points. The last reports which of them the filters between the two have kept, so that a
filter change uploads no splats, and outputs a sample of loose vertices, by which Blender selects and frames the cloud.
Neither is saved: a file has only the quad modifier, which needs no add-on.
"""

from typing import Any

import bpy

from ...common.attributes import RADIANCE_BASE, is_splat_cloud
from .. import nodes, quad_display
from ..nodes import Graph, Socket

# With this prefix, exports disable the modifiers and Blender 5.3 removes them.
ROLE = f"{quad_display.ROLE} Viewport"
INPUT_ROLE, OUTPUT_ROLE = f"{ROLE} Input", f"{ROLE} Output"
INDEX_ATTRIBUTE = "snapsplat_index"
SELECTION_VERTEX_COUNT, SELECTION_CANDIDATE_COUNT = 8000, 40_000
MIN_SELECTION_OPACITY_RATIO = 0.9  # to the mean opacity. A faint splat would not cover its vertex


def update_modifiers(is_enabled: bool) -> None:
    """Add the modifiers to each cloud that the add-on can draw, and remove them from the others."""
    clouds = [obj for obj in bpy.data.objects if obj.type == "POINTCLOUD"] if bpy.data.pointclouds else []
    candidates = [obj for obj in clouds if is_enabled and _is_drawable(obj)]
    drawable = set(candidates) - _find_procedurally_used(candidates)
    for obj in clouds:
        if obj in drawable:
            _ensure_modifiers(obj)
        elif nodes.get_modifiers(obj, ROLE):
            nodes.remove_modifiers(obj, ROLE)
            if quad_modifier := quad_display.get_quad_modifier(obj):
                quad_modifier.show_viewport = True
    if not drawable:
        for tree in [tree for tree in bpy.data.node_groups if tree.get(nodes.ROLE_KEY, "").startswith(ROLE)]:
            bpy.data.node_groups.remove(tree)


def has_active_modifiers(obj: bpy.types.Object) -> bool:
    return [modifier.show_viewport for modifier in nodes.get_modifiers(obj, ROLE)] == [True, True]


def read_output(evaluated: bpy.types.Object) -> tuple[Any, Any]:
    """Return the indices of the kept splats and the N x 3 positions of the selection vertices."""
    import numpy as np

    geometry = evaluated.evaluated_geometry()
    indices = np.arange(int(geometry.name) if geometry.name.isdecimal() else 0, dtype=np.int32)
    for reference in geometry.instance_references():
        if reference.mesh:
            indices = np.empty(len(reference.mesh.vertices), np.int32)
            reference.mesh.attributes[INDEX_ATTRIBUTE].data.foreach_get("value", indices)
            indices = indices[:-1]  # the extruded vertex
    positions = np.empty((len(geometry.mesh.vertices) if geometry.mesh else 0, 3), np.float32)
    if len(positions):
        geometry.mesh.attributes["position"].data.foreach_get("vector", positions.ravel())
    return indices, positions


def _is_drawable(obj: bpy.types.Object) -> bool:
    """Return whether the viewport geometry of `obj` is a subset of its stored points, which filters guarantee."""
    if not (is_splat_cloud(obj) and quad_display.get_quad_modifier(obj) and obj.snapsplat_display.draw_all_splats):
        return False
    if obj.library or obj.override_library:  # its modifier stack cannot be changed
        return False
    own_modifiers = nodes.get_modifiers(obj, "")
    has_foreign_modifier = any(
        modifier.show_viewport and not (modifier in own_modifiers and nodes.ROLE_KEY in modifier.node_group)
        for modifier in obj.modifiers
    )
    is_instanced_by_parent = obj.parent and obj.parent.instance_type in {"VERTS", "FACES"}
    is_displayed = quad_display.shows_quads(obj) or bool(nodes.get_modifiers(obj, ROLE))
    return is_displayed and not has_foreign_modifier and not is_instanced_by_parent


def _find_procedurally_used(clouds: list[bpy.types.Object]) -> set[bpy.types.Object]:
    """Return the `clouds` that other objects' nodes or particles may instance. Those need real geometry."""
    if not clouds:
        return set()
    sources = {obj: [obj, *obj.users_collection] for obj in clouds}
    subset = list({source for data_blocks in sources.values() for source in data_blocks})
    users = bpy.data.user_map(subset=subset, value_types={"OBJECT", "NODETREE", "PARTICLE"})

    def is_procedural(user: Any) -> bool:
        if isinstance(user, bpy.types.Object):
            return user not in sources and any(modifier.type == "NODES" for modifier in user.modifiers)
        return True

    return {obj for obj in clouds if any(is_procedural(user) for source in sources[obj] for user in users[source])}


def _ensure_modifiers(obj: bpy.types.Object) -> None:
    """Change only what differs: every assignment makes Blender evaluate the object again."""
    active_modifier = obj.modifiers.active
    for role, name, build in (
        (INPUT_ROLE, "Viewport Input", _build_input_tree),
        (OUTPUT_ROLE, "Viewport Output", _build_output_tree),
    ):
        if not nodes.get_modifiers(obj, role):
            modifier = nodes.add_modifier(obj, name, nodes.ensure_node_group(role, build))
            modifier.show_render = modifier.show_in_editmode = modifier.show_expanded = False
            modifier.use_pin_to_last = role == OUTPUT_ROLE
            obj.modifiers.active = active_modifier
    if index := obj.modifiers.find(nodes.get_modifiers(obj, INPUT_ROLE)[0].name):
        obj.modifiers.move(index, 0)
    if (quad_modifier := quad_display.get_quad_modifier(obj)).show_viewport:
        quad_modifier.show_viewport = False


def _build_input_tree(graph: Graph, points: Socket) -> Socket:
    points = graph.remove_attributes(points, "radiance:sh_*")  # most of the data that each filter would copy
    return graph.store_attribute(points, INDEX_ATTRIBUTE, graph.add_node("GeometryNodeInputIndex"), "INT")


def _build_output_tree(graph: Graph, points: Socket) -> Socket:
    count = graph.add_node("GeometryNodeAttributeDomainSize", points, component="POINTCLOUD")
    parts = [_build_selection_vertices(graph, points, count), _build_index_mesh(graph, points, count)]
    return quad_display.store_splat_count(graph, graph.add_node("GeometryNodeJoinGeometry", parts), points)


def _build_selection_vertices(graph: Graph, points: Socket, count: Socket) -> Socket:
    """Sample opaque splats in proportion to their size, which spreads the vertices evenly over the surfaces."""
    candidate_count = graph.add_math("MINIMUM", count, SELECTION_CANDIDATE_COUNT)
    index = graph.add_node("GeometryNodeInputIndex") * (count / candidate_count)

    def sample_attribute(name: str, type_name: str = "FLOAT_VECTOR") -> Socket:
        value = graph.read_attribute(name, type_name)
        return graph.add_node("GeometryNodeSampleIndex", points, value, index, data_type=type_name)

    candidates = graph.add_node("GeometryNodePoints", candidate_count, sample_attribute("position"))
    opacity = graph.get_alpha(sample_attribute(RADIANCE_BASE, "FLOAT_COLOR"))
    mean_opacity = graph.add_node("GeometryNodeAttributeStatistic", candidates, Attribute=opacity)["Mean"]
    weight = sample_attribute("scale").compute_max_abs() * (opacity > MIN_SELECTION_OPACITY_RATIO * mean_opacity)
    weight_sum = graph.add_node("GeometryNodeAttributeStatistic", candidates, Attribute=weight)["Sum"]
    is_selected = quad_display.create_index_sequence(graph) < SELECTION_VERTEX_COUNT * weight / weight_sum
    return graph.add_node("GeometryNodePointsToVertices", candidates, is_selected)


def _build_index_mesh(graph: Graph, points: Socket, count: Socket) -> Socket:
    """Return an invisible mesh with a vertex per kept splat, or nothing if the kept indices are 0 to `count` - 1."""
    stored_index = graph.read_attribute(INDEX_ATTRIBUTE, "INT")
    last_index = graph.add_node("GeometryNodeSampleIndex", points, stored_index, count - 1, data_type="INT")
    for pattern in ("radiance:*", "scale", "rotation"):
        points = graph.remove_attributes(points, pattern)
    mesh = graph.add_node("GeometryNodePointsToVertices", points)
    # Blender draws loose vertices only if a mesh has no edge, so add one of length 0.
    is_first = graph.add_node("GeometryNodeInputIndex") < 1
    mesh = graph.add_node("GeometryNodeExtrudeMesh", mesh, is_first, Offset_Scale=0, mode="VERTICES")
    instance = graph.add_node("GeometryNodeGeometryToInstance", mesh)
    return graph.add_node("GeometryNodeSwitch", last_index > count - 1, input_type="GEOMETRY", **{"True": instance})
