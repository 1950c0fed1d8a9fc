"""Sampling, filtering and pyramids for tensors whose last two axes are rows and columns.

Pixel coordinates are (u, v) = (column, row), with the center of the first pixel at (0.5, 0.5). On a GPU the filters
use torch's pooling, which takes fewer operations than the shifted slices that are fastest on the CPU. The samplers
and filters that test for `TracedTensor` also work on the arguments of a function under `fuse_elementwise`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import evaluate_cameras, to_operand
from snapsplat.ops.devices import copy_to_device, is_launch_bound
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.elementwise.tracing import TracedTensor, create_pixel_indices

Reduction = Callable[[Tensor, Tensor], Tensor]

MAX_DIRECT_POOL_RADIUS = 5  # a larger window is pooled per axis


def create_pixel_centers(like: Tensor) -> tuple[Float[Tensor, "1 w"], Float[Tensor, "h 1"]]:
    """Return the broadcastable coordinates (u, v) of the pixel centers of `like`."""
    if isinstance(like, TracedTensor):
        rows, columns = create_pixel_indices()
        return columns + 0.5, rows + 0.5
    height, width = like.shape[-2:]
    return _get_centers(width, like.device)[None], _get_centers(height, like.device)[:, None]


@lru_cache(256)
@torch.inference_mode(False)
def _get_centers(count: int, device: torch.device) -> Float[Tensor, " count"]:
    """Return a shared tensor, which must not be modified."""
    return torch.arange(count, device=device) + 0.5


def reproject_pixels(
    inverse_depth: Tensor, camera: Camera, target_camera: Camera, coords: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (u, v, inverse depth) in `target_camera` of the points at `coords` (default: all pixels) of `camera`.

    Points behind `target_camera` get coordinates outside its image.
    """
    u, v = coords or create_pixel_centers(inverse_depth)
    return apply_transfer(get_transfer_matrix(camera, target_camera), inverse_depth, u, v)


def get_transfer_matrix(camera: Camera, target_camera: Camera) -> Any:
    """Return the 3 x 4 matrix of `apply_transfer`: a tensor for a batch, and else nested lists."""
    return to_operand(evaluate_cameras(Camera.compute_transfer_matrix, camera, target_camera), camera)


