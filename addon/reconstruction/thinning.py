"""Sparsity and Budget on an optimized cloud: a modifier excludes the splats of lowest contribution."""

import bpy

from ..common.attributes import RANK_ATTRIBUTE
from ..common.properties import is_optimized, suppress_updates
from ..splats import nodes
from ..splats.nodes import Graph, Socket

ROLE = "Trim Budget"
COUNT_SOCKET = "Count"


def get_kept_count(obj: bpy.types.Object) -> int:
    """Return the number of splats that thinning leaves."""
    counts = [nodes.get_modifier_input(modifier, COUNT_SOCKET).value for modifier in nodes.get_modifiers(obj, ROLE)]
    return min([len(obj.data.points), *counts])


def update_thinning(obj: bpy.types.Object) -> None:
    """Add, update or remove the modifier according to the sparsity, the budget and the points of `obj`."""
    from snapsplat.core.thinning import compute_kept_count, compute_thinning_sparsity

    properties = obj.snapsplat
    kept_count = splat_count = len(obj.data.points)
    if is_optimized(obj) and properties.budget:
        kept_count = compute_kept_count(splat_count, 0, properties.budget)
        with suppress_updates():
            properties.sparsity = compute_thinning_sparsity(splat_count, properties.budget)
    elif is_optimized(obj):
        kept_count = compute_kept_count(splat_count, round(properties.sparsity, 6))
    if kept_count == splat_count:
        nodes.remove_modifiers(obj, ROLE)
        return
    if not nodes.get_modifiers(obj, ROLE):
        modifier = nodes.add_modifier(obj, "Sparsity and Budget", nodes.ensure_node_group(ROLE, _build_thinning_tree))
        obj.modifiers.move(obj.modifiers.find(modifier.name), 0)  # the other modifiers then have fewer points to read
    for modifier in nodes.get_modifiers(obj, ROLE):
        nodes.set_modifier_input(modifier, COUNT_SOCKET, kept_count)


def _build_thinning_tree(graph: Graph, points: Socket) -> Socket:
    count = graph.add_input(COUNT_SOCKET, "Int", min_value=0, description="Set by the Sparsity and Budget sliders")
    return graph.delete_points(points, graph.read_attribute(RANK_ATTRIBUTE, "INT") > count - 1)
