"""Measures how well finished splats reproduce their input images, and the images that were held out."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch

from snapsplat.capture.preprocess import load_image
from snapsplat.capture.video_decoders import open_decoder_pool
from snapsplat.core.progress import Progress
from snapsplat.core.views import View
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.losses import compute_ssim_map
from snapsplat.ops.posed_image import PosedImage
from snapsplat.rasterizer.rendering import render_gaussians
from snapsplat.stereo.solve import Geometry

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool

CHECKED_VIEW_COUNT = 4
MIN_SQUARED_ERROR = 1e-10  # keeps the PSNR finite
MAX_EXPOSURE_RATIO = 2.0  # bounds the fitted gain, so that it cannot excuse a wrong render
SSIM_WINDOW_SIZE, SSIM_SIGMA = 11, 1.5  # pixels, as in Wang et al. 2004


def select_checked_views[Item](views: Sequence[Item]) -> Sequence[Item]:
    """Return up to CHECKED_VIEW_COUNT evenly spaced `views`."""
    return views[:: math.ceil(len(views) / CHECKED_VIEW_COUNT)]


def load_target(view: View, geometry: Geometry, max_size: int, decoders: "DecoderPool | None" = None) -> PosedImage:
    """Load `view` at its own exposure, with the device and the local coordinates of `geometry`."""
    image = load_image(view, max_size, decoders)
    camera = geometry.to_local_camera(image.camera)
    target = PosedImage.from_loaded_image(image, camera.width, camera.height, geometry.views[0].planes.device)
    return PosedImage(camera, target.image, target.mask)


def compute_input_psnr(
    gaussians: Gaussians, targets: Sequence[PosedImage], near_plane: float, fit_exposure: bool = False
) -> float:
    """Return the mean PSNR in dB over `targets`. With `fit_exposure`, each render gets its target's mean color."""
    psnrs = []
    for target in targets:
        color = render_gaussians(gaussians, target.camera, near_plane).color
        if fit_exposure:
            target_sum, color_sum = ((image * target.mask).sum((1, 2), True) + 1 for image in (target.image, color))
            color = color * (target_sum / color_sum).clamp(1 / MAX_EXPOSURE_RATIO, MAX_EXPOSURE_RATIO)
        psnrs.append(_compute_psnr(color.clamp(0, 1), target))
    return float(torch.stack(psnrs).mean())


def score_holdout_views(
    gaussians: Gaussians, views: Sequence[View], geometry: Geometry, max_size: int, progress: Progress
) -> tuple[float, float]:
    """Return the mean PSNR in dB and the mean SSIM over the unmasked pixels of `views`, without exposure correction."""
    scores = []
    with open_decoder_pool(views) as decoders:
        for index, view in enumerate(views):
            progress.step("Scoring held-out images", index, len(views))
            target = load_target(view, geometry, max_size, decoders)
            color = render_gaussians(gaussians, target.camera, geometry.near_plane).color.clamp(0, 1)
            ssim_map = compute_ssim_map(torch.where(target.mask, color, target.image), target.image, _blur_gaussian)
            scores.append((float(_compute_psnr(color, target)), float(ssim_map[:, target.mask].mean())))
    psnr, ssim = np.mean(scores, 0).tolist()
    return psnr, ssim


def _compute_psnr(color: torch.Tensor, target: PosedImage) -> torch.Tensor:
    error = ((color - target.image).square().mean(0) * target.mask).sum() / target.mask.sum().clamp(min=1)
    return -10 * error.clamp(min=MIN_SQUARED_ERROR).log10()


def _blur_gaussian(maps: torch.Tensor) -> torch.Tensor:
    """Filter the last two dimensions of `maps` with the standard SSIM window."""
    window_size = SSIM_WINDOW_SIZE, SSIM_WINDOW_SIZE
    planes = [cv2.GaussianBlur(plane, window_size, SSIM_SIGMA) for plane in maps.flatten(0, -3).cpu().numpy()]
    return torch.from_numpy(np.stack(planes)).view(maps.shape).to(maps.device)
