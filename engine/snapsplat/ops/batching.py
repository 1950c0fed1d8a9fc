"""Runs a per-view function on all views: on threads on the CPU, and on stacked views on a GPU.

A stacked tensor has its batch axis before the rows and columns, as in "3 b h w", so indexing by channel and
broadcasting work as for one view. Shapes write that optional axis as `*b`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snapsplat.core.cameras import Camera
from snapsplat.ops.camera_batch import CameraBatch, stack_per_view
from snapsplat.ops.cpu.threads import map_views
from snapsplat.ops.devices import is_launch_bound

MAX_BATCH_PIXEL_COUNT = 1_400_000  # five views of 512 x 512; stereo needs about 1 KB per pixel
BATCH_AXIS = -3


def map_batches[Result](
    function: Callable[..., Result],
    get_arguments: Callable[[int], tuple[Any, ...]],
    view_count: int,
    device: torch.device,
    progress_callback: Callable[[int], None] = lambda _: None,
) -> list[tuple[list[int], Result]]:
    """Call `function(*get_arguments(i))` for all views, and return the view indices and the result of each call.

    On a GPU, views whose arguments have equal image sizes share a call. The first argument must have a `camera`.
    """
    if not is_launch_bound(device):
        return map_views(lambda i: ([i], function(*get_arguments(i))), view_count, device, progress_callback)
    arguments, groups = [list(get_arguments(i)) for i in range(view_count)], defaultdict(list)
    for i, view_arguments in enumerate(arguments):
        groups[_describe_sizes(view_arguments)].append(i)
    results: list[tuple[list[int], Result]] = []
    for indices in groups.values():
        camera = arguments[indices[0]][0].camera
        batch_size = max(1, MAX_BATCH_PIXEL_COUNT // (camera.width * camera.height))
        for start in range(0, len(indices), batch_size):
            progress_callback(sum(len(batch) for batch, _ in results))
            batch = indices[start : start + batch_size]
            results.append((batch, function(*stack_views([arguments[i] for i in batch], device))))
    return results


def map_view_batches[Result](
    function: Callable[..., Result],
    get_arguments: Callable[[int], tuple[Any, ...]],
    view_count: int,
    device: torch.device,
    progress_callback: Callable[[int], None] = lambda _: None,
) -> list[Result]:
    """Run `map_batches`, and return one result per view."""
    results: dict[int, Result] = {}
    for indices, result in map_batches(function, get_arguments, view_count, device, progress_callback):
        view_results = _unstack_views(result, len(indices)) if is_launch_bound(device) else [result]
        results.update(zip(indices, view_results, strict=True))
    return [results[i] for i in range(view_count)]


def stack_views(values: Sequence[Any], device: torch.device) -> Any:
    """Combine one value per view into the value of a batch.

    Lists and named tuples are stacked by element, and the fields of a dataclass at their first use. Numbers and arrays
    become PerView values, network parameters are shared, and other values are collected in a tuple.
    """
    first = values[0]
    if first is None or isinstance(first, nn.Parameter | nn.Module):
        return first
    if isinstance(first, Tensor):
        return _stack_tensors(values)
    if isinstance(first, Camera):
        return CameraBatch(values, device)
    if isinstance(first, int | float | np.ndarray):
        return stack_per_view(values)
    if isinstance(first, list) or hasattr(first, "_fields"):
        elements = [stack_views(column, device) for column in zip(*values, strict=True)]
        return elements if isinstance(first, list) else first._make(elements)
    if is_dataclass(first):
        batch: Any = object.__new__(_create_batch_type(first.__class__))
        vars(batch).update(stacked_views=values, device=device)
        return batch
    return tuple(values)


def list_views[View](view: View) -> Sequence[View]:
    """Return the views that `stack_views` combined into the dataclass `view`, or else `view` itself."""
    return getattr(view, "stacked_views", [view])


@cache
def _create_batch_type(view_type: Any) -> type:
    """Return a subclass of the dataclass `view_type` that stacks a field only if it is read, which saves the copies."""

    def create_property(name: str) -> Any:
        return cached_property(lambda self: stack_views([getattr(v, name) for v in self.stacked_views], self.device))

    properties = {field.name: create_property(field.name) for field in fields(view_type)}
    return type(f"{view_type.__name__}Batch", (view_type,), properties)


def _stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors`, without a copy if `_unstack_views` made them from one tensor."""
    origins = [getattr(tensor, "batch_origin", (None, None)) for tensor in tensors]
    source = origins[0][0]
    is_whole = source is not None and source.shape[BATCH_AXIS] == len(tensors)
    if source is not None and is_whole and all(a is source and k == i for i, (a, k) in enumerate(origins)):
        return source
    return torch.stack(list(tensors), BATCH_AXIS) if len(tensors) > 1 else tensors[0].unsqueeze(BATCH_AXIS)


def _unstack_views(batch: Any, view_count: int) -> Sequence[Any]:
    """Invert `stack_views`."""
    if isinstance(batch, Tensor) and not isinstance(batch, nn.Parameter):
        tensors = [batch.select(BATCH_AXIS, k) for k in range(view_count)]
        for k, tensor in enumerate(tensors):
            vars(tensor)["batch_origin"] = batch, k
        return tensors
    if isinstance(batch, CameraBatch):
        return batch.cameras
    if isinstance(batch, np.ndarray):
        return list(np.moveaxis(batch[..., 0, 0], -1, 0))
    if isinstance(batch, list | tuple):
        columns = [_unstack_views(element, view_count) for element in batch]
        return [type(batch)(row) for row in zip(*columns, strict=True)]
    if hasattr(batch, "stacked_views"):
        return list_views(batch)
    if is_dataclass(batch) and not isinstance(batch, type):
        views = [object.__new__(type(batch)) for _ in range(view_count)]
        for field in fields(batch):
            for view, value in zip(views, _unstack_views(getattr(batch, field.name), view_count), strict=True):
                vars(view)[field.name] = value
        return views
    return [batch] * view_count


def _describe_sizes(value: Any) -> Hashable:
    """Return a key that is equal for values that can be stacked."""
    if isinstance(value, list):
        return tuple(map(_describe_sizes, value))
    if isinstance(value, Tensor):
        return value.shape
    if hasattr(value, "camera"):
        return value.camera.width, value.camera.height
    if is_dataclass(value):
        return tuple(_describe_sizes(getattr(value, field.name)) for field in fields(value))
    return value is None
