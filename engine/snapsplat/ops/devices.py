"""Device selection, and transfers between the host and the device."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsplat.core.errors import InputError

CPU = torch.device("cpu")
LAUNCH_BOUND_DEVICE_TYPES = {"cuda", "meta"}
MAX_CONSTANT_COUNT = 256


def is_launch_bound(device: torch.device) -> bool:
    """Return whether the time on `device` follows the number of operations, rather than the number of pixels."""
    return device.type in LAUNCH_BOUND_DEVICE_TYPES


def select_device(name: str) -> torch.device:
    """Return the device for `name`: "cpu", "cuda", or "auto", which prefers CUDA."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    elif name == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "device cuda was requested, but torch finds no NVIDIA GPU; run `snapsplat doctor` for the cause",
            parameter="device",
        )
    return torch.device(name)


def copy_to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy host `values` to `device`, floats as float32. Unlike `torch.tensor`, this does not synchronize a GPU."""
    array = np.array(values, order="C")  # kernels assume contiguous tables
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array)
    return tensor.to(device, non_blocking=True)


def get_device_constant(values: ArrayLike, device: torch.device) -> Tensor:
    """Return a shared, contiguous copy of the few host `values` on `device`, which must not be modified."""
    array = np.asarray(values)
    return _copy_constant(array.tobytes(), array.dtype.str, array.shape, device)


@lru_cache(MAX_CONSTANT_COUNT)
@torch.inference_mode(False)
def _copy_constant(data: bytes, dtype: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return copy_to_device(np.frombuffer(data, dtype).reshape(shape), device)


def compute_in_chunks(compute_chunk: Callable[[slice], Tensor], count: int, chunk_size: int) -> Tensor:
    """Concatenate `compute_chunk` over slices of `range(count)`, halving `chunk_size` on each out-of-memory error."""
    chunks, start = [], 0
    while start < count:
        try:
            chunks.append(compute_chunk(slice(start, start + chunk_size)))
        except torch.OutOfMemoryError:
            if chunk_size == 1:
                raise
            chunk_size = min(chunk_size, count) // 2 or 1
        else:
            start += chunk_size
    return torch.cat(chunks)


def move_to_cpu(value: Any) -> Any:
    """Return a copy of `value` with all tensors on the CPU, recursing into dataclasses and lists."""
    if isinstance(value, list):
        return [move_to_cpu(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: move_to_cpu(getattr(value, field.name)) for field in fields(value)})
    return value.cpu() if isinstance(value, Tensor) else value
