"""The Add Shot to Batch operator, and the registration of the `blender -c snapsplat` command."""

from dataclasses import replace
from typing import Any

import bpy
from bpy.props import BoolProperty, StringProperty

from ..addon.common import paths
from ..addon.common.scheduler import Steps
from .files import create_glob_filter
from .reporting import ErrorReporting

DEFAULT_BATCH_FILENAME = "shots.toml"


class SNAPSPLAT_OT_add_shot(ErrorReporting, bpy.types.Operator):
    """Add the active cloud's views and settings, or the selected cameras, to a new or existing batch file"""

    bl_idname = "snapsplat.add_shot"
    bl_label = "Add Shot to Batch"

    filepath: StringProperty(subtype="FILE_PATH", options={"HIDDEN", paths.BLEND_RELATIVE_OPTION})
    filter_glob: create_glob_filter(".toml")
    # This property puts the file browser in save mode. It is False because an existing file is appended to.
    check_existing: BoolProperty(default=False, options={"HIDDEN"})
    name: StringProperty(name="Shot Name", description="Empty for the capture's name", options={"SKIP_SAVE"})

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        self.filepath = self.filepath or paths.get_default_path(DEFAULT_BATCH_FILENAME)
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import batch_export

        batch_path = paths.resolve_output_path(self.filepath)
        if batch_path.is_dir():
            batch_path /= DEFAULT_BATCH_FILENAME
        shot_steps, name = batch_export.shot_from_selection(context), self.name

        def add_shot() -> Steps[None]:
            shot = yield from shot_steps
            batch_export.add_shot(
                batch_path.with_suffix(batch_path.suffix or ".toml"), replace(shot, name=name or shot.name)
            )

        return add_shot()


def _run_command(arguments: list[str]) -> int:
    from ..addon import command

    return command.run_command(arguments)


classes = (SNAPSPLAT_OT_add_shot,)
_command_handles: list[Any] = []


def register() -> None:
    _command_handles.append(bpy.utils.register_cli_command("snapsplat", _run_command))


def unregister() -> None:
    bpy.utils.unregister_cli_command(_command_handles.pop())
