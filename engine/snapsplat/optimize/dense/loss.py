"""The gradient of the image loss, as portable kernel math.

The loss is a sum over pixels of (1 - w) Huber + w (1 - SSIM), with SSIM over disjoint 8 x 8 windows, so that one window
needs nothing from another. Windows with a large error are down-weighted, since they probably show something transient.
"""

from typing import Any

from snapsplat.ops.cpu.simd import absolute, exp2, maximum, sqrt, where
from snapsplat.ops.portable import jit_portable, load_scalar
from snapsplat.optimize.dense.step_params import DEPTH_WEIGHT, EMULATE_BLENDER, EXPOSURE_GAIN
from snapsplat.rasterizer.projection import NEAR_PLANE, clamp_value

# A target is window rows x window columns x (red, green, blue, label) x 64 bytes. The 64 pixels are four 4 x 4 blocks.
WINDOW_SIZE = 8
WINDOW_AREA = WINDOW_SIZE**2
TARGET_STRIDE = 4 * WINDOW_AREA
# Labels. From FIRST_DEPTH_LABEL on, a label also holds the pixel's stereo depth, as a logarithm over the near plane.
OUTSIDE_LABEL, MASKED_LABEL, COLOR_LABEL, FIRST_DEPTH_LABEL = range(4)
DEPTH_LABELS_PER_OCTAVE = 20
DEPTH_TOLERANCE = 0.05  # relative; it covers the labels' quantization and the error of stereo
# Columns of a window's statistics: the weighted sums of the render and the target (RGB each), the squared error and
# the pixel count.
RENDER_SUM, TARGET_SUM, SQUARED_ERROR, PIXEL_COUNT, STATISTIC_COUNT = 0, 3, 6, 7, 8
SSIM_WEIGHT = 0.15
HUBER_BETA = 0.15  # the color error below which the L1 loss becomes quadratic
OUTLIER_ERROR = 0.5  # the mean color error of a window at which its weight is halved
ALPHA_WEIGHT = 0.02
SATURATED_WEIGHT = 0.2  # of a pixel that is clipped in the image, and in the render only after its exposure gain
SSIM_C1, SSIM_C2 = 0.01**2, 0.03**2


@jit_portable
def compute_output_color(params: Any, channel: Any, blended: Any, target: Any, label: Any) -> Any:
    """Return the rendered color at the image's exposure, and its derivative. An unused pixel returns its `target`."""
    gain = load_scalar(params, EXPOSURE_GAIN + channel)
    srgb, derivative = blended, blended * 0.0 + gain
    if load_scalar(params, EMULATE_BLENDER) > 0:
        srgb = sqrt(blended + 1e-4)
        derivative = 0.5 * gain / srgb
    # A clipped highlight only says that the color is at least 1. Unless another image shows it darker, it must stay
    # white at the mean exposure too, or a sky that only the brighter images show turns gray.
    is_saturated = (srgb * gain > 1.0) & (target > 0.99)
    color = where(is_saturated, srgb, srgb * gain)
    derivative = where(is_saturated, derivative * SATURATED_WEIGHT, derivative)
    is_used = (label > MASKED_LABEL) & ((color < 1.0) | (target < 0.99))
    return where(is_used, color, target), where(is_used, derivative, 0.0)


@jit_portable
def compute_window_weight(absolute_error_sum: Any) -> Any:
    ratio = absolute_error_sum / (3 * WINDOW_AREA * OUTLIER_ERROR)
    return 1.0 / (1.0 + ratio * ratio * ratio * ratio)


@jit_portable
def compute_ssim_coefficients(color_sum: Any, target_sum: Any, square_sum: Any, product_sum: Any) -> Any:
    """Return (k0, k1, k2), with WINDOW_AREA * dSSIM / dcolor = k0 + k1 color + k2 target for each pixel."""
    color_mean, target_mean = color_sum / WINDOW_AREA, target_sum / WINDOW_AREA
    mean_squares, mean_product = color_mean * color_mean + target_mean * target_mean, color_mean * target_mean
    variances = square_sum / WINDOW_AREA - mean_squares + SSIM_C2
    luminance = (2.0 * mean_product + SSIM_C1) / (mean_squares + SSIM_C1)
    structure = (2.0 * (product_sum / WINDOW_AREA - mean_product) + SSIM_C2) / variances
    k2 = 2.0 * luminance / variances
    k1 = k2 * structure * -1.0
    d_luminance = 2.0 * (target_mean - luminance * color_mean) / (mean_squares + SSIM_C1)
    return structure * d_luminance - k1 * color_mean - k2 * target_mean, k1, k2


@jit_portable
def compute_color_gradient(color: Any, target: Any, ssim_coefficients: Any) -> Any:
    d_huber = clamp_value((color - target) * (1.0 / HUBER_BETA), -1.0, 1.0)
    d_ssim = ssim_coefficients[0] + ssim_coefficients[1] * color + ssim_coefficients[2] * target
    return d_huber - (d_huber + d_ssim) * SSIM_WEIGHT


@jit_portable
def compute_geometry_gradients(params: Any, accumulated_depth: Any, label: Any) -> Any:
    """Return the gradients of the accumulated depth and of the transmittance.

    Depth is pulled to within DEPTH_TOLERANCE of stereo's. Masked pixels are pulled to transparent, others to opaque.
    """
    octaves = maximum(label - FIRST_DEPTH_LABEL, 0.0) * (1.0 / DEPTH_LABELS_PER_OCTAVE)
    inverse_depth = exp2(octaves * -1.0) / load_scalar(params, NEAR_PLANE)
    error = accumulated_depth * inverse_depth - 1.0
    d_depth = (
        clamp_value(error * (1.0 / DEPTH_TOLERANCE), -1.0, 1.0) * inverse_depth * load_scalar(params, DEPTH_WEIGHT)
    )
    d_depth = where((label > COLOR_LABEL) & (absolute(error) > DEPTH_TOLERANCE), d_depth, 0.0)
    sign = where(label > MASKED_LABEL, 1.0, where(label > OUTSIDE_LABEL, -1.0, 0.0))
    return d_depth, sign * ALPHA_WEIGHT
