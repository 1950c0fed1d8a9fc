"""Mixins and properties shared by the operators that open a file browser."""

from pathlib import Path

import bpy
from bpy.props import BoolProperty, CollectionProperty, StringProperty

from snapsplat.core.errors import InputError

from ..addon.common.paths import BLEND_RELATIVE_OPTION
from .reporting import ErrorReporting


def create_glob_filter(*suffixes: str) -> StringProperty:
    """Create a file browser's `filter_glob` property. Each argument is a semicolon-separated list of suffixes."""
    return StringProperty(default=";".join(suffixes).replace(".", "*."), options={"HIDDEN"})


class FileSelection(ErrorReporting):
    filepath: StringProperty(subtype="FILE_PATH", options={"SKIP_SAVE", "HIDDEN", BLEND_RELATIVE_OPTION})
    directory: StringProperty(subtype="DIR_PATH", options={"SKIP_SAVE", "HIDDEN", BLEND_RELATIVE_OPTION})
    files: CollectionProperty(type=bpy.types.OperatorFileListElement, options={"SKIP_SAVE", "HIDDEN"})

    def get_selected_paths(self) -> list[Path]:
        """Return the absolute paths of the selected files, or of the directory if no file is selected."""
        directory = bpy.path.abspath(self.directory)
        names = [str(Path(directory, file.name)) for file in self.files if file.name]
        if not (names or self.filepath or self.directory):
            raise InputError("No file was selected")
        return [Path(name).absolute() for name in names or [bpy.path.abspath(self.filepath) or directory]]

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        if self.filepath or self.directory:  # set by drag and drop
            return self.execute(context)
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}


class SceneCameraOption:
    match_scene: BoolProperty(
        name="Set Scene Camera",
        description="Make the middle camera the scene camera, and set the render resolution to its image's size",
        default=True,
    )
