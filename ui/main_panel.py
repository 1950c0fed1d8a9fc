"""The sidebar's main panel: input, quality, Reconstruct or the job's progress, and the active cloud's sliders."""

import time

import bpy

from ..addon.client import jobs
from ..addon.common import preferences, status
from ..addon.common.attributes import get_sh_degree
from ..addon.common.properties import FORMAT_VERSION, NEWER_FORMAT_MESSAGE, is_draft, is_optimized, is_unfinished
from ..addon.reconstruction import cache_key, controller, results, thinning
from .text import draw_paragraph, format_duration

ACTION_ROW_SCALE = 1.5
MIN_EXTRAPOLATED_FRACTION, MIN_EXTRAPOLATED_SECONDS = 0.1, 2


class SidebarPanel:
    """Mixin that places a panel in the sidebar's SnapSplat tab."""

    bl_space_type = "VIEW_3D"
    bl_region_type = "UI"
    bl_category = "SnapSplat"


class SNAPSPLAT_PT_main(SidebarPanel, bpy.types.Panel):
    """Every state has one action row and one label below it, so that the sliders do not shift during a drag."""

    bl_label = "SnapSplat"

    def draw(self, context: bpy.types.Context) -> None:
        layout, obj = self.layout, controller.get_active_reconstruction(context)
        has_engine = preferences.get_engine_python() is not None
        if has_engine:
            _draw_input_buttons(layout)
        else:
            draw_paragraph(layout, context, "Reconstruction needs the engine", "INFO")
        if obj and obj.snapsplat.format > FORMAT_VERSION:
            draw_paragraph(layout, context, f"This cloud {NEWER_FORMAT_MESSAGE}", "ERROR")
        elif obj or has_engine:
            layout.row().prop((obj or context.scene).snapsplat, "quality", expand=True)
            _draw_action(layout.column(), context, obj)
            if obj:
                _draw_sliders(layout.box(), obj)
        for text, level in status.messages:
            draw_paragraph(layout, context, text, status.LEVEL_ICONS[level])


def _draw_input_buttons(layout: bpy.types.UILayout) -> None:
    column = layout.column(align=True)
    column.operator("snapsplat.import_photos", text="Photos or Video...", icon="IMAGE_DATA")
    row = column.row(align=True)
    row.operator("snapsplat.import_cameras", text="Cameras...", icon="CAMERA_DATA")
    row.operator("snapsplat.load_sample", text="Sample", icon="PRESET")


def _draw_action(layout: bpy.types.UILayout, context: bpy.types.Context, obj: bpy.types.Object | None) -> None:
    row = layout.row(align=True)
    row.scale_y = ACTION_ROW_SCALE
    if visible_jobs := jobs.get_visible_jobs():
        draw_job_progress(row)
        layout.label(text=_describe_progress(visible_jobs[0], obj), icon="TIME")
    elif obj:
        _draw_cloud_state(row, obj)
        _draw_fit(layout, obj)
    else:
        _draw_reconstruct_button(row, layout, context)


def _describe_progress(job: jobs.Job, obj: bpy.types.Object | None) -> str:
    if job.is_stopping:
        return "Stopping"
    if job.remaining_seconds is None:
        if (stage_seconds := _estimate_stage_seconds(job)) is not None:
            return f"{format_duration(stage_seconds)} left in this stage"
        return "Showing a draft" if is_draft(obj) else job.title
    return f"{format_duration(job.remaining_seconds)} left" + ("" if job.psnr is None else f", PSNR {job.psnr:.1f} dB")


def _estimate_stage_seconds(job: jobs.Job) -> float | None:
    """Extrapolate the stage's progress, for a job without an estimate from the engine."""
    elapsed_seconds = time.monotonic() - job.stage_start_time
    if job.fraction < MIN_EXTRAPOLATED_FRACTION or elapsed_seconds < MIN_EXTRAPOLATED_SECONDS:
        return None
    return elapsed_seconds * (1 - job.fraction) / job.fraction


