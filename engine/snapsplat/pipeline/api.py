"""The public functions that correspond to the `reconstruct` and `render` commands."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import validate_splat_output
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import Settings
from snapsplat.core.splats import Splats
from snapsplat.core.views import Capture
from snapsplat.export.splat_writer import write_splats
from snapsplat.ops.devices import select_device
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.posed_image import to_uint8_image
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.job import open_sequence, read_frame_job, reconstruct_frame
from snapsplat.pipeline.sequence_solver import SequenceSolver
from snapsplat.rasterizer.antialiasing import ANTIALIASED_EPS2D, compensate_opacities
from snapsplat.rasterizer.dispatch import prefer_rasterizer, select_rasterizer_backend
from snapsplat.rasterizer.rendering import render_gaussians

NEAR_PLANE_DEPTH_FRACTION = 1e-3  # of the median depth of the splats
DEPTH_SAMPLE_COUNT = 1000
MAX_RENDER_PIXELS = 128_000_000


def reconstruct(
    input: Path | str | Capture,
    output: Path | str | None = None,
    *,
    views: Sequence[int | str] | None = None,
    frames: range | None = None,
    axes: str = "capture",
    progress: Progress = NULL_PROGRESS,
    **settings: Any,
) -> Splats:
    """Reconstruct splats from `input`, and write them to `output` if given. `settings` are fields of `Settings`."""
    validated_settings = Settings(**settings)
    if output is not None:
        validate_splat_output(Path(output), axes)
    source = input if isinstance(input, Capture) else Path(input)
    checkpoint = None if output is None else Checkpoint(Path(output))
    job = read_frame_job(source, views, validated_settings, progress, frames, checkpoint)
    with SequenceSolver() as solver:
        splats = reconstruct_frame(job, solver, progress).splats
    if output is not None:
        write_splats(splats, Path(output), axes=axes, progress=progress)
    if checkpoint and splats.completion in (None, 1):  # a stopped optimization can still be resumed
        checkpoint.remove()
    return splats


def reconstruct_frames(
    input: Path | str,
    *,
    views: Sequence[int | str] | None = None,
    frames: Sequence[int] | None = None,
    progress: Progress = NULL_PROGRESS,
    **settings: Any,
) -> Iterator[tuple[int, Splats]]:
    """Yield the number and the splats of each frame of a sequence: a directory per frame, or a rig's footage."""
    validated_settings = Settings(**settings)
    sequence = open_sequence(Path(input))
    with SequenceSolver() as solver:
        for frame_number in sequence.select_frames(frames, progress):
            job = read_frame_job(sequence[frame_number], views, validated_settings, progress)
            yield frame_number, reconstruct_frame(job, solver, progress).splats


def render(
    splats: Splats,
    camera: Camera,
    *,
    device: str = "auto",
    rasterizer: str = "auto",
    progress: Progress = NULL_PROGRESS,
) -> NDArray[np.uint8]:
    """Render `splats` as a standard 3DGS viewer does, on a black background. Return height x width x RGB.

    `device` and `rasterizer` are as in `Settings`. `progress` is warned if a GPU backend fails.
    """
    if camera.width * camera.height > MAX_RENDER_PIXELS:
        raise InputError(
            f"cannot render an image of {camera.width} x {camera.height}, above the limit of "
            f"{MAX_RENDER_PIXELS // 10**6} megapixels; set size, or correct the image size in the camera file",
            parameter="size",
        )
    settings = Settings(device=device, rasterizer=rasterizer)
    torch_device = select_device(settings.device)
    arrays = splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh
    gaussians = Gaussians(*(torch.as_tensor(array, device=torch_device) for array in arrays))
    camera = camera.with_origin(splats.origin)
    sample_offsets = splats.means[:: len(splats) // DEPTH_SAMPLE_COUNT + 1] - camera.position
    sample_depths = np.abs(sample_offsets @ camera.pose[:3, 2])
    near_plane = NEAR_PLANE_DEPTH_FRACTION * float(np.median(sample_depths)) if len(splats) else 1.0
    with prefer_rasterizer(settings.rasterizer):
        select_rasterizer_backend(torch_device, progress)
        if splats.antialiased:
            output = render_gaussians(compensate_opacities(gaussians, camera), camera, near_plane, ANTIALIASED_EPS2D)
        else:
            output = render_gaussians(gaussians, camera, near_plane)
        return to_uint8_image(output.color)
