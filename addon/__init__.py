"""Stored properties, the engine client, and conversion between Blender data and the engine's types."""

from pathlib import Path

EXTENSION_ID = __name__.removesuffix(".addon")  # such as bl_ext.user_default.snapsplat
EXTENSION_ROOT = Path(__file__).parents[1]  # contains blender_manifest.toml and wheels/
