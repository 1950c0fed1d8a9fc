"""A stand-in for a tensor that records elementwise operations as expressions.

Only the leading channel axes of a traced tensor are visible: indexing, stacking and reductions apply to them, and are
unrolled. The remaining axes broadcast, and their sizes are not known until the launch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from snapsplat.ops.elementwise.expression import (
    TRITON_TYPES,
    Expression,
    Parameter,
    create_constant,
    create_coordinate,
    create_scalar,
    get_value_dtype,
)

BOOL, INT, FLOAT = TRITON_TYPES


@dataclass(eq=False)
class TracedArgument:
    """A tensor argument, and how it determines the output's shape."""

    argument_index: int
    dtype: torch.dtype
    channel_axis_count: int
    axis_count: int
    sampled_axis_count: int = 0  # these last axes are read at computed indices, and do not broadcast
    is_downsampled: bool = False  # the output has half its rows and columns

    def load_channel(self, channel: tuple[int, ...], indices: Sequence[Expression] = ()) -> Expression:
        """Load `channel` at the output element, but with the last axes at `indices`, which are clamped."""
        coordinates = [create_coordinate(axis) for axis in range(self.channel_axis_count - self.axis_count, 0)]
        for axis, index in enumerate(indices, -len(indices)):
            size = Parameter("size", self.argument_index, axis)
            coordinates[axis] = Expression("tl.minimum(tl.maximum({}, 0), {} - 1)", INT, (index, size))
        address: Expression | Parameter = Parameter("argument", self.argument_index)
        # The channels come last, so that they share the other terms.
        for axis, index in [*enumerate(coordinates, len(channel)), *enumerate(map(create_constant, channel))]:
            stride = Parameter("stride", self.argument_index, axis)
            address = Expression("{} + {} * {}", INT, (address, index, stride))
        template = "tl.load({}) != 0" if self.dtype == BOOL else f"tl.load({{}}).to({TRITON_TYPES[self.dtype]})"
        return Expression(template, self.dtype, (address,), None if indices else (self, channel))


