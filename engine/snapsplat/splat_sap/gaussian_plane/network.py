"""Predict the Gaussian plane's depth, blend weights, color residual, rotation, scale and opacity from n sources."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snapsplat.networks.blocks import PointwiseLinear, ResidualUNet, zero_init
from snapsplat.ops.image import box_blur, downsample_2x, get_shifted_maps, resize_image
from snapsplat.splat_sap.gaussian_plane.cost_volume import STATISTIC_COUNT, CostVolume
from snapsplat.splat_sap.gaussian_plane.features import (
    HYPOTHESIS_COUNT,
    SHARED_CHANNEL_COUNT,
    SOURCE_CHANNEL_COUNT,
    compute_input_features,
)
from snapsplat.splat_sap.gaussian_plane.warping import DepthLayers, WarpedSources, warp_sources

UNET_CHANNEL_COUNTS = (32, 32, 48, 64, 64)
SOURCE_FEATURE_DIM = 32
SAME_SURFACE_DISPARITY_PX = 4.0  # a source's point within about this of the merged depth takes the refined depth
INITIAL_SCALE_PX, INITIAL_OPACITY = 0.35, 0.97  # of the untrained network; the scale is in output pixels
ALTERNATIVE_LOGIT_PENALTY = 4.5  # makes the untrained network prefer each source's own depth
COLOR_RESIDUAL_SCALE = 0.02  # color change per unit of the head's output
BACKGROUND_BLUR_RADII_PX = (1, 3, 9, 18)  # the background behind translucent Gaussians mixes these blurred images
# Color residual, rotation, scales, opacity, sharpening, 3 x 3 filter taps, and background logits.
ATTRIBUTE_CHANNEL_COUNTS = (3, 1, 2, 1, 1, 8, 1 + len(BACKGROUND_BLUR_RADII_PX))


@dataclass(frozen=True, eq=False)
class GaussianPlane:
    """One Gaussian per target ray.

    Its color is `color_residual` plus the full-resolution source images, warped at `inverse_depths` and weighted by
    `detail_weights`.
    """

    inverse_depths: Float[Tensor, "n h w"]  # per source
    detail_weights: Float[Tensor, "n h w"]
    color_residual: Float[Tensor, "3 h w"]
    rotation: Float[Tensor, "h w"]  # radians about the ray
    scales: Float[Tensor, "2 h w"]
    opacity: Float[Tensor, "h w"]
    background: Float[Tensor, "3 h w"]
    coarse_image: Float[Tensor, "3 h w"]  # the rendering at the plane's resolution


class GaussianPlaneNetwork(nn.Module):
    """Predicts residuals on the analytic blend of the sources, which the untrained network reproduces."""

    def __init__(self) -> None:
        super().__init__()
        # The order of these assignments fixes the parameter indices in a checkpoint's optimizer state.
        feature_dim = UNET_CHANNEL_COUNTS[0]
        self.cost_volume = CostVolume()
        self.source_encoder = PointwiseLinear(SOURCE_CHANNEL_COUNT, SOURCE_FEATURE_DIM)
        self.shared_encoder = PointwiseLinear(SHARED_CHANNEL_COUNT + STATISTIC_COUNT, feature_dim)
        self.unet = ResidualUNet(UNET_CHANNEL_COUNTS)
        self.source_update = PointwiseLinear(SOURCE_FEATURE_DIM, SOURCE_FEATURE_DIM)
        self.context_projection = PointwiseLinear(feature_dim, SOURCE_FEATURE_DIM)
        self.blend_head = zero_init(PointwiseLinear(SOURCE_FEATURE_DIM, HYPOTHESIS_COUNT + 2, planar=True))
        self.attribute_head = zero_init(PointwiseLinear(feature_dim, sum(ATTRIBUTE_CHANNEL_COUNTS), planar=True))

    def forward(self, layers: DepthLayers) -> GaussianPlane:
        refined_inverse_depth, volume_statistics = self.cost_volume(layers)
        depth_offsets = layers.inverse_depths - layers.merged_inverse_depth
        deviations = depth_offsets * (layers.disparity_scale / SAME_SURFACE_DISPARITY_PX)
        same_surface_weights = (-deviations.square().clamp(max=20)).exp()
        inverse_depths = torch.lerp(layers.inverse_depths, refined_inverse_depth, same_surface_weights)
        primary = warp_sources(layers, inverse_depths[None])
        warped = WarpedSources.concatenate(primary, warp_sources(layers, layers.compute_alternative_depths()))
        inputs = compute_input_features(layers, warped)

        # Loop over the sources: a sum over the batch axis of a channels-last tensor is slow on the CPU.
        source_codes = [self.source_encoder(maps[None]).relu_() for maps in inputs.source_features]
        pooled = self.shared_encoder(torch.cat([volume_statistics, inputs.shared_features])[None])
        for code, weight in zip(source_codes, 0.5 * (inputs.prior_weights[0] + layers.view_weights), strict=True):
            pooled = torch.addcmul(pooled, code, weight)
        features = self.unet(pooled)
        context = self.context_projection(features)
        blend_outputs = [self.blend_head(self.source_update(code).add_(context).relu_())[0] for code in source_codes]
        logits, prior_sharpness, detail_gain = torch.stack(blend_outputs, 1).split([HYPOTHESIS_COUNT, 1, 1])
        attributes = self.attribute_head(features)[0].split(ATTRIBUTE_CHANNEL_COUNTS)
        color_residual, rotation, log_scales, opacity_logit, sharpening, filter_taps, background_logits = attributes

        hypothesis_bias = (inputs.coverage + 0.01).log()
        hypothesis_bias[1:] -= ALTERNATIVE_LOGIT_PENALTY
        logits = inputs.prior_weights.log() * (1 + 0.9 * prior_sharpness.tanh()) + 2 * logits + hypothesis_bias[:, None]
        weights = logits.flatten(0, 1).softmax(0).view_as(logits)
        coverage = box_blur((weights.sum(1) * inputs.coverage).sum(0), 1)
        primary_color = (weights[0, :, None] * primary.colors[0]).sum(0)
        alternative_color = (weights[1:, :, None] * warped.colors[1:].detach()).sum((0, 1))
        color = torch.lerp(inputs.fill_color, primary_color + alternative_color, coverage)

        blurred_colors = [_approximate_box_blur(color.detach(), radius) for radius in BACKGROUND_BLUR_RADII_PX]
        backgrounds = torch.stack([*blurred_colors, inputs.fill_color])
        background = ((2 * background_logits).softmax(0)[:, None] * backgrounds).sum(0)
        opacity = (2 * opacity_logit[0] + math.log(INITIAL_OPACITY / (1 - INITIAL_OPACITY))).sigmoid()
        window = get_shifted_maps(color.detach(), 1)
        color = color + COLOR_RESIDUAL_SCALE * color_residual + 0.25 * sharpening * (backgrounds[0] - backgrounds[1])
        for tap, neighbor in zip(filter_taps, window[:4] + window[5:], strict=True):
            color = torch.addcmul(color, tap, neighbor - window[4], value=0.15)

        # Each source is sampled at full resolution only at its most probable depth. The residual holds the rest.
        best_index = weights.detach().max(0, keepdim=True).indices
        detail_weights = weights.gather(0, best_index)[0] * coverage * (1 + detail_gain[0].tanh())
        coarse_colors = warped.colors.detach().gather(0, best_index[:, :, None].expand(-1, -1, 3, -1, -1))[0]
        return GaussianPlane(
            inverse_depths=warped.inverse_depths.gather(0, best_index)[0],
            detail_weights=detail_weights,
            color_residual=color - (detail_weights[:, None] * coarse_colors).sum(0),
            rotation=rotation[0],
            scales=INITIAL_SCALE_PX * (2 * (log_scales + 0.2).tanh() - 0.4).exp(),
            opacity=opacity,
            background=background,
            coarse_image=torch.lerp(background, color, opacity),
        )


def create_untrained_network(device: torch.device) -> GaussianPlaneNetwork:
    """Return a network with zero output layers, which computes the analytic blend."""
    # Parameter initialization must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return GaussianPlaneNetwork().to(device).requires_grad_(False)


def _approximate_box_blur(color: Tensor, radius: int) -> Tensor:
    """Blur by about `radius` pixels. Radii of 3 or more are computed at a reduced resolution."""
    level_count = radius // 3 and 1 + radius // 9
    blurred = box_blur(downsample_2x(color, level_count=level_count), max(1, radius >> level_count))
    return resize_image(blurred, *color.shape[-2:])
