"""The EWA projection of 3D Gaussians to 2D means and conics, and its gradients, as portable kernel math.

A 3-vector is a tuple of three scalars or vectors. A name `d_x` is the gradient of the loss with respect to `x`.
"""

import math
from typing import Any

import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.simd import absolute, approximate_log2, floor, maximum, minimum, sqrt, where
from snapsplat.ops.portable import jit_portable, load_scalar

# Columns of `projected`. At an offset (x, y) from the 2D mean, with q = CONIC_XX x^2 + 2 CONIC_XY x y + CONIC_YY y^2,
# alpha = OPACITY * exp(-q / 2). It falls to CUTOFF_ALPHA at q = CUTOFF.
MEAN_U, MEAN_V, CONIC_XX, CONIC_XY, CONIC_YY, OPACITY, RED, GREEN, BLUE, DEPTH, CUTOFF = range(11)
# Columns of a Gaussian's sums over its pixels, which the backward pass of blending makes: the moments of the log-alpha
# gradient over the offsets from the 2D mean; the gradients of RED to DEPTH, in those columns; the blending weight; and
# the magnitude of the log-alpha gradient.
MOMENT_X, MOMENT_Y, MOMENT_XX, MOMENT_XY, MOMENT_YY, MOMENT_ONE = range(6)
BLEND_WEIGHT, ABSOLUTE_GRADIENT = 10, 11
COLUMN_COUNT = 12
# Indices into `camera_params`, after the row-major 3 x 4 world-to-camera matrix.
FX, FY, CX, CY, WIDTH, HEIGHT, NEAR_PLANE, EPS2D, CUTOFF_ALPHA = range(12, 21)
CAMERA_PARAM_COUNT = 21

ALPHA_THRESHOLD = 1 / 255  # smaller alphas are skipped, as in gsplat
MAX_ALPHA = 0.999  # as in gsplat
MIN_TRANSMITTANCE = 1e-4  # a pixel at or below it is saturated, as in gsplat
FRUSTUM_MARGIN = 0.15  # fraction of the image size; the Jacobian is evaluated at most this far outside, as in gsplat
VIEWER_EPS2D = 0.3  # px^2 that standard viewers add to the diagonal of each 2D covariance; Blender adds none
MIN_EPS2D = 1e-4  # keeps the 2D covariance invertible
LOG2_E = math.log2(math.e)


def pack_camera_params(
    camera: Camera, near_plane: float, eps2d: float, cutoff_alpha: float = ALPHA_THRESHOLD
) -> list[float]:
    """A Gaussian is culled in the tiles where its alpha stays below `cutoff_alpha`."""
    intrinsics = camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height
    return [*np.linalg.inv(camera.pose)[:3].flat, *intrinsics, near_plane, eps2d, cutoff_alpha]


