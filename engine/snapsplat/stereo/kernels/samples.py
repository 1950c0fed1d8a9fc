"""Small, deterministic inputs on which the implementations of a kernel are compared."""

import numpy as np
import torch
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.batching import stack_views
from snapsplat.ops.posed_image import PosedImage
from snapsplat.stereo.stereo_view import StereoView

SAMPLE_VIEW_COUNT = 2
SAMPLE_SIZES = ((13, 9), (11, 10), (8, 15))  # the width and height of the reference view and of each source view


def create_random_tensor(device: torch.device, seed: int, *shape: int) -> Tensor:
    """Return uniform values from 0 to 1, equal on every device."""
    return torch.from_numpy(np.random.default_rng(seed).random(shape, np.float32)).to(device)


def create_sample_views(device: torch.device) -> list[StereoView]:
    """Return one batch per entry of SAMPLE_SIZES: overlapping views with inverse depths from 0.8 to 1.2."""
    batches = []
    for k, (width, height) in enumerate(SAMPLE_SIZES):
        views = []
        for seed in range(k * SAMPLE_VIEW_COUNT, (k + 1) * SAMPLE_VIEW_COUNT):
            pose, values = np.eye(4), create_random_tensor(device, seed, 6, height, width)
            pose[:3, 3] = np.random.default_rng(seed).uniform(-0.4, 0.4, 3) * [1, 1, 0.2]
            camera = Camera(width, height, 14.0, 13.0, width / 2, height / 2, pose)
            views.append(StereoView(PosedImage(camera, 0.4 + 0.1 * values[:3], values[3] > 0.05)))
            views[-1].set_depth_estimate(0.8 + 0.4 * values[4], values[5])
            views[-1].background_mask = values[3] > 0.9
        batches.append(stack_views(views, device))
    return batches
