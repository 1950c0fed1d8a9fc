"""The engine's status and install controls, in the sidebar and in the add-on's preferences."""

from typing import TYPE_CHECKING

import bpy

from ..addon.client import install_job, jobs
from ..addon.common import preferences
from ..operators.engine_install import check_results
from .main_panel import SidebarPanel
from .text import draw_paragraph

if TYPE_CHECKING:
    from ..addon.installer.install_thread import InstallThread

LOG_LINE_COUNT = 4
MAX_ERROR_LENGTH = 400  # characters; the log has the rest


def draw_engine(layout: bpy.types.UILayout, context: bpy.types.Context) -> None:
    if install_job.active_thread:
        _draw_progress(layout, install_job.active_thread)
        return
    if python := preferences.get_custom_python():
        draw_paragraph(layout, context, f"Own engine: {python}", "CONSOLE")
        layout.label(text=jobs.get_engine_status(), icon="MEMORY")
        layout.operator("snapsplat.check_engine", icon="VIEWZOOM")
    else:
        _draw_install_state(layout, context)
    if check_results:
        passed_count = sum(check.ok for check in check_results)
        layout.label(text=f"{passed_count} of {len(check_results)} checks passed", icon="VIEWZOOM")
    for check in check_results:
        if check.remedy:
            text = f"{check.name}: {check.detail}. {check.remedy}"
            draw_paragraph(layout, context, text, "INFO" if check.ok else "CANCEL")
    settings = layout.column()
    settings.use_property_split, settings.use_property_decorate = True, False
    settings.prop(preferences.get_preferences(), "device")
    if preferences.get_device() != "cpu":
        settings.prop(preferences.get_preferences(), "rasterizer")
    header, body = layout.panel("snapsplat_engine_options", default_closed=True)
    header.label(text="Install Options")
    for name in ("folder", "wheels", "python") if body else ():
        body.label(text=preferences.get_preferences().bl_rna.properties[name].name)
        body.prop(preferences.get_preferences(), name, text="")


def _draw_install_state(layout: bpy.types.UILayout, context: bpy.types.Context) -> None:
    from ..addon.installer.install_directory import InstallState
    from ..addon.installer.plan import CPU_INSTALL_BYTES, CUDA_INSTALL_BYTES

    directory = preferences.get_install_directory()
    state = directory.get_state()
    if install_job.last_error:
        draw_paragraph(layout, context, install_job.last_error[:MAX_ERROR_LENGTH], "ERROR")
    if state == InstallState.READY:
        draw_paragraph(layout, context, f"Installed. {jobs.get_engine_status()}", "CHECKMARK")
        device_name, *backend_failures = directory.read_record()["device"].split("\n")
        layout.label(text=device_name, icon="MEMORY", translate=False)
        for failure in () if check_results else backend_failures:  # Check Engine's results are more recent
            draw_paragraph(layout, context, failure, "ERROR")
        layout.operator("snapsplat.check_engine", icon="VIEWZOOM")
    else:
        sizes = (
            f"It takes about {CPU_INSTALL_BYTES / 1e9:.1f} GB, or {CUDA_INSTALL_BYTES / 1e9:.1f} GB with an NVIDIA GPU"
        )
        text, action = {
            InstallState.MISSING: (f"Not installed. {sizes}", "Install Engine"),
            InstallState.UNFINISHED: ("The install is not complete", "Install Engine"),
            InstallState.OUTDATED: ("The engine is from another version of the add-on", "Update Engine"),
        }[state]
        draw_paragraph(layout, context, text, "INFO")
        layout.operator("snapsplat.install_engine", text=action, icon="IMPORT")
    if state != InstallState.MISSING:
        row = layout.row()
        row.operator("snapsplat.show_install_log", text="Log", icon="TEXT")
        row.operator("snapsplat.uninstall_engine", text="Uninstall", icon="TRASH")


def _draw_progress(layout: bpy.types.UILayout, thread: "InstallThread") -> None:
    row = layout.row(align=True)
    row.progress(factor=thread.fraction, text=thread.stage)
    row.operator("snapsplat.cancel_install", text="", icon="X")
    if thread.detail:
        layout.label(text=thread.detail, icon="DISK_DRIVE")
    log = layout.box().column(align=True)
    log.active, log.scale_y = False, 0.8
    lines = thread.read_log_tail().strip().splitlines()[-LOG_LINE_COUNT:]
    for line in lines + [""] * (LOG_LINE_COUNT - len(lines)):  # padding keeps the box's height constant
        log.label(text=line, translate=False)
    layout.operator("snapsplat.show_install_log", text="Log", icon="TEXT")


class EnginePanel(SidebarPanel):
    """The Engine panel is first and open until the engine is installed, and last and closed afterward."""

    bl_label = "Engine"
    bl_parent_id = "SNAPSPLAT_PT_main"

    def draw(self: bpy.types.Panel, context: bpy.types.Context) -> None:
        draw_engine(self.layout, context)


class SNAPSPLAT_PT_install(EnginePanel, bpy.types.Panel):
    bl_order = 1

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return bool(install_job.active_thread or install_job.last_error or preferences.get_engine_python() is None)


class SNAPSPLAT_PT_engine(EnginePanel, bpy.types.Panel):
    bl_order = 90
    bl_options = {"DEFAULT_CLOSED"}

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        return not SNAPSPLAT_PT_install.poll(context)


def _draw_preferences(self: preferences.SnapSplatPreferences, context: bpy.types.Context) -> None:
    draw_engine(self.layout, context)


def register() -> None:
    preferences.SnapSplatPreferences.draw = _draw_preferences


classes = (SNAPSPLAT_PT_install, SNAPSPLAT_PT_engine)
