"""`object.snapsplat_display`. Its values are stored only in the object's modifiers."""

import bpy
from bpy.props import BoolProperty, EnumProperty, FloatProperty, PointerProperty

from . import filters, overlay, point_cloud, quad_display

OVERLAY_ITEMS = [
    ("NONE", "Color", "Show the splats' own colors"),
    ("LEVEL", "Level", "Color splats in the viewport by how finely the quadtree was split there"),
    ("CONFIDENCE", "Confidence", "Color splats in the viewport by how well the photos agree on their depth"),
]
OVERLAY_KINDS = [item[0] for item in OVERLAY_ITEMS]
INITIAL_SIZE_PERCENTILE = 99.9
SIZE_SAMPLE_COUNT = 200_000


def _suggest_max_size(obj: bpy.types.Object) -> float:
    import numpy as np

    scales = point_cloud.read_attribute(obj.data, "scale")[:: 1 + len(obj.data.points) // SIZE_SAMPLE_COUNT]
    sizes = abs(scales).max(1) * max(map(abs, obj.matrix_world.to_scale()))
    return float(np.percentile(sizes, INITIAL_SIZE_PERCENTILE)) if len(sizes) else 1.0


class SnapSplatDisplay(bpy.types.PropertyGroup):
    min_opacity: FloatProperty(
        name="Minimum Opacity",
        description="Exclude splats whose opacity is below this value",
        min=0,
        max=1,
        subtype="FACTOR",
        options=set(),
        get=lambda self: filters.OPACITY.get_value(self.id_data),
        set=lambda self, value: filters.OPACITY.set_value(self.id_data, value),
    )
    min_confidence: FloatProperty(
        name="Minimum Confidence",
        description="Exclude splats on whose depth the photos agree less than this",
        min=0,
        max=1,
        subtype="FACTOR",
        options=set(),
        get=lambda self: filters.CONFIDENCE.get_value(self.id_data),
        set=lambda self, value: filters.CONFIDENCE.set_value(self.id_data, value),
    )
    max_size: FloatProperty(
        name="Maximum Size",
        description="Exclude splats whose largest standard deviation exceeds this. 0 for no limit",
        min=0,
        soft_min=1e-5,
        step=0.1,
        precision=4,
        subtype="DISTANCE",
        options=set(),
        get=lambda self: filters.SIZE.get_value(self.id_data),
        set=lambda self, value: filters.SIZE.set_value(self.id_data, value),
    )
    use_max_size: BoolProperty(
        name="Limit Size",
        description="Exclude the largest splats, which look like haze",
        options=set(),
        get=lambda self: bool(self.max_size),
        set=lambda self, is_used: setattr(self, "max_size", _suggest_max_size(self.id_data) if is_used else 0),
    )
    show_background: BoolProperty(
        name="Background",
        description="Include the background layer: the sky and the distance, or the filling behind objects",
        default=True,
        options=set(),
        get=lambda self: not filters.BACKGROUND.get_value(self.id_data),
        set=lambda self, is_shown: filters.BACKGROUND.set_value(self.id_data, not is_shown),
    )
    overlay: EnumProperty(
        name="Overlay",
        description="What the colors in the viewport show",
        items=OVERLAY_ITEMS,
        options=set(),
        get=lambda self: OVERLAY_KINDS.index(overlay.get_overlay(self.id_data)),
        set=lambda self, index: overlay.set_overlay(self.id_data, OVERLAY_KINDS[index]),
    )
    draw_all_splats: BoolProperty(
        name="Draw All Splats",
        description="Draw every splat over the viewport of Blender 5.2. Clear this to preview a sample of the geometry "
        "that is rendered, which also shows in reflections and viewport renders",
        default=True,
        options=set(),
        update=lambda self, _: self.id_data.update_tag(),
    )
    viewport_share: FloatProperty(
        name="Viewport Share",
        description="The fraction of splats in the viewport without Draw All Splats. Renders and exports use all",
        min=0,
        max=1,
        default=1,
        subtype="FACTOR",
        options=set(),
        get=lambda self: quad_display.get_viewport_fraction(self.id_data),
        set=lambda self, value: quad_display.set_viewport_fraction(self.id_data, value),
    )


classes = (SnapSplatDisplay,)


def register() -> None:
    bpy.types.Object.snapsplat_display = PointerProperty(type=SnapSplatDisplay)


def unregister() -> None:
    del bpy.types.Object.snapsplat_display
