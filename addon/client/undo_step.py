"""Undo steps for asynchronous jobs. The operator's own undo step is pushed before the result arrives."""

import bpy

from ..common.scheduler import Steps
from . import jobs


def push_undo_step(name: str) -> None:
    """Record the changes of a job's result. This also marks the file as unsaved, so that Blender asks on quitting."""
    if not jobs.is_blocking and not jobs.is_finishing_steps:  # such as in an undo handler
        # Under an outer override for another scene, overriding only the window makes the operator call crash Blender.
        window = bpy.context.window_manager.windows[0]
        with bpy.context.temp_override(window=window, scene=window.scene, view_layer=window.view_layer):
            bpy.ops.ed.undo_push(message=name)


def append_undo_step(steps: Steps[None], name: str) -> Steps[None]:
    """Run `steps`, and push an undo step unless they raise."""
    yield from steps
    push_undo_step(name)
