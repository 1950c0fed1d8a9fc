"""Compile the functions of `ops.portable` with Triton."""

from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

# The annotation of a Triton function's parameters: a pointer, a block or a tuple of them. Triton's compiler looks
# annotations up as it does any global, and rejects `Any`.
if TYPE_CHECKING:
    type Value = Any
else:
    Value = tl.tensor


@triton.jit
def load(pointer: Value, offset: Value) -> Value:
    return tl.load(pointer + offset)


@triton.jit
def store(pointer: Value, offset: Value, value: Value) -> None:
    tl.store(pointer + offset, value)


@triton.jit
def where(mask: Value, a: Value, b: Value) -> Value:
    return tl.where(mask, a, b)


@triton.jit
def minimum(a: Value, b: Value) -> Value:
    return tl.minimum(a, b)


@triton.jit
def maximum(a: Value, b: Value) -> Value:
    return tl.maximum(a, b)


@triton.jit
def floor(a: Value) -> Value:
    return tl.floor(a)


@triton.jit
def sqrt(a: Value) -> Value:
    return tl.sqrt(a)


@triton.jit
def exp2(a: Value) -> Value:
    return tl.exp2(a)


@triton.jit
def absolute(a: Value) -> Value:
    return tl.abs(a)


@triton.jit
def approximate_log2(a: Value) -> Value:
    return tl.log2(tl.maximum(a, 1e-30)) + 0.01  # callers rely on an overestimate


_PRIMITIVES = {
    function.fn.__name__: function
    for function in (load, store, where, minimum, maximum, floor, sqrt, exp2, absolute, approximate_log2)
} | {"load_scalar": load, "static_range": range if triton.knobs.runtime.interpret else tl.static_range}


@cache
def port_to_triton(portable_function: Any) -> Any:
    """Return a Triton device function with the source of `portable_function`, and of those that it calls."""
    function = portable_function.py_func
    namespace: dict[str, Any] = {"tl": tl, "Any": Value, "__name__": function.__module__}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if name in _PRIMITIVES:
            namespace[name] = _PRIMITIVES[name]
        elif isinstance(value, int | float):
            namespace[name] = tl.constexpr(value)
        elif hasattr(value, "py_func"):
            namespace[name] = port_to_triton(value)
    return triton.jit(FunctionType(function.__code__, namespace))
