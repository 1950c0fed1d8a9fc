"""List the Gaussians that intersect each screen tile, sorted by increasing depth."""

import torch
import triton
import triton.language as tl
from jaxtyping import Int
from torch import Tensor

from snapsplat.ops.triton_port import Value, port_to_triton
from snapsplat.rasterizer import projection as portable
from snapsplat.rasterizer.triton_impl.projection import (
    BOX_COLUMNS,
    FIRST_TILE_COLUMN,
    FIRST_TILE_ROW,
    ROW_SIZE,
    TILE_HEIGHT,
    TILE_WIDTH,
    Projection,
)

intersects_rectangle = port_to_triton(portable.intersects_rectangle)

BLOCK_SIZE = tl.constexpr(256)  # intersections per program
CUTOFF = tl.constexpr(portable.CUTOFF)
MAX_INTERSECTION_COUNT = 2**31 - 2 * BLOCK_SIZE.value  # offsets are int32


def intersect_tiles(projection: Projection, tile_columns: int, tile_rows: int) -> tuple[Int[Tensor, " m"], Tensor]:
    """Return (gaussian_ids, isect_offsets): tile t has the ids from `isect_offsets[t]` to `isect_offsets[t + 1]`.

    The Gaussians are sorted by depth once, so the intersections need only a stable sort by a short tile index.
    """
    depth_order = projection.depths.argsort(stable=True)
    ends, tile_count = projection.tile_counts[depth_order].cumsum(0), tile_columns * tile_rows
    total = int(ends[-1]) if len(ends) else 0  # the only host synchronization
    if total > MAX_INTERSECTION_COUNT:
        raise torch.OutOfMemoryError(f"{total:,} tile intersections exceed the limit of {MAX_INTERSECTION_COUNT:,}")
    key_type = torch.int16 if tile_count < 2**15 else torch.int32
    tile_ids, gaussian_ids = ends.new_empty(total, dtype=key_type), ends.new_empty(total, dtype=torch.int32)
    if total:
        _write_intersections[(triton.cdiv(total, BLOCK_SIZE.value),)](
            *(projection.projected, depth_order, ends, tile_ids, gaussian_ids),
            *(len(ends), len(ends).bit_length(), total, tile_columns, tile_count),
        )
    tile_ids, order = tile_ids.sort(stable=True)
    boundaries = torch.arange(tile_count + 1, dtype=key_type, device=ends.device)
    return gaussian_ids[order], torch.searchsorted(tile_ids, boundaries, out_int32=True)


@triton.jit(do_not_specialize=["count", "search_steps", "total", "tile_columns", "tile_count"])
def _write_intersections(
    projected: Value, depth_order: Value, ends: Value, tile_ids: Value, gaussian_ids: Value,
    count: Value, search_steps: Value, total: Value, tile_columns: Value, tile_count: Value,
) -> None:  # fmt: skip
    """One lane per tile of a bounding box. It finds its Gaussian by binary search, so large ones cause no imbalance.

    A tile that the ellipse misses gets the index `tile_count`, which sorts last and is never read.
    """
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, rank = index < total, tl.zeros([BLOCK_SIZE], tl.int32)
    for step in range(search_steps):
        candidate = rank + (1 << (search_steps - 1 - step))
        is_valid = candidate < count
        rank = tl.where(is_valid & (tl.load(ends + candidate - 1, is_valid, 0) <= index), candidate, rank)
    box_index = index - tl.load(ends + rank - 1, rank > 0, 0).to(tl.int32)
    gaussian = tl.load(depth_order + rank, mask, 0).to(tl.int32)
    row = projected + gaussian * ROW_SIZE
    box_columns = tl.load(row + BOX_COLUMNS, mask, 1.0).to(tl.int32)
    tile_column = tl.load(row + FIRST_TILE_COLUMN, mask, 0.0).to(tl.int32) + box_index % box_columns
    tile_row = tl.load(row + FIRST_TILE_ROW, mask, 0.0).to(tl.int32) + box_index // box_columns
    left = tile_column * TILE_WIDTH + 0.5 - tl.load(row, mask, 0.0)
    top = tile_row * TILE_HEIGHT + 0.5 - tl.load(row + 1, mask, 0.0)
    conic = tl.load(row + 2, mask, 1.0), tl.load(row + 3, mask, 0.0), tl.load(row + 4, mask, 1.0)
    cutoff = tl.load(row + CUTOFF, mask, 0.0)
    is_touched = intersects_rectangle(conic, cutoff, left, top, left + (TILE_WIDTH - 1), top + (TILE_HEIGHT - 1))
    tl.store(tile_ids + index, tl.where(is_touched, tile_row * tile_columns + tile_column, tile_count), mask)
    tl.store(gaussian_ids + index, gaussian, mask)
