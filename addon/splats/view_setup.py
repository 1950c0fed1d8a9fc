"""The scene and viewport settings under which splat colors match the input images."""

from collections.abc import Iterator
from typing import Any

import bpy

from snapsplat.core.errors import InputError

from ..common.attributes import HAS_NATIVE_SPLATS
from . import quad_display

COLOR_MANAGEMENT = {
    "view_transform": "Standard",
    "look": "None",
    "exposure": 0,
    "gamma": 1,
    "use_curve_mapping": False,
    "use_white_balance": False,
}
# Solid mode multiplies splats by its studio light and by the default material's gray.
SOLID_SHADING = {"light": "FLAT", "color_type": "OBJECT", "show_object_outline": False}
SettingChange = tuple[str, Any, str, Any]  # the label for the user, the struct, its property name, the required value


def find_color_mismatches(context: bpy.types.Context) -> list[str]:
    """Return the labels of the settings that alter the splats' colors."""
    return list(dict.fromkeys(name for name, *_ in _find_required_changes(context)))


def match_photos(context: bpy.types.Context) -> None:
    """Correct every setting that `find_color_mismatches` reports."""
    for label, owner, name, value in list(_find_required_changes(context)):
        try:
            setattr(owner, name, value)
        except TypeError as error:  # a custom OpenColorIO configuration
            raise InputError(
                f"This Blender has no {label} named {value}: select a standard sRGB one manually"
            ) from error


def _find_required_changes(context: bpy.types.Context) -> Iterator[SettingChange]:
    scene = context.scene
    yield from _compare_settings("view transform", scene.view_settings, COLOR_MANAGEMENT)
    if HAS_NATIVE_SPLATS and scene.render.engine == "BLENDER_WORKBENCH":
        yield from _compare_settings("Workbench's lighting", scene.display.shading, SOLID_SHADING)
    if not HAS_NATIVE_SPLATS and quad_display.has_too_few_bounces(scene):
        yield "transparent bounces", scene.cycles, "transparent_max_bounces", quad_display.TRANSPARENT_BOUNCES
    # Before Blender 5.3, Solid mode alters only the quads, which need their material.
    is_solid_altering = HAS_NATIVE_SPLATS or any(
        quad_display.shows_quads(obj) for obj in scene.objects if obj.type == "POINTCLOUD"
    )
    for space in _get_viewports(context) if is_solid_altering else ():
        if space.shading.type == "SOLID":
            yield from _compare_settings(
                "Solid shading", space.shading, SOLID_SHADING if HAS_NATIVE_SPLATS else {"type": "MATERIAL"}
            )


def _compare_settings(label: str, owner: Any, required: dict[str, Any]) -> Iterator[SettingChange]:
    return ((label, owner, name, value) for name, value in required.items() if getattr(owner, name) != value)


def _get_viewports(context: bpy.types.Context) -> list[bpy.types.SpaceView3D]:
    """Return the context's 3D viewport or, if it has none, all visible ones."""
    if context.area and context.area.type == "VIEW_3D":
        return [context.area.spaces.active]
    areas = (area for window in context.window_manager.windows for area in window.screen.areas)
    return [area.spaces.active for area in areas if area.type == "VIEW_3D"]
