"""Verify the planes of a prior, or those of the GRU, against the images."""

from dataclasses import replace

import torch

from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.ops.planes import Planes
from snapsplat.ops.posed_image import DepthView
from snapsplat.stereo.patchmatch import (
    SOURCE_VIEW_COUNT,
    PyramidPass,
    compute_clamped_disparity_scale,
    estimate_depth_maps,
    select_best_hypothesis,
)
from snapsplat.stereo.planar_prior import PlanarPrior
from snapsplat.stereo.propagation import generate_hypotheses
from snapsplat.stereo.solve import Geometry
from snapsplat.stereo.stereo_view import StereoView
from snapsplat.stereo.view_graph import InverseDepthRange

PRIOR_WEIGHT = 0.4  # maximum cost of deviating from the prior, in units of the matching cost
MAX_PRIOR_DEVIATION_PX = 3.0  # disparity difference at which that cost saturates
OCCLUDER_CONFIDENCE = 0.5  # confidence of the other views' planes in the occlusion test


def verify_priors(
    geometry: Geometry, candidate_planes: list[Planes], prior_indices: set[int], progress: Progress
) -> list[DepthView]:
    """Keep the prior's plane in each pixel unless another hypothesis has a clearly lower matching cost.

    `candidate_planes` has one entry per view. Only those at `prior_indices` come from a prior and are verified.
    """
    views, planes = geometry.views, list(candidate_planes)
    stereo_views = [StereoView(view.posed_image) for view in views]
    for stereo_view, candidate in zip(stereo_views, candidate_planes, strict=True):
        stereo_view.set_depth_estimate(candidate[0], torch.full_like(candidate[0], OCCLUDER_CONFIDENCE))
    for done_count, i in enumerate(sorted(prior_indices)):
        progress.step("Verifying priors", done_count, len(prior_indices))
        source_views = [stereo_views[j] for j in views[i].neighbors[:SOURCE_VIEW_COUNT]]
        planes[i] = _verify_prior(
            stereo_views[i], source_views, candidate_planes[i], views[i].planes, geometry.depth_ranges[i]
        )
    return _recompute_confidence(geometry, planes)


def accept_consistent_planes(geometry: Geometry, translated_planes: list[Planes]) -> list[DepthView]:
    """Use `translated_planes` where another view is consistent with them. Elsewhere stereo is more accurate."""
    views = []
    for original, translated in zip(geometry.views, _recompute_confidence(geometry, translated_planes), strict=True):
        is_consistent = translated.confidence > 0
        planes = translated.planes.where(is_consistent, original.planes)
        confidence = translated.confidence.where(is_consistent, original.confidence)
        views.append(replace(original, planes=planes, confidence=confidence))
    return views


def _verify_prior(
    reference: StereoView,
    source_views: list[StereoView],
    prior_planes: Planes,
    stereo_planes: Planes,
    depth_range: InverseDepthRange,
) -> Planes:
    """Run one PatchMatch iteration from `prior_planes`, with `stereo_planes` among the hypotheses."""
    disparity_scale = compute_clamped_disparity_scale(reference, source_views[0], depth_range)
    prior = PlanarPrior(prior_planes, prior_planes.new_zeros(3, 0))
    hypotheses = generate_hypotheses(
        reference, prior_planes, stereo_planes, prior, depth_range, disparity_scale, 1, is_extended=False
    )
    prior_deviation = (hypotheses[0] - prior_planes[0, ..., None]).abs_()
    prior_deviation.mul_(float(disparity_scale) / MAX_PRIOR_DEVIATION_PX).clamp_(max=1)
    return select_best_hypothesis(
        reference,
        source_views,
        hypotheses,
        disparity_scale,
        lambda cost: cost.add_(prior_deviation, alpha=PRIOR_WEIGHT),
    )


def _recompute_confidence(geometry: Geometry, planes: list[Planes]) -> list[DepthView]:
    """Return the views with `planes`, smoothed, and with the confidence from their cross-view consistency."""
    views = geometry.views
    images, neighbors = [view.posed_image for view in views], [view.neighbors for view in views]
    initial_estimates = [(view_planes, view.confidence) for view_planes, view in zip(planes, views, strict=True)]
    # A pass without a sweep or iterations only measures consistency.
    passes = [PyramidPass(downscale_factor=1, has_plane_sweep=False, iteration_count=0)]
    estimates = estimate_depth_maps(images, neighbors, geometry.depth_ranges, NULL_PROGRESS, passes, initial_estimates)
    return [
        replace(view, planes=estimate.planes, confidence=estimate.confidence)
        for view, estimate in zip(views, estimates, strict=True)
    ]
