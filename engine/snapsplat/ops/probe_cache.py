"""The results of the backends' probes, stored on disk so that each probe runs once per machine."""

import hashlib
import json
import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

import snapsplat
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.gpu_detection import query_nvidia_smi
from snapsplat.ops.toolchain import get_cache_directory

DISTRIBUTIONS = ("triton", "triton-windows", "gsplat", "ziglang")
BUILD_TOOLS = ("gcc", "clang", "cl", "nvcc")
BUILD_VARIABLES = ("CC", "CUDA_HOME", "TRITON_INTERPRET")


class ProbeResultFile:
    """The probe result of the backend `backend_id` for one GPU model in this Python environment."""

    def __init__(self, backend_id: str, device: torch.device) -> None:
        name = hashlib.sha256(repr((backend_id, torch.cuda.get_device_name(device), sys.prefix)).encode()).hexdigest()
        self._path = get_cache_directory() / "backends" / f"{name[:32]}.json"

    def read_failure(self) -> str | None:
        """Return the stored failure, or None for a success. Raise LookupError if there is no current probe result."""
        with suppress(OSError, ValueError, TypeError):
            document = json.loads(self._path.read_bytes())
            if document["environment"] == describe_environment():
                return document["failure"]
        raise LookupError(self._path)

    def write_failure(self, failure: str | None) -> None:
        # With a read-only cache directory, each process runs the probe again.
        with suppress(OSError), write_atomically(self._path) as temp_path:
            temp_path.write_text(json.dumps({"failure": failure, "environment": describe_environment()}, indent=1))

    def delete_result(self) -> None:
        with suppress(OSError):
            self._path.unlink()


@cache
def describe_environment() -> dict[str, str | None]:
    """Return everything other than the GPU model that a probe result depends on."""
    source_hash = hashlib.sha256()
    for path in sorted(Path(snapsplat.__file__).parent.rglob("*.py")):
        source_hash.update(path.read_bytes())
    return {
        "driver": " ".join(query_nvidia_smi("driver_version")[:1]),
        "source": source_hash.hexdigest(),
        "python": sys.version,
        "torch": str(torch.__version__),
        **{name: find_version(name) for name in DISTRIBUTIONS},
        **{name: shutil.which(name) for name in BUILD_TOOLS},
        **{name: os.environ.get(name) for name in BUILD_VARIABLES},
    }


def find_version(distribution: str) -> str | None:
    """Return the version of `distribution` without importing it, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
