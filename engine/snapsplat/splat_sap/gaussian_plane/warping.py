"""Project the source views' depth into the target camera, and warp their images there. Nothing here is learned."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.threads import map_views
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import (
    downsample_2x,
    is_inside_image,
    max_filter,
    min_filter,
    push_pull_fill,
    reproject_pixels,
    resize_image,
    sample_image,
)
from snapsplat.splat_sap.gaussian_plane.sources import SourceView
from snapsplat.stereo.stereo_view import compute_disparity_scale

SOFT_Z_SCALE = 0.1  # a point that is nearer by this fraction of its depth has e times the blend weight
OCCLUSION_SCALE = 0.02  # a point this fraction of its depth behind a source's surface has a visibility of 1/e
HOLE_FILL_RADIUS_PX = 3  # a hole takes the farthest depth within this radius
# How far a foreground's depth edge may lie inside, or outside, its true outline.
MAX_EDGE_EROSION_PX, MAX_EDGE_DILATION_PX = 1, 3
MAX_FLOATER_RADIUS = 3  # in pixels at a quarter of the plane's resolution
ALTERNATIVE_DEPTH_COUNT = 3
EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class DepthLayers:
    """The depth maps of n source views, projected into `camera`: the target camera at the plane's resolution."""

    camera: Camera
    sources: Sequence[SourceView]
    view_weights: Float[Tensor, "n 1 1"]
    inverse_depths: Float[Tensor, "n h w"]  # `merged_inverse_depth` where the source has no point
    has_point: Bool[Tensor, "n h w"]
    merged_inverse_depth: Float[Tensor, "h w"]
    disparity_scale: float  # pixels of disparity between the sources, per unit of inverse depth

    def compute_alternative_depths(self) -> Float[Tensor, "k n h w"]:
        """Return the inverse depths that most often correct a stereo error.

        They are the adjacent foreground, the adjacent background, and the background behind a floater.
        """
        nearest, farthest = self.inverse_depths.amax(0), self.inverse_depths.amin(0)
        coarse_background = min_filter(downsample_2x(farthest, torch.minimum, 2), MAX_FLOATER_RADIUS)
        background = resize_image(coarse_background[None], *nearest.shape)[0]
        alternatives = torch.stack(
            [max_filter(nearest, MAX_EDGE_EROSION_PX), min_filter(farthest, MAX_EDGE_DILATION_PX), background]
        )
        return alternatives[:, None].expand(-1, *self.inverse_depths.shape)


@dataclass(frozen=True, eq=False)
class WarpedSources:
    """Samples of n source views at k depth hypotheses per target pixel."""

    inverse_depths: Float[Tensor, "k n h w"]
    colors: Float[Tensor, "k n 3 h w"]
    is_inside: Float[Tensor, "k n h w"]  # 1 inside the source's image and mask
    surface_offset: Float[Tensor, "k n h w"]  # distance in front of the source's surface, as a fraction of the depth
    occluder_offset: Float[Tensor, "k n h w"]  # the same for the nearest surface within a few source pixels
    visibility: Float[Tensor, "k n h w"]
    confidence: Float[Tensor, "k n h w"]

    @staticmethod
    def concatenate(*parts: "WarpedSources") -> "WarpedSources":
        """Join `parts` along the hypothesis axis."""
        return WarpedSources(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def create_depth_layers(sources: Sequence[SourceView], view_weights: Sequence[float], camera: Camera) -> DepthLayers:
    """Project each source's points into `camera`, merge them with a soft z-buffer, and fill the holes."""
    inverse_depths = torch.stack([source.project_depth(camera) for source in sources])
    weight_column, has_point = copy_to_device(view_weights, inverse_depths.device)[:, None, None], inverse_depths > 0
    relative_depths = (inverse_depths / inverse_depths.amax(0).clamp(min=EPSILON) - 1).clamp(min=-0.2)
    weights = weight_column * has_point * (relative_depths / SOFT_Z_SCALE).exp()
    is_covered = has_point.any(0)
    merged = (weights * inverse_depths).sum(0) / weights.sum(0).clamp(min=1e-20)
    # A disoccluded pixel shows background, so fill it from the farthest adjacent depth.
    farthest = min_filter(torch.where(is_covered, merged, torch.inf), HOLE_FILL_RADIUS_PX)
    background = push_pull_fill(farthest.pow(-2)[None], farthest.isfinite())[0].clamp(min=EPSILON**2).rsqrt()
    merged = torch.where(is_covered, merged, background)
    disparity_scale = 2 * sum(
        weight * compute_disparity_scale(camera, source.camera)
        for source, weight in zip(sources, view_weights, strict=True)
    )
    filled_depths = torch.where(has_point, inverse_depths, merged)
    return DepthLayers(camera, sources, weight_column, filled_depths, has_point, merged, max(disparity_scale, 1e-2))


def warp_sources(layers: DepthLayers, inverse_depths: Float[Tensor, "k n h w"]) -> WarpedSources:
    """Sample each source where the target's pixels at `inverse_depths` project. Only the colors have gradients."""
    is_hole = ~layers.has_point.any(0)

    def warp_source(index: int) -> tuple[Tensor, ...]:
        source = layers.sources[index]
        u, v, projected_inverse_depth = reproject_pixels(inverse_depths[:, index], layers.camera, source.camera)
        colors = sample_image(source.stacked_maps[:3], u, v).transpose(0, 1)
        surface, occluder, confidence, mask = sample_image(source.stacked_maps[3:], u.detach(), v.detach())
        surface_offset = projected_inverse_depth.detach() / surface - 1
        occluder_offset = projected_inverse_depth.detach() / occluder - 1
        # Where no source has a point, a masked pixel is a valid sample: it shows that the space is empty.
        is_inside = is_inside_image(u, v, source.camera) * mask.maximum(is_hole)
        visibility = (surface_offset.clamp(-0.2, 0) / OCCLUSION_SCALE).exp().maximum(1 - mask)
        return colors, is_inside, surface_offset, occluder_offset, visibility, confidence

    per_source = map_views(warp_source, len(layers.sources), inverse_depths.device)
    return WarpedSources(inverse_depths.detach(), *(torch.stack(maps, 1) for maps in zip(*per_source, strict=True)))
