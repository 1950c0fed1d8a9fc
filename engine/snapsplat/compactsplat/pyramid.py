"""CompactSplat's hierarchical pyramid sampling (HPS; key design 2): each node reads maps pooled to its own size."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from snapsplat.compactsplat.quadtree import ANCHOR_DEPTH, LevelNodes, Quadtree, compute_node_size
from snapsplat.core.cameras import Camera
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import compute_flat_indices, downsample_2x, gather_pixels


class NodeLocations(NamedTuple):
    """The positions of the nodes of one quadtree level."""

    depth: int  # of the level
    coords: Float[Tensor, "2 n"]  # of each node's center, in working pixels
    level_indices: Int[Tensor, " n"]  # flat indices into the level's maps, or below ANCHOR_DEPTH into that level's
    anchor_indices: Int[Tensor, " n"]  # flat indices of the working pixels that contain `coords`


def locate_nodes(nodes: LevelNodes, quadtree: Quadtree, depth: int, camera: Camera) -> NodeLocations:
    """Return the locations of `nodes`, which are at `depth`. `camera` has the working resolution."""
    coords, anchor_indices = _locate_anchors(nodes.positions, compute_node_size(depth), camera.height, camera.width)
    if depth >= ANCHOR_DEPTH:
        return NodeLocations(depth, coords, anchor_indices, anchor_indices)
    level_indices = compute_flat_indices(list(nodes.positions), quadtree.levels[depth].split_score.shape)
    return NodeLocations(depth, coords, level_indices, anchor_indices)


@fuse_elementwise(positions=1)
def _locate_anchors(positions: Tensor, node_size: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    coords = (torch.stack([positions[-1], positions[-2]]).float() + 0.5) * node_size
    anchors = [*positions[:-2], coords[1].clamp(max=height - 1).long(), coords[0].clamp(max=width - 1).long()]
    return coords, compute_flat_indices(anchors, (height, width))


def build_attribute_pyramid(attributes: Float[Tensor, "c *b h w"]) -> list[Tensor]:
    """Average-pool per-pixel `attributes` to each quadtree level, indexed by depth from 0 to ANCHOR_DEPTH."""
    pyramid = [attributes]
    for _ in range(ANCHOR_DEPTH):
        pyramid.insert(0, downsample_2x(pyramid[0]))
    return pyramid


def sample_attribute_pyramid(pyramid: list[Tensor], locations: NodeLocations) -> Float[Tensor, "c n"]:
    """Return the pooled attributes of each node. A sub-pixel node gets those of its anchor."""
    return gather_pixels(pyramid[min(locations.depth, ANCHOR_DEPTH)], locations.level_indices)


def sample_node_planes(quadtree: Quadtree, locations: NodeLocations) -> Float[Tensor, "3 n"]:
    """Return the plane of each node. A sub-pixel node extrapolates the plane of its anchor to its own center."""
    level_planes = quadtree.levels[min(locations.depth, ANCHOR_DEPTH)].planes
    assert level_planes is not None
    planes = gather_pixels(level_planes, locations.level_indices)
    return _extrapolate_planes(planes, locations.coords) if locations.depth > ANCHOR_DEPTH else planes


@fuse_elementwise(planes=1, coords=1)
def _extrapolate_planes(planes: Tensor, coords: Tensor) -> Tensor:
    planes[0] = (planes[0] + (planes[1:] * (coords.frac() - 0.5)).sum(0)).maximum(0.9 * planes[0])
    return planes
