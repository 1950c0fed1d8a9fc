"""What a result says about the device and the backends that made it."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from snapsplat import Reconstruction, Settings
from snapsplat.ops.backend import OptionalBackend
from snapsplat.pipeline import backends, reconstruction
from snapsplat.rasterizer import dispatch
from splat_factories import create_random_splats


def test_a_reconstruction_names_its_backends_and_prefers_the_requested_rasterizer(three_view_capture, monkeypatch):
    requested_names = set()

    def record_candidates(candidates, *_):
        requested_names.add(candidates[0].name)

    monkeypatch.setattr(dispatch, "select_backend", record_candidates)
    settings = Settings(resolution=64, device="cpu", refine=1, weights="none", rasterizer="gsplat")
    geometry = reconstruction.solve_geometry(three_view_capture, settings)
    splats = Reconstruction(three_view_capture, settings, geometry=geometry).create_splats(settings)
    assert requested_names == {"gsplat"}
    assert (splats.device, splats.backends) == ("CPU", {"stereo": "numba", "rasterizer": "numba"})
    assert splats.describe_backends() == "CPU with numba"


def test_a_failed_backend_is_not_named(monkeypatch):
    working, broken = (OptionalBackend("Triton", "", Mock(side_effect=error)) for error in (None, ImportError))
    monkeypatch.setattr(
        backends, "STEREO_KERNELS", [Mock(backend=b, falls_back_to_cpu=False) for b in (working, broken)]
    )
    monkeypatch.setattr(backends, "TRITON_STEP", broken)
    splats = replace(create_random_splats(), completion=1.0, input_psnr=30.0)
    result = backends.record_backends(splats, torch.device("meta"), OptionalBackend("gsplat", "", Mock()))
    assert result.backends == {"stereo": "Triton and torch", "dense optimization": "numba", "rasterizer": "gsplat"}


def test_the_pipeline_imports_without_the_libraries_that_the_gpu_check_does_not_need():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['av', 'OpenEXR', 'pycolmap', 'plyfile', 'pillow_heif']));"
        "import snapsplat.pipeline.api, snapsplat.pipeline.reconstruction"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_views_batched_as_on_a_gpu_decode_at_the_working_resolution(three_view_capture, monkeypatch):
    settings = Settings(resolution=64, device="cpu", weights="none")
    geometry = reconstruction.solve_geometry(three_view_capture, settings)
    expected = Reconstruction(three_view_capture, settings, geometry=geometry).decode(1, 0)
    monkeypatch.setattr("snapsplat.ops.devices.LAUNCH_BOUND_DEVICE_TYPES", {"cpu"})
    actual = Reconstruction(three_view_capture, settings, geometry=geometry).decode(1, 0)
    assert len(actual) == pytest.approx(len(expected), rel=0.01)
    assert actual.sh[0].mean(0) == pytest.approx(expected.sh[0].mean(0), abs=0.01)
