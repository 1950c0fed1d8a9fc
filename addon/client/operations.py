"""The long operations that the user starts from the UI, as steps between which Blender handles events.

They run in order, and only while no scheduler task is pending, so they never see a half-written result. They may hold
references to data-blocks across steps, because they are canceled before undo and before a file is loaded. A detached
operation references none: it is never canceled, and does not delay the later ones.
"""

import time
from dataclasses import dataclass, field

import bpy

from snapsplat.core.errors import InputError

from ..common import scheduler, status
from ..common.scheduler import Steps


@dataclass(eq=False)
class Operation:
    title: str
    steps: Steps[None]
    scene: bpy.types.Scene = field(default_factory=lambda: bpy.context.scene)
    view_layer_name: str = field(default_factory=lambda: bpy.context.view_layer.name)
    is_detached: bool = False


pending_operations: list[Operation] = []
_current_operation: Operation | None = None


def is_stepping() -> bool:
    """Return whether the caller is a step of a pending operation, so that the user can act whenever it yields."""
    return _current_operation is not None


def detach_operation() -> None:
    """Declare that the remaining steps of the current operation, if there is one, reference no data-block."""
    if _current_operation:
        _current_operation.is_detached = True


def run_time_slice() -> None:
    """Advance the operations for about SLICE_SECONDS."""
    deadline = time.perf_counter() + scheduler.SLICE_SECONDS
    while pending_operations and not scheduler.tasks and time.perf_counter() < deadline:
        first_attached = [operation for operation in pending_operations if not operation.is_detached][:1]
        for operation in [operation for operation in pending_operations if operation.is_detached] + first_attached:
            _run_step(operation)


def finish_operations() -> None:
    while pending_operations:
        scheduler.finish_tasks()
        run_time_slice()


def cancel_operations() -> None:
    """Cancel the operations that are not detached, with a warning that names them."""
    for operation in [operation for operation in pending_operations if not operation.is_detached]:
        pending_operations.remove(operation)
        operation.steps.close()
        status.add_message(f"{operation.title} was canceled", "WARNING")


def _run_step(operation: Operation) -> None:
    """Run one step in the scene and view layer in which `operation` was started. Remove it if it ends or raises."""
    global _current_operation
    _current_operation, is_finished = operation, True
    try:
        context_members: dict[str, object] = {}
        if not operation.is_detached:
            view_layers = operation.scene.view_layers
            view_layer = view_layers.get(operation.view_layer_name, view_layers[0])
            context_members = {"scene": operation.scene, "view_layer": view_layer}
        with bpy.context.temp_override(**context_members):
            is_finished = bool(next(operation.steps, True))  # a step yields None
    except ReferenceError as error:
        raise InputError(f"{operation.title} was canceled, because its object or scene was deleted") from error
    finally:
        _current_operation = None
        if is_finished:
            pending_operations.remove(operation)
            operation.steps.close()
