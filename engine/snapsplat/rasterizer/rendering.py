"""Render Gaussians differentiably on any device, with the conventions of standard 3DGS viewers."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.gaussians import Gaussians
from snapsplat.rasterizer.dispatch import select_gpu_rasterizer
from snapsplat.rasterizer.numba_impl import autograd as numba_impl
from snapsplat.rasterizer.projection import MIN_EPS2D, VIEWER_EPS2D
from snapsplat.rasterizer.shading import compute_colors


@dataclass(frozen=True, eq=False)
class RenderOutput:
    color: Float[Tensor, "3 h w"]  # premultiplied by alpha
    alpha: Float[Tensor, "h w"]
    weighted_depth: Float[Tensor, "h w"]  # premultiplied by alpha: gsplat's accumulated depth

    @property
    def depth(self) -> Float[Tensor, "h w"]:
        """The expected depth of each pixel; 0 where alpha is 0."""
        return self.weighted_depth / self.alpha.clamp(min=1e-6)


def render_gaussians(
    gaussians: Gaussians, camera: Camera, near_plane: float, eps2d: float = VIEWER_EPS2D
) -> RenderOutput:
    """Render color, alpha and depth. Gaussians whose mean has a depth of `near_plane` or less are culled."""
    return _rasterize_colors(gaussians, compute_colors(gaussians, camera), camera, near_plane, eps2d)


def render_with_background(
    gaussians: Gaussians,
    background: Float[Tensor, "3 h w"],
    camera: Camera,
    near_plane: float,
    emulate_blender: bool = False,
) -> Float[Tensor, "3 h w"]:
    """Render `gaussians` and composite them over the image `background`.

    With `emulate_blender`, `eps2d` is 0 and blending is in linear light, approximated by a gamma of 2.
    """
    if emulate_blender:
        output = _rasterize_colors(gaussians, compute_colors(gaussians, camera).square(), camera, near_plane, 0)
        return (torch.addcmul(output.color, 1 - output.alpha, background.square()) + 1e-4).sqrt()
    output = render_gaussians(gaussians, camera, near_plane)
    return torch.addcmul(output.color, 1 - output.alpha, background)


def _rasterize_colors(
    gaussians: Gaussians, colors: Float[Tensor, "n 3"], camera: Camera, near_plane: float, eps2d: float
) -> RenderOutput:
    """Rasterize `gaussians` with the per-Gaussian `colors`, on the backend for their device."""
    tensors = gaussians.means, gaussians.scales, gaussians.rotations, gaussians.opacities, colors
    device, eps2d = gaussians.means.device, max(eps2d, MIN_EPS2D)
    if rasterize_on_gpu := select_gpu_rasterizer(device):
        return RenderOutput(*rasterize_on_gpu(tensors, camera, near_plane, eps2d))
    outputs = numba_impl.rasterize_gaussians(tuple(tensor.cpu() for tensor in tensors), camera, near_plane, eps2d)
    return RenderOutput(*(output.to(device) for output in outputs))
