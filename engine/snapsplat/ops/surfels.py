"""Surface-aligned Gaussians (surfels) that project to given footprints in an image."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.core.splats import SH_DC
from snapsplat.core.transform import matrices_to_quaternions
from snapsplat.ops.camera_batch import PerView, to_operand, transform_vectors
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.gaussians import Gaussians

THICKNESS_RATIO = 0.25  # relative to the minor axis; normals are noisy, and a thin, misaligned disc leaves a gap
MAX_SLOPE = 3.0  # depth change per lateral distance; steeper estimates are mostly noise
MAX_GROUND_SLOPE = 12.0  # on the ground plane, whose slope is known; with MAX_SLOPE its rows of surfels have gaps
GROUND_TOLERANCE = 0.4  # the relative difference in inverse depth and gradient within which a plane is the ground


@fuse_elementwise(planes=1)
def compute_surface_slopes(
    camera: Camera, planes: Float[Tensor, "3 ..."], max_slope: Tensor | float = MAX_SLOPE
) -> Float[Tensor, "2 ..."]:
    """Return each plane's depth decrease per lateral distance in x and y, with the norm clamped to `max_slope`."""
    slopes = torch.stack([planes[1] * camera.fx, planes[2] * camera.fy]) / planes[0]
    return slopes * (max_slope * slopes.square().sum(0).clamp(min=max_slope**2).rsqrt())


def create_surface_gaussians(
    camera: Camera,
    coords: Float[Tensor, "2 n"],
    planes: Float[Tensor, "3 n"],
    sigma: Float[Tensor, " n"],
    opacities: Float[Tensor, " n"],
    colors: Float[Tensor, "3 n"],
    anisotropy: Float[Tensor, "2 n"] | None = None,
    rotation: Float[Tensor, "3 n"] | None = None,
    *,
    ground_coefficients: PerView | None = None,
) -> Gaussians:
    """Create Gaussians in `planes` that project to circles at `coords`, with a standard deviation of `sigma` pixels.

    `anisotropy` stretches the circle along the image's x axis and its diagonal, preserving the area. `rotation` is a
    small axis-angle rotation in camera coordinates. `ground_coefficients` are those of `DepthView`.
    """
    ground = None if ground_coefficients is None else to_operand(ground_coefficients, camera)
    points, scales, quats = _compute_local_surfels(camera, coords, planes, sigma, anisotropy, rotation, ground)
    return Gaussians(
        transform_vectors(lambda c: c.pose[:3], camera, points),
        torch.stack(scales, 1),
        transform_vectors(_compute_quaternion_transform, camera, quats),
        opacities,
        ((colors - 0.5) / SH_DC).T.contiguous()[None],
    )


@fuse_elementwise(coords=1, planes=1, anisotropy=1, rotation=1, ground=1)
def _compute_local_surfels(
    camera: Camera,
    coords: Tensor,
    planes: Tensor,
    sigma: Tensor,
    anisotropy: Tensor | None,
    rotation: Tensor | None,
    ground: Any,
) -> tuple[Float[Tensor, "3 n"], list[Float[Tensor, " n"]], Float[Tensor, "4 n"]]:
    """Return the means, scales and quaternions in camera coordinates."""
    x, y, depth = (coords[0] - camera.cx) / camera.fx, (coords[1] - camera.cy) / camera.fy, planes[0].reciprocal()
    max_slope: Tensor | float = MAX_SLOPE
    if ground is not None:
        intercept, grad_x, grad_y = ground
        depth_error = ((intercept + grad_x * coords[0] + grad_y * coords[1]) * depth - 1).abs()
        gradient_error = torch.hypot(planes[1] - grad_x, planes[2] - grad_y) / (grad_x**2 + grad_y**2) ** 0.5
        max_slope = torch.where(depth_error.maximum(gradient_error) < GROUND_TOLERANCE, MAX_GROUND_SLOPE, MAX_SLOPE)
    slope_x, slope_y = compute_surface_slopes(camera, planes, max_slope)

    # The unit normal, and the shortest rotation from the optical axis to it, as the quaternion (w, qx, qy, 0).
    normal_z = 1 - slope_x * x - slope_y * y
    inv_norm = (slope_x * slope_x + slope_y * slope_y + normal_z * normal_z).rsqrt().copysign(normal_z)
    nx, ny, w = slope_x * inv_norm, slope_y * inv_norm, (0.5 + 0.5 * normal_z * inv_norm).sqrt()
    qx, qy = ny / (-2 * w), nx / (2 * w)

    # The Jacobian [[a, b], [c, d]] from pixel offsets to the tangent basis, which is the rotated x and y axes.
    xx, xy, yy, pixel_aspect = 1 - 2 * qy * qy, 2 * qx * qy, 1 - 2 * qx * qx, camera.fx / camera.fy
    ray_tangent, ray_bitangent = xx * x + xy * y - nx, xy * x + yy * y - ny
    a, b = xx - slope_x * ray_tangent, (xy - slope_y * ray_tangent) * pixel_aspect
    c, d = xy - slope_x * ray_bitangent, (yy - slope_y * ray_bitangent) * pixel_aspect
    if anisotropy is not None:
        # Multiply by the symmetric matrix [[scale_x, shear], [shear, scale_y]], whose determinant is 1.
        mean_scale, shear = (1 + anisotropy.square().sum(0)).sqrt(), anisotropy[1]
        scale_x, scale_y = mean_scale + anisotropy[0], mean_scale - anisotropy[0]
        a, b, c, d = a * scale_x + b * shear, a * shear + b * scale_y, c * scale_x + d * shear, c * shear + d * scale_y

    # The eigendecomposition of the 2D covariance gives the semi-axes and the rotation angle about the normal.
    cov_xx, cov_xy, cov_yy = a * a + b * b, a * c + b * d, c * c + d * d
    major = (0.5 * (cov_xx + cov_yy + ((cov_xx - cov_yy).square() + 4 * cov_xy * cov_xy + 1e-10).sqrt())).sqrt()
    minor, half_angle = (a * d - b * c).abs() / major, 0.25 * torch.atan2(2 * cov_xy, cov_xx - cov_yy + 1e-5)
    cos, sin = half_angle.cos(), half_angle.sin()
    w, qx, qy, qz = w * cos, qx * cos + qy * sin, qy * cos - qx * sin, w * sin
    if rotation is not None:
        # Left-multiply by the normalized quaternion (1, rotation / 2).
        (i, j, k), inv_norm = rotation / 2, (1 + rotation.square().sum(0) / 4).rsqrt()
        rotated = w - i * qx - j * qy - k * qz, qx + i * w + j * qz - k * qy, qy + j * w + k * qx - i * qz
        w, qx, qy, qz = (component * inv_norm for component in (*rotated, qz + k * w + i * qy - j * qx))

    world_sigma = sigma * depth / camera.fx
    scales = [major * world_sigma, minor * world_sigma, minor * world_sigma * THICKNESS_RATIO]
    return torch.stack([x * depth, y * depth, depth]), scales, torch.stack([w, qx, qy, qz])


def _compute_quaternion_transform(camera: Camera) -> NDArray[np.float64]:
    """Return the 4 x 4 matrix that maps a quaternion from camera to world coordinates."""
    w, x, y, z = matrices_to_quaternions(camera.pose[None, :3, :3])[0]
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
