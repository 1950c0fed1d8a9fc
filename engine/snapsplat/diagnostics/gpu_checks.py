"""The checks of the GPU backends. They run every probe again, which replaces the cached probe results."""

import sys
from importlib.util import find_spec

from snapsplat.core.system.gpu_detection import (
    C_COMPILER_REQUIREMENT,
    MIN_TRITON_CAPABILITY,
    TRITON_WINDOWS_REQUIREMENT,
)
from snapsplat.diagnostics.remedies import format_install_command

NO_GPU_RESULT = True, "not used without an NVIDIA GPU", ""


def check_triton() -> tuple[bool, str, str]:
    import torch

    if not torch.cuda.is_available():
        return NO_GPU_RESULT
    if (capability := float("{}.{}".format(*torch.cuda.get_device_capability()))) < MIN_TRITON_CAPABILITY:
        return True, f"off: it needs compute capability {MIN_TRITON_CAPABILITY}, and the GPU has {capability}", ""
    from snapsplat.pipeline.backends import STAGE_BACKENDS
    from snapsplat.rasterizer.gsplat_impl import GSPLAT

    device, failed_stages = torch.device("cuda"), dict[str, dict[str, None]]()  # cause -> ordered set of stages
    for stage, backends in STAGE_BACKENDS.items():
        for backend in backends:
            if backend is not GSPLAT:
                backend.discard_probe_result(device)
                if failure := backend.get_failure(device):
                    failed_stages.setdefault(failure, {})[stage] = None
    if not failed_stages:
        return True, f"every kernel matches its reference ({', '.join(STAGE_BACKENDS)})", ""
    detail = "; ".join(f"{', '.join(stages)}: {failure}" for failure, stages in failed_stages.items())
    return False, detail, f"Slower backends replace it. {_get_triton_remedy(detail)}"


def _get_triton_remedy(failure: str) -> str:
    if sys.platform == "win32" and not find_spec("triton"):
        return "Run: " + format_install_command(f'"{TRITON_WINDOWS_REQUIREMENT}"')
    if "C compiler" in failure:
        return "Install gcc, or run: " + format_install_command(f'"{C_COMPILER_REQUIREMENT}"')
    if "CalledProcessError" in failure:
        return "Its launcher is compiled against Python.h: install this Python's headers, or use a Python from uv."
    return "Update the NVIDIA driver, and check again."


def check_gsplat() -> tuple[bool, str, str]:
    """The first check with a CUDA Toolkit compiles gsplat, which takes minutes."""
    import torch

    if not torch.cuda.is_available():
        return NO_GPU_RESULT
    if not find_spec("gsplat"):
        return True, "off: this second rasterizer is optional, and not installed", ""
    from snapsplat.ops.probe_cache import find_version
    from snapsplat.rasterizer.gsplat_impl import GSPLAT

    GSPLAT.discard_probe_result(device := torch.device("cuda"))
    if (failure := GSPLAT.get_failure(device)) is None:
        return True, f"gsplat {find_version('gsplat')} matches the reference", ""
    command = format_install_command("gsplat", "packaging")
    return False, failure, f"Install the CUDA Toolkit {torch.version.cuda} and a C++ compiler, and run: {command}"
