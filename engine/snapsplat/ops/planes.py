"""Plane maps: per pixel, the inverse depth and its gradient per pixel in x and y."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import box_blur, create_pixel_centers, get_shifted_maps, pad_replicate, sample_nearest
from snapsplat.ops.kernel import Implementation, Kernel
from snapsplat.ops.plane_parameters import GRADIENT_PRIOR_WEIGHT, MAX_SURFACE_SLOPE, MIN_CONFIDENCE_WEIGHT

Planes = Float[Tensor, "3 *b h w"]


def smooth_planes(
    planes: Planes, focal_length: Tensor | float, radius: int, confidence: Float[Tensor, "*b h w"] | None = None
) -> Planes:
    """Average inverse depths over 3 x 3 pixels and re-estimate gradients over `radius`, never across a depth edge.

    `confidence` (0 to 1) weights each pixel's contribution to the gradients.
    """
    if planes.requires_grad:  # the kernel has no backward pass
        return _smooth_planes(planes, focal_length, radius, confidence)
    return PLANE_SMOOTHING.run(planes.device, planes, focal_length, radius, confidence)


def _smooth_planes(planes: Planes, focal_length: Tensor | float, radius: int, confidence: Tensor | None) -> Planes:
    inverse_depth, gradient = planes[0], planes[1:]
    shifted, slope_scale = get_shifted_maps(inverse_depth, 1), focal_length / inverse_depth
    central_difference = torch.stack([shifted[5] - shifted[3], shifted[7] - shifted[1]]) * 0.5
    gradient_weight = (((central_difference - gradient) * slope_scale).square().sum(0) < MAX_SURFACE_SLOPE**2).float()
    if confidence is not None:
        gradient_weight = gradient_weight * (confidence + MIN_CONFIDENCE_WEIGHT)
    gradient_sum = box_blur(central_difference * gradient_weight, radius) + GRADIENT_PRIOR_WEIGHT * gradient
    gradient = gradient_sum / (box_blur(gradient_weight, radius) + GRADIENT_PRIOR_WEIGHT)
    weighted_sum, weight_sum = inverse_depth, torch.ones_like(inverse_depth)
    for k in range(4):
        # The mean of two opposite neighbors equals the center on any plane.
        pair_mean = 0.5 * (shifted[k] + shifted[8 - k])
        weight = 2.0 * (((pair_mean - inverse_depth) * slope_scale).abs() < MAX_SURFACE_SLOPE / 2)
        weighted_sum, weight_sum = torch.addcmul(weighted_sum, pair_mean, weight), weight_sum + weight
    return torch.cat([(weighted_sum / weight_sum)[None], gradient])


def fit_planes(inverse_depth: Float[Tensor, "*b h w"], focal_length: Tensor | float) -> Planes:
    """Fit a plane per pixel to an inverse depth map. Two passes admit slopes up to 2 x MAX_SURFACE_SLOPE."""
    zeros = torch.zeros_like(inverse_depth)
    return smooth_planes(smooth_planes(torch.stack([inverse_depth, zeros, zeros]), focal_length, 3), focal_length, 3)


def apply_median_filter(values: Float[Tensor, "*b h w"]) -> Float[Tensor, "*b h w"]:
    """Return the median of each 3 x 3 window."""
    return MEDIAN_FILTER.run(values.device, values)


def _apply_median_filter(values: Tensor) -> Tensor:
    """Select the median with a sorting network."""

    def compute_median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return c.clamp(a.minimum(b), a.maximum(b))

    padded = pad_replicate(values, 1, 1, 1, 1)
    a, b, c = padded[..., :-2, :], padded[..., 1:-1, :], padded[..., 2:, :]
    sorted_columns = a.minimum(b).minimum(c), compute_median(a, b, c), a.maximum(b).maximum(c)
    minima, medians, maxima = ((column[..., :-2], column[..., 1:-1], column[..., 2:]) for column in sorted_columns)
    return compute_median(
        minima[0].maximum(minima[1]).maximum(minima[2]),
        compute_median(*medians),
        maxima[0].minimum(maxima[1]).minimum(maxima[2]),
    )


def resample_planes(planes: Planes, like: Tensor) -> Float[Tensor, "3 *b p q"]:
    """Resample `planes` to the size of `like`. Each output pixel extrapolates the plane of its nearest input pixel."""
    scales = planes.shape[-1] / like.shape[-1], planes.shape[-2] / like.shape[-2]
    return _resample_planes(planes, *create_pixel_centers(like), *scales)


@fuse_elementwise(planes=1)
def _resample_planes(planes: Planes, u: Tensor, v: Tensor, scale_x: float, scale_y: float) -> Planes:
    inverse_depth, grad_x, grad_y = sample_nearest(planes, *torch.broadcast_tensors(u * scale_x, v * scale_y))
    extrapolated = inverse_depth + grad_x * ((u * scale_x).frac() - 0.5) + grad_y * ((v * scale_y).frac() - 0.5)
    return torch.stack([extrapolated.clamp(min=0.5 * inverse_depth), grad_x * scale_x, grad_y * scale_y])


@fuse_elementwise(planes=1)
def to_plane_coefficients(planes: Float[Tensor, "3 ..."], u: Tensor, v: Tensor) -> Float[Tensor, "3 ..."]:
    """Return the (a, b, c) of `inverse_depth = a + b * u + c * v`, valid at any pixel, of the `planes` at (u, v)."""
    return torch.cat([(planes[0] - planes[1] * u - planes[2] * v)[None], planes[1:]])


def _create_smoothing_samples(device: torch.device) -> list[tuple[Any, ...]]:
    values = torch.rand(4, 2, 7, 9, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    planes, confidence = torch.cat([1 + values[:1], 0.2 * values[1:3]]), values[3]
    focal_lengths = 8 + 8 * values[0, :, :1, :1]
    return [(planes, focal_lengths, 2, confidence), (planes[:, 0], 12.0, 1, None), (planes[:, :0], 12.0, 1, None)]


def _create_median_samples(device: torch.device) -> list[tuple[Any, ...]]:
    values = torch.rand(2, 7, 9, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    return [(values,), (values[0, :1],), (values[:0],)]


def _load_triton_smoothing() -> Implementation:
    from snapsplat.ops import planes_triton

    return planes_triton.smooth_planes


def _load_triton_median() -> Implementation:
    from snapsplat.ops import planes_triton

    return planes_triton.apply_median_filter


PLANE_SMOOTHING = Kernel("plane smoothing", _smooth_planes, _load_triton_smoothing, _create_smoothing_samples)
MEDIAN_FILTER = Kernel("the median filter", _apply_median_filter, _load_triton_median, _create_median_samples)
