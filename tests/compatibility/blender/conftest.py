"""Shares the installed extension of tests/blender. Run with `python -m pytest` from the repository's root."""

import importlib.util

if importlib.util.find_spec("bpy") is None:
    collect_ignore_glob = ["*"]
else:
    import tests.blender.conftest  # noqa: F401
