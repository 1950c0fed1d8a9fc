"""The sidebar's panel for sequences and the Gaussian plane."""

import bpy

from ..addon.sequences import playback, timeline
from .main_panel import SidebarPanel


class SNAPSPLAT_PT_video(SidebarPanel, bpy.types.Panel):
    bl_label = "Camera Rig Sequence"
    bl_parent_id = "SNAPSPLAT_PT_main"
    bl_order = 70
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: bpy.types.Context) -> None:
        layout, scene = self.layout, context.scene
        layout.operator("snapsplat.import_sequence", text="Import Sequence...", icon="SEQUENCE")
        if obj := context.object if playback.is_player(context.object) else timeline.get_active_sequence(context):
            box = layout.box()
            box.label(text=f"{obj.name}: frames {obj.snapsplat_take.frames}")
            box.prop(obj.snapsplat_take, "path", text="")
            box.prop(obj.snapsplat_take, "offset")
        row = layout.row(align=True)
        row.prop(scene, "frame_start", text="Start")
        row.prop(scene, "frame_end", text="End")
        layout.operator("snapsplat.reconstruct_frames", text="Reconstruct Frames...", icon="PLAY")
        layout.operator("snapsplat.render_views", text="Render Camera...", icon="RENDER_ANIMATION")


classes = (SNAPSPLAT_PT_video,)
