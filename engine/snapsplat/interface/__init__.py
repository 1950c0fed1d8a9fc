"""Definitions that Blender shares with the CLI and the server."""
