"""GPU detection and the selection of a torch build."""

import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from snapsplat.core.system.gpu_detection import CPU_BUILD, CUDA_BUILDS, GpuInfo, detect_nvidia_gpu, select_torch_build


@pytest.mark.parametrize(
    ("gpu", "build"),
    [
        (None, ("cpu", "2.16")),
        (GpuInfo("RTX 4070", 8.9, 581), ("cu132", "2.16")),
        (GpuInfo("RTX 4070", 8.9, 572), ("cu126", "2.14")),
        (GpuInfo("RTX 5080", 12.0, 572), ("cu128", "2.11")),
        (GpuInfo("GTX 1080", 6.1, 581), ("cu126", "2.14")),
        (GpuInfo("RTX 3060", 8.6, 516), ("cpu", "2.16")),
        (GpuInfo("GTX 780", 3.5, 474), ("cpu", "2.16")),
    ],
)
def test_the_build_supports_both_gpu_and_driver(gpu, build):
    selected = select_torch_build(gpu)
    assert (selected.backend, selected.torch_version) == build


def test_the_package_requirements_allow_every_build():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))["project"]
    (torch,) = (requirement for requirement in map(Requirement, project["dependencies"]) if requirement.name == "torch")
    assert all(build.torch_version in torch.specifier for build in (CPU_BUILD, *CUDA_BUILDS))


@pytest.mark.skipif(os.name == "nt", reason="the stub is a shell script")
@pytest.mark.parametrize(
    ("script", "gpu"),
    [
        ("echo 'Quadro P400, 6.1, 580.65.06'; echo 'RTX A4000, 8.6, 580.65.06'", GpuInfo("RTX A4000", 8.6, 580)),
        ("echo 'NVIDIA-SMI has failed'; exit 9", None),
        ("echo 'GRID, [N/A], 470.1'", None),
    ],
)
def test_the_gpu_is_parsed_from_nvidia_smi(tmp_path, monkeypatch, script, gpu):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detect_nvidia_gpu() == gpu
