"""Input features of the point map network. Depth differences are in pixels of disparity, so they have no scene unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.networks.blocks import softsign
from snapsplat.ops.image import (
    box_blur,
    is_inside_image,
    max_filter,
    min_filter,
    reproject_pixels,
    resize_image,
    sample_nearest,
)
from snapsplat.ops.planes import Planes, resample_planes, smooth_planes
from snapsplat.ops.posed_image import DepthView
from snapsplat.stereo.background_mask import compute_background_mask
from snapsplat.stereo.planar_prior import estimate_planar_prior
from snapsplat.stereo.stereo_view import StereoView, compute_disparity_scale
from snapsplat.stereo.view_graph import InverseDepthRange

MAX_GRID_SIZE = 128  # cells on the long side of the coarse grid on which the GRU iterates
SOURCE_VIEW_COUNT = 2
# How far a foreground's depth edge may lie outside, or inside, its true outline.
MAX_EDGE_DILATION_PX, MAX_EDGE_EROSION_PX = 3, 2
COARSE_CHANNEL_COUNT, FINE_CHANNEL_COUNT = 27, 20


@dataclass(frozen=True, eq=False)
class InitialPointMap:
    """The point map to translate: that of stereo, or that of a prior within `prior_mask`."""

    planes: Planes
    prior_mask: Bool[Tensor, "h w"] | None = None


@dataclass(frozen=True, eq=False)
class InputFeatures:
    """The network's inputs for one view, on the coarse grid (a x b) and at the working resolution (h x w)."""

    reference: StereoView  # on the coarse grid, like `source_views`
    source_views: Sequence[StereoView]
    coarse_planes: Float[Tensor, "3 3 a b"]  # of the initial map, of stereo, and of the planar prior
    coarse_features: Float[Tensor, "c a b"]
    image: Float[Tensor, "3 h w"]
    fine_planes: Float[Tensor, "2 3 h w"]  # of the initial map, and of stereo
    fine_features: Float[Tensor, "p h w"]
    disparity_scale: float  # working pixels of disparity per unit of inverse depth
    update_mask: Bool[Tensor, "h w"]  # the pixels that the network may translate


