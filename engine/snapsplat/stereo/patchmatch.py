"""Coarse-to-fine multi-view stereo: plane sweeps, then PatchMatch iterations regularized by semi-global matching.

Each pass uses the other views' depth estimates from the previous pass to model occlusion.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.camera_batch import PerView, to_operand
from snapsplat.ops.image import resize_image
from snapsplat.ops.planes import Planes, apply_median_filter, fit_planes, resample_planes, smooth_planes
from snapsplat.ops.posed_image import TEXTURELESS_CONFIDENCE, PosedImage
from snapsplat.stereo.consistency import compute_consistency_mask, compute_ncc
from snapsplat.stereo.ground_plane import BELOW_GROUND_RATIO, WorldPlane
from snapsplat.stereo.kernels.matching_cost.dispatch import compute_matching_cost
from snapsplat.stereo.kernels.sgm.dispatch import select_depth_labels, select_plane_indices
from snapsplat.stereo.match_density import remove_isolated_matches
from snapsplat.stereo.planar_prior import PlanarPrior, estimate_planar_prior
from snapsplat.stereo.prior_cost import add_hypothesis_costs
from snapsplat.stereo.propagation import generate_hypotheses
from snapsplat.stereo.stereo_view import StereoView, compute_disparity_scale
from snapsplat.stereo.view_graph import InverseDepthRange


class PyramidPass(NamedTuple):
    """One update of all views at one pyramid level."""

    downscale_factor: int  # relative to the working resolution
    has_plane_sweep: bool
    iteration_count: int  # of PatchMatch
    prior_weight_scale: float = 1.0  # multiplies PRIOR_WEIGHT or FULL_RESOLUTION_PRIOR_WEIGHT


PYRAMID_PASSES = (
    PyramidPass(4, True, 0),
    PyramidPass(4, False, 2),
    PyramidPass(4, False, 2),
    PyramidPass(2, True, 1),
    PyramidPass(2, False, 2),
    PyramidPass(1, False, 1),
    PyramidPass(1, False, 1),
)
MIN_LONG_SIDE_PX = 64  # of a pyramid level
SOURCE_VIEW_COUNT = 3  # neighbors in the matching cost
CONSISTENCY_VIEW_COUNT = 4  # neighbors in the geometric consistency check
MAX_LABEL_COUNT = 128  # depths in a plane sweep
UNUSED_LABEL_COST = 100.0  # far above any matching cost
SAMPLING_SEED = 0  # of the planar prior's support points
UNVERIFIED_CONFIDENCE = 0.2  # of a depth that no other view is consistent with
# The maximum cost of deviating from the planar prior: at coarse levels, at the working resolution, on the background.
PRIOR_WEIGHT, FULL_RESOLUTION_PRIOR_WEIGHT, BACKGROUND_PRIOR_WEIGHT = 0.27, 0.1, 1.0
PRIOR_TRUNCATION_FRACTION = 0.3  # the deviation, relative to the depth range, at which that cost saturates


@dataclass(frozen=True, eq=False)
class DepthEstimate:
    planes: Planes
    confidence: Float[Tensor, "h w"]  # 0 to 1
    matched_fraction: Float[Tensor, "1 1"]  # of the view's texture that is matched in another image


@torch.no_grad()
def estimate_depth_maps(
    images: Sequence[PosedImage],
    neighbors: Sequence[Sequence[int]],
    depth_ranges: Sequence[InverseDepthRange],
    progress: Progress,
    passes: Sequence[PyramidPass] = PYRAMID_PASSES,
    initial_estimates: Sequence[tuple[Planes, Float[Tensor, "h w"]]] = (),
    ground_plane: WorldPlane | None = None,
) -> list[DepthEstimate]:
    """Estimate a plane and a confidence per pixel of each image, by matching it against its `neighbors`.

    `initial_estimates` has each view's planes and confidence; without them, the first pass needs a plane sweep.
    The last of `passes` must have a `downscale_factor` of 1. `ground_plane` is that of `ViewGraph`.
    """
    device, view_count, iteration = images[0].image.device, len(images), 0
    planes: list[Planes | None] = [view_planes for view_planes, _ in initial_estimates] or [None] * view_count
    confidences: list[Tensor | None] = [confidence for _, confidence in initial_estimates] or [None] * view_count

    def map_over_views[Result](
        function: Callable[..., Result], neighbor_count: int, *columns: Sequence[Any], **options: Any
    ) -> list[Result]:
        """Call `function` with each view, its first neighbors, and its entry of each of `columns`."""

        def get_arguments(i: int) -> tuple[Any, ...]:
            return views[i], [views[j] for j in neighbors[i][:neighbor_count]], *(column[i] for column in columns)

        return map_view_batches(function, get_arguments, view_count, device, **options)

    def report_progress(done_count: int) -> None:
        progress.step("Estimating depth", pass_index * view_count + done_count, len(passes) * view_count)

    def get_level_arguments(i: int) -> tuple[Any, ...]:
        return images[i], planes[i], confidences[i]

    for pass_index, pyramid_pass in enumerate(passes):
        if not pass_index or pyramid_pass.downscale_factor != passes[pass_index - 1].downscale_factor:
            create_level = partial(_create_level, pyramid_pass.downscale_factor, ground_plane)
            views, planes = _unzip(map_view_batches(create_level, get_level_arguments, view_count, device))
        update_confidence = partial(
            _update_confidence, pyramid_pass, 0.0 if planes[0] is None else UNVERIFIED_CONFIDENCE
        )
        run_pass, columns = (
            partial(_run_pyramid_pass, pyramid_pass, iteration),
            (depth_ranges, planes, range(view_count)),
        )
        planes, estimates = _unzip(
            map_over_views(run_pass, SOURCE_VIEW_COUNT, *columns, progress_callback=report_progress)
        )
        for view, estimate in zip(views, estimates, strict=True):
            view.set_estimate(estimate)
        confidences, estimates = _unzip(map_over_views(update_confidence, CONSISTENCY_VIEW_COUNT, planes))
        for view, estimate in zip(views, estimates, strict=True):
            view.set_estimate(estimate)
        iteration += pyramid_pass.iteration_count
    return map_over_views(_create_depth_estimate, CONSISTENCY_VIEW_COUNT, planes)


def compute_clamped_disparity_scale(
    reference: StereoView, source: StereoView, depth_range: InverseDepthRange
) -> PerView:
    """Return the disparity scale, clamped so that `depth_range` spans 1/16 to 1/2 of the image's long side.

    The smoothness penalties are in pixels of disparity, and the clamp makes them suit any baseline.
    """
    full_scale = max(reference.camera.width, reference.camera.height) / (depth_range.near - depth_range.far)
    return np.clip(compute_disparity_scale(reference.camera, source.camera), full_scale / 16, full_scale / 2)


def select_best_hypothesis(
    reference: StereoView,
    source_views: Sequence[StereoView],
    hypotheses: Float[Tensor, "3 *b h w k"],
    disparity_scale: PerView,
    add_prior_cost: Callable[[Float[Tensor, "*b h w k"]], Float[Tensor, "*b h w k"]],
) -> Planes:
    """Return per pixel the hypothesis with the lowest sum of matching, prior and SGM smoothness costs.

    `add_prior_cost` receives the matching cost, may modify it in place, and returns it with the prior cost added.
    """
    offsets = hypotheses.new_zeros(*hypotheses.shape[1:-3], hypotheses.shape[-1])
    cost = add_prior_cost(compute_matching_cost(reference, source_views, hypotheses, offsets))
    best_indices = select_plane_indices(cost, reference.jump_costs, hypotheses, disparity_scale)[..., None]
    return hypotheses.gather(-1, best_indices.expand(3, *best_indices.shape))[..., 0]


def _unzip(pairs: Sequence[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    return [first for first, _ in pairs], [second for _, second in pairs]


def _create_level(
    downscale_factor: int,
    ground_plane: WorldPlane | None,
    image: PosedImage,
    planes: Planes | None,
    confidence: Tensor | None,
) -> tuple[StereoView, Planes | None]:
    """Return the view of `image` at a pyramid level, with the estimate of another level, and the resampled `planes`."""
    long_side = max(MIN_LONG_SIDE_PX, max(image.camera.width, image.camera.height) // downscale_factor)
    view = StereoView(image.limit_size(long_side), ground_plane)
    if planes is not None and confidence is not None:
        planes = resample_planes(planes, view.gray)
        view.set_depth_estimate(planes[0], resize_image(confidence[None], *view.gray.shape[-2:])[0])
    return view, planes


def _update_confidence(
    pyramid_pass: PyramidPass,
    unverified_confidence: float,
    view: StereoView,
    other_views: Sequence[StereoView],
    planes: Planes,
) -> tuple[Tensor, Tensor]:
    """Return the confidence of `planes`, which are the current estimate of `view`, and the estimate with it."""
    is_consistent = compute_consistency_mask(view, planes[0], other_views)
    if pyramid_pass.downscale_factor > 1:  # chance matches arise in the plane sweeps
        is_consistent = remove_isolated_matches(is_consistent) | view.background_mask
    confidence = is_consistent.float().clamp_(min=unverified_confidence)
    return confidence, torch.stack([view.inverse_depth, confidence.maximum(~view.posed_image.mask)])


def _run_pyramid_pass(
    pyramid_pass: PyramidPass,
    first_iteration: int,
    reference: StereoView,
    source_views: Sequence[StereoView],
    depth_range: InverseDepthRange,
    initial_planes: Planes | None,
    seed: PerView,
) -> tuple[Planes, Tensor]:
    """Return the planes of `reference` after the plane sweep and the iterations of `pyramid_pass`, and its estimate."""
    planes = torch.zeros_like(reference.colors) if initial_planes is None else initial_planes
    swept = _run_plane_sweep(reference, source_views, depth_range, planes) if pyramid_pass.has_plane_sweep else None
    if initial_planes is None and swept is not None:
        planes = swept
    if pyramid_pass.iteration_count:
        disparity_scale = compute_clamped_disparity_scale(reference, source_views[0], depth_range)
        rngs = [np.random.default_rng([first_iteration, view_seed, SAMPLING_SEED]) for view_seed in np.ravel(seed)]
        prior = estimate_planar_prior(reference, planes, source_views, depth_range, disparity_scale, rngs)
        add_prior_cost = _create_prior_cost(reference, prior, depth_range, pyramid_pass)
        is_extended = pyramid_pass.downscale_factor > 1
        for iteration in range(first_iteration, first_iteration + pyramid_pass.iteration_count):
            hypotheses = generate_hypotheses(
                reference, planes, swept, prior, depth_range, disparity_scale, iteration, is_extended
            )
            planes = select_best_hypothesis(
                reference, source_views, hypotheses, disparity_scale, partial(add_prior_cost, hypotheses[0])
            )
    return planes, reference.create_estimate(planes[0], reference.confidence)


def _run_plane_sweep(
    reference: StereoView, source_views: Sequence[StereoView], depth_range: InverseDepthRange, planes: Planes
) -> Planes:
    """Sweep `depth_range` in steps of about 1 pixel of disparity, with windows slanted by the gradients of `planes`."""
    camera, extent = reference.camera, depth_range.near - depth_range.far
    disparity_range = extent * compute_disparity_scale(camera, source_views[0].camera)
    label_count = np.clip(disparity_range + 16, 32, MAX_LABEL_COUNT) // 16 * 16
    far, label_spacing, label_limit = to_operand([depth_range.far, extent / (label_count - 1), label_count], camera)
    all_labels = torch.arange(int(label_count.max()), device=planes.device)
    slanted_planes = torch.cat([torch.zeros_like(planes[:1]), planes[1:]])[..., None]
    offsets = (far + all_labels * label_spacing).view(*planes.shape[1:-2], -1)
    cost = compute_matching_cost(reference, source_views, slanted_planes, offsets)
    if label_count.min() < len(all_labels):  # the views of a batch differ in their label counts
        cost.masked_fill_((all_labels >= label_limit)[:, None], UNUSED_LABEL_COST)
    labels = select_depth_labels(cost, reference.jump_costs, planes / label_spacing)
    return reference.raise_to_ground(fit_planes(apply_median_filter(far + labels * label_spacing), camera.fx))


def _create_prior_cost(
    reference: StereoView, prior: PlanarPrior, depth_range: InverseDepthRange, pyramid_pass: PyramidPass
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of the hypotheses' inverse depths and their matching cost, which it may overwrite.

    It adds the truncated deviation from `prior`, and BACKGROUND_DEPTH_COST.
    """
    is_full_resolution, is_background = pyramid_pass.downscale_factor == 1, reference.background_mask
    foreground_weight = FULL_RESOLUTION_PRIOR_WEIGHT if is_full_resolution else PRIOR_WEIGHT
    weight = torch.where(is_background, BACKGROUND_PRIOR_WEIGHT, pyramid_pass.prior_weight_scale * foreground_weight)
    bounds = PRIOR_TRUNCATION_FRACTION * (depth_range.near - depth_range.far), 0.75 * depth_range.far
    truncation, background_limit = to_operand(bounds, reference.camera)
    # Without this limit, smoothness would merge foreground that only this view sees into the adjacent background.
    min_inverse_depth = is_background.amax((-2, -1), keepdim=True) * background_limit
    if reference.ground_planes is not None:
        min_inverse_depth = min_inverse_depth.maximum(BELOW_GROUND_RATIO * reference.ground_planes[0])
    min_inverse_depth = min_inverse_depth * ~is_background
    # At full resolution the matching cost of inconsistent pixels is noise. Scale it by `confidence` so that the SGM
    # penalties dominate.
    confidence = reference.confidence if is_full_resolution else None
    return partial(add_hypothesis_costs, [prior.planes[0], truncation, weight, min_inverse_depth, confidence])


def _create_depth_estimate(reference: StereoView, other_views: Sequence[StereoView], planes: Planes) -> DepthEstimate:
    """Smooth `planes`, and derive the confidence from geometric consistency and NCC with `other_views`."""
    is_consistent = compute_consistency_mask(reference, planes[0], other_views)
    ncc, texture = compute_ncc(reference, planes[0], other_views[:2]), reference.texture
    matched_texture = (texture * (is_consistent & (ncc > 0.6))).sum((-2, -1), keepdim=True)
    matched_fraction = matched_texture / (texture.sum((-2, -1), keepdim=True) + 1)
    confidence = is_consistent * (TEXTURELESS_CONFIDENCE + (1 - TEXTURELESS_CONFIDENCE) * ncc.clamp(max=1))
    return DepthEstimate(smooth_planes(planes, reference.camera.fx, 2), confidence, matched_fraction)
