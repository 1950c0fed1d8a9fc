"""Conversion of quadtree nodes to Gaussians: analytic parameters plus the learned residuals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.compactsplat.patches import extract_child_colors, gather_patches
from snapsplat.compactsplat.pyramid import (
    build_attribute_pyramid,
    locate_nodes,
    sample_attribute_pyramid,
    sample_node_planes,
)
from snapsplat.compactsplat.quadtree import (
    ANCHOR_DEPTH,
    BASE_HEIGHT,
    LevelNodes,
    Quadtree,
    compute_node_size,
    traverse_quadtree,
)
from snapsplat.core.cameras import Camera
from snapsplat.decode.network import AttributeField
from snapsplat.fusion.free_space import FreeSpace, unproject_pixels
from snapsplat.networks.residuals import (
    ANISOTROPY_ROWS,
    COLOR_ROWS,
    DEPTH_ROW,
    DETAIL_ROW,
    LOG_SCALE_ROW,
    OFFSET_ROWS,
    OPACITY_ROW,
    ROTATION_ROWS,
)
from snapsplat.ops.camera_batch import select_point_cameras
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import box_blur, gather_pixels
from snapsplat.ops.posed_image import DepthView
from snapsplat.ops.surfels import compute_surface_slopes, create_surface_gaussians

# The tuples are indexed by height, up to BASE_HEIGHT. Rasterizers sort by the depth of the centers, so opaque neighbors
# would overwrite each other. The fine levels are therefore translucent, over an opaque base level.
SIGMAS = (0.42, 0.5, 0.55)  # in node widths
OPACITIES = (0.65, 0.8, 0.97)
SLANT_OFFSET = (0.5, 0.5, 0.25)  # in node widths toward the near side, which nearer neighbors partly occlude
MIN_SLANT_SLOPE = 0.3  # the slant offset fades out below this slope, where the near side depends on the viewpoint
SHARPENING_GAIN = 0.6  # compensates for the blur from overlapping Gaussians
DEPTH_OFFSET = 6.0  # sorts larger nodes behind smaller ones; in finest node widths, times sqrt(2^height) - 1
FREE_SPACE_OFFSET_SCALE = 0.15  # multiplies a depth offset that would move its node into free space
MIN_SIGMA = 0.33  # in node widths: SubSplat's minimum footprint, which prevents gaps in close-up views
MAX_OPACITY = 0.99


class LevelConstants(NamedTuple):
    """The analytic parameters of a quadtree level, as floats, or as tensors with one entry per node."""

    node_size: Any  # in working pixels, like `sigma` and the offsets
    sigma: Any
    log_transmittance: Any  # log(1 - opacity / MAX_OPACITY)
    slant_offset: Any
    depth_offset: Any
    sharpening_gain: Any


@dataclass(frozen=True, eq=False)
class NodeGaussians:
    """The Gaussians of every sparsity from `min_sparsity` to 1, so that a change of sparsity is only a selection."""

    gaussians: Gaussians
    metadata: Float[Tensor, "4 n"]  # the `min_sparsity` and `max_sparsity` of LevelNodes, quadtree depth, confidence
    min_sparsity: float

    def select_at_sparsity(self, sparsity: float) -> tuple[Gaussians, Float[Tensor, "2 n"]]:
        """Return the Gaussians that are rendered at `sparsity`, and their quadtree depth and confidence."""
        indices = ((self.metadata[0] <= sparsity) & (self.metadata[1] > sparsity)).nonzero()[:, 0]
        return self.gaussians.select(indices), self.metadata[2:].index_select(1, indices)

    @staticmethod
    def concatenate(parts: Sequence["NodeGaussians"]) -> "NodeGaussians":
        """Concatenate `parts`, which must have the same `min_sparsity`."""
        if len(parts) == 1:
            return parts[0]
        metadata = torch.cat([part.metadata for part in parts], 1)
        return NodeGaussians(Gaussians.concatenate([part.gaussians for part in parts]), metadata, parts[0].min_sparsity)


def create_node_gaussians(
    view: DepthView, quadtree: Quadtree, field: AttributeField | None, min_sparsity: float, free_space: FreeSpace
) -> NodeGaussians:
    """Create a Gaussian for each node that `min_sparsity` reaches. Without `field`, all residuals are zero."""
    pyramid = [] if field is None else build_attribute_pyramid(field.attributes)
    levels = list(traverse_quadtree(quadtree, min_sparsity))
    samples = [_sample_level(view, quadtree, depth, nodes, field, pyramid) for depth, nodes in enumerate(levels)]
    positions, *sparsity_bounds = (torch.cat(tensors, -1) for tensors in zip(*levels, strict=True))
    depths, anchor_indices, *attributes = (torch.cat(tensors, -1) for tensors in zip(*samples, strict=True))
    del samples
    level_constants = [_get_level_constants(depth, len(levels)) for depth in range(len(levels))]
    constants = get_device_constant(list(zip(*level_constants, strict=True)), depths.device)
    base_count = sum(len(nodes.min_sparsity) for nodes in levels[:-BASE_HEIGHT])
    camera, base_camera = (select_point_cameras(view.camera, nodes) for nodes in (positions, positions[:, :base_count]))

    def is_seen_through(coords: Float[Tensor, "2 m"], inverse_depth: Float[Tensor, " m"]) -> Tensor:
        return free_space.count_votes(
            unproject_pixels(base_camera, coords[0], coords[1], inverse_depth)
        ).is_seen_through

    node_constants = LevelConstants(*gather_pixels(constants, depths))
    parameters = _compute_surfel_parameters(camera, node_constants, base_count, is_seen_through, *attributes)
    gaussians = create_surface_gaussians(camera, *parameters, ground_coefficients=view.ground_coefficients)
    confidence = gather_pixels(view.confidence[None], anchor_indices)[0]
    return NodeGaussians(gaussians, torch.stack([*sparsity_bounds, depths, confidence]), min_sparsity)


def _sample_level(
    view: DepthView,
    quadtree: Quadtree,
    depth: int,
    nodes: LevelNodes,
    field: AttributeField | None,
    pyramid: list[Tensor],
) -> list[Tensor]:
    """Return per node: depth, anchor index, center, plane, color, blurred color and, with `field`, residuals."""
    level_height, locations = quadtree.level_count - 1 - depth, locate_nodes(nodes, quadtree, depth, view.camera)
    depths, planes = torch.full_like(locations.level_indices, depth), sample_node_planes(quadtree, locations)
    if depth <= ANCHOR_DEPTH:
        level_colors, patches = quadtree.levels[depth].colors, None
        colors = [gather_pixels(maps, locations.level_indices) for maps in (level_colors, box_blur(level_colors, 1))]
    else:
        if quadtree.detail is not None and depth == len(quadtree.levels):
            patches = quadtree.detail.blend_patches(
                nodes.positions, locations.anchor_indices, locations.coords, planes[0]
            )
        else:
            patches = gather_patches(quadtree.levels[depth].colors, nodes.positions[:, ::4])
        colors = extract_child_colors(patches)
    samples = [depths, locations.anchor_indices, locations.coords, planes, *colors]
    if field is None:
        return samples
    residuals = field.compute_level_residuals(sample_attribute_pyramid(pyramid, locations), level_height)
    if patches is not None and field.child_predictor is not None:
        residuals = field.child_predictor.predict_residuals(
            residuals, patches, colors[0], nodes.positions, level_height, compute_node_size(depth)
        )
    return [*samples, residuals]


def _get_level_constants(depth: int, level_count: int) -> LevelConstants:
    """As in CompactSplat's pyramid sampling, a node's scale is its size times a relative scale."""
    node_size, level_height = compute_node_size(depth), level_count - 1 - depth
    clamped_height, finest_size = min(level_height, BASE_HEIGHT), node_size / 2**level_height
    is_base = clamped_height == BASE_HEIGHT
    return LevelConstants(
        node_size,
        SIGMAS[clamped_height] * node_size,
        math.log1p(-OPACITIES[clamped_height] / MAX_OPACITY),
        SLANT_OFFSET[clamped_height] * (node_size if is_base else finest_size),
        DEPTH_OFFSET * finest_size * (math.sqrt(2**level_height) - 1),
        0.0 if is_base else SHARPENING_GAIN,
    )


def _compute_surfel_parameters(
    camera: Camera,
    constants: LevelConstants,
    base_count: int,
    is_seen_through: Callable[[Tensor, Tensor], Tensor],
    coords: Float[Tensor, "2 n"],
    planes: Float[Tensor, "3 n"],
    colors: Float[Tensor, "3 n"],
    blurred_colors: Float[Tensor, "3 n"],
    residuals: Float[Tensor, "a n"] | None = None,
) -> tuple[Tensor, ...]:
    """Return the tensor arguments of `create_surface_gaussians`. The first `base_count` nodes are opaque."""
    offset, depth_offset = _compute_analytic_offsets(camera, constants, planes)
    # Behind a thin object, or at a grazing angle, the offset depth lies in space that other views see.
    offset_depths = planes[0, :base_count] * (depth_offset / -camera.fx)[:base_count].exp()
    is_free = is_seen_through(coords[:, :base_count], offset_depths)
    depth_offset[:base_count] *= torch.where(is_free, FREE_SPACE_OFFSET_SCALE, 1.0)
    return _apply_offsets(camera, constants, coords, planes, colors, blurred_colors, offset, depth_offset, residuals)


@fuse_elementwise(planes=1)
def _compute_analytic_offsets(camera: Camera, constants: LevelConstants, planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offsets within the image and along the ray, in working pixels."""
    slopes = compute_surface_slopes(camera, planes)
    squared_slope = slopes.square().sum(0)
    offset = slopes * ((squared_slope + MIN_SLANT_SLOPE**2).rsqrt() * constants.slant_offset)
    return offset, (0.5 + squared_slope.sqrt()) * constants.depth_offset


