"""The optimization loop: one Adam step per rendered view."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from snapsplat.core.progress import Progress
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.posed_image import DepthView, PosedImage
from snapsplat.optimize.damping import compute_step_scales
from snapsplat.optimize.dense.schedule import INVERSE_GOLDEN_RATIO
from snapsplat.optimize.parameters import GaussianParameters
from snapsplat.rasterizer.rendering import render_gaussians, render_with_background

# Steps rendered with `emulate_blender`, so that the result suits both Blender and standard viewers.
BLENDER_STEP_FRACTION = 0.3
HUBER_BETA = 0.15  # the color error (0 to 1) above which the loss is linear
FINAL_LR_SCALE = 0.3  # the learning rates decay exponentially from 1 to this factor


def optimize_gaussians(
    initial: Gaussians,
    fill_layer: Gaussians,
    views: Sequence[DepthView],
    long_side: int,
    near_plane: float,
    step_count: int,
    sh_degree: int,
    progress: Progress,
) -> Gaussians:
    """Return `initial` after `step_count` steps, each against one of `views` downscaled to at most `long_side` pixels.

    `fill_layer` is rendered as the background. It is not optimized and not part of the result.
    """

    @cache
    def load_target(view_index: int) -> tuple[PosedImage, Tensor]:
        """Return the view's target image and its background."""
        camera = views[view_index].loaded_image.camera.limit_size(long_side)
        target = views[view_index].create_posed_image(camera.width, camera.height)
        return target, render_gaussians(fill_layer, camera, near_plane).color

    step_scales = compute_step_scales(initial, fill_layer, views, near_plane)
    parameters = GaussianParameters(initial, step_scales, [view.camera for view in views], sh_degree)
    view_order = sorted(range(len(views)), key=lambda i: i * INVERSE_GOLDEN_RATIO % 1)
    for step in range(step_count):
        progress.step("Refining", step, step_count)
        view_index = view_order[step % len(view_order)]
        target, background = load_target(view_index)
        with torch.enable_grad():
            emulate_blender = (step + 1) * INVERSE_GOLDEN_RATIO % 1 < BLENDER_STEP_FRACTION
            gaussians = parameters.compute_view_gaussians(target.camera)
            color = render_with_background(gaussians, background, target.camera, near_plane, emulate_blender)
            color = color * parameters.compute_exposure_gain(view_index)
            if views[view_index].loaded_image.mask is not None:
                color = torch.where(target.mask, color, target.image)
            loss = smooth_l1_loss(color, target.image, reduction="sum", beta=HUBER_BETA)
        parameters.apply_adam_step(loss, FINAL_LR_SCALE ** (step / step_count))
    return parameters.export_gaussians()
