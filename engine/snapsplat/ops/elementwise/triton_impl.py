"""Generates and launches the Triton kernel of a traced function."""

import linecache
import math
import zlib
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from snapsplat.ops.elementwise.arguments import map_leaves
from snapsplat.ops.elementwise.expression import Expression, Parameter, generate_source, get_value_dtype
from snapsplat.ops.elementwise.tracing import TracedArgument, TracedTensor
from snapsplat.ops.triton_launch import get_block_size, jit_unspecialized, launch_kernel

MAX_ELEMENT_COUNT = 2**31 - 2**20  # the element index is int32; offsets are int64


class GeneratedKernel:
    """Computes `function` for all arguments with the structure, types, ranks and channel counts of `arguments`.

    `axis_counts` has the number of channel axes of each argument.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], axis_counts: Sequence[int]) -> None:
        self._tensors: list[TracedArgument] = []
        self._buffers: dict[torch.dtype, list[Expression]] = {}  # the results of one type share an allocation
        leaf_indices = count()

        def trace_leaf(leaf: Any, channel_axis_count: int) -> TracedTensor:
            if not isinstance(leaf, Tensor):
                return TracedTensor.from_number(next(leaf_indices), leaf)
            argument = TracedArgument(next(leaf_indices), get_value_dtype(leaf), channel_axis_count, leaf.ndim)
            self._tensors.append(argument)
            return TracedTensor.from_argument(argument, tuple(leaf.shape[:channel_axis_count]))

        def assign_rows(result: TracedTensor, _: int) -> Callable[..., Tensor]:
            dtype = torch.float32 if any(c.dtype == torch.float32 for c in result.channels.flat) else None
            dtype, channel_shape = dtype or result.channels.flat[0].dtype, result.channels.shape
            rows = self._buffers.setdefault(dtype, [])
            start, stop = len(rows), len(rows) + result.channels.size
            rows += [channel.cast_to(dtype) for channel in result.channels.flat]
            return lambda buffers, shape: buffers[dtype][start:stop].view((*channel_shape, *shape))

        traced = [map_leaves(trace_leaf, *pair) for pair in zip(arguments, axis_counts, strict=True)]
        self._result_getters = map_leaves(assign_rows, function(*traced))
        name = function.__name__.strip("_")
        source, self._parameters = generate_source(name, list(self._buffers.values()))
        used_indices = {parameter.argument_index for parameter in self._parameters if parameter.kind == "argument"}
        self._tensors = [tensor for tensor in self._tensors if tensor.argument_index in used_indices]
        self._kernel = _compile_source(name, source)

    def launch(self, leaves: Sequence[Any]) -> Any:
        """Return the function's result for the flattened arguments `leaves`."""
        shape, device = self._compute_output_shape(leaves), leaves[self._tensors[0].argument_index].device
        if (element_count := math.prod(shape)) > MAX_ELEMENT_COUNT:
            raise torch.OutOfMemoryError(f"{element_count:,} elements exceed the limit of {MAX_ELEMENT_COUNT:,}")
        buffers = {
            dtype: torch.empty((len(rows), *shape), dtype=dtype, device=device) for dtype, rows in self._buffers.items()
        }
        outputs, block_size = list(buffers.values()), get_block_size(element_count)

        def get_value(parameter: Parameter) -> Any:
            kind, index, axis = parameter
            if kind == "stride":
                return leaves[index].stride(axis) if leaves[index].shape[axis] > 1 else 0
            if kind == "argument":
                return leaves[index]
            return outputs[index] if kind == "output" else (leaves[index].shape if kind == "size" else shape)[axis]

        grid = (triton.cdiv(element_count, block_size),)
        launch_kernel(self._kernel, grid, element_count, *map(get_value, self._parameters), block_size)
        return map_leaves(lambda get_result, _: get_result(buffers, shape), self._result_getters)

    def _compute_output_shape(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        shapes = set()
        for tensor in self._tensors:
            shape = leaves[tensor.argument_index].shape[tensor.channel_axis_count :]
            if tensor.is_downsampled:
                shape = (*shape[:-2], (shape[-2] + 1) // 2, (shape[-1] + 1) // 2)
            shapes.add((*shape[: len(shape) - tensor.sampled_axis_count], *[1] * tensor.sampled_axis_count))
        return np.broadcast_shapes(*shapes)


def _compile_source(name: str, source: str) -> Any:
    # Triton reads a kernel's source through `inspect`, which looks in `linecache`.
    path, namespace = f"<{name} {zlib.crc32(source.encode()):08x}>", {"tl": tl, "__name__": __name__}
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), namespace)
    return jit_unspecialized(namespace[name])  # type: ignore[arg-type]
