import numpy as np
import pytest
import torch

from snapsplat.networks.residuals import LOG_SCALE_ROW, OPACITY_ROW, RESIDUAL_ROW_COUNT
from snapsplat.subsplat.attention import DESCRIPTOR_SIZE
from snapsplat.subsplat.reparameterizer import (
    ANALYTIC_OPTICAL_DEPTH,
    PATCH_CHANNEL_COUNT,
    POSITION_CHANNEL_COUNT,
    Reparameterizer,
)

FEATURE_CHANNEL_COUNT, PARENT_COUNT = 16, 5


@pytest.mark.parametrize("conserve_coverage", [True, False])
def test_children_conserve_the_coverage_or_the_opacity_of_their_parent(conserve_coverage):
    torch.manual_seed(0)
    reparameterizer = Reparameterizer(FEATURE_CHANNEL_COUNT, conserve_coverage).requires_grad_(False)
    for parameter in reparameterizer.parameters():
        parameter.normal_(0, 0.2)
    descriptors = torch.randn(2, PARENT_COUNT, DESCRIPTOR_SIZE)
    parent_features = torch.randn(PARENT_COUNT, FEATURE_CHANNEL_COUNT + PATCH_CHANNEL_COUNT + POSITION_CHANNEL_COUNT)
    inherited, colors = torch.zeros(RESIDUAL_ROW_COUNT, 4 * PARENT_COUNT), torch.rand(3, 4 * PARENT_COUNT)
    residuals = reparameterizer(inherited, descriptors, parent_features, colors).view(-1, PARENT_COUNT, 4)
    optical_depth_ratios, area_ratios = residuals[OPACITY_ROW].exp(), (2 * residuals[LOG_SCALE_ROW]).exp()
    assert optical_depth_ratios.std(1).min() > 0.01
    if conserve_coverage:
        np.testing.assert_allclose((optical_depth_ratios * area_ratios).sum(1), 4, rtol=1e-5)
    else:
        opacities = 1 - (-ANALYTIC_OPTICAL_DEPTH * optical_depth_ratios).exp()
        np.testing.assert_allclose(opacities.sum(1), 0.65, atol=0.01)
