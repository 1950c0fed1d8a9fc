"""What an install will fetch, from where, and how much room it takes."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from snapsplat.drivers import CPU_BUILD, TorchBuild, nvidia_card, torch_build
from snapsplat.errors import InputError

CPU_SIZE = 1.8e9  # bytes on disk, roughly
CUDA_SIZE = 6.5e9
UNPACKED = 3.5  # bytes on disk for each byte of a wheel, roughly
BLENDER_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SUPPORTED_PYTHON_VERSIONS = ("3.13", "3.14")  # `requires-python` in pyproject.toml
DOWNLOADED_PYTHON = "3.14"  # .python-version, on which the engine's tests run


@dataclass(frozen=True)
class Plan:
    summary: str
    size: float  # bytes on disk
    python: str  # the version
    build: TorchBuild = CPU_BUILD
    wheels: Path | None = None  # an offline folder, the only source if given


def online(*, use_gpu: bool) -> Plan:
    card = nvidia_card() if use_gpu else None
    build = torch_build(card)
    if card and build != CPU_BUILD:
        return Plan(f"PyTorch for the {card.name}", CUDA_SIZE, DOWNLOADED_PYTHON, build)
    why = f" (none fits the {card.name} with driver {card.driver})" if card else ""
    return Plan(f"PyTorch for the CPU{why}", CPU_SIZE, DOWNLOADED_PYTHON)


def offline(folder: Path) -> Plan:
    wheels = list(folder.glob("*.whl"))
    if not wheels:
        raise InputError(f"{folder}: there are no wheels (.whl) here; choose another folder, or none to download")
    # A wheel whose two tags agree, such as cp313-cp313, runs on that Python alone.
    minors = {match[1] for wheel in wheels if (match := re.search(r"-cp3(\d+)-cp3\1-", wheel.name))}
    versions = [f"3.{minor}" for minor in sorted(minors, key=int)]
    supported = [version for version in versions if version in SUPPORTED_PYTHON_VERSIONS]
    if versions and not supported:
        raise InputError(
            f"{folder}: these wheels are for Python {', '.join(versions)}, but the engine needs "
            f"{' or '.join(SUPPORTED_PYTHON_VERSIONS)}; download them again with Python {BLENDER_PYTHON}"
        )
    python = supported[-1] if supported and BLENDER_PYTHON not in supported else BLENDER_PYTHON
    size = UNPACKED * sum(wheel.stat().st_size for wheel in wheels)
    return Plan(f"The wheels in {folder}", size, python, wheels=folder)
