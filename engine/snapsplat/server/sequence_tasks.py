"""Tasks that read sequences, reconstruct their frames and render novel views. They write their outputs directly."""

from dataclasses import asdict
from pathlib import Path

from snapsplat.capture.sequences import NOT_A_SEQUENCE_MESSAGE, find_sequence
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import validate_splat_output
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_DRAFT_VIEWS
from snapsplat.core.system.ranges import format_frames, substitute_frame_number
from snapsplat.export.splat_writer import write_splats
from snapsplat.interface.protocol import (
    OutputResult,
    ReadSequenceRequest,
    ReconstructSequenceRequest,
    RenderViewsRequest,
    SequenceResult,
)
from snapsplat.pipeline.job import open_sequence, read_frame_job, reconstruct_frame
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.server.capture_tasks import create_capture_result
from snapsplat.server.reconstruction_tasks import create_capture


class _FrameProgress(Progress):
    """Reports the number of finished frames instead of the progress of the current frame's stages."""

    def __init__(self, progress: Progress, stage: str, frame_count: int) -> None:
        self._progress, self._stage, self._frame_count = progress, stage, frame_count
        self.finished_count = 0

    def step(self, stage: str, done: int, total: int) -> None:
        if stage == self._stage:
            self.finished_count = done
        label = f"{self._stage} {self.finished_count + 1} of {self._frame_count}"
        self._progress.step(label, self.finished_count, self._frame_count)

    def note(self, message: str) -> None:
        self._progress.note(message)


def read_sequence(request: ReadSequenceRequest, progress: Progress) -> SequenceResult:
    path = request.path
    candidates = [path, path.parent.parent] if path.is_file() else [path, path.parent]
    sequence = next(filter(None, map(find_sequence, candidates)), None)
    if sequence is None or not (
        sequence.source == path or any(map(path.is_relative_to, sequence.frame_directories.values()))
    ):
        raise InputError(f"{path}: not a sequence; {NOT_A_SEQUENCE_MESSAGE}")
    first_capture = sequence[next(iter(sequence.frame_directories))].read_capture()
    capture_result = create_capture_result(first_capture, progress, MAX_DRAFT_VIEWS)
    return SequenceResult(
        name=sequence.source.name if sequence.source.is_dir() else sequence.source.parent.name,
        source=sequence.source,
        previews=capture_result.previews,
        up_vector=capture_result.up_vector,
        selected_indices=capture_result.selected_indices,
        frames=format_frames(sequence.frame_directories),
        fps=sequence.fps,
    )


def reconstruct_sequence(request: ReconstructSequenceRequest, progress: Progress) -> OutputResult:
    pattern = request.output_pattern

    def get_output_path(frame_number: int) -> Path:
        return pattern.with_name(substitute_frame_number(pattern.name, frame_number))

    validate_splat_output(get_output_path(request.frames[0]), "capture")
    sequence = open_sequence(request.source)
    frame_progress = _FrameProgress(progress, "Frame", len(request.frames))
    errors: dict[int, InputError] = {}
    with SequenceSolver() as solver:
        for frame_number in request.frames:
            try:
                sequence.select_frames([frame_number])  # raises if the frame was deleted after the import
                job = read_frame_job(sequence[frame_number], request.views, request.settings, frame_progress)
                splats = reconstruct_frame(job, solver, frame_progress).splats
            except InputError as error:
                errors[frame_number] = error
            else:
                write_splats(splats, get_output_path(frame_number))
            frame_progress.finished_count += 1
    _raise_frame_errors(errors, len(request.frames))
    return OutputResult(pattern)


def render_views(request: RenderViewsRequest, progress: Progress) -> OutputResult:
    from snapsplat.pipeline.novel_views import Film

    frame_progress = _FrameProgress(progress, "Rendering", len(request.targets))
    errors: dict[int, InputError] = {}
    film = Film(
        request.source if isinstance(request.source, Path) else create_capture(request.source)[0],
        [target.camera for target in request.targets],
        views=request.views,
        timeline={target.number: target.frame for target in request.targets},
        progress=frame_progress,
        **asdict(request.settings),
    )
    film.write(request.output, request.fps, errors.__setitem__)
    _raise_frame_errors(errors, len(request.targets))
    return OutputResult(request.output)


def _raise_frame_errors(errors: dict[int, InputError], frame_count: int) -> None:
    """Raise one InputError for all failed frames. It is called last, so that one frame cannot abort a long job."""
    if errors:
        first_error = next(iter(errors.values()))
        raise InputError(
            f"{len(errors)} of {frame_count} frames failed ({format_frames(errors)}). {first_error}",
            parameter=first_error.parameter,
        )
