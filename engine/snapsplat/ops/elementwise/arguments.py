"""Flattening of a fused function's nested arguments and results to lists of tensors and numbers."""

from collections.abc import Callable, Hashable
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from snapsplat.core.cameras import Camera

CAMERA_FIELDS = "fx", "fy", "cx", "cy", "width", "height"  # those that a fused function can read


def flatten_argument(value: Any, channel_axis_count: int, leaves: list[Any]) -> Hashable:
    """Append the tensors and numbers in `value` to `leaves`. Return everything that the kernel's source depends on."""
    if isinstance(value, Tensor):
        leaves.append(value)
        return value.dtype, value.ndim, value.shape[:channel_axis_count]
    if isinstance(value, Camera):
        return tuple(flatten_argument(getattr(value, name), 0, leaves) for name in CAMERA_FIELDS)
    if isinstance(value, tuple | list):
        return tuple(flatten_argument(item, channel_axis_count, leaves) for item in value)
    if value is None or isinstance(value, bool):
        return value
    leaves.append(int(value) if isinstance(value, Integral) else float(value))
    return type(leaves[-1]).__name__


def map_leaves(function: Callable[[Any, int], Any], value: Any, channel_axis_count: int = 0) -> Any:
    """Replace each leaf by `function(leaf, channel_axis_count)`, in the order of `flatten_argument`."""
    if isinstance(value, Camera):
        return SimpleNamespace(**{name: function(getattr(value, name), 0) for name in CAMERA_FIELDS})
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item, channel_axis_count) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value if value is None or isinstance(value, bool) else function(value, channel_axis_count)
