"""Activations, spherical harmonics and the optimizer's update of a table's Gaussians, as portable kernel math.

`offset` locates the first field of the Gaussians in the flattened table.
"""

import math
from typing import Any

from snapsplat.ops.cpu.simd import LANE_COUNT, exp2, load, maximum, minimum, sqrt, store, where
from snapsplat.ops.portable import jit_portable, load_scalar, static_range
from snapsplat.optimize.dense.step_params import (
    ACTIVE_SH_COUNT,
    CAMERA_POSITION,
    COLOR_LR,
    EMULATE_BLENDER,
    MEAN_LR,
    OPACITY_LR,
    QUAT_LR,
    SCALE_LR,
    SH_LR,
    STEP,
)
from snapsplat.optimize.dense.table import (
    COLOR,
    CONTRIBUTION,
    EXP_AVG,
    EXP_AVG_SQ,
    LOG_SCALE,
    MEAN,
    OPACITY_LOGIT,
    QUAT,
    SH_REST,
    SH_REST_COUNT,
    SPLIT_SCORE,
    UPDATE_COUNT,
)
from snapsplat.rasterizer.projection import (
    ABSOLUTE_GRADIENT,
    BLEND_WEIGHT,
    FX,
    HEIGHT,
    LOG2_E,
    MOMENT_ONE,
    RED,
    WIDTH,
    clamp_value,
    dot_product,
    load_vector,
    project_gaussian_backward,
)

BETA1, BETA2 = 0.8, 0.99
LOG2_BETA1, LOG2_BETA2 = math.log2(BETA1), math.log2(BETA2)
ADAM_EPS = 1e-4  # gradients are sums over pixels of values near 1
MAX_LOG_ELONGATION = math.log(10)  # of the longest axis over the second longest, which prevents needles
MAX_LOG_FLATNESS = math.log(100)  # of the second longest axis over the shortest
MAX_OPACITY_LOGIT = 6.0
MAX_SQUARED_BOOST = 25.0
INVERSE_SCORE_RADIUS = 0.5  # per pixel; for Gaussians beyond that radius, the split score is divided by the radius


@jit_portable
def _load_field(table: Any, offset: Any, field: Any) -> Any:
    return load(table, offset + field * LANE_COUNT)


@jit_portable
def _store_field(table: Any, offset: Any, field: Any, value: Any) -> None:
    store(table, offset + field * LANE_COUNT, value)


@jit_portable
def _load_three_fields(table: Any, offset: Any, field: Any) -> Any:
    return (
        _load_field(table, offset, field),
        _load_field(table, offset, field + 1),
        _load_field(table, offset, field + 2),
    )


@jit_portable
def load_geometry(table: Any, offset: Any) -> Any:
    """Return the mean, scale, quaternion and opacity, with their activations applied."""
    log_scale = _load_three_fields(table, offset, LOG_SCALE)
    w, x, y = _load_three_fields(table, offset, QUAT)
    scale = exp2(log_scale[0] * LOG2_E), exp2(log_scale[1] * LOG2_E), exp2(log_scale[2] * LOG2_E)
    opacity = 1.0 / (1.0 + exp2(_load_field(table, offset, OPACITY_LOGIT) * (0.0 - LOG2_E)))
    return _load_three_fields(table, offset, MEAN), scale, (w, x, y, _load_field(table, offset, QUAT + 3)), opacity


@jit_portable
def _evaluate_sh_basis(params: Any, mean: Any) -> Any:
    """Return the 15 values of `core.spherical_harmonics.evaluate_sh_basis` for the direction from the camera."""
    position = load_vector(params, CAMERA_POSITION)
    direction = mean[0] - position[0], mean[1] - position[1], mean[2] - position[2]
    inv_norm = 1.0 / sqrt(dot_product(direction, direction) + 1e-20)
    x, y, z = direction[0] * inv_norm, direction[1] * inv_norm, direction[2] * inv_norm
    xx, yy, zz = x * x, y * y, z * z
    return (
        y * -0.48860251,
        z * 0.48860251,
        x * -0.48860251,
        x * y * 1.09254843,
        y * z * -1.09254843,
        (3.0 * zz - 1.0) * 0.31539157,
        x * z * -1.09254843,
        (xx - yy) * 0.54627422,
        y * (3.0 * xx - yy) * -0.59004359,
        x * y * z * 2.89061144,
        y * (5.0 * zz - 1.0) * -0.45704580,
        z * (5.0 * zz - 3.0) * 0.37317633,
        x * (5.0 * zz - 1.0) * -0.45704580,
        z * (xx - yy) * 1.44530572,
        x * (xx - 3.0 * yy) * -0.59004359,
    )


