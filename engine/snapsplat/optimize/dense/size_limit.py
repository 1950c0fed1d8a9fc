"""A limit on the size of Gaussians relative to their distance from the cameras."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from snapsplat.core.cameras import Camera
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.gaussians import Gaussians

MAX_SCALE_PER_DISTANCE = 0.25


def limit_apparent_size(gaussians: Gaussians, cameras: Sequence[Camera]) -> Gaussians:
    """Clamp each scale to MAX_SCALE_PER_DISTANCE times the distance to the nearest of `cameras`.

    Viewers sort by the depth of centers. A larger Gaussian, such as a patch of sky, reaches into the image of a camera
    that it lies beside, and its depth near zero then puts it in front of everything as haze.
    """
    positions = copy_to_device(np.array([camera.position for camera in cameras]), gaussians.means.device)
    distances = torch.cat([torch.cdist(chunk, positions).amin(1) for chunk in gaussians.means.split(1 << 16)])
    limits = (MAX_SCALE_PER_DISTANCE * distances).clamp(min=1e-6)
    return replace(gaussians, scales=gaussians.scales.minimum(limits[:, None]))
