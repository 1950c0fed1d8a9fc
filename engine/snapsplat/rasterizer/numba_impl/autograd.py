"""The numba rasterizer as a `torch.autograd.Function`."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.simd import LANE_COUNT
from snapsplat.ops.cpu.threads import allocate_aligned, parallel_for
from snapsplat.rasterizer.numba_impl.blend_pass import BlendPass
from snapsplat.rasterizer.numba_impl.blending import CHANNEL_COUNT, TILE_SIZE, copy_image_to_tiles, copy_tiles_to_image
from snapsplat.rasterizer.numba_impl.projection import project_gaussians, project_gaussians_backward
from snapsplat.rasterizer.projection import COLUMN_COUNT, MIN_TRANSMITTANCE, pack_camera_params


def rasterize_gaussians(
    tensors: tuple[Tensor, ...], camera: Camera, near_plane: float, eps2d: float
) -> tuple[Float[Tensor, "3 h w"], Float[Tensor, "h w"], Float[Tensor, "h w"]]:
    """Return color, alpha and accumulated depth for the CPU `tensors`: (means, scales, quats, opacities, colors)."""
    if (padding := LANE_COUNT - len(tensors[0])) > 0:
        fill_values = 0, 1, 1, 0, 0  # the kernels need one full SIMD batch; opacity 0 makes the padding invisible
        tensors = tuple(
            torch.cat([tensor, tensor.new_full((padding, *tensor.shape[1:]), fill_value)])
            for tensor, fill_value in zip(tensors, fill_values, strict=True)
        )
    color, depth, transmittance = _RasterizeGaussians.apply(camera, near_plane, eps2d, *tensors)
    return color, 1 - transmittance, depth


class _RasterizeGaussians(torch.autograd.Function):
    """Maps (means, scales, quats, opacities, colors) to (color, accumulated depth, transmittance)."""

    @staticmethod
    def forward(ctx: Any, camera: Camera, near_plane: float, eps2d: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
        count, camera_params = len(arrays[0]), np.array(pack_camera_params(camera, near_plane, eps2d), np.float32)
        projected, boxes = np.empty((count, COLUMN_COUNT), np.float32), np.empty((count, 4), np.int16)
        parallel_for(project_gaussians, -(-count // LANE_COUNT), camera_params, *arrays, projected, boxes)
        blend_pass = BlendPass(projected, boxes, camera.width, camera.height, MIN_TRANSMITTANCE)
        ctx.saved_arrays = camera_params, arrays, blend_pass
        image = torch.from_numpy(allocate_aligned(CHANNEL_COUNT, camera.height, camera.width))
        parallel_for(copy_tiles_to_image, camera.height, blend_pass.tile_buffer, blend_pass.tile_columns, image.numpy())
        return image[:3], image[3], image[4]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        camera_params, arrays, blend_pass = ctx.saved_arrays
        grad_image = torch.cat([grad_outputs[0], grad_outputs[1][None], grad_outputs[2][None]]).numpy()
        grad_tile_buffer = allocate_aligned(*blend_pass.tile_buffer.shape)
        padded_height = blend_pass.tile_count // blend_pass.tile_columns * TILE_SIZE
        parallel_for(copy_image_to_tiles, padded_height, grad_image, blend_pass.tile_columns, grad_tile_buffer)
        grad_inputs = [np.empty_like(array) for array in arrays]
        arguments = camera_params, *arrays[:4], *blend_pass.compute_gradient_rows(grad_tile_buffer), *grad_inputs
        parallel_for(project_gaussians_backward, -(-len(arrays[0]) // LANE_COUNT), *arguments)
        return None, None, None, *map(torch.from_numpy, grad_inputs)
