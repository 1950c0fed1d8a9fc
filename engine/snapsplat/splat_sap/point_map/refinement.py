"""Splat-SAP stage 1: point maps in the cameras' scale, from a depth prior or from stereo alone."""

from dataclasses import replace
from pathlib import Path

import torch

from snapsplat.capture.prior_paths import has_prior
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import NO_WEIGHTS, Settings
from snapsplat.core.views import Capture
from snapsplat.networks import weights
from snapsplat.ops.planes import Planes, smooth_planes
from snapsplat.splat_sap.point_map.alignment import AlignedPrior, DepthPrior, align_prior
from snapsplat.splat_sap.point_map.features import InitialPointMap, compute_input_features, create_grid_view
from snapsplat.splat_sap.point_map.network import PointMapNetwork
from snapsplat.splat_sap.point_map.sources import PriorSource, open_prior_source
from snapsplat.splat_sap.point_map.verification import accept_consistent_planes, verify_priors
from snapsplat.stereo.solve import Geometry
from snapsplat.stereo.stereo_view import StereoView

WEIGHTS_PART = "points"


def complete_geometry(
    geometry: Geometry, capture: Capture, settings: Settings, progress: Progress = NULL_PROGRESS
) -> Geometry:
    """Refine the stereo `geometry` with `settings.prior` and `settings.weights`.

    The pretrained GRU translates only the points of a prior: on stereo points it costs time and gains nothing on real
    images. Custom weights for WEIGHTS_PART translate both.
    """
    device, has_custom_weights = geometry.views[0].planes.device, settings.weights not in (None, NO_WEIGHTS)
    refine_stereo = has_custom_weights and weights.read_weights(Path(str(settings.weights)))[0]["part"] == WEIGHTS_PART
    uses_prior = has_prior(settings.prior, capture.views)
    prior_source = open_prior_source(settings.prior, capture, device) if uses_prior else None
    if prior_source is None and not refine_stereo:
        return geometry
    network = weights.load_network(WEIGHTS_PART, PointMapNetwork, settings.weights, device)
    return refine_point_maps(geometry, prior_source, network, refine_stereo, progress)


def refine_point_maps(
    geometry: Geometry,
    prior_source: PriorSource | None,
    network: PointMapNetwork | None,
    refine_stereo: bool = False,
    progress: Progress = NULL_PROGRESS,
) -> Geometry:
    """Align each view's prior, translate its points with `network`, and verify the result against the images.

    A view without a usable prior keeps its stereo planes, which `network` translates only if `refine_stereo` is true.
    """
    views, refined_planes, prior_indices = geometry.views, [], set()
    grid_views = [create_grid_view(view) for view in views] if network else []
    for index, view in enumerate(views):
        progress.step("Refining point maps", index, len(views))
        initial_map = InitialPointMap(view.planes)
        if prior_source and (prior := _select_prior(geometry, index, prior_source(view), progress)):
            scale_correction = predict_scale_correction(network, grid_views, index, prior) if network else None
            initial_map = prior.create_initial_map(scale_correction)
            prior_indices.add(index)
        if network and (refine_stereo or index in prior_indices):
            refined_planes.append(predict_translation(network, geometry, grid_views, index, initial_map))
        else:
            refined_planes.append(initial_map.planes)
    if prior_indices:
        return replace(geometry, views=verify_priors(geometry, refined_planes, prior_indices, progress))
    if network and refine_stereo:
        return replace(geometry, views=accept_consistent_planes(geometry, refined_planes))
    return geometry


def predict_scale_correction(
    network: PointMapNetwork, grid_views: list[StereoView], index: int, prior: AlignedPrior
) -> torch.Tensor:
    """Return three per-axis scale factors for the `prior` of view `index`, from that view and its best neighbor."""
    return network.predict_scale(grid_views[index], grid_views[prior.view.neighbors[0]], prior.compute_inverse_depth())


def predict_translation(
    network: PointMapNetwork, geometry: Geometry, grid_views: list[StereoView], index: int, initial_map: InitialPointMap
) -> Planes:
    """Return the planes of view `index` after `network` translates each point of `initial_map` along its ray."""
    features = compute_input_features(geometry.views, grid_views, index, geometry.depth_ranges[index], initial_map)
    planes = torch.where(features.update_mask, network(features)[-1].planes, initial_map.planes)
    return torch.cat([planes[:1], smooth_planes(planes, geometry.views[index].camera.fx, 2)[1:]])


def _select_prior(geometry: Geometry, index: int, priors: list[DepthPrior], progress: Progress) -> AlignedPrior | None:
    """Return the candidate orientation that correlates best with stereo. If none is usable, warn and return None."""
    view = geometry.views[index]
    candidates = [aligned for prior in priors if (aligned := align_prior(view, geometry.depth_ranges[index], prior))]
    if candidates and (best := max(candidates, key=lambda candidate: candidate.correlation)).is_useful:
        return best
    if candidates:
        reason = "its prior does not match the stereo depth"
    else:
        reason = "too few confident stereo pixels overlap its prior" if priors else "it has no prior"
    progress.note(f"{view.loaded_image.name} uses stereo depth only: {reason}")
    return None
