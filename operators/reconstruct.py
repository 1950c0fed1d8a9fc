"""Operators that start, refine and stop reconstructions."""

from typing import Any

import bpy

from ..addon.client import jobs
from ..addon.common import status
from ..addon.common.scheduler import Steps
from ..addon.reconstruction import controller
from .reporting import ErrorReporting


class SNAPSPLAT_OT_reconstruct(ErrorReporting, bpy.types.Operator):
    """Reconstruct splats from the selected cameras and their images"""

    bl_idname = "snapsplat.reconstruct"
    bl_label = "Reconstruct"
    bl_options = {"UNDO"}

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Switch to Object Mode")
        return context.mode == "OBJECT"

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.cameras import view_selection

        return controller.start_reconstruction(view_selection.get_selected_cameras(context))


class ReconstructionOperator(ErrorReporting):
    @classmethod
    def poll(cls: Any, context: bpy.types.Context) -> bool:
        cls.poll_message_set("The active object is not a reconstruction")
        return controller.get_active_reconstruction(context) is not None


class SNAPSPLAT_OT_refine(ReconstructionOperator, bpy.types.Operator):
    """Optimize the splats against the images with their current settings, going on from the result so far"""

    bl_idname = "snapsplat.refine"
    bl_label = "Refine"

    def run_operation(self, context: bpy.types.Context) -> None:
        controller.update_points(controller.get_active_reconstruction(context), then_refine=True)


class SNAPSPLAT_OT_overwrite_edits(ReconstructionOperator, bpy.types.Operator):
    """Reconstruct the splats again from the images. The present points and their manual edits are discarded"""

    bl_idname = "snapsplat.overwrite_edits"
    bl_label = "Overwrite Edits"
    bl_options = {"UNDO"}

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        message = "The present points will be replaced. To keep them, duplicate the object first."
        return context.window_manager.invoke_confirm(self, event, message=message, confirm_text="Overwrite")

    def run_operation(self, context: bpy.types.Context) -> None:
        controller.overwrite_edits(controller.get_active_reconstruction(context))


class SNAPSPLAT_OT_cancel(bpy.types.Operator):
    """Stop the engine's jobs. An optimization keeps its result so far, and can be continued"""

    bl_idname = "snapsplat.cancel"
    bl_label = "Stop"
    bl_options = {"UNDO"}  # otherwise undoing a later step would restore the empty cloud and restart its job

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return bool(jobs.get_visible_jobs())

    def execute(self, context: bpy.types.Context) -> set[str]:
        controller.cancel_scheduled_refinements()
        jobs.stop_visible_jobs()
        if not jobs.get_visible_jobs():
            status.add_message("Canceled")
        return {"FINISHED"}


classes = (SNAPSPLAT_OT_reconstruct, SNAPSPLAT_OT_refine, SNAPSPLAT_OT_overwrite_edits, SNAPSPLAT_OT_cancel)
_keymap_items: list[tuple[Any, Any]] = []


def register() -> None:
    """Bind Esc to Stop. A modal operator would suspend autosave, and would miss automatically started jobs."""
    if keyconfig := bpy.context.window_manager.keyconfigs.addon:
        keymap = keyconfig.keymaps.new(name="Window")
        _keymap_items.append((keymap, keymap.keymap_items.new(SNAPSPLAT_OT_cancel.bl_idname, "ESC", "PRESS")))


def unregister() -> None:
    for keymap, item in _keymap_items:
        keymap.keymap_items.remove(item)
    _keymap_items.clear()
