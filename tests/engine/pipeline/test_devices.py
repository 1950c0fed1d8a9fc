"""The stages' GPU behavior: simulated on the CPU and on meta tensors, and run on a GPU if there is one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from metrics import create_capture
from progress_recorder import ProgressRecorder
from snapsplat import Reconstruction, Settings
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.decode import decoder
from snapsplat.decode.network import SplatNetwork
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.fuse import fuse_views
from snapsplat.ops.backend import CPU_FALLBACK_WARNING
from snapsplat.ops.posed_image import PosedImage
from snapsplat.pipeline import reconstruction
from snapsplat.splat_sap.gaussian_plane import renderer
from snapsplat.splat_sap.gaussian_plane.network import create_untrained_network
from snapsplat.splat_sap.gaussian_plane.splatting import splat_plane
from snapsplat.splat_sap.gaussian_plane.warping import create_depth_layers
from snapsplat.stereo.kernels.registry import STEREO_KERNELS
from snapsplat.stereo.patchmatch import PyramidPass, estimate_depth_maps
from synthetic import create_camera

SETTINGS = Settings(resolution=64, device="cpu")
NOVEL_CAMERA = create_camera(0, (64, 48))


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    cameras = [create_camera(degrees, (64, 48)) for degrees in (-8, 8)]
    return create_capture(tmp_path_factory.mktemp("capture"), cameras)


@pytest.fixture(scope="module")
def geometry(capture):
    return reconstruction.solve_geometry(capture, SETTINGS)


class NoBlockingCopiesMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        return function(*args, **kwargs or {})


def test_stereo_fusion_and_the_networks_never_synchronize_the_device(geometry, monkeypatch):
    """Meta tensors have no values, so any operation that would read one back from a GPU fails on them."""
    pytest.importorskip("triton")
    monkeypatch.setattr("triton.JITFunction.__getitem__", lambda *_: lambda *_, **__: None)
    for kernel in STEREO_KERNELS:
        monkeypatch.setattr(kernel.backend, "is_available", lambda device: device.type == "meta")
    images = [
        PosedImage(view.camera, view.posed_image.image.to("meta"), view.posed_image.mask.to("meta"))
        for view in geometry.views
    ]
    plane_renderer = renderer.PlaneRenderer(geometry, create_untrained_network(torch.device("meta")))
    network, passes = SplatNetwork().to("meta"), [PyramidPass(1, True, 0), PyramidPass(1, False, 1)]
    with NoBlockingCopiesMode(), torch.no_grad():
        estimates = estimate_depth_maps(images, [[1], [0]], geometry.depth_ranges, NULL_PROGRESS, passes)
        views = [
            replace(view, posed_image=image, planes=estimate.planes, confidence=estimate.confidence)
            for view, image, estimate in zip(geometry.views, images, estimates, strict=True)
        ]
        fields = network(views, fuse_views(views, FreeSpace(views), NULL_PROGRESS))
        for source, view in zip(plane_renderer.sources, views, strict=True):
            source.view = view
        plane = plane_renderer.network(create_depth_layers(plane_renderer.sources, [0.5, 0.5], views[0].camera))
        rendered = splat_plane(plane, images, views[0].camera)
    assert fields[0].attributes.is_meta and rendered.is_meta and rendered.shape == (3, 48, 64)


def inject_out_of_memory_error(monkeypatch, module, function_name):
    """Make the next call of `function_name` in `module` raise torch.OutOfMemoryError."""
    original = getattr(module, function_name)

    def raise_once(*_, **__):
        monkeypatch.setattr(module, function_name, original)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(module, function_name, raise_once)


@pytest.mark.parametrize(
    ("module", "function_name"),
    [
        (reconstruction, "estimate_geometry"),
        (reconstruction, "fuse_views"),
        (decoder, "create_node_gaussians"),
        (reconstruction, "optimize_gaussians"),
    ],
)
def test_a_stage_that_runs_out_of_memory_falls_back_to_the_cpu(capture, monkeypatch, module, function_name):
    settings, progress = replace(SETTINGS, refine=2), ProgressRecorder()
    expected = Reconstruction(capture, settings).create_splats(settings)
    inject_out_of_memory_error(monkeypatch, module, function_name)
    actual = Reconstruction(capture, settings, progress).create_splats(settings, progress)
    np.testing.assert_array_equal(actual.means, expected.means)
    assert progress.text.splitlines() == [CPU_FALLBACK_WARNING]


def test_a_novel_view_that_runs_out_of_memory_falls_back_to_the_cpu(geometry, monkeypatch):
    progress = ProgressRecorder()
    plane_renderer = renderer.create_plane_renderer(geometry, SETTINGS, progress=progress)
    expected = plane_renderer.render_uint8(NOVEL_CAMERA)
    inject_out_of_memory_error(monkeypatch, renderer, "splat_plane")
    np.testing.assert_array_equal(plane_renderer.render_uint8(NOVEL_CAMERA), expected)
    assert progress.text.splitlines() == [CPU_FALLBACK_WARNING]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_a_novel_view_on_cuda_matches_the_cpu(capture, geometry):
    cuda_settings = replace(SETTINGS, device="cuda")
    actual, expected = (
        renderer.create_plane_renderer(solved, cuda_settings).render_uint8(NOVEL_CAMERA)
        for solved in (reconstruction.solve_geometry(capture, cuda_settings), geometry)
    )
    assert np.abs(actual.astype(int) - expected).mean() < 2
