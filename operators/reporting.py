"""Run an operator's work, at once for a script and in steps for the user, and report its errors and warnings."""

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress

from ..addon.client import jobs, operations
from ..addon.client.undo_step import append_undo_step
from ..addon.common import status
from ..addon.common.scheduler import Steps, run_to_completion


def is_interactive(operator: bpy.types.Operator) -> bool:
    """Return whether the user has started `operator`, as opposed to a script or the redo panel."""
    return not jobs.is_blocking and operator.options.is_invoke and not operator.options.is_repeat


class Reporter(Progress):
    """Shows the warnings and the summary of an operator's steps."""

    def __init__(self, operator: bpy.types.Operator) -> None:
        self.operator = None if is_interactive(operator) else operator  # Blender frees it before its steps run

    def note(self, message: str) -> None:
        if self.operator:
            status.add_message(message, "WARNING")
            self.operator.report({"WARNING"}, message)
        else:
            status.show_popup(message, "WARNING")

    def inform(self, message: str) -> None:
        if self.operator:
            self.operator.report({"INFO"}, message)
        else:
            status.add_message(message)


class ErrorReporting:
    """Operator mixin whose `execute` calls `run_operation` and reports an `InputError` or `EngineError`."""

    def run_operation(self, context: bpy.types.Context) -> Steps[None] | None:
        """Do the work, or return its steps. These may outlive the operator, so they must not reference it."""
        raise NotImplementedError

    def execute(self: bpy.types.Operator, context: bpy.types.Context) -> set[str]:
        if not is_interactive(self):
            jobs.finish_steps()
            jobs.call_until_no_error(operations.finish_operations)
        status.clear_messages()
        try:
            steps = self.run_operation(context)
            if steps and not is_interactive(self):
                run_to_completion(steps)
            elif steps and "UNDO" in getattr(self, "bl_options", ()):
                jobs.start_operation(self.bl_label, append_undo_step(steps, self.bl_label))
                return {"CANCELLED"}  # for a finished operator, Blender would push an undo step without the result
            elif steps:
                jobs.start_operation(self.bl_label, steps)
        except (InputError, jobs.EngineError) as error:
            status.add_message(str(error), "ERROR")
            self.report({"ERROR"}, str(error))
            return {"CANCELLED"}
        return {"FINISHED"}
