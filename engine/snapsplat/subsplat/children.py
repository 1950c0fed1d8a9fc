"""The inputs of the reparameterizer, gathered for the sub-pixel nodes of one quadtree level."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.image import compute_flat_indices
from snapsplat.subsplat.attention import DESCRIPTOR_GRID_LEVEL
from snapsplat.subsplat.reparameterizer import Reparameterizer


@dataclass(frozen=True, eq=False)
class ChildPredictor:
    """The reparameterizer with one view's per-pixel `features` and grid of `descriptors`."""

    reparameterizer: Reparameterizer
    features: Float[Tensor, "f *b h w"]  # this and `descriptors` are channels-last in memory
    descriptors: Float[Tensor, "2 d *b rows columns"]

    def predict_residuals(
        self,
        inherited: Float[Tensor, "a children"],
        color_patches: Float[Tensor, "3 4 4 parents"],
        colors: Float[Tensor, "3 children"],
        positions: Int[Tensor, "axes children"],
        level_height: int,
        node_size: float,
    ) -> Float[Tensor, "a children"]:
        """Return the residuals of the children that have `colors`, at `positions` of their level.

        Every four consecutive children have one parent. `inherited` has the residuals of their anchors, which are the
        working pixels that contain them. `color_patches` has the children with their neighbors.
        `node_size` is a child's width in working pixels.
        """
        views, pixels = list(positions[:-2, ::4]), positions[-2:, ::4]
        gray = color_patches.mean(0).flatten(0, 1)
        patches = (6 * (gray - gray.mean(0))).tanh().T
        anchor_coords = pixels * node_size
        anchors = anchor_coords.long()
        anchor_indices = compute_flat_indices([*views, *anchors], self.features.shape)
        anchor_features = self.features.flatten(1).T.index_select(0, anchor_indices)
        level_channels = get_device_constant([level_height, 4.0 * node_size - 2], colors.device)
        level_channels = level_channels.expand(len(patches), -1)
        parent_features = torch.cat([anchor_features, patches, anchor_coords.frac().flip(0).T, level_channels], 1)
        cell_indices = compute_flat_indices([*views, *anchors >> DESCRIPTOR_GRID_LEVEL], self.descriptors.shape)
        descriptors = self.descriptors.flatten(2).mT.index_select(1, cell_indices)
        return self.reparameterizer(inherited, descriptors, parent_features, colors)