@jit_portable
def _evaluate_color(table: Any, offset: Any, params: Any, basis: Any) -> Any:
    """Return the unclamped sRGB color."""
    red, green, blue = _load_three_fields(table, offset, COLOR)
    if load_scalar(params, ACTIVE_SH_COUNT) > 0:
        for k in static_range(SH_REST_COUNT):
            red += basis[k] * _load_field(table, offset, SH_REST + 3 * k)
            green += basis[k] * _load_field(table, offset, SH_REST + 3 * k + 1)
            blue += basis[k] * _load_field(table, offset, SH_REST + 3 * k + 2)
    return red, green, blue


@jit_portable
def compute_blend_color(table: Any, offset: Any, params: Any, mean: Any) -> Any:
    """Return the color that is blended: sRGB clamped at 0, and squared with EMULATE_BLENDER."""
    color = _evaluate_color(table, offset, params, _evaluate_sh_basis(params, mean))
    red, green, blue = maximum(color[0], 0.0), maximum(color[1], 0.0), maximum(color[2], 0.0)
    if load_scalar(params, EMULATE_BLENDER) > 0:
        red, green, blue = red * red, green * green, blue * blue
    return red, green, blue


@jit_portable
def _update_adam_moments(table: Any, offset: Any, field: Any, gradient: Any, is_seen: Any) -> Any:
    """Update the moments where `is_seen`. Return the first moment and the gradient, each over the second's root."""
    exp_avg, exp_avg_sq = _load_field(table, offset, EXP_AVG + field), _load_field(table, offset, EXP_AVG_SQ + field)
    exp_avg = where(is_seen, exp_avg * BETA1 + gradient * (1.0 - BETA1), exp_avg)
    exp_avg_sq = where(is_seen, exp_avg_sq * BETA2 + gradient * gradient * (1.0 - BETA2), exp_avg_sq)
    _store_field(table, offset, EXP_AVG + field, exp_avg)
    _store_field(table, offset, EXP_AVG_SQ + field, exp_avg_sq)
    normalizer = where(is_seen, 1.0 / (sqrt(exp_avg_sq) + ADAM_EPS), 0.0)
    return exp_avg * normalizer, gradient * normalizer


@jit_portable
def _compute_adam_step(table: Any, offset: Any, field: Any, gradient: Any, is_seen: Any, lr: Any) -> Any:
    """Return the field's next value."""
    return _load_field(table, offset, field) - lr * _update_adam_moments(table, offset, field, gradient, is_seen)[0]


@jit_portable
def _update_colors(table: Any, offset: Any, params: Any, mean: Any, sums: Any, is_seen: Any, corrections: Any) -> None:
    """The SH coefficients have no moments of their own: they descend along the basis, normalized like the color.

    That needs a third of Adam's memory, and leaves directions that no camera sees unchanged.
    """
    basis = _evaluate_sh_basis(params, mean)
    color = _evaluate_color(table, offset, params, basis)
    for channel in static_range(3):
        gradient = sums[RED + channel]
        if load_scalar(params, EMULATE_BLENDER) > 0:
            gradient *= 2.0 * maximum(color[channel], 0.0)
        # A clamped color may still rise, or it would stay black for good.
        gradient = where(color[channel] > 0.0, gradient, minimum(gradient, 0.0))
        average, normalized = _update_adam_moments(table, offset, COLOR + channel, gradient, is_seen)
        step = average * corrections[0] * load_scalar(params, COLOR_LR)
        _store_field(table, offset, COLOR + channel, _load_field(table, offset, COLOR + channel) - step)
        sh_step = normalized * corrections[1] * load_scalar(params, SH_LR)
        if load_scalar(params, ACTIVE_SH_COUNT) > 0:
            for k in static_range(SH_REST_COUNT):
                value = _load_field(table, offset, SH_REST + 3 * k + channel)
                is_active = clamp_value(load_scalar(params, ACTIVE_SH_COUNT) - k, 0.0, 1.0)
                _store_field(table, offset, SH_REST + 3 * k + channel, value - sh_step * basis[k] * is_active)


