"""SubSplat's sub-pixel Gaussian reparameterizer (SPGR; key designs 2 and 3): the residuals of four children."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snapsplat.networks.blocks import zero_init
from snapsplat.networks.residuals import GEOMETRY_ROW_COUNT, LOG_SCALE_ROW, OPACITY_ROW, bound_residuals
from snapsplat.subsplat.attention import DESCRIPTOR_SIZE

PATCH_CHANNEL_COUNT = 16  # the 4 x 4 gray values of the children and their neighbors
POSITION_CHANNEL_COUNT = 4  # the parent's x and y within its anchor, and the children's height and size
HIDDEN_CHANNEL_COUNT = 48
CHILD_RESIDUAL_SCALE = 0.4  # relative to RESIDUAL_BOUNDS
MAX_COLOR_GAIN = 0.05
APPEARANCE_ROW_COUNT = 5  # per child: an opacity logit, a detail gain and an RGB gain
ANALYTIC_OPTICAL_DEPTH = 1.05  # of a child with zero residuals


class Reparameterizer(nn.Module):
    """A geometry head and an appearance head, for anchor features with `feature_channels` channels.

    With `conserve_coverage`, the children share their parent's optical depth times area. Without it they share its
    opacity, as in the paper.
    """

    def __init__(self, feature_channels: int, conserve_coverage: bool) -> None:
        super().__init__()
        self.conserve_coverage = conserve_coverage
        in_channels = DESCRIPTOR_SIZE + feature_channels + PATCH_CHANNEL_COUNT + POSITION_CHANNEL_COUNT
        self.geometry, self.appearance = (
            nn.Sequential(
                nn.Linear(in_channels, HIDDEN_CHANNEL_COUNT),
                nn.ReLU(),
                zero_init(nn.Linear(HIDDEN_CHANNEL_COUNT, 4 * row_count)),
            )
            for row_count in (GEOMETRY_ROW_COUNT, APPEARANCE_ROW_COUNT)
        )

    def forward(
        self,
        inherited: Float[Tensor, "a children"],
        descriptors: Float[Tensor, "2 parents d"],
        parent_features: Float[Tensor, "parents c"],
        colors: Float[Tensor, "3 children"],
    ) -> Float[Tensor, "a children"]:
        """Add each child's own residuals to those `inherited` from its anchor."""
        geometry, appearance = (
            head(torch.cat([descriptor, parent_features], 1)).view(-1, row_count).T
            for head, descriptor, row_count in zip(
                (self.geometry, self.appearance), descriptors, (GEOMETRY_ROW_COUNT, APPEARANCE_ROW_COUNT), strict=True
            )
        )
        geometry = CHILD_RESIDUAL_SCALE * bound_residuals(geometry)
        logits, log_areas = 2 * appearance[0].view(-1, 4).tanh(), 2 * geometry[LOG_SCALE_ROW].view(-1, 4)
        if self.conserve_coverage:
            log_optical_depth = inherited[OPACITY_ROW] + ((4 * logits.softmax(1)).log() - log_areas).flatten()
        else:
            # Key design 3: the children's opacities sum to the parent's, and smaller footprints get more of it.
            parent_opacity = -torch.expm1(-ANALYTIC_OPTICAL_DEPTH * inherited[OPACITY_ROW].exp())
            optical_depth = -torch.log1p(-0.99 * parent_opacity * (logits - log_areas).softmax(1).flatten())
            log_optical_depth = (optical_depth / ANALYTIC_OPTICAL_DEPTH).log()
        color = torch.cat([appearance[1:2].tanh(), colors * (MAX_COLOR_GAIN * appearance[2:].tanh())])
        return torch.cat(
            [inherited[:GEOMETRY_ROW_COUNT] + geometry, log_optical_depth[None], inherited[OPACITY_ROW + 1 :] + color]
        )
