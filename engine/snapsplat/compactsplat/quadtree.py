"""CompactSplat's texture-aware partitioning (TAP; key design 1), extended below the working pixel.

A level's depth counts from the roots, and its height from the finest level.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.compactsplat.detail import DetailLevel, compute_detail_weight
from snapsplat.fusion.visibility import ViewVisibility
from snapsplat.ops.camera_batch import PerView, to_operand
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import downsample_2x, split_2x2_blocks
from snapsplat.ops.posed_image import DepthView

ANCHOR_DEPTH = 4  # the depth at which a node is one working pixel (an anchor); a root has 16 x 16 of them
BASE_HEIGHT = 2  # the height of the base level, whose planar nodes stay as an opaque layer behind their children
PLANE_RESIDUAL_WEIGHT = 0.025  # the color range that scores as much as a plane residual of one node width
MAX_PLANAR_RESIDUAL = 2.5  # in node widths; a node with a larger residual spans a depth edge
FORCED_SPLIT_SCORE = 9.0  # for a node that contains invalid pixels
NO_SPLIT_SCORE = -1.0  # below every sparsity
CHILD_OFFSETS = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])  # the row and the column of each child


@dataclass(frozen=True, eq=False)
class QuadtreeLevel:
    """Dense maps with one entry per node of a level."""

    colors: Float[Tensor, "3 *b h w"]
    split_score: Float[Tensor, "*b h w"]  # a node splits if this exceeds the sparsity; at least that of its children
    # None below ANCHOR_DEPTH, where a node inherits these from its anchor.
    planes: Float[Tensor, "3 *b h w"] | None = None
    keep_mask: Bool[Tensor, "*b h w"] | None = None
    is_planar: Bool[Tensor, "*b h w"] | None = None


@dataclass(frozen=True, eq=False)
class Quadtree:
    levels: list[QuadtreeLevel]  # indexed by depth
    detail: DetailLevel | None = None  # one more level, without dense maps

    @property
    def level_count(self) -> int:
        return len(self.levels) + (self.detail is not None)


class LevelNodes(NamedTuple):
    """Nodes of one level. Each is rendered while `min_sparsity <= sparsity < max_sparsity`."""

    positions: Int[Tensor, "axes n"]  # the row and the column, after the view in a batch
    min_sparsity: Float[Tensor, " n"]
    max_sparsity: Float[Tensor, " n"]


def build_quadtree_levels(
    view: DepthView, visibility: ViewVisibility, image: Float[Tensor, "3 *b h w"], input_width: PerView
) -> list[QuadtreeLevel]:
    """Score every node by its color range and plane residual. `image` has 1 or 2 times the working resolution.

    `input_width` is the width of the image that it was resized from.
    """
    max_depth = ANCHOR_DEPTH + (image.shape[-1] // view.camera.width).bit_length() - 1
    max_colors, min_colors, score, levels = image, image, torch.full_like(image[0], NO_SPLIT_SCORE), []
    planes, keep_mask, valid_mask = view.planes, visibility.keep_mask, visibility.valid_mask
    plane_residual = torch.zeros_like(view.confidence)
    for depth in range(max_depth, -1, -1):
        if depth < max_depth:
            detail_weight = to_operand(compute_detail_weight(input_width, image.shape[-1]), view.camera)
            image, max_colors, min_colors, score = _merge_colors(image, max_colors, min_colors, score, detail_weight)
        if depth > ANCHOR_DEPTH:
            levels.append(QuadtreeLevel(image, score))
        elif depth == ANCHOR_DEPTH:
            levels.append(QuadtreeLevel(image, _compress_score(score), planes, keep_mask, valid_mask))
        else:
            planes, plane_residual, keep_mask, valid_mask, is_planar, score, split_score = _merge_surfaces(
                planes, plane_residual, keep_mask, valid_mask, score, view.camera.fx, compute_node_size(depth)
            )
            levels.append(QuadtreeLevel(image, split_score, planes, keep_mask, is_planar))
    return levels[::-1]


@fuse_elementwise(colors=1, max_colors=1, min_colors=1)
def _merge_colors(
    colors: Tensor, max_colors: Tensor, min_colors: Tensor, score: Tensor, detail_weight: Tensor | float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the first four arguments for the next coarser level."""
    max_colors, min_colors = downsample_2x(max_colors, torch.maximum), downsample_2x(min_colors, torch.minimum)
    score = torch.maximum((max_colors - min_colors).amax(0) * detail_weight, downsample_2x(score, torch.maximum))
    return downsample_2x(colors), max_colors, min_colors, score


