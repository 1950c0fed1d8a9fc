"""Operators that install, check and uninstall the engine."""

from typing import Any

import bpy

from snapsplat.core.errors import InputError
from snapsplat.interface.protocol import DiagnosticCheck, DiagnosticsRequest

from ..addon.client import install_job, jobs
from ..addon.common import preferences
from .reporting import ErrorReporting

DIALOG_WIDTH_PX = 460
check_results: list[DiagnosticCheck] = []  # of the last Check Engine


class IdleOperator(ErrorReporting):
    """Disabled while an install or an engine job runs."""

    @classmethod
    def poll(cls: Any, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Wait for the running job, or cancel it")
        return install_job.active_thread is None and not jobs.get_visible_jobs()


class SNAPSPLAT_OT_install_engine(IdleOperator, bpy.types.Operator):
    """Install PyTorch and SnapSplat's engine in a separate directory. Blender's Python is not changed"""

    bl_idname = "snapsplat.install_engine"
    bl_label = "Install Engine"

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        from ..addon.installer.install_directory import InstallState

        if preferences.get_install_directory().get_state() == InstallState.OUTDATED:
            return self.execute(context)
        try:
            self.plan = install_job.create_planner()()
        except InputError as error:
            self.report({"ERROR"}, str(error))
            return {"CANCELLED"}
        self.needs_online_access = self.plan.wheel_directory is None and not bpy.app.online_access
        return context.window_manager.invoke_props_dialog(self, width=DIALOG_WIDTH_PX, confirm_text="Install")

    def draw(self, context: bpy.types.Context) -> None:
        column = self.layout.column()
        column.label(text=self.plan.summary, icon="PACKAGE", translate=False)
        column.label(text=f"About {self.plan.size_bytes / 1e9:.1f} GB on disk", icon="DISK_DRIVE")
        column.label(text=str(preferences.get_install_directory().path), icon="FILE_FOLDER", translate=False)
        if self.needs_online_access:
            column.separator()
            column.label(text="The download needs Blender's online access", icon="INTERNET")
            column.prop(context.preferences.system, "use_online_access")

    def run_operation(self, context: bpy.types.Context) -> None:
        check_results.clear()
        install_job.start_install()


class SNAPSPLAT_OT_cancel_install(bpy.types.Operator):
    """Stop installing. What has been downloaded is kept for the next attempt"""

    bl_idname = "snapsplat.cancel_install"
    bl_label = "Cancel Install"

    def execute(self, context: bpy.types.Context) -> set[str]:
        install_job.cancel_job()
        return {"FINISHED"}


class SNAPSPLAT_OT_uninstall_engine(IdleOperator, bpy.types.Operator):
    """Delete the installed engine and its downloads. Splats in your files are not affected"""

    bl_idname = "snapsplat.uninstall_engine"
    bl_label = "Uninstall Engine"

    def invoke(self, context: bpy.types.Context, event: bpy.types.Event) -> set[str]:
        message = f"Delete {preferences.get_install_directory().path}?"
        return context.window_manager.invoke_confirm(self, event, message=message, confirm_text="Uninstall")

    def run_operation(self, context: bpy.types.Context) -> None:
        check_results.clear()
        install_job.start_uninstall()


class SNAPSPLAT_OT_check_engine(IdleOperator, bpy.types.Operator):
    """Test the engine's libraries and device, and show how to fix each failure"""

    bl_idname = "snapsplat.check_engine"
    bl_label = "Check Engine"

    def run_operation(self, context: bpy.types.Context) -> None:
        check_results.clear()
        jobs.start_job(
            DiagnosticsRequest(),
            title="Checking the engine",
            on_success=lambda result: check_results.extend(result.checks),
        )


class SNAPSPLAT_OT_show_install_log(ErrorReporting, bpy.types.Operator):
    """Open the log of the last install"""

    bl_idname = "snapsplat.show_install_log"
    bl_label = "Install Log"

    def run_operation(self, context: bpy.types.Context) -> None:
        bpy.ops.wm.path_open(filepath=str(preferences.get_install_directory().log))


classes = (
    SNAPSPLAT_OT_install_engine,
    SNAPSPLAT_OT_cancel_install,
    SNAPSPLAT_OT_uninstall_engine,
    SNAPSPLAT_OT_check_engine,
    SNAPSPLAT_OT_show_install_log,
)
