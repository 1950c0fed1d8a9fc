"""Validates and runs one task. Local workers and cluster workers both call `run_task`."""

import platform
import threading
import time
from pathlib import Path

import numpy as np

from snapsplat import __version__
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.locking import lock_task
from snapsplat.batch.publishing import publish_outputs
from snapsplat.batch.results import TaskResult, TaskStats
from snapsplat.batch.staging import strip_staging_directories
from snapsplat.batch.tasks import Task
from snapsplat.capture.loader import find_unposed_files, read_capture
from snapsplat.capture.prior_paths import validate_prior
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import validate_splat_output
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.splats import Splats
from snapsplat.core.system.output_validation import check_outputs_differ_from_inputs, is_disk_full
from snapsplat.core.views import Capture
from snapsplat.export.splat_writer import write_splats
from snapsplat.interface.batch_file import Shot
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.job import FrameJob, reconstruct_frame
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.pipeline.validation import validate_inputs, validate_weights
from snapsplat.postprocess.filters import filter_splats

MAX_SMALL_TASK_PIXELS = 300_000  # working pixels, summed over all views
# A reconstruction uses the whole device, and a cluster worker may have several threads.
_DEVICE_LOCK = threading.Lock()


class _NoteCollector(Progress):
    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        self.notes.append(strip_staging_directories(message))


def validate_task(task: Task, progress: Progress = NULL_PROGRESS) -> tuple[Capture | None, list[Path]]:
    """Raise InputError for every fault that is detectable without computation. Return as `_inspect_input` does."""
    if task.error:
        raise InputError(task.error)
    for output in task.outputs:
        validate_splat_output(output, task.shot.axes)
    validate_weights(task.shot.settings.weights)
    capture, unposed_files = _inspect_input(task, progress)
    prior = task.shot.settings.prior
    input_files = validate_inputs(capture, prior) if capture else unposed_files + validate_prior(prior, ())
    check_outputs_differ_from_inputs(task.outputs, input_files)
    return capture, unposed_files


def get_cached_result(task: Task) -> TaskResult | None:
    """Return the recorded result if `task` is up to date. An invalid task gives None, so its run reports why."""
    if task.error or not (record := CacheRecord(task)).exists:
        return None
    try:
        capture, unposed_files = _inspect_input(task)
        fingerprint = record.compute_fingerprint(
            capture.views if capture else (), unposed_files, capture.up if capture else None
        )
        stats = record.get_cached_stats(fingerprint)
    except (InputError, OSError):
        return None
    return TaskResult.from_stats("skipped", stats) if stats else None


def is_small_task(task: Task) -> bool:
    """Return whether `task` has too few working pixels to use several cores efficiently or to need much memory."""
    try:
        capture, _ = _inspect_input(task)
    except (InputError, OSError):
        return True  # it fails immediately
    if capture is None or (task.sequence_frame is None and task.shot.settings.is_dense(len(capture.views))):
        return False
    cameras = (view.camera.limit_size(task.shot.settings.resolution) for view in capture.views)
    return sum(camera.width * camera.height for camera in cameras) <= MAX_SMALL_TASK_PIXELS


def run_task(task: Task, engine_version: str, solver: SequenceSolver | None = None) -> TaskResult:
    """Run `task` if this process has `engine_version`. Raise only for errors that a retry might resolve.

    A worker passes the same `solver` for all its tasks, so that the frames of a sequence share their keyframe.
    """
    if engine_version != __version__:
        message = f"{platform.node()} has SnapSplat {__version__}, not {engine_version}"
        return TaskResult("failed", error=f"{message}; install the same version on every machine")
    solver = solver or SequenceSolver()
    with _DEVICE_LOCK:
        try:
            if task.error:
                raise InputError(task.error)
            with lock_task(task) as has_waited:
                cached_result = get_cached_result(task) if has_waited else None  # another batch has computed it
                return cached_result or TaskResult.from_stats("done", _compute_outputs(task, solver))
        except (InputError, OSError) as error:
            if is_disk_full(error):
                output_list = ", ".join(map(str, task.outputs))
                return TaskResult("failed", error=f"the disk is full; free space for {output_list}")
            if isinstance(error, OSError):
                raise
            return TaskResult("failed", error=strip_staging_directories(str(error)), is_invalid_input=True)
        finally:
            solver.close_decoders()  # a cluster worker outlives the batch, and the videos may be replaced meanwhile


def _inspect_input(task: Task, progress: Progress = NULL_PROGRESS) -> tuple[Capture | None, list[Path]]:
    """Return `(capture, [])` if the input has camera poses, and `(None, files)` if they must be solved from `files`."""
    if task.sequence_frame:
        return task.sequence_frame.read_capture(task.shot.views, progress), []
    if unposed_files := find_unposed_files(task.input):
        return None, unposed_files
    return read_capture(task.input, views=task.shot.views, frames=task.video_frames, progress=progress), []


def _compute_outputs(task: Task, solver: SequenceSolver) -> TaskStats:
    """Reconstruct `task`, write its outputs and save its cache record."""
    progress = _NoteCollector()
    capture, unposed_files = validate_task(task, progress)
    record = CacheRecord(task)
    # Computed before the reconstruction, so that an image replaced in the meantime invalidates the record.
    fingerprint = record.compute_fingerprint(
        capture.views if capture else (), unposed_files, capture.up if capture else None
    )

    # These import torch. They follow the validation, and are excluded from the task's time.
    import snapsplat.pipeline.reconstruction  # noqa: F401
    from snapsplat.batch.preview import render_preview_jpeg

    start_time = time.perf_counter()
    shot, checkpoint = task.shot, Checkpoint(task.outputs[0])
    if capture is None:
        capture = checkpoint.read_capture(task.input, views=shot.views, frames=task.video_frames, progress=progress)
    job = FrameJob(capture, shot.settings, task.sequence_frame, shot.views, task.keyframe_prior, checkpoint)
    reconstruction, splats = reconstruct_frame(job, solver, progress)
    poses = np.array([view.camera.with_origin(splats.origin).pose for view in capture.views])
    splats = filter_splats(splats, shot.filters, poses)
    preview_jpeg = render_preview_jpeg(splats, reconstruction.images, job.settings.device)
    published = publish_outputs(task, record, lambda paths: _write_outputs(splats, paths, shot, progress))
    stats = TaskStats(
        splat_count=len(splats),
        output_sizes=published.sizes,
        backups=published.backups,
        seconds=round(time.perf_counter() - start_time, 3),
        view_count=reconstruction.view_count,
        agreement=float(reconstruction.agreement),
        left_out=dict(reconstruction.left_out),
        notes=progress.notes,
        device=str(reconstruction.device),
        device_name=splats.device,
        backends=splats.backends,
        host=platform.node(),
        input_psnr=splats.input_psnr,
        holdout_psnr=splats.holdout_psnr,
        holdout_ssim=splats.holdout_ssim,
    )
    record.save(fingerprint, published.digests, stats, preview_jpeg)
    checkpoint.remove()
    return stats


def _write_outputs(splats: Splats, paths: list[Path], shot: Shot, progress: Progress) -> None:
    """Write one file for each of `shot.outputs` to `paths`."""
    if shot.max_faces:
        from snapsplat.postprocess.mesh_export import export_proxy_mesh  # late: it imports scipy and trimesh

        *paths, mesh_path = paths
        export_proxy_mesh(splats, mesh_path, shot.max_faces, progress)
    for path in paths:
        write_splats(splats, path, axes=shot.axes, progress=progress)
