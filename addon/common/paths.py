"""Convert Blender path strings, in which a leading // is the directory of the .blend file."""

import os
from contextlib import suppress
from pathlib import Path

import bpy

from snapsplat.core.errors import InputError

BLEND_RELATIVE_OPTION = "PATH_SUPPORTS_BLEND_RELATIVE"  # lets a path property accept //


def to_absolute_path(text: str, library: bpy.types.Library | None = None, blend_path: str | None = None) -> Path:
    """Resolve `text` against `library`, `blend_path` or, by default, the open .blend. Symbolic links are kept."""
    base_directory = blend_path and str(Path(blend_path).parent)
    return Path(os.path.abspath(bpy.path.abspath(text, start=base_directory, library=library)))  # noqa: PTH100


def to_relative_path(path: Path, blend_path: str) -> str:
    """Return `path` relative to `blend_path`. It stays absolute if `blend_path` is empty or on another drive."""
    with suppress(ValueError):
        if blend_path:
            return bpy.path.relpath(str(path), start=str(Path(blend_path).parent))
    return str(path)


def to_stored_path(path: Path) -> str:
    """Return `path` as relative or absolute, according to Blender's Relative Paths preference."""
    use_relative_paths = bpy.context.preferences.filepaths.use_relative_paths
    return to_relative_path(path, bpy.data.filepath) if use_relative_paths else str(path)


def resolve_output_path(text: str) -> Path:
    """Return the absolute output path. Reject // in an unsaved file, where it would mean the working directory."""
    if not text:
        raise InputError("The output path is empty: choose where to write")
    if text.startswith("//") and not bpy.data.is_saved:
        raise InputError(f"{text}: save the .blend first, or give a full path")
    return Path(bpy.path.abspath(text)).absolute()


def get_default_path(name: str) -> str:
    """Return the file browser's initial path: `name` beside the .blend, or in the home directory if it is unsaved."""
    return str((Path(bpy.data.filepath).parent if bpy.data.is_saved else Path.home()) / name)
