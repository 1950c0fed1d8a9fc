"""Which rasterizer a GPU gets, and how gsplat is loaded. The meta device substitutes for a GPU."""

import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from progress_recorder import ProgressRecorder
from snapsplat import Camera, InputError
from snapsplat.ops.backend import OptionalBackend
from snapsplat.pipeline import api
from snapsplat.rasterizer import dispatch, gsplat_impl, rendering
from snapsplat.rasterizer.numba_impl import autograd as numba_impl
from splat_factories import create_random_splats

CAMERA = Camera(4, 3, 4, 4, 2, 1.5, np.eye(4))


@pytest.mark.parametrize(
    ("rasterizer", "broken_names", "expected_name", "expected_notes"),
    [
        ("auto", [], "Triton", []),
        ("triton", ["gsplat"], "Triton", []),
        ("gsplat", [], "gsplat", []),
        ("auto", ["Triton"], "gsplat", ["Triton is unavailable (ImportError: broken), so gsplat replaces it"]),
        ("gsplat", ["gsplat"], "Triton", ["gsplat is unavailable (ImportError: broken), so Triton replaces it"]),
        (
            "auto",
            ["Triton", "gsplat"],
            None,
            [f"{name} is unavailable (ImportError: broken), so the CPU runs" for name in ("Triton", "gsplat")],
        ),
    ],
)
def test_render_uses_the_first_working_backend_and_reports_each_failure_once(
    monkeypatch, rasterizer, broken_names, expected_name, expected_notes
):
    for attribute, name in ("TRITON_RASTERIZER", "Triton"), ("GSPLAT", "gsplat"):
        probe = Mock(side_effect=ImportError("broken") if name in broken_names else None)
        monkeypatch.setattr(dispatch, attribute, OptionalBackend(name, "the CPU runs", probe))
    monkeypatch.setattr(dispatch, "_import_triton_rasterizer", lambda: "Triton")
    monkeypatch.setattr(gsplat_impl, "rasterize_gaussians", "gsplat")
    selected_names, progress = [], ProgressRecorder()

    def record_selection(gaussians, *_):
        selected_names.append(dispatch.select_gpu_rasterizer(gaussians.means.device))
        return rendering.RenderOutput(torch.zeros(3, 3, 4), torch.zeros(3, 4), torch.zeros(3, 4))

    monkeypatch.setattr(api, "select_device", lambda name: torch.device("meta"))
    monkeypatch.setattr(api, "render_gaussians", record_selection)
    for _ in range(2):
        api.render(create_random_splats(), CAMERA, rasterizer=rasterizer, progress=progress)
    assert selected_names == [expected_name] * 2
    assert progress.text.splitlines() == expected_notes


def test_an_unknown_rasterizer_is_refused():
    with pytest.raises(InputError, match="rasterizer must be auto, triton or gsplat, not 'vulkan'"):
        api.render(create_random_splats(), CAMERA, rasterizer="vulkan")


def test_the_gsplat_probe_rejects_wrong_gradients(monkeypatch):
    def rasterize_with_wrong_gradients(tensors, *arguments):
        means, *others = tensors
        return numba_impl.rasterize_gaussians((2 * means - means.detach(), *others), *arguments)

    monkeypatch.setattr(gsplat_impl, "rasterize_gaussians", numba_impl.rasterize_gaussians)
    gsplat_impl._probe_gsplat(torch.device("cpu"))
    monkeypatch.setattr(gsplat_impl, "rasterize_gaussians", rasterize_with_wrong_gradients)
    with pytest.raises(RuntimeError, match="gradients of the means differ"):
        gsplat_impl._probe_gsplat(torch.device("cpu"))


def test_gsplat_is_built_for_one_architecture_with_the_environments_ninja(monkeypatch, tmp_path, capsys):
    gsplat, observed = pytest.importorskip("gsplat"), []

    def record_build(*_):
        print("building")
        observed.extend([os.environ["TORCH_CUDA_ARCH_LIST"], shutil.which("ninja")])

    for name, value in {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path, "TORCH_CUDA_ARCH_LIST": "7.5 9.0"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(gsplat, "quat_scale_to_covar_preci", record_build)
    with pytest.raises(FileNotFoundError, match="needs the CUDA Toolkit"):
        gsplat_impl.load_kernels.__wrapped__(torch.device("cpu"))

    (tmp_path / "include").mkdir()
    (tmp_path / "include/cuda_runtime.h").touch()
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    gsplat_impl.load_kernels.__wrapped__(torch.device("cpu"))
    assert observed[0] == "8.6" and observed[1] is not None
    assert (os.environ["PATH"], os.environ["TORCH_CUDA_ARCH_LIST"]) == (str(tmp_path), "7.5 9.0")
    assert capsys.readouterr().out == ""