def _draw_reconstruct_button(row: bpy.types.UILayout, layout: bpy.types.UILayout, context: bpy.types.Context) -> None:
    from ..addon.cameras import view_selection
    from ..addon.reconstruction.estimate import estimate_reconstruction

    view_count = view_selection.count_views(view_selection.get_selected_cameras(context), context.scene)
    if view_count < 2:
        row.active = False
        row.operator("snapsplat.reconstruct", icon="PLAY")
        layout.label(text="No cameras with photos selected", icon="INFO")
        return
    row.operator("snapsplat.reconstruct", text=f"Reconstruct {view_count:,} Views", icon="PLAY")
    estimate = estimate_reconstruction(cache_key.get_settings(context.scene), view_count, has_gpu=jobs.is_using_gpu())
    if estimate:
        layout.label(text=f"Roughly {format_duration(estimate.seconds)} and {estimate.gigabytes:.0f} GB", icon="TIME")


def _draw_cloud_state(row: bpy.types.UILayout, obj: bpy.types.Object) -> None:
    row = row.split(factor=0.45)
    if controller.is_busy(obj):
        row.label(text="Working", icon="TIME")
    elif obj.session_uid in results.edited_uids:
        row.label(text="Edited", icon="ERROR")
        row.operator("snapsplat.overwrite_edits")
    elif not cache_key.is_up_to_date(obj):
        row.label(text="Outdated", icon="ERROR")
        if is_optimized(obj) and not cache_key.is_dense(obj):
            row.operator("snapsplat.overwrite_edits", text="Start Over")
        else:
            row.operator("snapsplat.refine", text="Update")
    elif is_draft(obj):
        row.label(text="Draft", icon="TIME")
        row.operator("snapsplat.refine", icon="PLAY")
    elif is_unfinished(obj):
        row.label(text="Stopped", icon="PAUSE")
        row.operator("snapsplat.refine", text="Continue", icon="PLAY")
    else:
        row.label(text="Finished", icon="CHECKMARK")


def _draw_fit(layout: bpy.types.UILayout, obj: bpy.types.Object) -> None:
    from snapsplat.core.settings import describe_failure

    input_psnr = obj.data.snapsplat.input_psnr
    if not input_psnr:
        layout.label(text="Fit to photos: not measured", icon="IMAGE_DATA")
    elif describe_failure(input_psnr) and not is_unfinished(obj):
        layout.label(text=f"Failed: {input_psnr:.1f} dB", icon="ERROR")
    else:
        layout.label(text=f"Fit to photos: {input_psnr:.1f} dB", icon="IMAGE_DATA")


def _draw_sliders(layout: bpy.types.UILayout, obj: bpy.types.Object) -> None:
    from snapsplat.core.format_catalog import estimate_file_size

    settings, splat_count = obj.snapsplat, thinning.get_kept_count(obj)
    row = layout.split(factor=0.4)
    row.label(text="Sub-pixel")
    row.row(align=True).prop(settings, "subpixel", expand=True)
    column = layout.column(align=True)
    column.prop(settings, "sparsity", slider=True)
    column.prop(settings, "budget")
    size_bytes = estimate_file_size(splat_count, get_sh_degree(obj.data))
    text = f"{splat_count:,} splats, {size_bytes / 1e6:,.1f} MB" if splat_count else "No splats yet"
    layout.label(text=text, icon="OUTLINER_OB_POINTCLOUD")


def draw_job_progress(layout: bpy.types.UILayout, width: float = 0) -> None:
    """Draw the first visible job's progress bar and a Stop button. `width` is in UI units; 0 is automatic."""
    if visible_jobs := jobs.get_visible_jobs():
        job = visible_jobs[0]
        row = layout.split(factor=0.78, align=True)
        row.ui_units_x = width
        row.progress(factor=job.fraction, text=job.stage[:1].upper() + job.stage[1:])
        row.operator("snapsplat.cancel")


classes = (SNAPSPLAT_PT_main,)
