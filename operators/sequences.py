"""Operators that import a rig's sequence, reconstruct its frames, and render it with the Gaussian plane."""

from pathlib import Path

import bpy
from bpy.props import BoolProperty, StringProperty

from ..addon.common import paths
from ..addon.common.scheduler import Steps
from ..addon.sequences import playback, timeline
from .files import FileSelection, SceneCameraOption
from .reporting import ErrorReporting

DEFAULT_OUTPUT_DIRECTORY = "//splats/"


class SNAPSPLAT_OT_import_sequence(FileSelection, SceneCameraOption, bpy.types.Operator):
    """Add a rig's cameras from a directory per frame, or from a camera file with a video or images per camera"""

    bl_idname = "snapsplat.import_sequence"
    bl_label = "Import Sequence"

    def run_operation(self, context: bpy.types.Context) -> None:
        timeline.import_sequence(self.get_selected_paths()[0], match_scene=self.match_scene)


class SNAPSPLAT_OT_reconstruct_frames(ErrorReporting, bpy.types.Operator):
    """Reconstruct the scene's frame range into a directory of splat files, and add a cloud that plays them"""

    bl_idname = "snapsplat.reconstruct_frames"
    bl_label = "Reconstruct Frames"
    bl_options = {"UNDO"}

    directory: StringProperty(
        subtype="DIR_PATH", default=DEFAULT_OUTPUT_DIRECTORY, options={"HIDDEN", paths.BLEND_RELATIVE_OPTION}
    )

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Import a sequence and select it, in Object Mode")
        return context.mode == "OBJECT" and timeline.get_active_sequence(context) is not None

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> None:
        playback.reconstruct_sequence(
            context, timeline.get_active_sequence(context), paths.resolve_output_path(self.directory)
        )


class SNAPSPLAT_OT_render_views(ErrorReporting, bpy.types.Operator):
    """Render the scene camera's frame range directly from the input images, to an MP4 or a directory of PNGs"""

    bl_idname = "snapsplat.render_views"
    bl_label = "Render Camera"

    filepath: StringProperty(subtype="FILE_PATH", options={"HIDDEN", paths.BLEND_RELATIVE_OPTION})
    check_existing: BoolProperty(default=True, options={"HIDDEN"})

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        self.filepath = self.filepath or paths.get_default_path(f"{Path(bpy.data.filepath).stem or 'views'}.mp4")
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.sequences import novel_views

        return novel_views.render_views(paths.resolve_output_path(self.filepath))


classes = (SNAPSPLAT_OT_import_sequence, SNAPSPLAT_OT_reconstruct_frames, SNAPSPLAT_OT_render_views)
