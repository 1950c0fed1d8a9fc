"""Choose the packages that a CUDA build of torch lacks for running Triton kernels."""

import shutil
import sys
from pathlib import Path

from snapsplat.core.system.gpu_detection import (
    C_COMPILER_REQUIREMENT,
    MIN_TRITON_CAPABILITY,
    TRITON_WINDOWS_REQUIREMENT,
    detect_nvidia_gpu,
)


def select_compiler_requirement(environment: Path) -> str | None:
    """Return the requirement to add to the virtual environment `environment`, or None if it needs none."""
    is_windows = sys.platform == "win32"
    site_packages = "Lib/site-packages" if is_windows else "lib/python*/site-packages"
    if not any(environment.glob(f"{site_packages}/torch/lib/*torch_cuda.*")):
        return None
    if (gpu := detect_nvidia_gpu()) is None or gpu.compute_capability < MIN_TRITON_CAPABILITY:
        return None
    if is_windows:
        return TRITON_WINDOWS_REQUIREMENT
    return None if shutil.which("gcc") or shutil.which("clang") else C_COMPILER_REQUIREMENT
