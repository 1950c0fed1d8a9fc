"""The Triton rasterizer as a `torch.autograd.Function`."""

from typing import Any

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.devices import copy_to_device
from snapsplat.rasterizer.projection import MIN_TRANSMITTANCE, pack_camera_params
from snapsplat.rasterizer.triton_impl.blend_pass import BlendPass
from snapsplat.rasterizer.triton_impl.projection import (
    BLOCK_SIZE,
    allocate_projection,
    project_gaussians,
    project_gaussians_backward,
)


def rasterize_gaussians(
    tensors: tuple[Tensor, ...], camera: Camera, near_plane: float, eps2d: float
) -> tuple[Float[Tensor, "3 h w"], Float[Tensor, "h w"], Float[Tensor, "h w"]]:
    """Return color, alpha and accumulated depth for the CUDA `tensors`: (means, scales, quats, opacities, colors)."""
    image = _RasterizeGaussians.apply(camera, near_plane, eps2d, *tensors)
    return image[:3], 1 - image[4], image[3]


class _RasterizeGaussians(torch.autograd.Function):
    """Maps (means, scales, quats, opacities, colors) to an image of RGB, accumulated depth and transmittance."""

    @staticmethod
    def forward(ctx: Any, camera: Camera, near_plane: float, eps2d: float, *tensors: Tensor) -> Tensor:
        inputs, count, device = [tensor.contiguous() for tensor in tensors], len(tensors[0]), tensors[0].device
        ctx.camera_params = copy_to_device(pack_camera_params(camera, near_plane, eps2d), device)
        ctx.grid, projection = (triton.cdiv(count, BLOCK_SIZE.value),), allocate_projection(count, device)
        project_gaussians[ctx.grid](ctx.camera_params, *inputs, *projection, count)
        ctx.blend_pass = BlendPass(projection, camera.width, camera.height, MIN_TRANSMITTANCE)
        ctx.save_for_backward(*inputs)
        return ctx.blend_pass.image.detach()  # a new tensor object, or it and `ctx` would form a reference cycle

    @staticmethod
    def backward(ctx: Any, grad_image: Tensor) -> tuple[Tensor | None, ...]:
        inputs, sums = ctx.saved_tensors, ctx.blend_pass.compute_gaussian_sums(grad_image.contiguous())
        grad_inputs = [torch.empty_like(tensor) for tensor in inputs]
        project_gaussians_backward[ctx.grid](ctx.camera_params, *inputs[:4], sums, *grad_inputs, len(sums))
        return None, None, None, *grad_inputs
