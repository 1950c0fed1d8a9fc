"""A shell of Gaussians around the scene. Without it, foreground Gaussians stretch to paint the sky and the distance."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from snapsplat.core.splats import SH_DC
from snapsplat.fusion.free_space import compute_match_confidence
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import is_inside_image, max_filter, project_points, sample_nearest
from snapsplat.ops.posed_image import DepthView

BACKGROUND_DEPTH_RATIO = 5.0  # the background begins this many median depths beyond the cameras
SHELL_RADIUS_RATIO = 2.0  # relative to where the background begins
SHELL_SIGMA = 0.7  # relative to the spacing of the shell's Gaussians
SHELL_OPACITY = 0.95
MIN_UNMASKED_FRACTION = 0.5  # of the pixels; below it, the masks isolate an object
# The weights in the shell's initial color of a pixel near matched foreground, and of the mean background color.
FOREGROUND_COLOR_WEIGHT, MEAN_COLOR_WEIGHT = 0.001, 0.1
FOREGROUND_MARGIN_DIVISOR = 32  # of the image's long side


def estimate_background_radius(keyframes: Sequence[DepthView]) -> float:
    """Return the distance from the origin beyond which Gaussians are background. The cameras lie in the unit sphere."""
    inverse_depths = torch.cat([view.inverse_depth[::8, ::8].flatten() for view in keyframes])
    return 1 + BACKGROUND_DEPTH_RATIO / float(inverse_depths.median())


def create_background_shell(keyframes: Sequence[DepthView], background_radius: float, count: int) -> Gaussians:
    """Return `count` Gaussians on a Fibonacci sphere, colored from the keyframes.

    Those that the keyframes mostly mask are left out. If the masks isolate an object, all are.
    """
    device, radius = keyframes[0].planes.device, SHELL_RADIUS_RATIO * background_radius
    index = torch.arange(0.5, count, device=device)
    z, azimuth = 1 - 2 * index / count, index * (math.pi * (3 - math.sqrt(5)))
    means = radius * torch.stack([(1 - z * z).sqrt() * azimuth.cos(), (1 - z * z).sqrt() * azimuth.sin(), z], 1)
    sums = means.new_zeros(5, count)  # weighted RGB, the weight, and the number of views that mask it
    for view in keyframes:
        x, y, depth = project_points(means, view.camera)
        u, v = (x / depth).nan_to_num(), (y / depth).nan_to_num()
        is_matched = (compute_match_confidence(view) > 0.3) & (view.inverse_depth * background_radius > 2)
        is_foreground = max_filter(is_matched, max(is_matched.shape) // FOREGROUND_MARGIN_DIVISOR)
        weight = torch.where(is_foreground, FOREGROUND_COLOR_WEIGHT, 1.0) * view.posed_image.mask
        samples = sample_nearest(
            torch.cat([view.posed_image.image * weight, weight[None], ~view.posed_image.mask[None]]), u, v
        )
        sums += samples * (is_inside_image(u, v, view.camera, 0.1 * view.camera.width) & (depth > 0))
    sigma = SHELL_SIGMA * radius * math.sqrt(4 * math.pi / count)
    mean_color = sums[:3].sum(1, keepdim=True) / sums[3].sum().clamp(min=1e-9)
    sh = ((sums[:3] + MEAN_COLOR_WEIGHT * mean_color) / (sums[3] + MEAN_COLOR_WEIGHT) - 0.5).T[None] / SH_DC
    quats = pad(torch.ones_like(z)[:, None], (0, 3))
    shell = Gaussians(means, torch.full_like(means, sigma), quats, torch.full_like(z, SHELL_OPACITY), sh)
    unmasked_fraction = torch.stack([view.posed_image.mask.float().mean() for view in keyframes]).mean()
    return shell.select(((sums[3] >= sums[4]) & (unmasked_fraction > MIN_UNMASKED_FRACTION)).nonzero()[:, 0])
