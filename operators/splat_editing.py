"""Operators that clean up and crop splats, apply their transform, and configure color management for them."""

import bpy
from bpy.props import BoolProperty, EnumProperty, StringProperty

from snapsplat.core.errors import InputError

from ..addon.cameras import captures
from ..addon.common.attributes import is_splat_cloud
from ..addon.common.scheduler import Steps
from ..addon.postprocess import cleanup
from ..addon.splats import crop, filters, nodes, view_setup
from .reporting import ErrorReporting


class SplatOperator(ErrorReporting):
    bl_options = {"REGISTER", "UNDO"}

    @classmethod
    def poll(cls: bpy.types.Operator, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Select splats, in Object Mode")
        obj = crop.find_cloud_object(context.object)
        return context.mode == "OBJECT" and obj is not None and obj.is_editable


class SNAPSPLAT_OT_remove_floaters(SplatOperator, bpy.types.Operator):
    """Hide small clusters of splats that touch no surface. Nothing is deleted"""

    bl_idname = "snapsplat.remove_floaters"
    bl_label = "Remove Floaters"
    bl_options: set[str] = set()  # the job's result pushes the undo step

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        return cleanup.remove_floaters(crop.find_cloud_object(context.object))


class SNAPSPLAT_OT_isolate_subject(SplatOperator, bpy.types.Operator):
    """Hide everything but the object that the capture orbits. Nothing is deleted"""

    bl_idname = "snapsplat.isolate_subject"
    bl_label = "Isolate Subject"

    keep_ground: BoolProperty(name="Keep Ground", description=filters.SUBJECT.input_properties["description"])

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        return cleanup.isolate_subject(crop.find_cloud_object(context.object), keep_ground=self.keep_ground)


class SNAPSPLAT_OT_remove_filter(SplatOperator, bpy.types.Operator):
    """Remove this filter, which restores the splats that it hid"""

    bl_idname = "snapsplat.remove_filter"
    bl_label = "Remove Filter"
    bl_options = {"INTERNAL", "UNDO"}

    role: EnumProperty(items=[(item.role, item.label, "") for item in (filters.FLOATERS, filters.SUBJECT)])

    def run_operation(self, context: bpy.types.Context) -> None:
        nodes.remove_modifiers(crop.find_cloud_object(context.object), self.role)


class SNAPSPLAT_OT_add_crop_box(SplatOperator, bpy.types.Operator):
    """Add a box around the subject, and hide the splats outside it. Move, rotate and scale it like any object"""

    bl_idname = "snapsplat.add_crop_box"
    bl_label = "Add Crop Box"

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        return cleanup.add_crop_box(crop.find_cloud_object(context.object))


class SNAPSPLAT_OT_add_erase_volume(SplatOperator, bpy.types.Operator):
    """Add a volume at the 3D cursor, and hide the splats inside it. Move, rotate and scale it like any object"""

    bl_idname = "snapsplat.add_erase_volume"
    bl_label = "Add Erase Volume"

    shape: EnumProperty(
        name="Shape",
        description="The volume's shape",
        items=[("SPHERE", "Sphere", "Hide the splats inside a sphere"), ("BOX", "Box", "Hide the splats inside a box")],
    )

    def run_operation(self, context: bpy.types.Context) -> None:
        obj = crop.find_cloud_object(context.object)
        empty = crop.add_volume(obj, crop.place_erase_volume(context, obj), erase=True, sphere=self.shape == "SPHERE")
        captures.select_objects(context, [empty])


class SNAPSPLAT_OT_remove_volume(SplatOperator, bpy.types.Operator):
    """Remove this volume, which restores the splats that it hid"""

    bl_idname = "snapsplat.remove_volume"
    bl_label = "Remove Volume"
    bl_options = {"INTERNAL", "UNDO"}

    modifier: StringProperty()

    def run_operation(self, context: bpy.types.Context) -> None:
        obj = crop.find_cloud_object(context.object)
        if obj.modifiers.get(self.modifier) not in crop.get_volume_modifiers(obj):
            raise InputError(f"{obj.name} has no volume named {self.modifier!r}")
        captures.select_objects(context, [obj])
        crop.remove_volume(obj, obj.modifiers[self.modifier])


class SNAPSPLAT_OT_apply_transform(SplatOperator, bpy.types.Operator):
    """Apply location, rotation and scale to the splats' shapes and colors too. Blender's Apply only moves centers"""

    bl_idname = "snapsplat.apply_transform"
    bl_label = "Apply Transform to Splats"

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import transform_baking

        selected = [obj for obj in context.selected_objects if is_splat_cloud(obj)]
        return transform_baking.apply_transform(selected or [crop.find_cloud_object(context.object)])


class SNAPSPLAT_OT_match_photos(ErrorReporting, bpy.types.Operator):
    """Set the scene's view transform and this viewport's shading so that splats look like their photos"""

    bl_idname = "snapsplat.match_photos"
    bl_label = "Look Like the Photos"
    bl_options = {"UNDO"}

    def run_operation(self, context: bpy.types.Context) -> None:
        view_setup.match_photos(context)


classes = (
    SNAPSPLAT_OT_remove_floaters,
    SNAPSPLAT_OT_isolate_subject,
    SNAPSPLAT_OT_remove_filter,
    SNAPSPLAT_OT_add_crop_box,
    SNAPSPLAT_OT_add_erase_volume,
    SNAPSPLAT_OT_remove_volume,
    SNAPSPLAT_OT_apply_transform,
    SNAPSPLAT_OT_match_photos,
)
