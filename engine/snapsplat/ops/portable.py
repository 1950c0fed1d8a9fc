"""Per-element kernel math that is written once, and compiled by numba for the CPU and by Triton for CUDA.

A portable function works on vectors: 16 SIMD lanes in numba, a block of threads in Triton. It may use arithmetic, `<`,
`>`, `&` and `|` (no unary minus), tuples, numeric module constants, other portable functions, and the primitives that
`ops.triton_port` lists. An `offset` is a scalar in numba and a vector in Triton.
"""

from collections.abc import Callable
from typing import Any

import numba

jit_portable: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, fastmath=True, error_model="numpy")

static_range = range  # Triton unrolls it, which it must do to index a tuple


@jit_portable
def load_scalar(array: Any, index: int) -> Any:
    return array[index]
