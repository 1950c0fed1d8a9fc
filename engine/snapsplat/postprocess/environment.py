"""Render the splats around a point to an equirectangular image, for image-based lighting."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import grid_sample

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.splat_statistics import compute_median_sphere
from snapsplat.core.splats import Splats
from snapsplat.core.transform import compute_rotation_to_z_up
from snapsplat.ops.devices import select_device
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import push_pull_fill
from snapsplat.rasterizer.dispatch import select_rasterizer_backend
from snapsplat.rasterizer.rendering import render_gaussians

FACE_TANGENT = 1.2  # of half of a cube face's field of view; the overlap is blended, which hides the seams
NEAR_PLANE_RATIO = 0.02  # of the cloud's median radius
MIN_MEAN_ALPHA = 1e-3


def render_environment(
    splats: Splats, position: NDArray[np.float64], width: int, device: str = "auto", progress: Progress = NULL_PROGRESS
) -> NDArray[np.float32]:
    """Return the view from the world point `position` as (width / 2) x width x 3 sRGB values of at least 0.

    The layout is Blender's, once `splats.up` is rotated to +Z: +X at the center, +Y left of it, and up in the top row.
    Directions without splats are interpolated from the others.
    """
    torch_device = select_device(device)
    select_rasterizer_backend(torch_device, progress)
    arrays = splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh
    gaussians = Gaussians(*(torch.as_tensor(array, device=torch_device) for array in arrays))
    near_plane = NEAR_PLANE_RATIO * compute_median_sphere(splats.means)[1]
    to_z_up, directions = compute_rotation_to_z_up(splats.up), _create_directions(width, torch_device)
    size = round(FACE_TANGENT * width / np.pi)  # a face's center has the resolution of the equator
    focal_length = size / (2 * FACE_TANGENT)
    rgba_sum, weight_sum = directions.new_zeros(4, width // 2, width), directions.new_zeros(width // 2, width)
    for index in range(6):
        progress.step("Rendering", index, 6)
        sign = 1 if index < 3 else -1
        rotation = np.roll(np.diag([sign, 1.0, sign]), index, axis=0)
        pose = np.vstack([np.column_stack([to_z_up.T @ rotation, position - splats.origin]), [0, 0, 0, 1]])
        camera = Camera(size, size, focal_length, focal_length, size / 2, size / 2, pose)
        output = render_gaussians(gaussians, camera, near_plane)
        rays = directions @ directions.new_tensor(rotation)
        coords = (rays[..., :2] / (FACE_TANGENT * rays[..., 2:].clamp(min=1e-6))).clamp(-1, 1)
        weights = (1 - coords.abs().amax(-1)).clamp(max=1 - 1 / FACE_TANGENT) * (rays[..., 2] > 0.1)
        face = torch.cat([output.color, output.alpha[None]])[None]
        rgba_sum += weights * grid_sample(face, coords[None], padding_mode="border", align_corners=False)[0]
        weight_sum += weights
    color, alpha = (rgba_sum / weight_sum).split([3, 1])
    if alpha.mean() < MIN_MEAN_ALPHA:
        raise InputError("the splats are too far from the chosen position to light it; choose one inside the scene")
    fill = push_pull_fill(color / alpha.clamp(min=1e-6), alpha[0])
    return (color + (1 - alpha) * fill).clamp(min=0).permute(1, 2, 0).contiguous().cpu().numpy()


def _create_directions(width: int, device: torch.device) -> torch.Tensor:
    """Return the z-up unit direction of each pixel, as height x width x 3."""
    azimuth = torch.pi * (1 - 2 * (torch.arange(width, device=device) + 0.5) / width)
    polar_angle = torch.pi * (torch.arange(width // 2, device=device)[:, None] + 0.5) / (width // 2)
    components = polar_angle.sin() * azimuth.cos(), polar_angle.sin() * azimuth.sin(), polar_angle.cos()
    return torch.stack(torch.broadcast_tensors(*components), -1)
