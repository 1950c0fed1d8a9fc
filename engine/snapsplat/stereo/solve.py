"""The stereo stage: per view, a point map and its confidence at the working resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MIN_AGREEMENT
from snapsplat.core.views import LoadedImage
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.kernel import report_kernel_fallbacks
from snapsplat.ops.posed_image import DepthView, PosedImage
from snapsplat.stereo.background_regions import find_background_regions
from snapsplat.stereo.exposure import estimate_exposure_gains
from snapsplat.stereo.ground_plane import project_plane
from snapsplat.stereo.kernels.registry import STEREO_KERNELS
from snapsplat.stereo.patchmatch import estimate_depth_maps
from snapsplat.stereo.view_graph import NO_OVERLAP, NO_PARALLAX, InverseDepthRange, ViewGraph, build_view_graph

MIN_MATCHED_FRACTION = 0.15  # of its texture, for a view that no feature match verifies; chance matches give less
# If this fraction of the views remains without the unmatched ones, most have other sources, and stereo is not repeated.
MIN_REUSED_VIEW_FRACTION = 0.84


@dataclass(frozen=True, eq=False)
class Geometry:
    """The depth of all used views, in local coordinates: centered on the cameras and scaled to their radius."""

    views: list[DepthView]
    depth_ranges: list[InverseDepthRange]
    center: NDArray[np.float64]  # the local origin in world coordinates
    unit: float  # the local unit length in world units
    left_out: dict[str, str]  # view name -> reason for its exclusion
    agreement: float  # the mean fraction of an image's texture that is matched in another image

    def to_local_camera(self, camera: Camera) -> Camera:
        """Transform `camera` from world to local coordinates."""
        return camera.with_origin(self.center, self.unit)

    @property
    def near_plane(self) -> float:
        """A near clipping depth in front of all surfaces, in local units."""
        return 0.1 / max(depth_range.near for depth_range in self.depth_ranges)


def estimate_geometry(
    source: Path, images: Sequence[LoadedImage], resolution: int, device: torch.device, progress: Progress
) -> Geometry:
    """Estimate the exposure gain and depth of each image, with a long side of at most `resolution` pixels.

    Views that are inconsistent with the others are left out with a warning. If fewer than 2 remain, raise an
    InputError that names `source`.
    """
    positions = np.array([image.camera.position for image in images])
    center = positions.mean(0)
    unit = float(np.linalg.norm(positions - center, axis=1).max())
    if unit <= 1e-13 * np.abs(center).max():
        raise InputError(f"{source}: {NO_PARALLAX}; use images from different camera positions")
    images = [replace(image, camera=image.camera.with_origin(center, unit)) for image in images]
    working_cameras = [image.camera.limit_size(resolution) for image in images]
    posed_images = [
        PosedImage.from_loaded_image(image, camera.width, camera.height, device)
        for image, camera in zip(images, working_cameras, strict=True)
    ]
    graph = build_view_graph(posed_images, progress)
    report_kernel_fallbacks(STEREO_KERNELS, device, progress)

    while True:
        view_indices = list(graph.depth_ranges)
        left_out = {images[i].name: reason for i, reason in sorted(graph.left_out.items())}
        if len(view_indices) < 2:
            raise InputError(f"{source}: fewer than 2 views can be used. {_format_most_common_reason(left_out)}")
        pair_colors = {pair: geometry.colors for pair, geometry in graph.two_view_geometries.items()}
        gains = copy_to_device(estimate_exposure_gains(view_indices, pair_colors), device)[..., None, None]
        arguments = [(posed_images[i], gain) for i, gain in zip(view_indices, gains, strict=True)]
        compensated_images = map_view_batches(PosedImage.apply_gain, arguments.__getitem__, len(arguments), device)
        neighbors = _list_neighbor_positions(graph)
        depth_ranges = list(graph.depth_ranges.values())
        compensated_images = find_background_regions(compensated_images, neighbors, depth_ranges)
        estimates = estimate_depth_maps(
            compensated_images, neighbors, depth_ranges, progress, ground_plane=graph.ground_plane
        )
        matched_fractions = torch.stack([estimate.matched_fraction for estimate in estimates]).flatten().tolist()
        unmatched_views = {
            i for i, fraction in zip(view_indices, matched_fractions, strict=True) if fraction < MIN_MATCHED_FRACTION
        } - graph.verified_views
        graph = graph.remove_views(dict.fromkeys(unmatched_views, NO_OVERLAP))
        if len(graph.depth_ranges) >= MIN_REUSED_VIEW_FRACTION * len(view_indices):
            break

    left_out = {images[i].name: reason for i, reason in sorted(graph.left_out.items())}
    for name, reason in left_out.items():
        progress.note(f"{name} is left out: {reason}")
    kept = {i: position for position, i in enumerate(view_indices) if i in graph.depth_ranges}
    agreement = float(np.mean([matched_fractions[k] for k in kept.values()]))
    if agreement < MIN_AGREEMENT:
        progress.note(f"the views agree poorly: only {agreement:.0%} of their texture is matched in another view")
    views = [
        DepthView(
            images[i],
            gains[k],
            compensated_images[k],
            estimates[k].planes,
            estimates[k].confidence,
            indices,
            None if graph.ground_plane is None else project_plane(graph.ground_plane, working_cameras[i]),
        )
        for (i, k), indices in zip(kept.items(), _list_neighbor_positions(graph), strict=True)
    ]
    return Geometry(views, list(graph.depth_ranges.values()), center, unit, left_out, agreement)


def _list_neighbor_positions(graph: ViewGraph) -> list[tuple[int, ...]]:
    """Return the neighbors of each usable view, as indices into the list of usable views."""
    view_indices = list(graph.depth_ranges)
    return [tuple(view_indices.index(j) for j in graph.neighbors[i]) for i in view_indices]


def _format_most_common_reason(left_out: dict[str, str]) -> str:
    reasons = list(left_out.values())
    most_common = max(reasons, key=reasons.count)
    names = [name for name, reason in left_out.items() if reason == most_common]
    return f"{', '.join(names[:3])}{' and others' if names[3:] else ''}: {most_common}"