@fuse_elementwise(planes=1)
def _merge_surfaces(
    planes: Tensor,
    plane_residual: Tensor,
    keep_mask: Tensor,
    valid_mask: Tensor,
    color_score: Tensor,
    focal_length: Tensor | float,
    node_size: float,
) -> tuple[Tensor, ...]:
    """Return the first four arguments for the next coarser level, its planar nodes, its score, and that compressed.

    `color_score` and `node_size` are those of the coarser level.
    """
    child_depths, planes = split_2x2_blocks(planes[0]), downsample_2x(planes)
    step_x, step_y = planes[1:] * (node_size / 4)
    predictions = [planes[0] + dx + dy for dy in (-step_y, step_y) for dx in (-step_x, step_x)]
    child_residuals = torch.stack(child_depths) - torch.stack(predictions)
    plane_residual = downsample_2x(plane_residual, torch.maximum) + child_residuals.abs().amax(0)
    keep_mask, valid_mask = downsample_2x(keep_mask, torch.maximum), downsample_2x(valid_mask, torch.minimum)
    relative_plane_residual = plane_residual / planes[0] * (focal_length / node_size)
    valid_score = color_score.maximum(PLANE_RESIDUAL_WEIGHT * relative_plane_residual)
    score = torch.where(valid_mask, valid_score, color_score.clamp(min=FORCED_SPLIT_SCORE))
    is_planar = valid_mask & (relative_plane_residual < MAX_PLANAR_RESIDUAL)
    return planes, plane_residual, keep_mask, valid_mask, is_planar, score, _compress_score(score)


def compute_node_size(depth: int) -> float:
    """Return the width of a node at `depth`, in working pixels."""
    return 2.0 ** (ANCHOR_DEPTH - depth)


@fuse_elementwise()
def _compress_score(score: Tensor) -> Tensor:
    """Map scores above 0.5 monotonically to below 1, so that no root splits at a sparsity of 1."""
    return torch.where(score > 0.5, 1 - 0.25 / score, score)


def traverse_quadtree(quadtree: Quadtree, min_sparsity: float) -> Iterator[LevelNodes]:
    """Yield, roots first, each level's nodes whose parents split at `min_sparsity`.

    Below ANCHOR_DEPTH, every four consecutive nodes are the children of one parent, in row-major order.
    """
    levels, detail, level_count = quadtree.levels, quadtree.detail, quadtree.level_count
    assert levels[0].keep_mask is not None
    positions = levels[0].keep_mask.nonzero().T
    parent_scores, view_axes = torch.full_like(positions[0], 2, dtype=torch.float32), len(positions) - 2
    child_offsets = get_device_constant(np.pad(CHILD_OFFSETS, ((view_axes, 0), (0, 0)))[:, None], positions.device)
    child_scales = 1 + child_offsets[..., 3:]
    for depth, level in enumerate(levels):
        if depth and level.keep_mask is not None:
            # The padding drops children beyond a side of odd length.
            kept_indices = pad(level.keep_mask, (0, 1, 0, 1))[tuple(positions)].nonzero()[:, 0]
            positions, parent_scores = positions.index_select(1, kept_indices), parent_scores[kept_indices]
        if detail is not None and level is levels[-1]:
            scores = node_min_sparsity = _compress_score(detail.compute_parent_scores(positions)).minimum(parent_scores)
        else:
            scores = node_min_sparsity = level.split_score[tuple(positions)]
        if level.is_planar is not None and depth == level_count - 1 - BASE_HEIGHT:
            node_min_sparsity = scores.masked_fill(level.is_planar[tuple(positions)], NO_SPLIT_SCORE)
        yield LevelNodes(positions, node_min_sparsity, parent_scores)
        if depth + 1 < level_count:
            split_indices = (scores > min_sparsity).nonzero()[:, 0]
            positions = child_offsets.addcmul(positions[:, split_indices, None], child_scales).flatten(1)
            parent_scores = scores[split_indices].repeat_interleave(4)
    if detail is not None:
        yield LevelNodes(positions, torch.full_like(parent_scores, NO_SPLIT_SCORE), parent_scores)


def count_nodes(quadtree: Quadtree, sparsity: float) -> int:
    """Return the number of nodes that are rendered at `sparsity`."""
    return sum(int((nodes.min_sparsity <= sparsity).sum()) for nodes in traverse_quadtree(quadtree, sparsity))