@jit_portable
def dot_product(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_portable
def _cross_product(a: Any, b: Any) -> Any:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_portable
def _add_scaled(p: Any, a: Any, q: Any, b: Any) -> Any:
    """Return p a + q b for the 3-vectors `a` and `b`."""
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@jit_portable
def _multiply_elementwise(a: Any, b: Any) -> Any:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@jit_portable
def _rotate_to_local(world_vector: Any, axes: Any) -> Any:
    return dot_product(world_vector, axes[0]), dot_product(world_vector, axes[1]), dot_product(world_vector, axes[2])


@jit_portable
def _rotate_to_world(local_vector: Any, axes: Any) -> Any:
    return _add_scaled(1.0, _add_scaled(local_vector[0], axes[0], local_vector[1], axes[1]), local_vector[2], axes[2])


@jit_portable
def clamp_value(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


@jit_portable
def load_vector(array: Any, index: Any) -> Any:
    """Return the three scalars from `index`."""
    return load_scalar(array, index), load_scalar(array, index + 1), load_scalar(array, index + 2)


@jit_portable
def _compute_rotation(quat: Any) -> Any:
    """Return the unit quaternion, the inverse norm of `quat`, and the columns of the rotation matrix."""
    inv_norm = 1.0 / sqrt(quat[0] * quat[0] + quat[1] * quat[1] + quat[2] * quat[2] + quat[3] * quat[3])
    w, x, y, z = quat[0] * inv_norm, quat[1] * inv_norm, quat[2] * inv_norm, quat[3] * inv_norm
    x_axis = 1.0 - 2.0 * (y * y + z * z), 2.0 * (x * y + w * z), 2.0 * (x * z - w * y)
    y_axis = 2.0 * (x * y - w * z), 1.0 - 2.0 * (x * x + z * z), 2.0 * (y * z + w * x)
    z_axis = 2.0 * (x * z + w * y), 2.0 * (y * z - w * x), 1.0 - 2.0 * (x * x + y * y)
    return (w, x, y, z), inv_norm, (x_axis, y_axis, z_axis)


@jit_portable
def _project_mean(camera_params: Any, mean: Any) -> Any:
    """Return depth, pixel coordinates u and v, both clamped to FRUSTUM_MARGIN, and their world-space Jacobian rows."""
    right, down, forward = load_vector(camera_params, 0), load_vector(camera_params, 4), load_vector(camera_params, 8)
    fx, fy = load_scalar(camera_params, FX), load_scalar(camera_params, FY)
    cx, cy = load_scalar(camera_params, CX), load_scalar(camera_params, CY)
    width, height = load_scalar(camera_params, WIDTH), load_scalar(camera_params, HEIGHT)
    depth, near_plane = (
        dot_product(forward, mean) + load_scalar(camera_params, 11),
        load_scalar(camera_params, NEAR_PLANE),
    )
    # Culled Gaussians must stay finite, or their zero gradient would become NaN.
    inverse_depth = where(depth > near_plane, 1.0 / maximum(depth, near_plane), 0.0)
    u = (dot_product(right, mean) + load_scalar(camera_params, 3)) * inverse_depth * fx + cx
    v = (dot_product(down, mean) + load_scalar(camera_params, 7)) * inverse_depth * fy + cy
    clamped_u = clamp_value(u, (0.0 - FRUSTUM_MARGIN) * width, (1.0 + FRUSTUM_MARGIN) * width)
    clamped_v = clamp_value(v, (0.0 - FRUSTUM_MARGIN) * height, (1.0 + FRUSTUM_MARGIN) * height)
    jacobian_u = _add_scaled(fx * inverse_depth, right, (cx - clamped_u) * inverse_depth, forward)
    jacobian_v = _add_scaled(fy * inverse_depth, down, (cy - clamped_v) * inverse_depth, forward)
    return depth, u, v, clamped_u, clamped_v, jacobian_u, jacobian_v


@jit_portable
def _compute_conic(p: Any, q: Any, eps2d: Any) -> Any:
    """Return the variances of u and v and the conic. `p` and `q` are the rows of J R S, whose Gram matrix is 2 x 2."""
    xx, xy, yy = dot_product(p, p) + eps2d, dot_product(p, q), dot_product(q, q) + eps2d
    # Lagrange's identity: xx * yy - xy * xy cancels catastrophically for an elongated Gaussian.
    p_cross_q = _cross_product(p, q)
    inv_det = 1.0 / (dot_product(p_cross_q, p_cross_q) + eps2d * (xx + yy - eps2d))
    return xx, yy, (yy * inv_det, xy * inv_det * -1.0, xx * inv_det)


@jit_portable
def project_gaussian(camera_params: Any, mean: Any, scale: Any, quat: Any, opacity: Any) -> Any:
    """Return is_visible, the inclusive pixel box (left, top, right, bottom), (u, v), conic, depth and cutoff."""
    depth, u, v, _, _, jacobian_u, jacobian_v = _project_mean(camera_params, mean)
    axes = _compute_rotation(quat)[2]
    p = _multiply_elementwise(_rotate_to_local(jacobian_u, axes), scale)
    q = _multiply_elementwise(_rotate_to_local(jacobian_v, axes), scale)
    xx, yy, conic = _compute_conic(p, q, load_scalar(camera_params, EPS2D))
    cutoff = maximum(approximate_log2(opacity * (1.0 / load_scalar(camera_params, CUTOFF_ALPHA))), 0.0) * (2.0 / LOG2_E)
    radius_u, radius_v = sqrt(cutoff * xx), sqrt(cutoff * yy)
    left, top = floor(maximum(u - radius_u + 0.5, 0.0)), floor(maximum(v - radius_v + 0.5, 0.0))
    right = floor(minimum(u + radius_u - 0.5, load_scalar(camera_params, WIDTH) - 1.0))
    bottom = floor(minimum(v + radius_v - 0.5, load_scalar(camera_params, HEIGHT) - 1.0))
    is_visible = (depth > load_scalar(camera_params, NEAR_PLANE)) & (opacity > ALPHA_THRESHOLD)
    is_visible = is_visible & (left < right + 1.0) & (top < bottom + 1.0)
    return is_visible, (left, top, right, bottom), (u, v), conic, depth, cutoff


@jit_portable
def project_gaussian_backward(camera_params: Any, mean: Any, scale: Any, quat: Any, sums: Any) -> Any:
    """Return d_mean, d_scale, d_quat, the inverse depth and the conic, from the Gaussian's `sums` over its pixels."""
    right, down, forward = load_vector(camera_params, 0), load_vector(camera_params, 4), load_vector(camera_params, 8)
    depth, u, v, clamped_u, clamped_v, jacobian_u, jacobian_v = _project_mean(camera_params, mean)
    unit_quat, inv_norm, axes = _compute_rotation(quat)
    unscaled_p, unscaled_q = _rotate_to_local(jacobian_u, axes), _rotate_to_local(jacobian_v, axes)
    p, q = _multiply_elementwise(unscaled_p, scale), _multiply_elementwise(unscaled_q, scale)
    a, b, c = _compute_conic(p, q, load_scalar(camera_params, EPS2D))[2]

    # The conic [[a, b], [b, c]] is the inverse covariance, so d_covariance = -conic @ d_conic @ conic.
    mx, my, mxx, mxy, myy = sums[MOMENT_X], sums[MOMENT_Y], sums[MOMENT_XX], sums[MOMENT_XY], sums[MOMENT_YY]
    d_xx = (a * a * mxx + b * b * myy) * 0.5 + a * b * mxy
    d_yy = (b * b * mxx + c * c * myy) * 0.5 + b * c * mxy
    d_xy = a * b * mxx + (a * c + b * b) * mxy + b * c * myy
    d_p, d_q = _add_scaled(2.0 * d_xx, p, d_xy, q), _add_scaled(d_xy, p, 2.0 * d_yy, q)
    d_scale = _add_scaled(1.0, _multiply_elementwise(d_p, unscaled_p), 1.0, _multiply_elementwise(d_q, unscaled_q))
    d_jacobian_u = _rotate_to_world(_multiply_elementwise(d_p, scale), axes)
    d_jacobian_v = _rotate_to_world(_multiply_elementwise(d_q, scale), axes)

    # The gradient of an infinitesimal rotation about each world axis, mapped to the quaternion's tangent space.
    torque_u, torque_v = _cross_product(d_jacobian_u, jacobian_u), _cross_product(d_jacobian_v, jacobian_v)
    tx, ty, tz = _add_scaled(2.0 * inv_norm, torque_u, 2.0 * inv_norm, torque_v)
    w, x, y, z = unit_quat
    d_w, d_x = (tx * x + ty * y + tz * z) * -1.0, tx * w + ty * z - tz * y
    d_quat = d_w, d_x, ty * w + tz * x - tx * z, tz * w + tx * y - ty * x

    # The Jacobian depends on u and v only where they are not clamped.
    inverse_depth = 1.0 / maximum(depth, load_scalar(camera_params, NEAR_PLANE))
    is_u_clamped, is_v_clamped = absolute(u - clamped_u) > 0.0, absolute(v - clamped_v) > 0.0
    d_u = a * mx + b * my - where(is_u_clamped, 0.0, dot_product(d_jacobian_u, forward) * inverse_depth)
    d_v = b * mx + c * my - where(is_v_clamped, 0.0, dot_product(d_jacobian_v, forward) * inverse_depth)
    jacobian_term = dot_product(d_jacobian_u, jacobian_u) + dot_product(d_jacobian_v, jacobian_v)
    offset_term = d_u * (u - load_scalar(camera_params, CX)) + d_v * (v - load_scalar(camera_params, CY))
    d_depth = sums[DEPTH] - (offset_term + jacobian_term) * inverse_depth
    d_right = d_u * load_scalar(camera_params, FX) * inverse_depth
    d_down = d_v * load_scalar(camera_params, FY) * inverse_depth
    d_mean = _add_scaled(1.0, _add_scaled(d_right, right, d_down, down), d_depth, forward)
    return d_mean, d_scale, d_quat, inverse_depth, (a, b, c)


@jit_portable
def intersects_rectangle(conic: Any, cutoff: Any, left: Any, top: Any, right: Any, bottom: Any) -> Any:
    """Return whether the ellipse q < `cutoff` touches a rectangle, whose sides are offsets from the 2D mean.

    Along each axis, the minimum of q lies on the side that faces the mean, or on the line through the mean.
    """
    a, b, c = conic
    x, y = clamp_value(0.0, left, right), clamp_value(0.0, top, bottom)
    best_y, best_x = clamp_value(x * (b / c * -1.0), top, bottom), clamp_value(y * (b / a * -1.0), left, right)
    on_column = x * (x * a + best_y * (b + b)) + best_y * best_y * c
    on_row = best_x * (best_x * a + y * (b + b)) + y * y * c
    return minimum(on_column, on_row) < cutoff
