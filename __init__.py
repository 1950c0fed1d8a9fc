"""The SnapSplat extension for Blender.

Each package in REGISTERED_PACKAGES lists its modules to register in `REGISTERED_MODULES`. Such a module may define
`classes` to register, `handlers` keyed by event name, `timers` to stop when the add-on is disabled, and its own
`register` and `unregister`. The other modules are imported on first use, which keeps enabling the add-on fast.
"""

from importlib import import_module
from types import ModuleType

import bpy

REGISTERED_PACKAGES = (
    "addon.common",
    "addon.client",
    "addon.cameras",
    "addon.splats",
    "addon.splats.viewport",
    "addon.reconstruction",
    "addon.sequences",
    "operators",
    "ui",
)


def _import_registered_modules() -> list[ModuleType]:
    packages = [import_module(f"{__name__}.{name}") for name in REGISTERED_PACKAGES]
    return [import_module(f"{package.__name__}.{name}") for package in packages for name in package.REGISTERED_MODULES]


def register() -> None:
    from .addon.installer.wheel_reload import unload_stale_wheel

    unload_stale_wheel()  # must precede every import from `snapsplat`
    for module in _import_registered_modules():
        for cls in getattr(module, "classes", ()):
            bpy.utils.register_class(cls)
        for event, handler in getattr(module, "handlers", {}).items():
            getattr(bpy.app.handlers, event).append(handler)
        if hasattr(module, "register"):
            module.register()


def unregister() -> None:
    for module in reversed(_import_registered_modules()):
        for timer in filter(bpy.app.timers.is_registered, getattr(module, "timers", ())):
            bpy.app.timers.unregister(timer)
        if hasattr(module, "unregister"):
            module.unregister()
        for event, handler in getattr(module, "handlers", {}).items():
            getattr(bpy.app.handlers, event).remove(handler)
        for cls in reversed(getattr(module, "classes", ())):
            bpy.utils.unregister_class(cls)
