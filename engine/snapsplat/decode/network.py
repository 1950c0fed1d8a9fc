"""The network that predicts residuals on the analytic splats: CompactSplat's attribute field with SubSplat's heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snapsplat.compactsplat.features import INPUT_CHANNEL_COUNT, compute_unet_inputs
from snapsplat.compactsplat.unet import FEATURE_CHANNEL_COUNT, KEY_CHANNEL_COUNT, UNet
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.fusion.visibility import COLOR_DIFFERENCE_CHANNELS, ViewVisibility
from snapsplat.networks.blocks import zero_init
from snapsplat.networks.residuals import COLOR_ROWS, DEPTH_ROW, RESIDUAL_ROW_COUNT, bound_residuals
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.image import box_blur
from snapsplat.ops.posed_image import DepthView
from snapsplat.subsplat.attention import DescriptorNetwork
from snapsplat.subsplat.children import ChildPredictor
from snapsplat.subsplat.reparameterizer import Reparameterizer

LEVEL_AFFINE_COUNT = 5  # quadtree heights with their own affine transform; greater heights share the last
OUTPUT_SCALE = 0.3  # lowers the effective learning rate of the attribute head relative to the hidden layers
COLOR_BASIS_SIZE = 3


@dataclass(frozen=True, eq=False)
class AttributeField:
    """One view's per-pixel attributes, from which the residuals of any quadtree node are computed."""

    attributes: Float[Tensor, "2a *b h w"]  # one set for the finest level, and one for coarser levels
    level_affine: Float[Tensor, "heights 3 a 1"]  # per height: the weights of both sets, and a bias
    child_predictor: ChildPredictor | None  # None for a network without SubSplat's heads

    def compute_level_residuals(self, pooled: Float[Tensor, "2a n"], level_height: int) -> Float[Tensor, "a n"]:
        """Return the bounded residuals of nodes at `level_height`, from their `pooled` attributes."""
        fine_weight, coarse_weight, bias = self.level_affine[min(level_height, LEVEL_AFFINE_COUNT - 1)]
        fine_rows, coarse_rows = pooled[:RESIDUAL_ROW_COUNT], pooled[RESIDUAL_ROW_COUNT:]
        residuals = torch.addcmul(torch.addcmul(bias, fine_rows, fine_weight), coarse_rows, coarse_weight)
        # All levels share one depth residual. Otherwise training moves the base level in front of the finer ones,
        # which lowers the loss on small synthetic scenes but harms real images.
        residuals[DEPTH_ROW] = pooled[DEPTH_ROW]
        return bound_residuals(residuals)


class SplatNetwork(nn.Module):
    """The options are for ablations and are stored with the weights. `heads` enables SubSplat's modules."""

    def __init__(self, heads: bool = True, attention: bool = True, conserve_coverage: bool = True) -> None:
        super().__init__()
        self.unet = UNet(INPUT_CHANNEL_COUNT)
        self.attribute_head = zero_init(
            nn.Conv2d(FEATURE_CHANNEL_COUNT, 2 * (RESIDUAL_ROW_COUNT + COLOR_BASIS_SIZE), 1)
        )
        level_affine = torch.zeros(LEVEL_AFFINE_COUNT, 3, RESIDUAL_ROW_COUNT, 1)
        level_affine[0, 0] = level_affine[1, :2] = level_affine[2:, 1] = 1
        self.level_affine = nn.Parameter(level_affine)
        self.descriptors = DescriptorNetwork(KEY_CHANNEL_COUNT, attention) if heads else None
        self.reparameterizer = Reparameterizer(FEATURE_CHANNEL_COUNT, conserve_coverage) if heads else None

    def forward(
        self, views: Sequence[DepthView], visibilities: Sequence[ViewVisibility], progress: Progress = NULL_PROGRESS
    ) -> list[AttributeField]:
        """Return the attribute field of each of `views`."""
        attended_view_count = self.descriptors.attended_view_count if self.descriptors else 0

        def get_encoder_arguments(i: int) -> tuple[Any, ...]:
            return views[i], visibilities[i], [views[views[i].neighbors[0]]]

        def get_field_arguments(i: int) -> tuple[Any, ...]:
            neighbors = [[views[j], encoded_views[j][2]] for j in views[i].neighbors[:attended_view_count]]
            return views[i], *encoded_views[i], neighbors

        def report_progress(done_count: int) -> None:
            progress.step("Predicting attributes", done_count, len(views))

        device = views[0].planes.device
        encoded_views = map_view_batches(self._encode_view, get_encoder_arguments, len(views), device, report_progress)
        return map_view_batches(self._create_field, get_field_arguments, len(views), device)

    def _encode_view(
        self, view: DepthView, visibility: ViewVisibility, neighbor_views: Sequence[DepthView]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attributes, the features and the keys of `view`, with the channels first."""
        inputs = compute_unet_inputs(view, visibility, neighbor_views)
        images = inputs.transpose(0, 1) if inputs.ndim == 4 else inputs[None]
        features, keys = self.unet(images.contiguous(memory_format=torch.channels_last))
        outputs, features, keys = (
            maps.transpose(0, 1) if inputs.ndim == 4 else maps[0]
            for maps in (self.attribute_head(features), features, keys)
        )
        return self._predict_attributes(view, visibility, outputs), features, keys

    def _create_field(
        self, view: DepthView, attributes: Tensor, features: Tensor, keys: Tensor, neighbors: Sequence[Any]
    ) -> AttributeField:
        if self.descriptors is None or self.reparameterizer is None:
            return AttributeField(attributes, self.level_affine, None)
        child_predictor = ChildPredictor(self.reparameterizer, features, self.descriptors(view, keys, neighbors))
        return AttributeField(attributes, self.level_affine, child_predictor)

    def _predict_attributes(
        self, view: DepthView, visibility: ViewVisibility, outputs: Tensor
    ) -> Float[Tensor, "2a *b h w"]:
        """Convert the attribute head's `outputs`. The color residual mostly combines image-derived basis vectors.

        Their coefficients generalize from synthetic scenes to real images better than direct RGB outputs.
        """
        image = view.posed_image.image
        outputs = outputs.contiguous().unflatten(0, (2, -1)) * OUTPUT_SCALE
        blurred = box_blur(image, 2)
        cross_view_difference = visibility.features[COLOR_DIFFERENCE_CHANNELS] / 4
        color_basis = blurred - image, box_blur(box_blur(blurred, 5), 5) - image, cross_view_difference
        color = 0.02 * outputs[:, COLOR_ROWS]
        for k, basis_vector in enumerate(color_basis):
            color = torch.addcmul(color, outputs[:, RESIDUAL_ROW_COUNT + k, None], basis_vector, value=3)
        return torch.cat([outputs[:, : COLOR_ROWS.start], color], 1).flatten(0, 1)
