"""The per-frame job that the Python API, the CLI, batches and the server share: read, solve, reconstruct.

torch is imported only when a job is solved, so that callers can validate a job quickly.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from snapsplat.capture.loader import read_capture
from snapsplat.capture.prior_paths import resolve_frame_prior
from snapsplat.capture.sequences import NOT_A_SEQUENCE_MESSAGE, FrameSequence, SequenceFrame, find_sequence
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import Settings
from snapsplat.core.splats import Splats
from snapsplat.core.views import Capture
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.pipeline.view_selection import select_keyframes, split_holdout

if TYPE_CHECKING:
    from snapsplat.pipeline.reconstruction import Reconstruction
    from snapsplat.stereo.solve import Geometry


@dataclass(frozen=True, eq=False)
class FrameJob:
    """The inputs of one reconstruction: a static scene if `frame` is None, and otherwise one frame of a sequence."""

    capture: Capture
    settings: Settings  # `prior` is that of this frame, with the frame number substituted
    frame: SequenceFrame | None = None
    views: Sequence[int | str] | None = None  # the selection that gave `capture`; it also applies to the keyframe
    keyframe_prior: str | None = None
    checkpoint: Checkpoint | None = None  # the caller removes it once the outputs are written


class FrameResult(NamedTuple):
    reconstruction: "Reconstruction"
    splats: Splats


def open_sequence(source: Path) -> FrameSequence:
    """Return the sequence at `source`, or raise InputError if it is not one."""
    if (sequence := find_sequence(source)) is None:
        raise InputError(f"{source}: {NOT_A_SEQUENCE_MESSAGE}")
    return sequence


def read_frame_job(
    source: Path | Capture | SequenceFrame,
    views: Sequence[int | str] | None,
    settings: Settings,
    progress: Progress,
    video_frames: range | None = None,
    checkpoint: Checkpoint | None = None,
) -> FrameJob:
    """Read the cameras of `source`, solving them if necessary. A Capture is used as it is.

    For a sequence frame, the `#` characters in `settings.prior` become the frame number. `video_frames` limits the
    frames from which a video's views are selected. `checkpoint` may hold the solved cameras of an earlier run.
    """
    if isinstance(source, Capture):
        return FrameJob(source, settings, checkpoint=checkpoint)
    if isinstance(source, Path):
        read = checkpoint.read_capture if checkpoint else read_capture
        capture = read(source, views=views, frames=video_frames, progress=progress)
        return FrameJob(capture, settings, checkpoint=checkpoint)
    return FrameJob(
        capture=source.read_capture(views, progress),
        settings=replace(settings, prior=resolve_frame_prior(settings.prior, source.number)),
        frame=source,
        views=views,
        keyframe_prior=resolve_frame_prior(settings.prior, (source.keyframe or source).number),
    )


def solve_frame(job: FrameJob, solver: SequenceSolver, progress: Progress) -> "Geometry":
    """Return the depth maps of `job`. Only sequence frames use `solver`, so a static scene is never cached."""
    from snapsplat.pipeline.reconstruction import solve_geometry

    def select_views(capture: Capture, progress: Progress = NULL_PROGRESS) -> Capture:
        return select_keyframes(split_holdout(capture, job.settings.holdout)[0], progress=progress)

    capture = select_views(job.capture, progress)
    if job.frame is None:
        return solve_geometry(capture, job.settings, progress)
    keyframe_capture = job.frame.read_keyframe_capture(job.views, progress)
    if keyframe_capture is None:
        return solver.solve_keyframe(capture, job.settings, progress)
    return solver.solve_from_keyframe(
        select_views(keyframe_capture), job.keyframe_prior, capture, job.settings, progress
    )


def reconstruct_frame(job: FrameJob, solver: SequenceSolver, progress: Progress) -> FrameResult:
    """Solve `job`, then decode and refine its splats as `job.settings` specifies."""
    from snapsplat.pipeline.reconstruction import Reconstruction

    # Reconstruction solves a static scene itself, after it has loaded the weights, so invalid weights fail early.
    geometry = solve_frame(job, solver, progress) if job.frame else None
    reconstruction = Reconstruction(job.capture, job.settings, progress, geometry)
    return FrameResult(reconstruction, reconstruction.create_splats(job.settings, progress, job.checkpoint))