@fuse_elementwise(transfer=2)
def apply_transfer(transfer: Any, inverse_depth: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reproject_pixels` from the result of `get_transfer_matrix`."""
    if isinstance(transfer, list):
        x, y, z = (torch.add(a * u + (b * v + c), inverse_depth, alpha=d) for a, b, c, d in transfer)
    else:
        a, b, c, d = transfer.unbind(1)
        x, y, z = c.addcmul(b, v).addcmul(a, u).addcmul(d, inverse_depth)
    inv_z = functional.threshold(z, 1e-4, torch.inf).reciprocal()  # several times faster on the CPU than `where`
    return torch.addcmul(inv_z.detach().sign().sub_(1).mul_(1e6), x, inv_z), y * inv_z, inverse_depth * inv_z


def project_points(points: Float[Tensor, "n 3"], camera: Camera) -> Float[Tensor, "3 n"]:
    """Return the homogeneous pixel coordinates of the world `points`. The last row is their depth."""
    projection = copy_to_device(camera.projection, points.device)
    return torch.addmm(projection[:, 3:], projection[:, :3], points.T)


def is_inside_image(u: Tensor, v: Tensor, camera: Camera, margin: float = 0) -> Tensor:
    """Return whether each (u, v) lies in the image of `camera`, extended by `margin` pixels."""
    return (u > -margin) & (u < camera.width + margin) & (v > -margin) & (v < camera.height + margin)


def sample_nearest(values: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Sample `values` at the pixels that contain (u, v), clamped to the border."""
    if isinstance(values, TracedTensor):
        return values.sample_at(v, u)
    height, width = values.shape[-2:]
    return _select_pixels(values, _compute_pixel_indices(u, v, height, width, torch.int32))


def create_nearest_sampler(
    u: Float[Tensor, "*b p q"], v: Float[Tensor, "*b p q"], camera: Camera
) -> Callable[[Tensor], Tensor]:
    """Return a function that applies `sample_nearest` to maps of `camera`. In a batch, each view has its own (u, v)."""
    if isinstance(u, TracedTensor):
        return partial(sample_nearest, u=u, v=v)
    indices = _compute_pixel_indices(u, v, camera.height, camera.width, torch.int32 if u.ndim == 2 else torch.int64)

    def sample_maps(values: Tensor) -> Tensor:
        if u.ndim == 2:
            return _select_pixels(values, indices)
        samples = values.flatten(-2).gather(-1, indices.flatten(-2).expand(*values.shape[:-2], -1))
        return samples.unflatten(-1, indices.shape[-2:])

    return sample_maps


def _compute_pixel_indices(u: Tensor, v: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.add(u.clamp(0, width - 1).to(dtype), v.clamp(0, height - 1).to(dtype), alpha=width)


def _select_pixels(values: Tensor, indices: Tensor) -> Tensor:
    return values.flatten(-2).index_select(-1, indices.flatten()).view(*values.shape[:-2], *indices.shape)


def compute_flat_indices(positions: Sequence[Int[Tensor, " n"]], shape: Sequence[int]) -> Int[Tensor, " n"]:
    """Return the row-major indices of `positions`, which has the indices along each of the last axes of `shape`."""
    indices = positions[0]
    for axis in range(1 - len(positions), 0):
        indices = torch.add(positions[axis], indices, alpha=shape[axis])
    return indices


def gather_pixels(values: Float[Tensor, "c *b h w"], flat_indices: Int[Tensor, " n"]) -> Float[Tensor, "c n"]:
    """Return all channels of the pixels at the row-major `flat_indices`."""
    if isinstance(values, TracedTensor):  # it must be flattened already
        return values.sample_at(flat_indices)
    return values.flatten(1).gather(1, flat_indices.expand(len(values), -1))


def select_columns(table: Float[Tensor, "c m"], indices: Int[Tensor, "p q"]) -> Float[Tensor, "c p q"]:
    if isinstance(table, TracedTensor):
        return table.sample_at(indices)
    return table.index_select(1, indices.flatten()).unflatten(1, indices.shape)


def sample_image(
    values: Float[Tensor, "c *b h w"], u: Tensor, v: Tensor, mode: str = "bilinear"
) -> Float[Tensor, "c ..."]:
    """Interpolate `values` at (u, v), clamped to the border.

    `u` and `v` are rows x columns, with optional batch axes, over which the CPU kernel is parallel. If `values`
    has a batch axis, `u` and `v` have the same one.
    """
    return _sample_bilinear(values, u, v) if mode == "bilinear" else _sample_grid(values, u, v, mode)


@fuse_elementwise(values=1)
def _sample_bilinear(values: Tensor, u: Tensor, v: Tensor) -> Tensor:
    if not isinstance(values, TracedTensor):
        return _sample_grid(values, u, v, "bilinear")
    x, y = u - 0.5, v - 0.5
    left, top = x.floor(), y.floor()
    upper, lower = (
        sample_nearest(values, left, row).lerp(sample_nearest(values, left + 1, row), x - left)
        for row in (top, top + 1)
    )
    return upper.lerp(lower, y - top)


def _sample_grid(values: Tensor, u: Tensor, v: Tensor, mode: str) -> Tensor:
    height, width = values.shape[-2:]
    grid = torch.stack([u * (2 / width) - 1, v * (2 / height) - 1], -1).view(u.shape[:-2].numel(), *u.shape[-2:], 2)
    images = values.transpose(0, 1) if values.ndim == 4 else values.expand(len(grid), -1, -1, -1)
    samples = functional.grid_sample(images, grid, mode, "border", align_corners=False)
    return samples.transpose(0, 1).view(len(values), *u.shape)


def resize_image(
    values: Float[Tensor, "c *b h w"], height: int, width: int, mode: str = "bilinear"
) -> Float[Tensor, "c *b p q"]:
    """Resize with antialiasing when downscaling. Return `values` itself if it already has the size."""
    if values.shape[-2:] == (height, width):
        return values
    antialias = mode != "nearest-exact" and height < values.shape[-2]
    return _apply_2d(partial(functional.interpolate, size=(height, width), mode=mode, antialias=antialias), values)


def _apply_2d(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Apply `function`, which takes 1 x channels x rows x columns, to `values` with any number of leading axes."""
    result = function(values[None] if values.ndim == 3 else values[None].flatten(0, -3)[None])[0]
    return result if values.ndim == 3 else result.view(*values.shape[:-2], *result.shape[-2:])


def _pool_extremes(values: Tensor, reduction: Reduction, *pool_arguments: Any, ceil_mode: bool = False) -> Tensor:
    """Return `max_pool2d(values, *pool_arguments)`, or the minima if `reduction` is `torch.minimum`."""
    is_minimum = reduction is torch.minimum
    signed = values.float().neg() if is_minimum else values.float()
    max_pool2d: Callable[..., Tensor] = functional.max_pool2d
    pooled = _apply_2d(lambda maps: max_pool2d(maps, *pool_arguments, ceil_mode=ceil_mode), signed)
    return (pooled.neg() if is_minimum else pooled).to(values.dtype)


def pad_replicate(values: Tensor, left: int, right: int, top: int, bottom: int) -> Tensor:
    """Pad by repeating the border pixels, for any dtype and any number of leading axes."""
    if is_launch_bound(values.device) and values.is_floating_point() and (left or right or top or bottom):
        return _apply_2d(partial(functional.pad, pad=(left, right, top, bottom), mode="replicate"), values)
    if top or bottom:
        first_row, last_row = values[..., :1, :], values[..., -1:, :]
        values = torch.cat([first_row] * top + [values] + [last_row] * bottom, -2)
    if left or right:
        first_column, last_column, shape = values[..., :1], values[..., -1:], values.shape[:-1]
        values = torch.cat([first_column.expand(*shape, left), values, last_column.expand(*shape, right)], -1)
    return values


def get_shifted_maps(values: Tensor, radius: int, dilation: int = 1) -> list[Tensor]:
    """Return `values` shifted by each offset of a square window of `radius`, in row-major order."""
    if isinstance(values, TracedTensor):
        shifts = range(-radius * dilation, radius * dilation + 1, dilation)
        return [values.shift_by(dy, dx) for dy in shifts for dx in shifts]
    padding, (height, width) = radius * dilation, values.shape[-2:]
    padded, offsets = pad_replicate(values, padding, padding, padding, padding), range(0, 2 * padding + 1, dilation)
    return [padded[..., y : y + height, x : x + width] for y in offsets for x in offsets]


def _reduce_windows(values: Tensor, radius: int, reduction: Reduction) -> Tensor:
    """Reduce each square window of `radius` separably, in O(log radius) operations per axis."""
    if isinstance(values, TracedTensor):
        return reduce(reduction, get_shifted_maps(values, radius))
    size = 2 * radius + 1
    if is_launch_bound(values.device) and reduction is not torch.add:
        if radius <= MAX_DIRECT_POOL_RADIUS:
            return _pool_extremes(values, reduction, size, 1, radius)
        columns = _pool_extremes(values, reduction, (size, 1), 1, (radius, 0))
        return _pool_extremes(columns, reduction, (1, size), 1, (0, radius))
    values = pad_replicate(values, radius, radius, radius, radius)
    for axis in (-2, -1):
        # Reduce runs of doubling length, and add one run to the result for each set bit of `radius`.
        output_length, covered_length = values.shape[axis] - 2 * radius, 1
        result = values.narrow(axis, 0, output_length)
        for bit in range(radius.bit_length()):
            run_length = 1 << bit
            run_count = values.shape[axis] - run_length
            values = reduction(values.narrow(axis, 0, run_count), values.narrow(axis, run_length, run_count))
            if radius & run_length:
                result = reduction(result, values.narrow(axis, covered_length, output_length))
                covered_length += 2 * run_length
        values = result
    return values


def box_blur(values: Tensor, radius: int) -> Tensor:
    """Return the mean of each square window of `radius`."""
    if not isinstance(values, TracedTensor) and is_launch_bound(values.device):
        padded = pad_replicate(values, radius, radius, radius, radius)
        return _apply_2d(partial(functional.avg_pool2d, kernel_size=2 * radius + 1, stride=1), padded)
    return _reduce_windows(values, radius, torch.add) / (2 * radius + 1) ** 2


def max_filter(values: Tensor, radius: int) -> Tensor:
    """Return the maximum of each square window of `radius`: morphological dilation."""
    return _reduce_windows(values, radius, torch.maximum)


def min_filter(values: Tensor, radius: int) -> Tensor:
    """Return the minimum of each square window of `radius`: morphological erosion."""
    return _reduce_windows(values, radius, torch.minimum)


def split_2x2_blocks(values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the four pixels of each 2 x 2 block, in row-major order. An odd side is padded by replication."""
    if isinstance(values, TracedTensor):
        return tuple(values.select_block_pixels(dy, dx) for dy in (0, 1) for dx in (0, 1))
    values = pad_replicate(values, 0, values.shape[-1] % 2, 0, values.shape[-2] % 2)
    return values[..., ::2, ::2], values[..., ::2, 1::2], values[..., 1::2, ::2], values[..., 1::2, 1::2]


def downsample_2x(values: Tensor, reduction: Reduction | None = None, level_count: int = 1) -> Tensor:
    """Reduce each 2 x 2 block with `reduction` (default: the mean), `level_count` times."""
    if not isinstance(values, TracedTensor) and is_launch_bound(values.device) and level_count:
        if reduction in (torch.minimum, torch.maximum):
            return _pool_extremes(values, reduction, 2**level_count, ceil_mode=True)
        if reduction is None:
            for _ in range(level_count):
                values = _apply_2d(partial(functional.avg_pool2d, kernel_size=2, ceil_mode=True), values)
            return values
    for _ in range(level_count):
        a, b, c, d = split_2x2_blocks(values)
        values = (a + b + c + d) * 0.25 if reduction is None else reduction(reduction(a, b), reduction(c, d))
    return values


def push_pull_fill(
    values: Float[Tensor, "c h w"], weight: Float[Tensor, "h w"] | Bool[Tensor, "h w"]
) -> Float[Tensor, "c h w"]:
    """Fill holes from an image pyramid: keep `values` where `weight` is 1, and replace them where it is 0."""
    weight = weight.float()
    if max(weight.shape) == 1:
        return values
    coarse_weight = downsample_2x(weight)
    coarse_values = downsample_2x(values * weight) / coarse_weight.clamp(min=1e-12)
    filled = push_pull_fill(coarse_values, (4 * coarse_weight).clamp(max=1))
    return torch.lerp(resize_image(filled, *weight.shape), values, weight)


def sum_over_pyramid(values: Float[Tensor, "c h w"]) -> Float[Tensor, "c h w"]:
    """Sum all pyramid levels with weight 4^-level, which approximates a convolution with a distance^-4 kernel."""
    if max(values.shape[1:]) == 1:
        return values
    return torch.add(values, resize_image(sum_over_pyramid(downsample_2x(values)), *values.shape[1:]), alpha=0.25)
