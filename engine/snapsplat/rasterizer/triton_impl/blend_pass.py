"""One image's sorting and blending, with the buffers that its backward pass needs."""

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from snapsplat.rasterizer.triton_impl.blending import blend_tiles, blend_tiles_backward
from snapsplat.rasterizer.triton_impl.projection import TILE_HEIGHT, TILE_WIDTH, Projection
from snapsplat.rasterizer.triton_impl.tiles import intersect_tiles

# `chunk_size` is the number of Gaussians per loop iteration.
FORWARD_OPTIONS = {"chunk_size": 8, "num_warps": 1}
BACKWARD_OPTIONS = {"chunk_size": 16, "num_warps": 1}


class BlendPass:
    """Blends the Gaussians of `projection` into `image`: RGB, accumulated depth and transmittance."""

    def __init__(self, projection: Projection, width: int, height: int, min_transmittance: float) -> None:
        self._grid = triton.cdiv(width, TILE_WIDTH.value), triton.cdiv(height, TILE_HEIGHT.value)
        gaussian_ids, isect_offsets = intersect_tiles(projection, *self._grid)
        self.image, self._blended_ends = projection.depths.new_empty(5, height, width), torch.empty_like(isect_offsets)
        self._arguments = projection.projected, gaussian_ids, isect_offsets, self.image, width, height
        blend_tiles[self._grid](*self._arguments, min_transmittance, self._blended_ends, **FORWARD_OPTIONS)

    def compute_gaussian_sums(self, grad_image: Float[Tensor, "5 h w"]) -> Float[Tensor, "n 16"]:
        """Return each Gaussian's sums over its pixels, which `rasterizer.projection` lists."""
        sums = torch.zeros_like(self._arguments[0])
        blend_tiles_backward[self._grid](*self._arguments, self._blended_ends, grad_image, sums, **BACKWARD_OPTIONS)
        return sums
