"""The GPU backends of each stage, and the description of those that made a result."""

from dataclasses import replace

import torch

from snapsplat.core.splats import Splats
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.kernel import Kernel
from snapsplat.optimize.dense.dispatch import TRITON_STEP
from snapsplat.rasterizer.dispatch import TRITON_RASTERIZER
from snapsplat.rasterizer.gsplat_impl import GSPLAT
from snapsplat.stereo.kernels.registry import STEREO_KERNELS

CPU_BACKEND_NAME = "numba"
STAGE_BACKENDS: dict[str, tuple[OptionalBackend, ...]] = {
    "stereo": tuple(kernel.backend for kernel in STEREO_KERNELS),
    "rasterizer": (TRITON_RASTERIZER, GSPLAT),
    "dense optimization": (TRITON_STEP,),
}


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def record_backends(splats: Splats, device: torch.device, rasterizer: OptionalBackend | None = None) -> Splats:
    """Return `splats` with the names of `device` and of each stage's backend. A `rasterizer` of None means numba."""
    stereo_names = {_get_kernel_backend_name(kernel, device) for kernel in STEREO_KERNELS}
    backends = {"stereo": " and ".join(sorted(stereo_names))}
    if splats.completion is not None:
        backends["dense optimization"] = _get_backend_name(TRITON_STEP, device)
    if splats.input_psnr is not None:  # only a slider's draft has not been rendered
        backends["rasterizer"] = _get_backend_name(rasterizer, device)
    return replace(splats, device=get_device_name(device), backends=backends)


def _get_kernel_backend_name(kernel: Kernel, device: torch.device) -> str:
    uses_reference = device.type != "cpu" and not (kernel.falls_back_to_cpu or kernel.backend.is_available(device))
    return "torch" if uses_reference else _get_backend_name(kernel.backend, device)


def _get_backend_name(backend: OptionalBackend | None, device: torch.device) -> str:
    return backend.name if backend and backend.is_available(device) else CPU_BACKEND_NAME
