"""`snapsplat reconstruct`, for a static scene or for each frame of a sequence."""

import time
from argparse import Namespace
from pathlib import Path

from snapsplat.capture.prior_paths import resolve_frame_prior, validate_prior
from snapsplat.capture.sequences import FrameSequence, SequenceFrame, as_video_range, find_sequence_for_outputs
from snapsplat.cli.progress_bar import open_progress_display
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import validate_splat_output
from snapsplat.core.progress import Progress
from snapsplat.core.settings import Settings
from snapsplat.core.system.output_validation import (
    check_outputs_differ_from_inputs,
    format_output_summary,
    is_disk_full,
)
from snapsplat.core.system.ranges import substitute_frame_number
from snapsplat.export.splat_writer import write_splats
from snapsplat.interface.console import (
    EXIT_INVALID_INPUT,
    LineProgress,
    combine_exit_statuses,
    get_reconstruction_exit_status,
    print_error,
    print_message,
)
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.job import read_frame_job, reconstruct_frame
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.pipeline.validation import validate_inputs, validate_weights


def reconstruct_input(options: Namespace, settings: Settings) -> int:
    """Reconstruct `options.input`, and return the exit status."""
    validate_weights(settings.weights)
    with SequenceSolver() as solver:
        if sequence := find_sequence_for_outputs(options.input, [str(options.output)]):
            return _reconstruct_sequence(sequence, options, settings, solver)
        validate_splat_output(options.output, options.axes)
        validate_prior(settings.prior, ())  # fail before structure from motion
        with open_progress_display() as progress:
            return _reconstruct_to_file(options.input, options.output, options, settings, solver, progress)


def _reconstruct_sequence(
    sequence: FrameSequence, options: Namespace, settings: Settings, solver: SequenceSolver
) -> int:
    """Write one file per frame. An invalid frame is reported and skipped; a full disk aborts the run."""
    output_paths = {
        frame_number: Path(substitute_frame_number(str(options.output), frame_number))
        for frame_number in sequence.select_frames(options.frames, LineProgress())
    }
    for frame_number, output_path in output_paths.items():
        validate_splat_output(output_path, options.axes)
        sequence[frame_number].validate_cameras()
        resolve_frame_prior(settings.prior, frame_number)
    exit_statuses = []
    with open_progress_display() as progress:
        for frame_number, output_path in output_paths.items():
            frame = sequence[frame_number]
            try:
                exit_statuses.append(_reconstruct_to_file(frame, output_path, options, settings, solver, progress))
            except InputError as error:
                if is_disk_full(error):
                    raise
                print_error(f"frame {frame_number}: {error}")
                exit_statuses.append(EXIT_INVALID_INPUT)
    return combine_exit_statuses(exit_statuses)


def _reconstruct_to_file(
    source: Path | SequenceFrame,
    output_path: Path,
    options: Namespace,
    settings: Settings,
    solver: SequenceSolver,
    progress: Progress,
) -> int:
    """Write the splats of `source` to `output_path`, and return the exit status."""
    start_time = time.perf_counter()
    video_frames = as_video_range(options.frames) if isinstance(source, Path) else None
    checkpoint = Checkpoint(output_path)
    job = read_frame_job(source, options.views, settings, progress, video_frames, checkpoint)
    check_outputs_differ_from_inputs([output_path], validate_inputs(job.capture, job.settings.prior))
    splats = reconstruct_frame(job, solver, progress).splats
    write_splats(splats, output_path, axes=options.axes, progress=progress)
    checkpoint.remove()
    summary = format_output_summary(len(splats), output_path.stat().st_size, time.perf_counter() - start_time)
    summary += f", {splats.input_psnr:.1f} dB on the input images"
    if splats.holdout_psnr is not None:
        summary += f", {splats.holdout_psnr:.2f} dB and SSIM {splats.holdout_ssim:.3f} on the held-out images"
    print_message(f"{output_path}: {summary} ({splats.describe_backends()})")
    return get_reconstruction_exit_status(splats.input_psnr)
