"""The checks of `snapsplat doctor`. Dependencies are imported late, so that a broken one is reported, not raised."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec

import snapsplat
from snapsplat.core.system.gpu_detection import CPU_BUILD, detect_nvidia_gpu, select_torch_build
from snapsplat.diagnostics.gpu_checks import check_gsplat, check_triton
from snapsplat.diagnostics.remedies import format_install_command

# {feature: {module: distribution}}
LIBRARY_GROUPS = {
    "Reconstruction": {"torch": "torch", "numba": "numba", "jaxtyping": "jaxtyping", "safetensors": "safetensors"},
    "Splat files": {"numpy": "numpy", "plyfile": "plyfile"},
    "Photos": {"PIL.Image": "pillow", "cv2": "opencv-python-headless"},
    "HEIC and EXR": {"pillow_heif": "pillow-heif", "OpenEXR": "OpenEXR"},
    "Video": {"av": "av"},
    "Record3D depth": {"lzfse": "lzfse"},
    "Command line": {"rich": "rich", "jinja2": "jinja2"},
}
GPU_BACKEND_CHECKS = {"Triton": check_triton, "gsplat": check_gsplat}
VISUAL_CPP_LIBRARIES = ("vcruntime140.dll", "vcruntime140_1.dll", "msvcp140.dll")  # those that torch loads first
VISUAL_CPP_URL = "https://aka.ms/vs/17/release/vc_redist.x64.exe"
MIN_TEMP_SPACE_BYTES = 1e9  # the server sends splats to Blender through temporary files


@dataclass(frozen=True)
class CheckResult:
    """An absent optional dependency is `ok`, and `remedy` says how to install it."""

    name: str
    ok: bool
    detail: str
    remedy: str = ""


def run_checks() -> list[CheckResult]:
    """Run every check. Each returns (ok, detail, remedy); an exception counts as a failure."""
    probes: dict[str, Callable[[], tuple[bool, str, str]]] = {
        "Engine": _check_engine,
        **({"Visual C++ runtime": _check_visual_cpp_runtime} if sys.platform == "win32" else {}),
        **{name: partial(_check_libraries, modules) for name, modules in LIBRARY_GROUPS.items()},
        "Solving cameras": _check_pycolmap,
        "Device": _check_device,
        **GPU_BACKEND_CHECKS,
        "Temporary directory": _check_temp_directory,
        "Clusters": _check_dask,
    }
    results = []
    for name, probe in probes.items():
        try:
            results.append(CheckResult(name, *probe()))
        except Exception as error:
            results.append(
                CheckResult(name, False, _format_error(error), "Fix the failures above, or install SnapSplat again.")
            )
    return results


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def _check_engine() -> tuple[bool, str, str]:
    return True, f"SnapSplat {snapsplat.__version__}, Python {platform.python_version()}, {sys.executable}", ""


def _check_visual_cpp_runtime() -> tuple[bool, str, str]:
    """Without it, torch's import fails with "WinError 126", which names one of torch's own libraries."""
    for name in VISUAL_CPP_LIBRARIES:
        try:
            ctypes.CDLL(name)
        except OSError:
            return False, f"{name} is missing", f"Install the Microsoft Visual C++ Redistributable: {VISUAL_CPP_URL}"
    return True, "installed", ""


def _check_pycolmap() -> tuple[bool, str, str]:
    """Import pycolmap in a child process. On macOS it and torch each bundle libomp, and the second to start aborts."""
    result = subprocess.run(
        [sys.executable, "-P", "-X", "utf8", "-c", "import pycolmap; print(pycolmap.__version__)"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    if result.returncode == 0:
        return True, f"pycolmap {result.stdout.strip()}", ""
    # The exception is the first line of the last traceback that is not indented.
    lines = result.stderr.rpartition("Traceback (most recent call last):")[2].splitlines()
    cause = next((line for line in lines if line[:1].strip()), f"its import ended with status {result.returncode}")
    return False, cause, f"Run: {format_install_command('--force-reinstall', 'pycolmap')}"


def _check_libraries(modules: dict[str, str]) -> tuple[bool, str, str]:
    for module, distribution in modules.items():
        try:
            import_module(module)
        except Exception as error:  # a missing system library raises OSError, an ABI mismatch almost anything
            return False, _format_error(error), f"Run: {format_install_command('--force-reinstall', distribution)}"
    versions = (f"{name} {getattr(sys.modules[module], '__version__', '')}".strip() for module, name in modules.items())
    return True, ", ".join(versions), ""


def _check_device() -> tuple[bool, str, str]:
    import torch

    gpu = detect_nvidia_gpu()
    build = select_torch_build(gpu)
    reinstall_remedy = (
        "In Blender, uninstall the engine and install it again. Elsewhere, with uv, run: "
        f'uv pip install --python "{sys.executable}" --reinstall-package torch '
        f'--torch-backend {build.backend} "{build.requirement}"'
    )
    if torch.cuda.is_available():
        try:
            torch.ones(8, device="cuda").sum().item()  # a build without kernels for this GPU fails at its first launch
        except RuntimeError as error:
            return False, _format_error(error), reinstall_remedy
        properties = torch.cuda.get_device_properties(0)
        return True, f"{properties.name}, {properties.total_memory / 2**30:.0f} GB", ""
    detail = f"CPU, {torch.get_num_threads()} threads"
    if gpu is None:
        return True, detail, ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return True, detail, f"CUDA_VISIBLE_DEVICES hides the {gpu.name}."
    if build == CPU_BUILD:
        remedy = f"No torch build runs on the {gpu.name} with driver {gpu.driver_version}. A newer driver may help."
        return True, detail, remedy
    return True, detail, f"torch {torch.__version__} cannot use the {gpu.name}. {reinstall_remedy}"


def _check_temp_directory() -> tuple[bool, str, str]:
    directory = tempfile.gettempdir()
    free_bytes = shutil.disk_usage(directory).free
    ok = free_bytes >= MIN_TEMP_SPACE_BYTES
    remedy = "" if ok else "Free some disk space, or set TMPDIR to another directory."
    return ok, f"{directory}, {free_bytes / 1e9:,.1f} GB free", remedy


def _check_dask() -> tuple[bool, str, str]:
    if find_spec("distributed"):
        return True, f"dask {metadata.version('distributed')}", ""
    return True, "off: to spread batches over several machines, install dask[distributed]", ""
