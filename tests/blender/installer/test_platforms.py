"""The installer's choices on other platforms and GPUs, simulated."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from bl_ext.user_default.snapsplat.addon.installer import install_directory, install_thread, kernel_compiler

from snapsplat.core.system.gpu_detection import C_COMPILER_REQUIREMENT, TRITON_WINDOWS_REQUIREMENT, GpuInfo

WINDOWS_CUDA_LIBRARY = "Lib/site-packages/torch/lib/torch_cuda.dll"
LINUX_CUDA_LIBRARY = "lib/python3.14/site-packages/torch/lib/libtorch_cuda.so"


@pytest.mark.parametrize(
    ("platform", "library", "capability", "compiler", "expected"),
    [
        ("win32", WINDOWS_CUDA_LIBRARY, 12.0, None, TRITON_WINDOWS_REQUIREMENT),
        ("win32", WINDOWS_CUDA_LIBRARY, 7.5, "gcc", TRITON_WINDOWS_REQUIREMENT),
        ("win32", WINDOWS_CUDA_LIBRARY, 6.1, None, None),
        ("win32", "Lib/site-packages/torch/lib/torch_cpu.dll", 8.6, None, None),
        ("linux", LINUX_CUDA_LIBRARY, 8.6, None, C_COMPILER_REQUIREMENT),
        ("linux", LINUX_CUDA_LIBRARY, 8.6, "clang", None),
    ],
)
def test_only_what_triton_lacks_is_installed(monkeypatch, tmp_path, platform, library, capability, compiler, expected):
    (tmp_path / library).parent.mkdir(parents=True)
    (tmp_path / library).touch()
    monkeypatch.setattr(kernel_compiler, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(kernel_compiler, "shutil", SimpleNamespace(which=lambda name: name == compiler))
    monkeypatch.setattr(kernel_compiler, "detect_nvidia_gpu", lambda: GpuInfo("GPU", capability, 580))
    assert kernel_compiler.select_compiler_requirement(tmp_path) == expected


def test_the_triton_extra_has_the_installers_requirements():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = [line.partition(";")[0] for line in project["optional-dependencies"]["triton"]]
    assert requirements == [TRITON_WINDOWS_REQUIREMENT, C_COMPILER_REQUIREMENT]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("C:/Users/Zoë/apps/../engine", r"\\?\C:\Users\Zoë\engine"),
        (r"\\server\share\engine", r"\\?\UNC\server\share\engine"),
        (r"\\?\D:\engine", r"\\?\D:\engine"),
    ],
)
def test_windows_deletes_through_an_extended_length_path(monkeypatch, path, expected):
    monkeypatch.setattr(install_directory, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(install_directory, "shutil", Mock())
    install_directory.remove_tree(Path(path))
    install_directory.shutil.rmtree.assert_called_once_with(expected, False)


def test_uv_gets_a_studios_certificate_file_but_not_blenders(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(Path(sys.prefix, "lib/python3.13/site-packages/certifi/cacert.pem")))
    assert "SSL_CERT_FILE" not in install_thread.get_command_environment()
    for name in "studio.pem", "certifi/cacert.pem":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
        assert install_thread.get_command_environment()["SSL_CERT_FILE"] == str(tmp_path / name)