@jit_portable
def _update_scales(table: Any, offset: Any, scale: Any, d_scale: Any, is_seen: Any, lr: Any) -> None:
    x = _compute_adam_step(table, offset, LOG_SCALE, d_scale[0] * scale[0], is_seen, lr)
    y = _compute_adam_step(table, offset, LOG_SCALE + 1, d_scale[1] * scale[1], is_seen, lr)
    z = _compute_adam_step(table, offset, LOG_SCALE + 2, d_scale[2] * scale[2], is_seen, lr)
    log_scale, median = (x, y, z), clamp_value(x, minimum(y, z), maximum(y, z))
    for axis in static_range(3):
        limited = clamp_value(log_scale[axis], median - MAX_LOG_FLATNESS, median + MAX_LOG_ELONGATION)
        _store_field(table, offset, LOG_SCALE + axis, limited)


@jit_portable
def update_gaussians(table: Any, offset: Any, params: Any, sums: Any) -> None:
    """Backpropagate each Gaussian's `sums` over its pixels, and apply one Adam step to those that the image shows."""
    mean, scale, quat, opacity = load_geometry(table, offset)
    d_mean, d_scale, d_quat, inverse_depth, conic = project_gaussian_backward(params, mean, scale, quat, sums)
    is_seen = sums[BLEND_WEIGHT] > 0.0
    update_count = _load_field(table, offset, UPDATE_COUNT)
    _store_field(table, offset, UPDATE_COUNT, where(is_seen, update_count + 1.0, update_count))
    # A Gaussian that few images show gets few updates, so its steps are larger, as they are in dense Adam.
    squared_boost = clamp_value(load_scalar(params, STEP) / (update_count + 1.0), 1.0, MAX_SQUARED_BOOST)
    variance_correction = sqrt(squared_boost * (1.0 - exp2((update_count + 1.0) * LOG2_BETA2)))
    correction = variance_correction / (1.0 - exp2((update_count + 1.0) * LOG2_BETA1))

    # In pixels, so that one rate suits near and far Gaussians, and any lens.
    pixel_size = 1.0 / (inverse_depth * load_scalar(params, FX))
    mean_lr = correction * load_scalar(params, MEAN_LR) * pixel_size
    for axis in static_range(3):
        value = _compute_adam_step(table, offset, MEAN + axis, d_mean[axis] * pixel_size, is_seen, mean_lr)
        _store_field(table, offset, MEAN + axis, value)
    _update_scales(table, offset, scale, d_scale, is_seen, correction * load_scalar(params, SCALE_LR))
    quat_lr = correction * load_scalar(params, QUAT_LR)
    for axis in static_range(4):
        value = _compute_adam_step(table, offset, QUAT + axis, d_quat[axis], is_seen, quat_lr)
        _store_field(table, offset, QUAT + axis, value)
    opacity_lr, d_logit = correction * load_scalar(params, OPACITY_LR), sums[MOMENT_ONE] * (1.0 - opacity)
    logit = _compute_adam_step(table, offset, OPACITY_LOGIT, d_logit, is_seen, opacity_lr)
    _store_field(table, offset, OPACITY_LOGIT, minimum(logit, MAX_OPACITY_LOGIT))
    _update_colors(table, offset, params, mean, sums, is_seen, (correction, variance_correction))

    # Unlike the gradient itself, the magnitudes of its terms do not cancel for a Gaussian that blurs an edge.
    score = sums[ABSOLUTE_GRADIENT] / (1.0 + INVERSE_SCORE_RADIUS / sqrt(conic[0] + conic[2]))
    contribution = sums[BLEND_WEIGHT] / (load_scalar(params, WIDTH) * load_scalar(params, HEIGHT))
    _store_field(table, offset, SPLIT_SCORE, _load_field(table, offset, SPLIT_SCORE) + score)
    _store_field(table, offset, CONTRIBUTION, _load_field(table, offset, CONTRIBUTION) + contribution)
