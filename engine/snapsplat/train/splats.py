"""Train the CompactSplat and SubSplat networks on the rendering loss of held-out views."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import Settings
from snapsplat.decode.decoder import Decoder
from snapsplat.decode.network import AttributeField, SplatNetwork
from snapsplat.decode.nodes import NodeGaussians, create_node_gaussians
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.fuse import fuse_views
from snapsplat.fusion.visibility import ViewVisibility
from snapsplat.rasterizer.rendering import render_gaussians, render_with_background
from snapsplat.train.dataset import TrainingScene
from snapsplat.train.task import PerceptualLoss, TrainingTask

PERCEPTUAL_WEIGHT = 0.05  # both papers use the loss MSE + 0.05 LPIPS
REFERENCE_MSE = 0.033  # the loss here is relative, and matches that ratio at this MSE
IMAGE_MSE_WEIGHT, TILE_MSE_WEIGHT = 0.75, 0.5
TILE_SIZE_PX = 16
MSE_FLOOR = 1.5e-4  # added to each MSE, so that negligible errors have a bounded logarithm
DENSE_WARMUP_FRACTION = 0.05  # of the run, at sparsity 0
MAX_SPARSITY = 0.15
BLENDER_STEP_FRACTION = 0.25  # of the steps, which emulate Blender's rasterization
# Brightness noise on the fill layer keeps surfaces from relying on its color, which is correct for nearby views only.
FILL_LAYER_NOISE_STD = 0.05
TARGETS_PER_STEP = 2


@dataclass(frozen=True, eq=False)
class PreparedScene:
    scene: TrainingScene
    visibilities: list[ViewVisibility]
    decoder: Decoder
    subpixel: int
    backgrounds: list[Tensor]  # per target, the rendered fill layer
    baseline_mse: float = 0.0  # of the analytic Gaussians


class SplatTask(TrainingTask):
    learning_rate = 3e-3
    uses_realistic_scenes = True

    def create_network(self, **options: Any) -> SplatNetwork:
        return SplatNetwork(**options)

    def prepare_scene(self, scene: TrainingScene, rng: np.random.Generator) -> PreparedScene:
        views, near_plane = scene.geometry.views, scene.geometry.near_plane
        free_space = FreeSpace(views)
        visibilities = fuse_views(views, free_space, NULL_PROGRESS)
        decoder = Decoder(views, visibilities, free_space)
        upscale_factor = round(max(scene.targets[0].mask.shape) / max(views[0].confidence.shape))
        subpixel = 4 if upscale_factor > 2 else 1 if rng.random() < 0.12 else 2
        backgrounds = [
            render_gaussians(decoder.fill_layer, target.camera, near_plane).color for target in scene.targets
        ]
        prepared = PreparedScene(scene, visibilities, decoder, subpixel, backgrounds)
        return replace(prepared, baseline_mse=_compute_mse(prepared, [None] * len(views)))

    def compute_loss(
        self,
        network: SplatNetwork,
        prepared: PreparedScene,
        completed_fraction: float,
        perceptual_loss: PerceptualLoss,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return a loss on the MSE relative to the scene's baseline, for the whole image and logarithmically per tile.

        In small scenes, edges and stereo errors dominate a plain MSE, which then trains a blur that harms real images.
        """
        sparsity = 0 if completed_fraction < DENSE_WARMUP_FRACTION else MAX_SPARSITY * rng.random() ** 2
        emulate_blender = rng.random() < BLENDER_STEP_FRACTION
        fields, losses = network(prepared.scene.geometry.views, prepared.visibilities), []
        target_indices = rng.permutation(len(prepared.backgrounds))[:TARGETS_PER_STEP]
        background_offset = float(rng.normal(0, FILL_LAYER_NOISE_STD))
        image_pairs = _render_image_pairs(
            prepared, fields, sparsity, target_indices, emulate_blender, background_offset
        )
        baseline_mse = prepared.baseline_mse + MSE_FLOOR
        for rendered, expected in image_pairs:
            squared_errors = (rendered - expected).square().mean(0, keepdim=True)
            tile_losses = ((avg_pool2d(squared_errors, TILE_SIZE_PX, ceil_mode=True) + MSE_FLOOR) / baseline_mse).log()
            relative_mse = squared_errors.mean() / baseline_mse
            losses.append(
                IMAGE_MSE_WEIGHT * relative_mse
                + TILE_MSE_WEIGHT * tile_losses.mean()
                + PERCEPTUAL_WEIGHT / REFERENCE_MSE * perceptual_loss(rendered, expected)
            )
        return torch.stack(losses).mean()

    def compute_psnr_gain(self, network: SplatNetwork, prepared: PreparedScene) -> float:
        fields = network(prepared.scene.geometry.views, prepared.visibilities)
        return 10 * float(np.log10(prepared.baseline_mse / _compute_mse(prepared, fields)))


def _compute_mse(prepared: PreparedScene, fields: Sequence[AttributeField | None]) -> float:
    """Return the mean squared error over all targets at the default sparsity. A None field gives analytic Gaussians."""
    image_pairs = _render_image_pairs(prepared, fields, Settings().sparsity, range(len(prepared.backgrounds)))
    return float(np.mean([(rendered - expected).square().mean().item() for rendered, expected in image_pairs]))


def _render_image_pairs(
    prepared: PreparedScene,
    fields: Sequence[AttributeField | None],
    sparsity: float,
    target_indices: Iterable,
    emulate_blender: bool = False,
    background_offset: float = 0,
) -> list[tuple[Tensor, Tensor]]:
    """Return (rendered, expected) per target, without a border of 1/16 per side, which the inputs may not cover."""
    geometry, quadtrees = prepared.scene.geometry, prepared.decoder.get_quadtrees(prepared.subpixel)
    view_nodes = [
        create_node_gaussians(view, quadtree, field, sparsity, prepared.decoder.free_space)
        for view, quadtree, field in zip(geometry.views, quadtrees, fields, strict=True)
    ]
    gaussians, image_pairs = NodeGaussians.concatenate(view_nodes).select_at_sparsity(sparsity)[0], []
    for index in target_indices:
        target, background = prepared.scene.targets[index], prepared.backgrounds[index] + background_offset
        color = render_with_background(gaussians, background, target.camera, geometry.near_plane, emulate_blender)
        rendered = torch.where(target.mask, color.clamp(max=1), target.image)
        y, x = (side // 16 for side in target.mask.shape)
        image_pairs.append((rendered[:, y:-y, x:-x], target.image[:, y:-y, x:-x]))
    return image_pairs
