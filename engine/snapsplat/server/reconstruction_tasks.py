"""Draft and refinement tasks. Each request describes its views in full, so a cache miss only costs time."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.capture.measured_depth import find_depth_map
from snapsplat.core.background_image import (
    BackgroundPlacement,
    BackgroundView,
    compute_exif_rotated_placement,
    compute_image_view,
)
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import DEFAULT_SPARSITY, MIN_DENSE_VIEW_COUNT, Settings
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.system.file_signature import get_file_signature
from snapsplat.core.views import Capture, serialize_view
from snapsplat.interface.protocol import DraftRequest, ReconstructionResult, RefineRequest
from snapsplat.server.cache import CacheEntry, ReconstructionCache

if TYPE_CHECKING:
    from snapsplat.pipeline.dense_optimization import DenseOptimization

CAPTURE_SOURCE = Path("The selected views")  # error messages show this instead of a camera file's path


def decode_draft(cache: ReconstructionCache, request: DraftRequest, progress: Progress) -> ReconstructionResult:
    settings = request.settings
    entry = _get_or_create_entry(cache, request.views, settings, progress)
    reconstruction = entry.reconstruction
    splats = reconstruction.decode_draft(settings, progress)
    # Later drafts follow a slider and must be fast. The start of a dense optimization is not expected to fit yet.
    if not (entry.is_checked or reconstruction.is_dense):
        splats, entry.is_checked = reconstruction.check_fit(splats, progress), True
    sparsity = settings.sparsity if reconstruction.is_dense else reconstruction.resolve_sparsity(settings, progress)
    cache.evict_entries()
    return ReconstructionResult(splats, sparsity, dict(reconstruction.left_out), entry.rotated_placements)


def refine_splats(cache: ReconstructionCache, request: RefineRequest, progress: Progress) -> ReconstructionResult:
    settings = request.settings
    if request.resume_from is not None and not settings.is_dense(len(request.views)):
        raise InputError(
            f"continuing an optimization needs at least {MIN_DENSE_VIEW_COUNT} views and a quality above draft"
        )
    entry = _get_or_create_entry(cache, request.views, settings, progress)
    reconstruction = entry.reconstruction
    if reconstruction.is_dense:
        optimization = _get_or_start_optimization(cache, entry, request, progress)
        splats, sparsity = reconstruction.check_fit(optimization.run(progress), progress), settings.sparsity
    else:
        sparsity = reconstruction.resolve_sparsity(settings, progress)
        arguments = settings.subpixel, sparsity, *settings.few_view_refinement
        if arguments not in entry.refinements:
            entry.add_refinement(arguments, reconstruction.refine(*arguments, progress))
            cache.evict_entries()
        splats = entry.refinements[arguments]
    return ReconstructionResult(splats, sparsity, dict(reconstruction.left_out), entry.rotated_placements)


def create_capture(background_views: list[BackgroundView]) -> tuple[Capture, dict[str, BackgroundPlacement]]:
    """Return a capture whose cameras describe the images' pixels, and the placements that EXIF rotation changed."""
    from snapsplat.capture.image_io import read_image_header

    views, rotated_placements, file_index = [], {}, FileIndex()
    for background in background_views:
        header = read_image_header(background.view.photo, background.view.frame)
        if placement := compute_exif_rotated_placement(background, header.size, header.orientation):
            rotated_placements[background.view.name] = placement
            background = replace(background, placement=placement)
        view = compute_image_view(background, header.size)
        if background.has_stored_frame_index and view.frame is not None:
            from snapsplat.capture.video import find_frame_index

            view = replace(view, frame=find_frame_index(view.photo, view.frame))
        views.append(replace(view, depth=view.depth or find_depth_map(view.photo, file_index)))
    return Capture(CAPTURE_SOURCE, tuple(views)), rotated_placements


def _get_or_start_optimization(
    cache: ReconstructionCache, entry: CacheEntry, request: RefineRequest, progress: Progress
) -> "DenseOptimization":
    """Return the optimization of `entry` if it is the one that `request` means, and otherwise replace it."""
    settings, splats = replace(request.settings, sparsity=DEFAULT_SPARSITY, background=True), request.resume_from
    if entry.optimization and splats is None and entry.optimization.settings == settings:
        return entry.optimization
    if entry.optimization and splats is not None and entry.optimization.has_exported(splats):
        entry.optimization.update_settings(settings)
        return entry.optimization
    entry.optimization = None  # frees its memory before the next is allocated
    if splats is None:
        optimization = entry.reconstruction.start_optimization(settings, progress)
    else:  # `max_splats` only thins an optimized cloud
        optimization = entry.reconstruction.start_optimization(replace(settings, max_splats=None), progress)
        optimization.load_splats(splats)
    entry.optimization = optimization
    cache.evict_entries()
    return optimization


def _get_or_create_entry(
    cache: ReconstructionCache, background_views: list[BackgroundView], settings: Settings, progress: Progress
) -> CacheEntry:
    view_keys = [(serialize_view(background.view), repr(background.placement)) for background in background_views]
    is_dense = settings.is_dense(len(background_views))
    rasterizer = None if is_dense else settings.rasterizer  # a change must not discard a dense optimization
    key = (settings.resolution, settings.device, rasterizer, settings.weights, settings.prior, is_dense, *view_keys)
    paths = [path for background in background_views for path in (background.view.photo, background.view.mask)]
    file_signatures = {path: get_file_signature(path) for path in paths if path and path.is_file()}
    if entry := cache.get_entry(key, file_signatures):
        return entry
    capture, rotated_placements = create_capture(background_views)
    progress.step("Loading the engine", 0, 1)
    from snapsplat.pipeline.reconstruction import Reconstruction

    reconstruction = Reconstruction(capture, replace(settings, holdout=None), progress)
    entry = CacheEntry(reconstruction, file_signatures, rotated_placements)
    cache.put_entry(key, entry)
    return entry
