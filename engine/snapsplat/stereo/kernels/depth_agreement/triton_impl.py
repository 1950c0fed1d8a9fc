"""The CUDA implementation of `dispatch.compute_depth_agreement`, with one pixel per thread."""

from collections.abc import Sequence

import torch
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.triton_launch import get_element_indices, jit_unspecialized, launch_per_element
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.kernels.depth_agreement import parameters
from snapsplat.stereo.kernels.source_table import (
    ROW_SIZE,
    clamp_coordinate,
    create_source_table,
    get_source_size,
    project_to_source,
)
from snapsplat.stereo.stereo_view import StereoView

DISPARITY_TOLERANCE_PX = tl.constexpr(parameters.DISPARITY_TOLERANCE_PX)
RELATIVE_TOLERANCE = tl.constexpr(parameters.RELATIVE_TOLERANCE)


def compute_depth_agreement(
    view: StereoView, other_views: Sequence[StereoView], inverse_depth: Float[Tensor, "b h w"]
) -> Float[Tensor, "b h w"]:
    (view_count, height, width), agreement = inverse_depth.shape, inverse_depth.new_empty(inverse_depth.shape)
    source_maps = torch.cat([maps.flatten() for v in other_views for maps in (v.inverse_depth, v.background_mask)])
    tensors = inverse_depth.contiguous(), source_maps, create_source_table(view, other_views), agreement
    launch_per_element(_test_pixels, height * width, view_count, *tensors, height, width, len(other_views))
    return agreement


@jit_unspecialized
def _test_pixels(
    inverse_depths: Value,
    source_maps: Value,
    source_table: Value,
    agreement: Value,
    height: Value,
    width: Value,
    source_count: Value,
    block_size: tl.constexpr,
) -> None:
    view, pixel = get_element_indices(height * width, block_size)
    view_count, inverse_depth = tl.num_programs(1).to(tl.int64), tl.load(inverse_depths + view * height * width + pixel)
    u, v, agrees = pixel % width + 0.5, pixel // width + 0.5, tl.zeros([block_size], tl.float32)
    for source in range(source_count):
        row = source_table + (source * view_count + view) * ROW_SIZE
        source_height, source_width = get_source_size(row)
        x, y, inv_z, is_inside, disparity_scale = project_to_source(row, u, v, inverse_depth)
        index = clamp_coordinate(y, source_height).to(tl.int32) * source_width + clamp_coordinate(x, source_width).to(
            tl.int32
        )
        samples, stride = (
            source_maps + view * source_height * source_width + index,
            view_count * source_height * source_width,
        )
        tolerance = DISPARITY_TOLERANCE_PX / disparity_scale + RELATIVE_TOLERANCE * inverse_depth * inv_z
        is_close = tl.abs(tl.load(samples) - inverse_depth * inv_z) < tolerance
        agrees = tl.where(is_close & is_inside & (tl.load(samples + stride) == 0), 1.0, agrees)
        source_maps += 2 * stride
    tl.store(agreement + view * height * width + pixel, agrees)
