"""Detect the NVIDIA GPU and select a torch build for it. Installers call this, so it must not import torch."""

import subprocess
from dataclasses import dataclass

TESTED_TORCH_VERSION = "2.16"  # the tests run on this release, so installers take none that is newer
TIMEOUT_SECONDS = 15  # for nvidia-smi, which needs several seconds to wake a suspended GPU
# Triton supports 8.0 and later. On 7.5 it compiles without matrix units, and the probes decide.
MIN_TRITON_CAPABILITY = 7.5
# torch's Windows builds have no Triton. This fork bundles ptxas and a C compiler. Its version need not match torch's,
# which matters only to `torch.compile`. The `triton` extra in pyproject.toml has the same requirements.
TRITON_WINDOWS_REQUIREMENT = "triton-windows>=3.6,<3.10"
# On Linux torch includes Triton, which compiles its launcher with gcc, clang or CC.
C_COMPILER_REQUIREMENT = "ziglang>=0.17"


@dataclass(frozen=True)
class GpuInfo:
    name: str
    compute_capability: float
    driver_version: int  # the major version


@dataclass(frozen=True)
class TorchBuild:
    backend: str  # a value of uv's --torch-backend
    torch_version: str  # the newest tested release that is built for `backend`
    min_driver_version: int = 0
    min_capability: float = 0.0
    max_capability: float = float("inf")  # exclusive

    @property
    def requirement(self) -> str:
        return f"torch=={self.torch_version}.*"

    def is_compatible(self, gpu: GpuInfo) -> bool:
        has_kernels = self.min_capability <= gpu.compute_capability < self.max_capability
        return has_kernels and gpu.driver_version >= self.min_driver_version


CPU_BUILD = TorchBuild("cpu", TESTED_TORCH_VERSION)
# Newest torch first, from the CUDA support matrix in PyTorch's RELEASE.md. Any CUDA 13.x runs on driver 580.
# uv's `auto` backend checks only the driver, and so gives a GTX 10 card a build that has no kernels for it.
CUDA_BUILDS = (
    TorchBuild("cu132", TESTED_TORCH_VERSION, min_driver_version=580, min_capability=7.5),
    TorchBuild("cu126", "2.14", min_driver_version=528, min_capability=5.0, max_capability=10.0),
    TorchBuild("cu128", "2.11", min_driver_version=570, min_capability=10.0),
)


def query_nvidia_smi(*properties: str) -> list[str]:
    """Return one comma-separated line of `properties` per GPU, or [] if nvidia-smi is absent or fails."""
    try:
        output = subprocess.run(
            ["nvidia-smi", f"--query-gpu={','.join(properties)}", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=TIMEOUT_SECONDS,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    return output.strip().splitlines()


def detect_nvidia_gpu() -> GpuInfo | None:
    """Return the GPU with the highest compute capability, or None if nvidia-smi reports none."""
    rows = (line.rsplit(",", 2) for line in query_nvidia_smi("name", "compute_cap", "driver_version"))
    try:
        gpus = [GpuInfo(name, float(capability), int(driver.split(".")[0])) for name, capability, driver in rows]
    except ValueError:
        return None
    return max(gpus, key=lambda gpu: gpu.compute_capability, default=None)


def select_torch_build(gpu: GpuInfo | None) -> TorchBuild:
    """Return the build of the newest torch that supports `gpu` and its driver, or CPU_BUILD."""
    return next((build for build in CUDA_BUILDS if gpu and build.is_compatible(gpu)), CPU_BUILD)
