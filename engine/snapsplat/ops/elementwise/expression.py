"""The expression graph of a traced function, for one output element, and its translation to Triton source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch

TRITON_TYPES = {torch.bool: "tl.int1", torch.int64: "tl.int64", torch.float32: "tl.float32"}  # in promotion order


class Parameter(NamedTuple):
    """A kernel parameter. Its value comes from the flattened argument at `argument_index`, or from the output."""

    kind: Literal["argument", "stride", "size", "output_size", "output"]
    argument_index: int = 0  # for "output", the index of the buffer
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Expression:
    template: str  # Triton source with one {} per operand
    dtype: torch.dtype  # a key of TRITON_TYPES
    operands: tuple["Expression | Parameter", ...] = ()
    origin: Any = None  # for a plain load: its `TracedArgument` and channel indices

    def cast_to(self, dtype: torch.dtype) -> "Expression":
        if dtype == self.dtype:
            return self
        return Expression("{} != 0" if dtype == torch.bool else f"{{}}.to({TRITON_TYPES[dtype]})", dtype, (self,))


def get_value_dtype(value: Any) -> torch.dtype:
    """Return the key of TRITON_TYPES in which a number or a tensor's elements are computed."""
    if isinstance(value, torch.Tensor):
        return torch.float32 if value.is_floating_point() else torch.bool if value.dtype == torch.bool else torch.int64
    return torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, Integral) else torch.float32


def create_constant(value: float) -> Expression:
    dtype = get_value_dtype(value)
    literal = repr(float(value) if dtype == torch.float32 else int(value))
    literal = literal if math.isfinite(value) else f'float("{literal}")'
    return Expression(f"tl.full([block_size], {literal}, {TRITON_TYPES[dtype]})", dtype)


def create_scalar(parameter: Parameter, dtype: torch.dtype) -> Expression:
    return Expression(f"tl.zeros([block_size], {TRITON_TYPES[dtype]}) + {{}}", dtype, (parameter,))


def create_coordinate(axis: int) -> Expression:
    """Return the output element's index along the negative `axis`. The divisions are int32, which is faster."""
    sizes = tuple(Parameter("output_size", axis=k) for k in range(-1, axis - 1, -1))
    return Expression("(index" + " // {}" * (len(sizes) - 1) + " % {}).to(tl.int64)", torch.int64, sizes)


def generate_source(name: str, buffers: Sequence[Sequence[Expression]]) -> tuple[str, list[Parameter]]:
    """Return a kernel that stores each expression in one row of its buffer, and its parameters after `count`.

    Unused expressions are dropped, and equal ones are computed once.
    """
    parameter_names: dict[Parameter, str] = {}
    variable_names: dict[str, str] = {}  # by source
    emitted: dict[Expression, str] = {}

    def emit_value(value: Expression | Parameter) -> str:
        if isinstance(value, Parameter):
            return parameter_names.setdefault(value, f"{value.kind}_{len(parameter_names)}")
        if value not in emitted:
            source = value.template.format(*map(emit_value, value.operands))
            emitted[value] = variable_names.setdefault(source, f"v{len(variable_names)}")
        return emitted[value]

    stores = [
        f"tl.store({emit_value(Parameter('output', k))} + (count.to(tl.int64) * {row} + index), {emit_value(value)})"
        for k, rows in enumerate(buffers)
        for row, value in enumerate(rows)
    ]
    lines = [
        f"def {name}(count, {', '.join(parameter_names.values())}, block_size: tl.constexpr):",
        "index = tl.minimum(tl.program_id(0) * block_size + tl.arange(0, block_size), count - 1)",
        *(f"{variable} = {source}" for source, variable in variable_names.items()),
        *stores,
    ]
    return "\n    ".join(lines) + "\n", list(parameter_names)