class TracedTensor:
    """Has the tensor methods of `OPERATIONS`, their in-place forms and operators, and the torch functions."""

    __array_ufunc__ = None

    def __init__(self, channels: Any) -> None:
        self.channels = np.asarray(channels, object)  # of expressions

    @staticmethod
    def from_argument(argument: TracedArgument, channel_shape: tuple[int, ...]) -> "TracedTensor":
        channels = [argument.load_channel(channel) for channel in np.ndindex(channel_shape)]
        return TracedTensor(np.array(channels, object).reshape(channel_shape))

    @staticmethod
    def from_number(argument_index: int, value: float) -> "TracedTensor":
        return TracedTensor(create_scalar(Parameter("argument", argument_index), get_value_dtype(value)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return OPERATIONS[function.__name__.strip("_")](*args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.removesuffix("_") not in OPERATIONS:
            raise AttributeError(f"Tensor.{name} cannot be traced")
        return partial(_apply_in_place, name[:-1], self) if name.endswith("_") else partial(OPERATIONS[name], self)

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on a tensor or a number")

    def __len__(self) -> int:
        return len(self.channels)

    def __iter__(self) -> Iterator["TracedTensor"]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> "TracedTensor":
        return TracedTensor(self.channels[(*index, ...) if isinstance(index, tuple) else (index, ...)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].channels[...] = _get_channels(value)

    def sample_at(self, *indices: Any) -> Any:
        """Read this argument with its last axes at `indices`, which are truncated to integers and clamped."""
        for expression in self.channels.flat:
            expression.origin[0].sampled_axis_count = len(indices)
        return self._load_at(*indices)

    def shift_by(self, dy: int, dx: int) -> Any:
        """Read this argument at an offset from each pixel, with the border replicated."""
        rows, columns = create_pixel_indices()
        return self._load_at(rows + dy, columns + dx)

    def select_block_pixels(self, dy: int, dx: int) -> Any:
        """Read one pixel of each 2 x 2 block of this argument, with the border replicated."""
        for expression in self.channels.flat:
            expression.origin[0].is_downsampled = True
        rows, columns = create_pixel_indices()
        return self._load_at(2 * rows + dy, 2 * columns + dx)

    def _load_at(self, *indices: Any) -> "TracedTensor":
        expressions = [index.long().channels.item() for index in indices]
        return _map_channels(lambda load: load.origin[0].load_channel(load.origin[1], expressions), self)


def create_pixel_indices() -> tuple[Any, Any]:
    """Return the row and the column of the output element."""
    return TracedTensor(create_coordinate(-2)), TracedTensor(create_coordinate(-1))


def _get_channels(value: Any) -> Any:
    return value.channels if isinstance(value, TracedTensor) else np.asarray(create_constant(value), object)


def _map_channels(function: Callable[..., Expression], *values: Any) -> Any:
    return TracedTensor(np.frompyfunc(function, len(values), 1)(*map(_get_channels, values)))


def _define_primitive(template: str, min_dtype: torch.dtype = BOOL, dtype: torch.dtype | None = None) -> Any:
    """Return a function that promotes its operands to one type, at least `min_dtype`. `dtype` is the result's."""

    def create_expression(*operands: Expression) -> Expression:
        common = max([min_dtype, *(operand.dtype for operand in operands)], key=list(TRITON_TYPES).index)
        return Expression(template, dtype or common, tuple(operand.cast_to(common) for operand in operands))

    return partial(_map_channels, create_expression)


def _apply_in_place(name: str, tensor: TracedTensor, *args: Any, **kwargs: Any) -> TracedTensor:
    """Modify `tensor` and its views. The memory of an argument stays unchanged."""
    result = OPERATIONS[name](tensor, *args, **kwargs)
    tensor.channels[...] = _map_channels(lambda new, old: new.cast_to(old.dtype), result, tensor).channels
    return tensor


def _select_values(condition: Any, a: Any, b: Any) -> Any:
    def create_expression(condition: Expression, a: Expression, b: Expression) -> Expression:
        dtype = max(a.dtype, b.dtype, key=list(TRITON_TYPES).index)
        return Expression("tl.where({}, {}, {})", dtype, (condition, a.cast_to(dtype), b.cast_to(dtype)))

    return _map_channels(create_expression, condition, a, b)


def _are_masks(*values: Any) -> bool:
    return all(_get_channels(value).flat[0].dtype == BOOL for value in values)


def _clamp_values(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _reduce_channels(name: str, x: Any, axis: int) -> Any:
    return reduce(OPERATIONS[name], x.unbind(axis))


def _compute_atan2(y: Any, x: Any) -> Any:
    """Halve the angle twice, after which the Taylor series is exact in float32. The interpreter has no libdevice."""
    t = y.abs().minimum(x.abs()) / y.abs().maximum(x.abs()).clamp(min=1e-30)
    for _ in range(2):
        t = t / (1 + (1 + t * t).sqrt())
    angle = 4 * t * reduce(lambda total, k: 1 / k - t * t * total, (7, 5, 3, 1), 1 / 9)
    angle = _select_values(y.abs() > x.abs(), math.pi / 2 - angle, angle)
    return _select_values(x < 0, math.pi - angle, angle).copysign(y)


_add, _subtract = _define_primitive("{} + {}", INT), _define_primitive("{} - {}", INT)
_minimum, _maximum = _define_primitive("tl.minimum({}, {})", INT), _define_primitive("tl.maximum({}, {})", INT)

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _define_primitive(f"tl.{name}({{}})", FLOAT) for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos")},
    **{
        name: _define_primitive(f"{{}} {symbol} {{}}", INT, BOOL)
        for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
    },
    **{
        name: partial(_map_channels, partial(Expression.cast_to, dtype=dtype))
        for name, dtype in {"long": INT, "int": INT, "float": FLOAT}.items()
    },
    "add": lambda a, b, alpha=None: _add(a, b if alpha is None else b * alpha),
    "sub": lambda a, b, alpha=None: _subtract(a, b if alpha is None else b * alpha),
    "mul": _define_primitive("{} * {}", INT),
    "div": _define_primitive("{} / {}", FLOAT),
    "floor_divide": _define_primitive("{} // {}", INT),  # this and `remainder` are for non-negative integers
    "remainder": _define_primitive("{} % {}", INT),
    "bitwise_and": _define_primitive("{} & {}"),
    "bitwise_or": _define_primitive("{} | {}"),
    "logical_not": _define_primitive("{} == 0", INT, BOOL),
    "minimum": lambda a, b: a & b if _are_masks(a, b) else _minimum(a, b),
    "maximum": lambda a, b: a | b if _are_masks(a, b) else _maximum(a, b),
    "abs": _define_primitive("tl.abs({})", INT),
    "floor": _define_primitive("tl.floor({})", FLOAT),
    "where": _select_values,
    "masked_fill": lambda x, mask, value: _select_values(mask, value, x),
    "threshold": lambda x, limit, value, inplace=False: _select_values(x <= limit, value, x),
    "clamp": _clamp_values,
    "addcmul": lambda a, b, c: a + b * c,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "neg": lambda x: x * -1,
    "pow": lambda x, exponent: x.sqrt() if exponent == 0.5 else reduce(OPERATIONS["mul"], [x] * exponent),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: (x > 0).float() - (x < 0),
    "copysign": lambda x, y: _select_values(y < 0, -x.abs(), x.abs()),
    "round": lambda x: (x + 0.5).floor(),  # torch rounds exact halves to even
    "frac": lambda x: x - x.abs().floor().copysign(x),
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "expm1": lambda x: x.exp() - 1,
    "log1p": lambda x: (1 + x).log(),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "atan2": _compute_atan2,
    "detach": lambda x: x,
    "broadcast_tensors": lambda *tensors: tensors,
    "zeros_like": lambda x: _select_values(True, 0.0, x),
    "unbind": lambda x, axis=0: tuple(TracedTensor(np.moveaxis(x.channels, axis, 0))),
    "stack": lambda tensors: TracedTensor(np.stack([tensor.channels for tensor in tensors])),
    "cat": lambda tensors: TracedTensor(np.concatenate([tensor.channels for tensor in tensors])),
    "sum": partial(_reduce_channels, "add"),
    "amin": partial(_reduce_channels, "minimum"),
    "amax": partial(_reduce_channels, "maximum"),
}


def _define_operators() -> None:
    binary = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and"}
    for operator, name in (binary | {"or": "bitwise_or"} | {name: name for name in ("add", "sub", "mul")}).items():
        setattr(TracedTensor, f"__r{operator}__", lambda a, b, name=name: OPERATIONS[name](b, a))
        setattr(TracedTensor, f"__i{operator}__", lambda a, b, name=name: _apply_in_place(name, a, b))
        setattr(TracedTensor, f"__{operator}__", lambda a, b, name=name: OPERATIONS[name](a, b))
    others = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "pow")} | {
        "invert": "logical_not"
    }
    for operator, name in others.items():
        setattr(TracedTensor, f"__{operator}__", lambda *operands, name=name: OPERATIONS[name](*operands))


_define_operators()
