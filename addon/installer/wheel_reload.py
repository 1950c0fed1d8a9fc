"""Reload the `snapsplat` package after an add-on update.

Blender reimports the add-on's modules on an update, but keeps those of its previous wheel until a restart.
"""

import sys
from importlib import import_module

from .. import EXTENSION_ROOT

WHEEL_DIRECTORY = EXTENSION_ROOT / "wheels"


def unload_stale_wheel() -> None:
    """Remove `snapsplat` from sys.modules if it came from another wheel. Call this before any import from it."""
    wheel_names = [wheel.name for wheel in WHEEL_DIRECTORY.glob("snapsplat-*.whl")]
    if getattr(sys.modules.get("snapsplat"), "_wheel", wheel_names) != wheel_names:
        for name in [name for name in sys.modules if name.partition(".")[0] == "snapsplat"]:
            del sys.modules[name]
    vars(import_module("snapsplat"))["_wheel"] = wheel_names
