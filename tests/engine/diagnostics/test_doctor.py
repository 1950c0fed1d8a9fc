"""`snapsplat doctor`."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from snapsplat.cli import self_test
from snapsplat.core.system.gpu_detection import GpuInfo
from snapsplat.diagnostics import checks
from snapsplat.diagnostics.gpu_checks import check_triton
from snapsplat.ops.backend import OptionalBackend


def get_check_results():
    return {check.name: check for check in checks.run_checks()}


def test_a_complete_installation_passes():
    assert [check for check in checks.run_checks() if not check.ok] == []


@pytest.mark.parametrize(
    ("module", "check_name"), [("torch", "Reconstruction"), ("numpy", "Splat files"), ("av", "Video")]
)
def test_the_command_names_a_broken_library_and_its_remedy(tmp_path, module, check_name):
    (tmp_path / f"{module}.py").write_text("raise OSError('libfoo.so is missing\\nsecond line')")
    command = [sys.executable, "-m", "snapsplat", "doctor"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    line = next(line for line in result.stdout.splitlines() if check_name in line)
    assert line.startswith("FAILED")
    assert line.endswith("libfoo.so is missing")
    assert f"--force-reinstall {module}" in result.stdout


def test_a_gpu_that_torch_cannot_use_gets_a_compatible_build_as_its_remedy(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checks, "detect_nvidia_gpu", lambda: GpuInfo("GTX 1080", 6.1, 580))
    device = get_check_results()["Device"]
    assert device.ok
    assert device.detail.startswith("CPU")
    assert '--torch-backend cu126 "torch==2.14.*"' in device.remedy


def test_the_checks_never_load_pycolmap_beside_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)  # importing it in this process now fails
    assert get_check_results()["Solving cameras"].detail.startswith("pycolmap 4")


@pytest.mark.parametrize(
    ("source", "expected"),
    [("raise OSError('libfoo.so is missing\\nsecond line')", "OSError: libfoo.so is missing"), ("exit(3)", "status 3")],
)
def test_a_broken_pycolmap_is_reported_with_its_cause(monkeypatch, tmp_path, source, expected):
    (tmp_path / "pycolmap.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    is_ok, detail, remedy = checks._check_pycolmap()
    assert not is_ok and detail.endswith(expected) and remedy.endswith("--force-reinstall pycolmap")


def test_a_missing_visual_cpp_runtime_ends_the_install_with_its_own_message(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    monkeypatch.setattr(checks, "ctypes", Mock(CDLL=Mock(side_effect=FileNotFoundError)))
    with pytest.raises(SystemExit, match=r"vcruntime140\.dll is missing\. Install the Microsoft Visual C\+\+ Redist"):
        self_test.main(tmp_path)


def test_a_failed_gpu_backend_is_reported_with_its_cause_and_does_not_fail_the_install(monkeypatch, tmp_path):
    probe = Mock(side_effect=RuntimeError("Failed to find C compiler"))
    backends = {stage: (OptionalBackend("Triton", stage, probe),) for stage in ("stereo", "rasterizer")}
    monkeypatch.setattr("snapsplat.pipeline.backends.STAGE_BACKENDS", backends)
    monkeypatch.setattr(OptionalBackend, "_get_result_file", lambda *_: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 6))
    results = [checks.CheckResult("Device", True, "RTX 3060"), checks.CheckResult("Triton", *check_triton())]
    monkeypatch.setattr(self_test, "run_checks", lambda: results)
    monkeypatch.setattr(self_test, "compile_kernels", Mock())
    self_test.main(tmp_path)
    device_name, failure = (tmp_path / "device.txt").read_text("utf-8").splitlines()
    assert device_name == "RTX 3060"
    assert failure.startswith("Triton: stereo, rasterizer: RuntimeError: Failed to find C compiler")
    assert "ziglang" in failure
