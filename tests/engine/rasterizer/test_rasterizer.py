import importlib.util
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

from metrics import SHARED_DIRECTORY
from snapsplat import Camera, Splats, render, write_splats
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.ops.gaussians import Gaussians
from snapsplat.rasterizer import gsplat_impl
from snapsplat.rasterizer.dispatch import prefer_rasterizer
from snapsplat.rasterizer.rendering import render_gaussians

POSE = np.eye(4)
POSE[:3, :3] = torch.linalg.matrix_exp(torch.tensor([[0, -0.3, 0.1], [0.3, 0, -0.2], [-0.1, 0.2, 0]]).double()).numpy()
POSE[:3, 3] = 0.2, -0.1, -3
CAMERA = Camera(70, 45, 60.0, 55.0, 33.0, 24.0, POSE)  # the size is not a multiple of the tile size


def create_gaussian_arrays(count=120, sh_count=1, seed=0):
    """Return (means, scales, quats, opacities, sh) of anisotropic Gaussians, some off screen or behind the camera."""
    rng = np.random.default_rng(seed)
    quats = rng.normal(size=(count, 4))
    arrays = (
        rng.normal(0, 1.4, (count, 3)),
        np.exp(rng.uniform(-5, -1, (count, 3))),
        quats / np.linalg.norm(quats, axis=1, keepdims=True),
        rng.uniform(0.02, 0.98, count),
        rng.normal(0, 0.5, (sh_count, count, 3)),
    )
    return [array.astype(np.float32) for array in arrays]


def render_channels(tensors, eps2d=0.3):
    output = render_gaussians(Gaussians(*tensors), CAMERA, 0.5, eps2d)
    return torch.cat([output.color, output.weighted_depth[None], output.alpha[None]])


def compute_gradients(image, tensors):
    weights = torch.tensor(np.random.default_rng(1).normal(size=image.shape)).to(image)
    return torch.autograd.grad((image * weights).sum(), tensors)


def test_results_are_independent_of_thread_count():
    results, original_count = [], torch.get_num_threads()
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        tensors = [torch.tensor(array, requires_grad=True) for array in create_gaussian_arrays(2000)]
        image = render_channels(tensors)
        results.append([image, *compute_gradients(image, tensors)])
    torch.set_num_threads(original_count)
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


def test_empty_cloud_renders_black():
    assert not render(Splats(*create_gaussian_arrays(0)), CAMERA).any()


@pytest.mark.skipif(not SHARED_DIRECTORY.exists(), reason="needs ../shared")
@pytest.mark.parametrize("sh_count", [1, 4, 16])
def test_images_match_independent_renderer(tmp_path, sh_count):
    spec = importlib.util.spec_from_file_location("score", SHARED_DIRECTORY / "tools" / "score.py")
    score = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(score)
    score.composite = score.composite.py_func
    splats = Splats(*create_gaussian_arrays(60, sh_count))
    splats = replace(splats, means=splats.means / 2, scales=splats.scales / 2)
    write_splats(splats, tmp_path / "cloud.ply")
    intrinsics = {"fl_x": CAMERA.fx, "fl_y": CAMERA.fy, "cx": CAMERA.cx, "cy": CAMERA.cy, "w": 70, "h": 45}
    frame = intrinsics | {"transform_matrix": POSE @ FLIP_YZ}
    expected, _ = score.render(score.read_splats(tmp_path / "cloud.ply"), frame)
    assert expected.max() > 0.5
    assert np.abs(render(splats, CAMERA) - 255 * expected).max() < 0.6


def test_gsplat_arguments_match_its_signature(monkeypatch):
    gsplat = pytest.importorskip("gsplat")
    signature, recorded_arguments = inspect.signature(gsplat.rasterization), {}

    def record_call(**arguments):
        recorded_arguments.update(signature.bind(**arguments).arguments)
        return torch.rand(1, 45, 70, 4), torch.rand(1, 45, 70, 1), {}

    monkeypatch.setattr(gsplat, "rasterization", record_call)
    monkeypatch.setattr(gsplat_impl, "load_kernels", lambda _: None)
    *geometry, sh = map(torch.tensor, create_gaussian_arrays())
    color, alpha, depth = gsplat_impl.rasterize_gaussians((*geometry, sh[0]), CAMERA, 0.5, 0.3)
    assert (color.shape, alpha.shape, depth.shape) == ((3, 45, 70), (45, 70), (45, 70))
    assert recorded_arguments["render_mode"] in signature.parameters["render_mode"].annotation.__args__
    assert recorded_arguments["Ks"].shape == (1, 3, 3)
    np.testing.assert_allclose(recorded_arguments["viewmats"][0] @ torch.tensor(POSE).float(), np.eye(4), atol=1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_gsplat_matches_cpu():
    pytest.importorskip("gsplat")
    assert gsplat_impl.GSPLAT.get_failure(torch.device("cuda")) is None
    cpu_tensors, cuda_tensors = (
        [torch.tensor(array, device=device, requires_grad=True) for array in create_gaussian_arrays()]
        for device in ("cpu", "cuda")
    )
    with prefer_rasterizer("gsplat"):
        expected, actual = render_channels(cpu_tensors), render_channels(cuda_tensors)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.02, rtol=0)
    gradient_pairs = zip(compute_gradients(actual, cuda_tensors), compute_gradients(expected, cpu_tensors), strict=True)
    for gradient, expected_gradient in gradient_pairs:
        assert (gradient.cpu() - expected_gradient).norm() < 0.02 * expected_gradient.norm()
