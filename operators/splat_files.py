"""Operators that import and export splat files. Only SOG needs the engine."""

import textwrap
from pathlib import Path

import bpy
from bpy.props import BoolProperty, EnumProperty, IntProperty, StringProperty
from bpy_extras.io_utils import poll_file_object_drop

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import (
    FORMATS,
    READABLE_SUFFIXES,
    estimate_file_size,
    get_format_suffix,
    resolve_export_axes,
    validate_splat_output,
)

from ..addon.common import paths
from ..addon.common.attributes import get_sh_degree, is_splat_cloud
from ..addon.common.scheduler import Steps
from ..addon.reconstruction.draft_warning import describe_incomplete_clouds
from ..addon.splats.filters import count_kept_splats
from .files import FileSelection, create_glob_filter
from .reporting import ErrorReporting, Reporter

# Blender matches only a file's last suffix, so compound suffixes such as .compressed.ply are omitted.
IMPORT_SUFFIXES, EXPORT_SUFFIXES = (
    [suffix for suffix in suffixes if suffix.count(".") == 1] for suffixes in (READABLE_SUFFIXES, FORMATS)
)
WARNING_LINE_LENGTH = 32  # characters that fit the side region of the file browser
AXES_PRESETS = [
    ("y-down", "Y Down", "As SuperSplat and most other splat viewers expect"),
    ("y-up", "Y Up", "As in glTF, three.js, Maya and Houdini"),
    ("z-up", "Z Up", "Blender's own world coordinates"),
]


class SNAPSPLAT_OT_import_splats(FileSelection, bpy.types.Operator):
    """Load Gaussian splats from PLY, compressed PLY, .splat, SPZ or SOG files"""

    bl_idname = "snapsplat.import_splats"
    bl_label = "Import Splats"
    bl_options = {"UNDO"}

    filter_glob: create_glob_filter(*IMPORT_SUFFIXES)
    axes: EnumProperty(
        name="Axes",
        description="How the file's coordinates map to the scene",
        items=[
            ("auto", "Automatic", "Follow the file's header, and join its capture if that is in the scene"),
            ("capture", "Active Capture", "The file is in the frame of the imported cameras that are selected"),
            *AXES_PRESETS,
        ],
        options={"SKIP_SAVE"},
    )

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import splat_import

        return splat_import.import_splat_files(self.get_selected_paths(), self.axes, Reporter(self))


class SNAPSPLAT_OT_export_splats(ErrorReporting, bpy.types.Operator):
    """Save the selected splats as one file, with their modifiers and transforms baked in"""

    bl_idname = "snapsplat.export_splats"
    bl_label = "Export Splats"

    filepath: StringProperty(subtype="FILE_PATH", options={paths.BLEND_RELATIVE_OPTION})
    check_existing: BoolProperty(default=True, options={"HIDDEN"})
    filter_glob: create_glob_filter(*EXPORT_SUFFIXES)
    format: EnumProperty(
        name="Format",
        description="Used if the file's name has no extension of a splat format",
        items=[(suffix, f"{file_format.label} ({suffix})", "") for suffix, file_format in FORMATS.items()],
        default=".ply",
    )
    axes: EnumProperty(
        name="Axes",
        description="How the scene's coordinates map to the file",
        items=[
            ("auto", "Automatic", "As the format's viewers expect: Y Up for SPZ and glTF, and otherwise Y Down"),
            *AXES_PRESETS,
            ("capture", "Capture", "The original frame of the cameras, or of the imported file"),
        ],
    )
    max_splats: IntProperty(
        name="Budget",
        description="Write only this many splats, those that contribute most. 0 for no limit",
        min=0,
        step=10_000,
        options={"SKIP_SAVE"},
    )
    sh_degree: IntProperty(
        name="SH Degree",
        description="The highest degree of view-dependent color to write. Lower gives a smaller file",
        default=3,
        min=0,
        max=3,
        options={"SKIP_SAVE"},
    )

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        from ..addon.import_export import splat_export

        if not (objects := splat_export.get_export_objects(context)):
            return self.execute(context)
        name = f"{bpy.path.clean_name(objects[0].name)}{self.format}"
        self.filepath = (
            str(paths.to_absolute_path(self.filepath).parent / name) if self.filepath else paths.get_default_path(name)
        )
        self.previous_format = self.format
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def check(self, context: bpy.types.Context) -> bool:
        """Synchronize the suffix of `filepath` and `format`, following the edited one. Return True on a change."""
        previous, suffix = (self.filepath, self.format), get_format_suffix(self.filepath)
        if suffix and self.format == getattr(self, "previous_format", self.format):
            self.format = suffix
        elif Path(self.filepath).name and not self.filepath.endswith(("/", "\\")):
            self.filepath = self.filepath[: len(self.filepath) - len(suffix or "")] + self.format
        self.previous_format = self.format
        return (self.filepath, self.format) != previous

    def draw(self, context: bpy.types.Context) -> None:
        from ..addon.import_export import splat_export

        layout = self.layout
        layout.use_property_split, layout.use_property_decorate = True, False
        layout.prop(self, "format")
        if (axes := resolve_export_axes(FORMATS[self.format], self.axes)) != self.axes:
            layout.label(text=f"This format is written {axes}", icon="INFO")
        layout.prop(self, "axes")
        clouds = [obj for obj in splat_export.get_export_objects(context) if is_splat_cloud(obj)]
        layout.prop(self, "max_splats")
        layout.prop(self, "sh_degree")
        depsgraph = context.view_layer.depsgraph
        splat_count = sum(count_kept_splats(obj, depsgraph) or len(obj.data.points) for obj in clouds)
        splat_count = min(splat_count, self.max_splats or splat_count)
        sh_degree = min(self.sh_degree, max((get_sh_degree(obj.data) for obj in clouds), default=0))
        size_bytes = estimate_file_size(splat_count, sh_degree, self.format)
        layout.label(text=f"{splat_count:,} splats, about {size_bytes / 1e6:,.1f} MB")
        if description := describe_incomplete_clouds(clouds):
            column = layout.column(align=True)
            column.alert = True
            for index, line in enumerate(textwrap.wrap(f"This exports {description}", WARNING_LINE_LENGTH)):
                column.label(text=line, icon="BLANK1" if index else "ERROR", translate=False)

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import splat_export

        path = paths.resolve_output_path(self.filepath)
        if path.name and not path.suffix and not path.is_dir():
            path = path.with_suffix(self.format)
        axes = resolve_export_axes(validate_splat_output(path), self.axes)
        if not (objects := splat_export.get_export_objects(context)):
            raise InputError("Select the splats to export")
        if path.suffix.lower().startswith(".usd"):
            bpy.utils.expose_bundled_modules()  # makes pxr importable
        return splat_export.export_splats(objects, path, axes, self.max_splats or None, self.sh_degree, Reporter(self))


class SNAPSPLAT_FH_splats(bpy.types.FileHandler):
    bl_label = "Gaussian Splats"
    bl_import_operator = SNAPSPLAT_OT_import_splats.bl_idname
    bl_file_extensions = ";".join(IMPORT_SUFFIXES)

    @classmethod
    def poll_drop(cls, context: bpy.types.Context) -> bool:
        return bool(poll_file_object_drop(context))


classes = (SNAPSPLAT_OT_import_splats, SNAPSPLAT_OT_export_splats, SNAPSPLAT_FH_splats)
