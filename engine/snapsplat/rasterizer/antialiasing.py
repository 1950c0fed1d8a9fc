"""Mip-Splatting's screen-space filter, for clouds that were trained with it."""

from dataclasses import replace

import torch

from snapsplat.core.cameras import Camera
from snapsplat.ops.gaussians import Gaussians

ANTIALIASED_EPS2D = 0.1  # px^2; the value of Mip-Splatting, Brush and PlayCanvas


def compensate_opacities(gaussians: Gaussians, camera: Camera) -> Gaussians:
    """Scale the opacities so that dilating the 2D covariances by ANTIALIASED_EPS2D conserves each splat's integral."""
    pose = torch.as_tensor(camera.pose, dtype=torch.float32, device=gaussians.means.device)
    right, down, forward = pose[:3, :3].T
    x, y, z = ((gaussians.means - pose[:3, 3]) @ pose[:3, :3]).T[..., None]
    w, vector = gaussians.rotations[:, :1], gaussians.rotations[:, 1:]

    def project_axes(gradient: torch.Tensor) -> torch.Tensor:
        """Return the extent of each splat's three axes along the pixel coordinate with the world-space `gradient`."""
        cross = torch.linalg.cross
        return (gradient + 2 * cross(vector, cross(vector, gradient) - w * gradient)) * gaussians.scales

    u, v = (
        project_axes(camera.fx / z * (right - x / z * forward)),
        project_axes(camera.fy / z * (down - y / z * forward)),
    )
    determinant, trace = torch.linalg.cross(u, v).square().sum(1), (u.square() + v.square()).sum(1)
    ratio = determinant / (determinant + ANTIALIASED_EPS2D * (trace + ANTIALIASED_EPS2D))
    return replace(gaussians, opacities=gaussians.opacities * ratio.nan_to_num().sqrt())
