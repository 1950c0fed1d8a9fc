"""Selection of the rasterizer's backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.ops.backend import OptionalBackend, select_backend
from snapsplat.rasterizer import gsplat_impl
from snapsplat.rasterizer.gsplat_impl import GSPLAT
from snapsplat.rasterizer.probe import Rasterizer, compare_with_reference

_preferred_rasterizer = ContextVar("preferred_rasterizer", default="auto")


def _import_triton_rasterizer() -> Rasterizer:
    from snapsplat.rasterizer.triton_impl.autograd import rasterize_gaussians

    return rasterize_gaussians


TRITON_RASTERIZER = OptionalBackend(
    "Triton", GSPLAT.consequence, lambda device: compare_with_reference(_import_triton_rasterizer(), device)
)


@contextmanager
def prefer_rasterizer(name: str) -> Iterator[None]:
    """Within the block, this thread tries the backend `name` first. `name` is a value of `Settings.rasterizer`."""
    token = _preferred_rasterizer.set(name)
    try:
        yield
    finally:
        _preferred_rasterizer.reset(token)


def select_rasterizer_backend(device: torch.device, progress: Progress = NULL_PROGRESS) -> OptionalBackend | None:
    """Return the first backend that works on `device`, or None for numba. Each failure is reported to `progress`."""
    is_gsplat_first = _preferred_rasterizer.get() == "gsplat"
    candidates = (GSPLAT, TRITON_RASTERIZER) if is_gsplat_first else (TRITON_RASTERIZER, GSPLAT)
    return select_backend(candidates, device, progress)


def select_gpu_rasterizer(device: torch.device) -> Rasterizer | None:
    """Return the function of the selected backend, or None if the numba rasterizer must do the work."""
    if (backend := select_rasterizer_backend(device)) is None:
        return None
    return gsplat_impl.rasterize_gaussians if backend is GSPLAT else _import_triton_rasterizer()
