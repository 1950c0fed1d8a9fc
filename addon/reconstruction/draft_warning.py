"""Warn when a render or an export includes a draft, an unfinished optimization or outdated points."""

from collections.abc import Iterable

import bpy

from ..client import jobs
from ..common import status
from ..common.properties import FORMAT_VERSION, is_draft, is_reconstruction, is_unfinished
from .cache_key import is_up_to_date

POPUP_DELAY_SECONDS = 0.2


def describe_incomplete_clouds(objects: Iterable[bpy.types.Object]) -> str:
    """Return a noun phrase and a remedy for each of `objects` whose points are not final, or an empty string."""
    return "; ".join(filter(None, map(_describe_cloud, objects)))


def _describe_cloud(obj: bpy.types.Object) -> str:
    if is_reconstruction(obj) and obj.snapsplat.format <= FORMAT_VERSION and not is_up_to_date(obj):
        return f"outdated splats of {obj.name}, which do not have its current settings: press Update"
    if is_draft(obj):
        return f"an unrefined draft of {obj.name}: press Refine"
    return f"an unfinished optimization of {obj.name}: wait for it, or press Continue" if is_unfinished(obj) else ""


@bpy.app.handlers.persistent
def _warn_about_incomplete_clouds(scene: bpy.types.Scene, *_: object) -> None:
    if not (description := describe_incomplete_clouds(obj for obj in scene.objects if not obj.hide_render)):
        return
    warning = f"This render shows {description}, then render again"
    if jobs.is_blocking:
        status.add_message(warning, "WARNING")
    else:  # this handler may run in the render thread, which must not access the UI
        bpy.app.timers.register(lambda: status.show_popup(warning, "WARNING"), first_interval=POPUP_DELAY_SECONDS)


handlers = {"render_init": _warn_about_incomplete_clouds}
