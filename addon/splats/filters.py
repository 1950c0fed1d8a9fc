"""Non-destructive filters on the splats' attributes. Each is a modifier with one input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import bpy

from ..common.attributes import (
    BACKGROUND_ATTRIBUTE,
    CONFIDENCE_ATTRIBUTE,
    GAP_ATTRIBUTE,
    RADIANCE_BASE,
    SEGMENT_ATTRIBUTE,
)
from . import nodes, quad_display
from .nodes import Graph, Socket

SUBJECT_SEGMENT, GROUND_SEGMENT, OTHER_SEGMENT = range(3)  # the values of SEGMENT_ATTRIBUTE
FACTOR_INPUT = {"min_value": 0, "max_value": 1, "subtype": "FACTOR"}


@dataclass(frozen=True, eq=False)
class Filter:
    role: str
    label: str  # the modifier's name
    input_name: str
    input_type: str
    input_properties: dict[str, Any]
    select_excluded: Callable[[Graph, Socket], Socket]  # maps the input to the selection of excluded splats

    def get_modifier(self, obj: bpy.types.Object) -> Any:
        return next(iter(nodes.get_modifiers(obj, self.role)), None)

    def get_value(self, obj: bpy.types.Object) -> Any:
        """Return the modifier's input, or 0 if `obj` has no such modifier."""
        modifier = self.get_modifier(obj)
        return nodes.get_modifier_input(modifier, self.input_name).value if modifier else 0

    def enable(self, obj: bpy.types.Object, value: Any) -> None:
        if not self.get_modifier(obj):
            nodes.add_modifier(obj, self.label, nodes.ensure_node_group(self.role, self._build_tree))
        for modifier in nodes.get_modifiers(obj, self.role):
            nodes.set_modifier_input(modifier, self.input_name, value)

    def set_value(self, obj: bpy.types.Object, value: Any) -> None:
        """Enable the filter with `value`, or remove it if `value` is 0."""
        if value:
            self.enable(obj, value)
        else:
            nodes.remove_modifiers(obj, self.role)

    def _build_tree(self, graph: Graph, points: Socket) -> Socket:
        value = graph.add_input(self.input_name, self.input_type, **self.input_properties)
        return graph.delete_points(points, self.select_excluded(graph, value))


def count_kept_splats(obj: bpy.types.Object, depsgraph: bpy.types.Depsgraph) -> int | None:
    """Return the number of splats that the modifiers of `obj` leave in the viewport, or None if it is unknown."""
    evaluated = obj.evaluated_get(depsgraph)
    if not evaluated.is_evaluated:
        return None
    if any(modifier.show_viewport for modifier in nodes.get_modifiers(obj, quad_display.ROLE)):
        count_text = evaluated.evaluated_geometry().name
        return int(count_text) if count_text.isdecimal() else None
    return len(evaluated.data.points)


def _select_faint(graph: Graph, minimum: Socket) -> Socket:
    return graph.get_alpha(graph.read_attribute(RADIANCE_BASE, "FLOAT_COLOR")) < minimum


def _select_large(graph: Graph, maximum: Socket) -> Socket:
    object_scale = graph.add_node("GeometryNodeObjectInfo", graph.add_node("GeometryNodeSelfObject"))["Scale"]
    return graph.read_attribute("scale").compute_max_abs() * object_scale.compute_max_abs() > maximum


def _select_uncertain(graph: Graph, minimum: Socket) -> Socket:
    confidence = graph.read_attribute(CONFIDENCE_ATTRIBUTE, "FLOAT")
    return (confidence < minimum) * confidence["Exists"]


def _select_background(graph: Graph, is_hidden: Socket) -> Socket:
    return graph.read_attribute(BACKGROUND_ATTRIBUTE, "BOOLEAN") * is_hidden


def _select_floaters(graph: Graph, min_gap: Socket) -> Socket:
    return graph.read_attribute(GAP_ATTRIBUTE, "FLOAT") > min_gap


def _select_surroundings(graph: Graph, keep_ground: Socket) -> Socket:
    last_kept_segment = graph.add_switch(keep_ground, SUBJECT_SEGMENT, GROUND_SEGMENT)
    return graph.read_attribute(SEGMENT_ATTRIBUTE, "INT") > last_kept_segment


OPACITY = Filter("Trim Opacity", "Minimum Opacity", "Minimum", "Float", FACTOR_INPUT, _select_faint)
SIZE = Filter("Trim Size", "Maximum Size", "Maximum", "Float", {"min_value": 0, "subtype": "DISTANCE"}, _select_large)
CONFIDENCE = Filter("Trim Confidence", "Minimum Confidence", "Minimum", "Float", FACTOR_INPUT, _select_uncertain)
BACKGROUND = Filter("Trim Background", "Hide Background", "Hide", "Bool", {}, _select_background)
FLOATERS = Filter(
    "Trim Floaters",
    "Remove Floaters",
    "Gap",
    "Float",
    {
        "min_value": 0,
        "max_value": 0.2,
        "subtype": "FACTOR",
        "description": "How far from a surface a floater is, relative to the viewing distance. Lower hides more",
    },
    _select_floaters,
)
SUBJECT = Filter(
    "Trim Subject",
    "Isolate Subject",
    "Keep Ground",
    "Bool",
    {"description": "Also show the surface that the subject stands on"},
    _select_surroundings,
)
