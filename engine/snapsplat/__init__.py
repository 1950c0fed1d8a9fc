"""Reconstruct Gaussian splats from a few images in seconds.

Public names are imported on first access, so that Blender and `--help` do not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_PUBLIC_NAME_MODULES = {
    "Camera": "core.cameras",
    "Cancelled": "core.errors",
    "Capture": "core.views",
    "Film": "pipeline.novel_views",
    "InputError": "core.errors",
    "Progress": "core.progress",
    "Reconstruction": "pipeline.reconstruction",
    "Settings": "core.settings",
    "Splats": "core.splats",
    "Stopped": "core.errors",
    "View": "core.views",
    "read_capture": "capture.loader",
    "read_splats": "export.splat_reader",
    "reconstruct": "pipeline.api",
    "reconstruct_frames": "pipeline.api",
    "render": "pipeline.api",
    "tune_process": "core.system.process",
    "write_splats": "export.splat_writer",
    "write_transforms": "capture.transforms_writer",
}
__all__ = list(_PUBLIC_NAME_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_NAME_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC_NAME_MODULES[name]}"), name)
