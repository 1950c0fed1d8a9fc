"""False-color viewport overlays of the quadtree level and the depth confidence. Renders and exports omit them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import bpy

from ..common.attributes import CONFIDENCE_ATTRIBUTE, LEVEL_ATTRIBUTE, RADIANCE_BASE
from . import nodes
from .nodes import Graph, Socket

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

ROLE = "Overlay"


@dataclass(frozen=True)
class Overlay:
    attribute: str
    field: str  # of `Splats`
    max_value: float  # maps to the last color; 0 maps to the first
    colors: tuple[tuple[float, float, float], ...]  # sRGB
    legend: str


OVERLAYS = {
    "LEVEL": Overlay(
        LEVEL_ATTRIBUTE,
        "levels",
        6,
        ((0.2, 0.1, 0.5), (0.1, 0.4, 1), (0, 0.8, 0.9), (0.1, 0.8, 0.2), (1, 0.9, 0.1), (1, 0.5, 0), (0.9, 0.1, 0.1)),
        "Violet is coarsest, yellow one working pixel, red finest",
    ),
    "CONFIDENCE": Overlay(
        CONFIDENCE_ATTRIBUTE,
        "confidence",
        1,
        ((0.9, 0.1, 0.1), (1, 0.9, 0.3), (0.1, 0.4, 1)),
        "Red is low depth confidence, blue is high",
    ),
}


def get_overlay(obj: bpy.types.Object) -> str:
    return next((kind for kind in OVERLAYS if nodes.get_modifiers(obj, _get_role(kind))), "NONE")


def set_overlay(obj: bpy.types.Object, kind: str) -> None:
    nodes.remove_modifiers(obj, ROLE)
    if kind in OVERLAYS:
        tree = nodes.ensure_node_group(_get_role(kind), partial(_build_recolor_tree, overlay=OVERLAYS[kind]))
        nodes.add_modifier(obj, _get_role(kind), tree).show_render = False


def recolor_splats(splats: "Splats", kind: str) -> "Splats":
    """Return `splats` with the colors that the modifier of the overlay `kind` gives them."""
    import numpy as np

    from snapsplat.core.splats import SH_DC

    overlay = OVERLAYS[kind]
    values = np.zeros(len(splats)) if (values := getattr(splats, overlay.field)) is None else values
    stops = np.linspace(0, overlay.max_value, len(overlay.colors))
    srgb = np.stack([np.interp(values, stops, channel) for channel in zip(*overlay.colors, strict=True)], 1)
    return replace(splats, sh=((srgb[None] - 0.5) / SH_DC).astype(np.float32))


def _get_role(kind: str) -> str:
    return f"{ROLE} {kind.title()}"


def _build_recolor_tree(graph: Graph, points: Socket, overlay: Overlay) -> Socket:
    from snapsplat.core.splats import SH_DC

    srgb = graph.add_node("ShaderNodeValToRGB", graph.read_attribute(overlay.attribute, "FLOAT") / overlay.max_value)
    ramp_elements, last_index = srgb.output.node.color_ramp.elements, len(overlay.colors) - 1
    for index in range(1, last_index):
        ramp_elements.new(index / last_index)
    for element, color in zip(ramp_elements, overlay.colors, strict=True):
        element.color = *color, 1
    base = graph.combine_rgba((srgb - 0.5) / SH_DC, graph.get_alpha(graph.read_attribute(RADIANCE_BASE, "FLOAT_COLOR")))
    return graph.store_attribute(graph.remove_attributes(points, "radiance:sh_*"), RADIANCE_BASE, base, "FLOAT_COLOR")
