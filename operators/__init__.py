"""Blender operators. Each validates its input, calls `addon`, and reports the result."""

REGISTERED_MODULES = (
    "align",
    "engine_install",
    "inputs",
    "reconstruct",
    "sequences",
    "shot_cameras",
    "shots",
    "splat_editing",
    "splat_files",
    "splat_use",
)
