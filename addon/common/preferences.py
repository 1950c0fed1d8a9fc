"""The add-on's preferences, and the selection of the engine's interpreter. ui/engine_panel.py draws them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import bpy
from bpy.props import EnumProperty, StringProperty

from .. import EXTENSION_ID

if TYPE_CHECKING:
    from ..installer.install_directory import InstallDirectory


class SnapSplatPreferences(bpy.types.AddonPreferences):
    bl_idname = EXTENSION_ID

    device: EnumProperty(
        name="Device",
        description="Where the engine computes",
        items=(
            ("auto", "Automatic", "An NVIDIA GPU if there is one, otherwise the CPU"),
            ("cpu", "CPU", "Do not use the GPU. Install Engine then installs the smaller build of PyTorch"),
        ),
    )
    rasterizer: EnumProperty(
        name="Rasterizer",
        description="The GPU backend that is tried first for rendering and few-view refinement",
        items=(
            ("auto", "Automatic", "Triton, then gsplat, then the CPU"),
            ("triton", "Triton", "Included in the installed engine"),
            ("gsplat", "gsplat", "Needs the CUDA Toolkit, and the gsplat package in the engine"),
        ),
    )
    folder: StringProperty(
        name="Install In",
        description="The directory to install the engine in. Empty for your user data directory",
        subtype="DIR_PATH",
    )
    wheels: StringProperty(
        name="Offline Wheels",
        description="A directory of Python wheels to install from, instead of downloading",
        subtype="DIR_PATH",
    )
    python: StringProperty(
        name="Own Engine",
        description="A Python interpreter that has snapsplat installed, to use instead of the installed engine",
        subtype="FILE_PATH",
    )


def get_preferences() -> SnapSplatPreferences:
    return bpy.context.preferences.addons[EXTENSION_ID].preferences


def get_device() -> str:
    return get_preferences().device


def parse_path(text: str) -> Path:
    """Return a user-entered path as an absolute one.

    Symbolic links are not resolved: a virtual environment's interpreter is a link and works only under its own path.
    """
    unquoted = text.strip().strip('"')  # Windows' Copy as Path adds quotes
    return Path(bpy.path.abspath(unquoted)).expanduser().absolute()


def get_install_directory() -> "InstallDirectory":
    from ..installer.install_directory import InstallDirectory, get_default_parent

    parent = get_preferences().folder
    return InstallDirectory(parse_path(parent) if parent else get_default_parent())


def get_custom_python() -> Path | None:
    """Return the interpreter named by SNAPSPLAT_PYTHON or else by the Own Engine preference, if either is set."""
    text = os.environ.get("SNAPSPLAT_PYTHON") or get_preferences().python
    return parse_path(text) if text else None


def get_engine_python() -> Path | None:
    """Return the custom interpreter if one is set, else the installed one if it is up to date, else None."""
    from ..installer.install_directory import InstallState

    installation = get_install_directory()
    return get_custom_python() or (installation.python if installation.get_state() == InstallState.READY else None)


classes = (SnapSplatPreferences,)
