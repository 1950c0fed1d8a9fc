"""The running install or uninstall job. It is asynchronous in a window, and blocks in background mode."""

import atexit
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import bpy

from snapsplat.core.errors import InputError

from ..common import preferences, status
from . import jobs

if TYPE_CHECKING:
    from ..installer.install_thread import InstallThread
    from ..installer.plan import InstallPlan

POLL_INTERVAL_SECONDS = 0.25  # between redraws of the progress bar
SHUTDOWN_TIMEOUT_SECONDS = 2.0  # for a canceled install to clean up when Blender quits

active_thread: "InstallThread | None" = None
last_error = ""  # of the last job, or empty if it succeeded
_needs_network = False


def create_planner() -> Callable[[], "InstallPlan"]:
    """Read the preferences, and return a function that plans the install and may run on any thread."""
    from ..installer import plan

    settings = preferences.get_preferences()
    if settings.wheels:
        return partial(plan.plan_offline_install, preferences.parse_path(settings.wheels))
    return partial(plan.plan_online_install, use_gpu=settings.device != "cpu")


def get_bundled_python() -> Path | None:
    """Return the directory of Blender's own Python, or None: Linux distributions and bpy use the system's."""
    prefix = Path(sys.base_prefix)
    return prefix if prefix.resolve().is_relative_to(Path(bpy.utils.resource_path("LOCAL")).resolve()) else None


def start_install() -> None:
    from ..installer.steps import install_engine

    is_online = bpy.app.online_access
    job = partial(
        install_engine, planner=create_planner(), allow_download=is_online, bundled_python=get_bundled_python()
    )
    _start_job(job, needs_network=is_online and not preferences.get_preferences().wheels)


def start_uninstall() -> None:
    def uninstall_engine(thread: "InstallThread") -> None:
        thread.stage = "Removing"
        thread.directory.remove_install()

    _start_job(uninstall_engine, needs_network=False)


def cancel_job() -> None:
    if active_thread:
        active_thread.request_cancel()


def _start_job(job: Callable[["InstallThread"], None], *, needs_network: bool) -> None:
    from ..installer.install_thread import InstallThread

    global active_thread, last_error, _needs_network
    directory = preferences.get_install_directory()
    if preferences.get_engine_python() == directory.python:
        jobs.stop_engine()
    active_thread, last_error, _needs_network = InstallThread(directory, job), "", needs_network
    active_thread.start()
    if not jobs.is_blocking:
        bpy.app.timers.register(_poll_thread, persistent=True)
        return
    active_thread.join()
    last_error, active_thread = active_thread.error, None
    if last_error:
        raise InputError(last_error)


def _poll_thread() -> float | None:
    """Redraw the progress. Return the seconds until the next call, or None when the job has ended."""
    global active_thread, last_error
    assert active_thread
    if _needs_network and not bpy.app.online_access:
        active_thread.request_cancel()
    if not active_thread.is_alive():
        if active_thread.error and not active_thread.is_canceled:
            status.show_popup("The operation failed. The Engine panel shows the error")
        last_error, active_thread = active_thread.error, None
    status.redraw_panels()
    for window in bpy.context.window_manager.windows:
        for area in window.screen.areas:
            if area.type == "PREFERENCES":
                area.tag_redraw()
    return POLL_INTERVAL_SECONDS if active_thread else None


def _stop_thread() -> None:
    global active_thread
    if active_thread:
        active_thread.request_cancel()
        active_thread.join(SHUTDOWN_TIMEOUT_SECONDS)
    active_thread = None


timers = (_poll_thread,)


def register() -> None:
    atexit.register(_stop_thread)


def unregister() -> None:
    atexit.unregister(_stop_thread)
    _stop_thread()
