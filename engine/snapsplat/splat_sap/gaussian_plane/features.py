"""Input features of the Gaussian plane network. None encodes hue or scene scale, so they generalize to real images."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.networks.blocks import softsign
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import box_blur, downsample_2x, min_filter, resize_image, sum_over_pyramid
from snapsplat.splat_sap.gaussian_plane.warping import (
    ALTERNATIVE_DEPTH_COUNT,
    EPSILON,
    SOFT_Z_SCALE,
    DepthLayers,
    WarpedSources,
)

BASE_RELIABILITY = 0.3  # of a point that no other view confirms; its stereo confidence is added
HOLE_RELIABILITY = 0.02  # factor for a source that projects no point into the pixel
FULL_COVERAGE_VISIBILITY = 0.05  # visibility from which a source counts as covering the pixel
FILL_DEPTH_EXPONENT = 8  # a pixel's weight in disocclusion filling is proportional to this power of its depth
HYPOTHESIS_COUNT = 1 + ALTERNATIVE_DEPTH_COUNT
SOURCE_CHANNEL_COUNT, SHARED_CHANNEL_COUNT = 6 * HYPOTHESIS_COUNT + 5, 5 * HYPOTHESIS_COUNT + 4


@dataclass(frozen=True, eq=False)
class InputFeatures:
    """The network's inputs for k depth hypotheses and n source views."""

    prior_weights: Float[Tensor, "k n h w"]  # analytic blend weights, which sum to 1 over the sources
    coverage: Float[Tensor, "k h w"]  # 1 where some source sees the point, and 0 where none does
    fill_color: Float[Tensor, "3 h w"]  # for pixels without coverage
    source_features: Float[Tensor, "n c h w"]
    shared_features: Float[Tensor, "d h w"]


@torch.no_grad()
def compute_input_features(layers: DepthLayers, warped: WarpedSources) -> InputFeatures:
    """Blend the sources analytically, and describe their agreement at each depth hypothesis.

    Hypothesis 0 of `warped` is each source's own depth. The others are the alternative depths.
    """
    reliability = warped.is_inside * warped.visibility * (BASE_RELIABILITY + warped.confidence)
    relative_depths = (layers.inverse_depths / layers.merged_inverse_depth - 1).clamp(-0.5, 0.1)
    reliability[0] *= torch.where(layers.has_point, 1, HOLE_RELIABILITY) * (relative_depths / SOFT_Z_SCALE).exp()
    weights = layers.view_weights * (reliability + EPSILON)
    weights[0] = (box_blur(weights[0], 1) * weights[0]).sqrt()
    weight_sum = weights.sum(1)
    prior_weights = weights / weight_sum[:, None]
    blended_colors = (prior_weights[:, :, None] * warped.colors).sum(1)
    source_coverage = (warped.visibility / FULL_COVERAGE_VISIBILITY).clamp(max=1)
    source_coverage[0] = source_coverage[0].maximum(layers.has_point)
    coverage = (warped.is_inside * source_coverage).amax(1)

    color_residuals = warped.colors - blended_colors[:, None]
    alternative_color_changes = blended_colors[1:] - blended_colors[0]
    color_errors, disparity = color_residuals.abs().mean(2), layers.merged_inverse_depth * layers.disparity_scale
    source_grays, gray = warped.colors[0].mean(1), blended_colors[0].mean(0)
    source_high_pass, high_pass = source_grays - box_blur(source_grays, 1), gray - box_blur(gray, 1)
    error_weights = layers.view_weights.sqrt() * warped.is_inside
    contrast = box_blur(high_pass.abs(), 1)
    log_resolution_ratios = [
        math.log(source.view.loaded_image.camera.fx / source.camera.fx / source.compute_magnification(layers.camera))
        for source in layers.sources
    ]
    source_features = [
        *(2 * prior_weights - 1),
        *(softsign(warped.surface_offset * disparity) * warped.is_inside),
        *(softsign(warped.occluder_offset * disparity) * warped.is_inside),
        *((warped.confidence + 1) * warped.is_inside - 1),
        *_encode_log_magnitude(color_errors),
        *softsign(30 * color_residuals.mean(2)),
        2 * layers.view_weights - 1,
        layers.has_point.float(),
        softsign((layers.inverse_depths - layers.merged_inverse_depth) * layers.disparity_scale),
        ((box_blur(source_high_pass.abs(), 1) + 0.002) / (contrast + 0.002)).log(),
        copy_to_device(log_resolution_ratios, gray.device).clamp(-1, 1)[:, None, None],
    ]
    shared_features = [
        *_encode_log_magnitude((error_weights * color_errors).sum(1) / (error_weights.sum(1) + EPSILON)),
        *(weight_sum.log() / 3).clamp(min=-2),
        *(4 * (1 - prior_weights.square().sum(1)) - 1),
        *softsign((warped.inverse_depths[1:, 0] - layers.merged_inverse_depth) * layers.disparity_scale),
        *softsign(30 * alternative_color_changes.mean(1)),
        *_encode_log_magnitude(alternative_color_changes.abs().mean(1))[:2],
        _encode_log_magnitude(contrast),
        softsign(30 * high_pass),
        softsign(4 * (disparity - box_blur(disparity, 1))),
        (disparity + 1).log() / 2 - 1.5,
    ]
    fill_weight = coverage[0] * (0.05 + weight_sum[0].clamp(max=1))
    return InputFeatures(
        prior_weights=prior_weights,
        coverage=coverage,
        fill_color=_compute_fill_color(layers, warped, blended_colors[0], fill_weight),
        source_features=torch.stack(torch.broadcast_tensors(*source_features), 1),
        shared_features=torch.stack(shared_features),
    )


def _encode_log_magnitude(magnitudes: Tensor) -> Tensor:
    """Map color differences from [0, 1] logarithmically to about [-1, 3]."""
    return (magnitudes + 0.003).log() * 0.7 + 3


def _compute_fill_color(
    layers: DepthLayers, warped: WarpedSources, color: Tensor, weight: Tensor
) -> Float[Tensor, "3 h w"]:
    """Inpaint `color` from pixels of high `weight`.

    A disocclusion takes the color of its far side. A region outside every source image takes the closest color.
    """
    weight = min_filter(weight * layers.has_point.any(0), 1)[None] + 1e-12
    relative_inverse_depth = layers.merged_inverse_depth / layers.merged_inverse_depth.amax()
    far_weight = weight * relative_inverse_depth.clamp(min=0.02).pow(-FILL_DEPTH_EXPONENT)
    sums = sum_over_pyramid(downsample_2x(torch.cat([color * weight, weight, color * far_weight, far_weight])))
    inside_fraction = downsample_2x(box_blur(warped.is_inside[0].amax(0), 1))
    fill_color = torch.lerp(sums[:3] / sums[3], sums[4:7] / sums[7], inside_fraction)
    return resize_image(fill_color, *layers.merged_inverse_depth.shape)