@fuse_elementwise(coords=1, planes=1, colors=1, blurred_colors=1, offset=1, residuals=1)
def _apply_offsets(
    camera: Camera,
    constants: LevelConstants,
    coords: Tensor,
    planes: Tensor,
    colors: Tensor,
    blurred_colors: Tensor,
    offset: Tensor,
    depth_offset: Tensor,
    residuals: Tensor | None,
) -> tuple[Tensor, ...]:
    high_pass = colors - blurred_colors
    colors = colors.addcmul(high_pass, constants.sharpening_gain)
    sigma, log_transmittance = constants.sigma, constants.log_transmittance
    anisotropy_and_rotation: tuple[Tensor, ...] = ()
    if residuals is not None:
        offset = offset.addcmul(residuals[OFFSET_ROWS], constants.node_size)
        depth_offset = depth_offset + residuals[DEPTH_ROW]
        sigma = (sigma * residuals[LOG_SCALE_ROW].exp()).maximum(MIN_SIGMA * constants.node_size)
        log_transmittance = log_transmittance * residuals[OPACITY_ROW].exp()
        colors = (colors + residuals[COLOR_ROWS]).addcmul(high_pass, residuals[DETAIL_ROW])
        anisotropy_and_rotation = residuals[ANISOTROPY_ROWS], residuals[ROTATION_ROWS]
    inverse_depth = (planes[0] + (planes[1:] * offset).sum(0)).maximum(0.8 * planes[0])
    inverse_depth = inverse_depth * (depth_offset / -camera.fx).exp()
    planes, opacities = torch.cat([inverse_depth[None], planes[1:]]), -MAX_OPACITY * torch.expm1(log_transmittance)
    return coords + offset, planes, sigma, opacities, colors, *anisotropy_and_rotation