def create_grid_view(view: DepthView) -> StereoView:
    """Downsample `view` to the coarse grid. A cell's confidence is its fraction of consistent pixels."""
    grid_view = StereoView(view.posed_image.limit_size(min(MAX_GRID_SIZE, max(view.confidence.shape) // 3)))
    confidence = resize_image((view.confidence > 0)[None].float(), *grid_view.gray.shape)[0]
    inverse_depth = resample_planes(view.planes, confidence)[0]
    grid_view.set_depth_estimate(inverse_depth, torch.where(confidence > 0.9, 1, confidence))
    return grid_view


def compute_input_features(
    views: Sequence[DepthView],
    grid_views: Sequence[StereoView],
    index: int,
    depth_range: InverseDepthRange,
    initial_map: InitialPointMap,
) -> InputFeatures:
    """Compute the inputs that translate `initial_map`, the point map of view `index`."""
    view, reference = views[index], grid_views[index]
    source_indices = view.neighbors[:SOURCE_VIEW_COUNT]
    source_views = [grid_views[j] for j in source_indices]
    disparity_scale = compute_disparity_scale(view.camera, views[source_indices[0]].camera)
    prior_mask = torch.zeros_like(view.posed_image.mask) if initial_map.prior_mask is None else initial_map.prior_mask
    fine_features = _compute_fine_features(
        view, [views[j] for j in source_indices], initial_map, prior_mask, disparity_scale
    )

    grid_disparity_scale = compute_disparity_scale(reference.camera, source_views[0].camera)
    stereo_planes = resample_planes(view.planes, reference.gray)
    planar_prior = estimate_planar_prior(
        reference, stereo_planes, source_views, depth_range, grid_disparity_scale, [np.random.default_rng(0)]
    )
    planes = resample_planes(initial_map.planes, reference.gray)
    inverse_depth, planes[1:] = planes[0], smooth_planes(planes, reference.camera.fx, 2)[1:]
    filtered_depths = [min_filter(inverse_depth, 4), box_blur(inverse_depth, 1), box_blur(inverse_depth, 6)]
    disparity_offsets = softsign(
        (torch.stack([planar_prior.planes[0], *filtered_depths]) - inverse_depth) * grid_disparity_scale
    )
    log_depth = (inverse_depth / depth_range.near).log() / 2
    cell_properties = torch.stack([reference.confidence, reference.texture, reference.background_mask, log_depth])
    slope_magnitude = softsign(planes[1:].norm(dim=0, keepdim=True) * (4 * grid_disparity_scale))
    # The last three fine channels are high-pass color, which downsampling would cancel.
    downsampled = resize_image(torch.cat([view.confidence[None], fine_features[:17]]), *inverse_depth.shape)
    return InputFeatures(
        reference=reference,
        source_views=source_views,
        coarse_planes=torch.stack([planes, stereo_planes, planar_prior.planes]),
        coarse_features=torch.cat([downsampled, disparity_offsets, cell_properties, slope_magnitude]),
        image=view.posed_image.image,
        fine_planes=torch.stack([initial_map.planes, view.planes]),
        fine_features=fine_features,
        disparity_scale=disparity_scale,
        update_mask=view.posed_image.mask & (prior_mask | ~compute_background_mask(view.posed_image)),
    )


def warp_source_maps(
    inverse_depth: Tensor, camera: Camera, source_camera: Camera, source_maps: Tensor, disparity_scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample `source_maps`, whose first channel is inverse depth, where each point projects into `source_camera`.

    Return the other channels, whether the point is inside the source image, and the softsign of the disparity by
    which it lies in front of the source's surface.
    """
    u, v, projected_inverse_depth = reproject_pixels(inverse_depth, camera, source_camera)
    samples, is_inside = sample_nearest(source_maps, u, v), is_inside_image(u, v, source_camera)
    return samples[1:], is_inside, softsign((projected_inverse_depth - samples[0]) * disparity_scale) * is_inside


def _compute_fine_features(
    view: DepthView,
    source_views: Sequence[DepthView],
    initial_map: InitialPointMap,
    prior_mask: Tensor,
    disparity_scale: float,
) -> Float[Tensor, "p h w"]:
    """Return FINE_CHANNEL_COUNT per-pixel features: the consistency of several depths, and cues for depth edges."""
    inverse_depth, image = initial_map.planes[0], view.posed_image.image
    far, near = min_filter(inverse_depth, MAX_EDGE_DILATION_PX), max_filter(inverse_depth, MAX_EDGE_EROSION_PX)
    source_maps = [torch.cat([source.planes[:1], source.posed_image.image]) for source in source_views]

    def compute_consistency_features(hypothesis: Tensor) -> list[Tensor]:
        """Return the minimum color distance to the source views, and the mean disparity offset from their surfaces."""
        color_distance, mean_offset = torch.full_like(hypothesis, 0.3), torch.zeros_like(hypothesis)
        for source, maps in zip(source_views, source_maps, strict=True):
            color, is_inside, offset = warp_source_maps(hypothesis, view.camera, source.camera, maps, disparity_scale)
            color_distance = color_distance.minimum(color.sub_(image).abs_().sum(0) + ~is_inside)
            mean_offset.add_(offset, alpha=1 / len(source_views))
        return [color_distance.sqrt_().mul_(4).sub_(1), mean_offset]

    initial_consistency = stereo_consistency = compute_consistency_features(inverse_depth)
    if initial_map.prior_mask is not None:
        stereo_consistency = compute_consistency_features(view.inverse_depth)
    # Compare each pixel's color with the mean colors of the near side and the far side of an adjacent depth edge.
    side_weights = torch.stack([inverse_depth - far, max_filter(near, 1) - inverse_depth])
    side_weights = (side_weights / (side_weights.sum(0) + 1e-9)).square_().square_()[:, None] + 1e-4
    window_radius = MAX_EDGE_DILATION_PX + 1
    side_colors = box_blur(side_weights * image, window_radius) / box_blur(side_weights, window_radius)
    side_distances = (side_colors - image).abs_().sum(1).sqrt_().mul_(3)
    alternatives = torch.stack([box_blur(inverse_depth, 2), view.inverse_depth, far, near])
    disparity_offsets = softsign((alternatives - inverse_depth) * disparity_scale)
    high_pass = image - box_blur(image, 2)
    contrast = high_pass.abs().sum(0).sqrt_().mul_(4)
    return torch.stack(
        [
            prior_mask,
            *initial_consistency,
            disparity_offsets[0].abs(),
            *stereo_consistency,
            *compute_consistency_features(far),
            *compute_consistency_features(near),
            *disparity_offsets,
            side_distances[0] - side_distances[1],
            contrast,
            2 * view.confidence - 1,
            *softsign(15 * high_pass),
        ]
    )
