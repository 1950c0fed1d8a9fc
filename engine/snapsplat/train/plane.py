"""Train Splat-SAP stage 2 on the rendering loss at the plane's resolution and at the output's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsplat.ops.image import downsample_2x
from snapsplat.ops.posed_image import PosedImage
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlaneNetwork, create_untrained_network
from snapsplat.splat_sap.gaussian_plane.renderer import PlaneRenderer
from snapsplat.splat_sap.gaussian_plane.sources import select_source_views
from snapsplat.train.dataset import TrainingScene
from snapsplat.train.task import PerceptualLoss, TrainingTask

L1_WEIGHT, PERCEPTUAL_WEIGHT = 0.8, 0.2  # Splat-SAP's L_render = 0.8 L_1 + 0.2 L_ssim
# L1 tolerates rare large errors, so the loss adds the logarithm of the MSE relative to the untrained network's.
LOG_MSE_WEIGHT = 0.16
TRAINING_CROP_FRACTION, VALIDATION_CROP_FRACTION = 0.55, 0.8  # of each side of a target image


@dataclass(frozen=True, eq=False)
class PreparedScene:
    scene: TrainingScene
    baseline_mses: list[float]  # of the untrained network, per target


class GaussianPlaneTask(TrainingTask):
    learning_rate = 2e-3

    def create_network(self, **options: Any) -> GaussianPlaneNetwork:
        return GaussianPlaneNetwork(**options)

    def prepare_scene(self, scene: TrainingScene, rng: np.random.Generator) -> PreparedScene:
        return PreparedScene(
            scene, _compute_target_mses(create_untrained_network(scene.targets[0].image.device), scene)
        )

    def compute_loss(
        self,
        network: GaussianPlaneNetwork,
        prepared: PreparedScene,
        completed_fraction: float,
        perceptual_loss: PerceptualLoss,
        rng: np.random.Generator,
    ) -> Tensor:
        target_index = rng.integers(len(prepared.baseline_mses))
        target = _crop_target(prepared.scene.targets[target_index], TRAINING_CROP_FRACTION, rng.random(2))
        image_pairs = _render_image_pairs(network, prepared.scene, target)
        render_loss = sum(
            L1_WEIGHT * (rendered - expected).abs().mean() + PERCEPTUAL_WEIGHT * perceptual_loss(rendered, expected)
            for rendered, expected in image_pairs
        )
        mse_sum = sum((rendered - expected).square().mean() for rendered, expected in image_pairs)
        relative_mse = mse_sum / (prepared.baseline_mses[target_index] + 2e-4)
        return render_loss + LOG_MSE_WEIGHT * torch.as_tensor(relative_mse + 1).log()

    def compute_psnr_gain(self, network: GaussianPlaneNetwork, prepared: PreparedScene) -> float:
        mse_ratios = np.divide(prepared.baseline_mses, _compute_target_mses(network, prepared.scene))
        return 10 * float(np.log10(mse_ratios).mean())


def _compute_target_mses(network: GaussianPlaneNetwork, scene: TrainingScene) -> list[float]:
    """Return the mean squared error on the center crop of each target, at the output resolution."""
    crops = (_crop_target(target, VALIDATION_CROP_FRACTION, (0.5, 0.5)) for target in scene.targets)
    image_pairs = (_render_image_pairs(network, scene, crop)[1] for crop in crops)
    return [float((rendered - expected).square().mean()) + 1e-8 for rendered, expected in image_pairs]


def _crop_target(target: PosedImage, size_fraction: float, relative_offset: Any) -> PosedImage:
    """Crop to `size_fraction` of each side, rounded down to a multiple of 4. `relative_offset` is (x, y), 0 to 1."""
    camera = target.camera
    width, height = (int(size_fraction * side) // 4 * 4 for side in (camera.width, camera.height))
    left, top = int(relative_offset[0] * (camera.width - width)), int(relative_offset[1] * (camera.height - height))
    return target.crop_to(left, top, left + width, top + height)


def _render_image_pairs(
    network: GaussianPlaneNetwork, scene: TrainingScene, target: PosedImage
) -> list[tuple[Tensor, Tensor]]:
    """Return (rendered, expected) at the plane's resolution and at the output's. Masked pixels are equal in both."""
    views, camera = scene.geometry.views, target.camera
    level_count = round(np.log2(max(scene.targets[0].mask.shape) / max(views[0].confidence.shape)))
    level_count = int(np.clip(level_count, 0, 2))
    plane_camera = camera.with_size(camera.width >> level_count, camera.height >> level_count)
    renderer = PlaneRenderer(scene.geometry, network)
    plane, rendered = renderer.render_plane(camera, plane_camera, select_source_views(renderer.sources, camera))
    # The network cannot predict a held-out image's exposure, so match it per channel.
    gain = ((target.image * target.mask).sum((1, 2)) + 1) / ((rendered.detach() * target.mask).sum((1, 2)) + 1)
    expected = target.image / gain.clamp(0.7, 1.4)[:, None, None]
    coarse_expected = downsample_2x(expected, level_count=level_count)
    coarse_mask = downsample_2x(target.mask, torch.minimum, level_count)
    return [
        (torch.where(coarse_mask, plane.coarse_image, coarse_expected), coarse_expected),
        (torch.where(target.mask, rendered, expected), expected),
    ]
