"""The declaration and launch of the Triton kernels whose grid is (blocks, views)."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from snapsplat.ops.triton_port import Value

# The interpreter's time is proportional to the number of programs, so it gets larger blocks.
IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
BLOCK_SCALE = 32 if IS_INTERPRETED else 1
BLOCK_SIZE, MAX_INTERPRETED_BLOCK_SIZE = 128, 1 << 15


def get_block_size(element_count: int) -> int:
    """Return the elements per program of a kernel on `element_count` elements. On a GPU it is constant."""
    if not IS_INTERPRETED:
        return BLOCK_SIZE
    return min(triton.next_power_of_2(max(2, element_count)), MAX_INTERPRETED_BLOCK_SIZE)


def jit_unspecialized(function: Callable[..., None]) -> Any:
    """Declare a kernel that is compiled once for all sizes and alignments of its arguments."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4) -> None:
    if all(grid):
        # Triton 3.9 warns unless `enable_fp_fusion` is explicit.
        kernel[grid](*arguments, num_warps=num_warps, enable_fp_fusion=True)


def launch_per_element(kernel: Any, element_count: int, view_count: int, *arguments: Any) -> None:
    """Launch `kernel(*arguments, block_size)` on `element_count` elements of each view."""
    block_size = get_block_size(element_count)
    launch_kernel(kernel, (triton.cdiv(element_count, block_size), view_count), *arguments, block_size)


@triton.jit
def get_element_indices(element_count: Value, block_size: tl.constexpr) -> Value:
    """Return the view as int64, so that offsets cannot overflow, and the indices of this program's elements.

    Lanes beyond `element_count` repeat the last element, so loads and stores need no mask.
    """
    indices = tl.program_id(0) * block_size + tl.arange(0, block_size)
    return tl.program_id(1).to(tl.int64), tl.minimum(indices, element_count - 1)


@triton.jit
def clamp(value: Value, low: Value, high: Value) -> Value:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def load_clamped(image: Value, row: Value, column: Value, height: Value, width: Value) -> Value:
    """Load the pixels at the integer `row` and `column`, with the border replicated."""
    return tl.load(image + (clamp(row, 0, height - 1) * width + clamp(column, 0, width - 1)))
