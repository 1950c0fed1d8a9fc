"""Every rasterizer backend against the torch reference, in values and gradients."""

import numpy as np
import pytest
import torch

from snapsplat import Camera
from snapsplat.rasterizer import gsplat_impl, torch_impl
from snapsplat.rasterizer.numba_impl import autograd as numba_impl
from triton_support import ARCHITECTURES, compile_kernel, get_triton_device, run_interpreted

POSE = np.eye(4)
POSE[:3, :3] = torch.linalg.matrix_exp(torch.tensor([[0, -0.3, 0.1], [0.3, 0, -0.2], [-0.1, 0.2, 0]]).double()).numpy()
POSE[:3, 3] = 0.2, -0.1, -3
CAMERA = Camera(43, 19, 36.0, 33.0, 20.0, 10.0, POSE)  # the size is no multiple of any tile size


def create_arrays(scene):
    """Return (means, scales, quats, opacities, colors). Some Gaussians are off screen or behind the camera."""
    rng, count = np.random.default_rng(0), {"empty": 0, "screen-filling": 5}.get(scene, 131)
    means, scales = rng.normal(0, 1.4, (count, 3)), np.exp(rng.uniform(-5, -1, (count, 3)))
    if scene == "screen-filling":
        means[0], scales[0] = 0, (20, 9, 3)
    return means, scales, rng.normal(size=(count, 4)), rng.uniform(0.02, 0.98, count), rng.random((count, 3))


def evaluate_backend(rasterize, scene, eps2d, **tensor_options):
    tensors = tuple(torch.tensor(array, requires_grad=True, **tensor_options) for array in create_arrays(scene))
    color, alpha, depth = rasterize(tensors, CAMERA, 0.5, eps2d)
    image = torch.cat([color, alpha[None], depth[None]])
    weights = torch.tensor(np.random.default_rng(1).normal(size=image.shape)).to(image)
    return [tensor.cpu().double() for tensor in (image, *torch.autograd.grad((image * weights).sum(), tensors))]


def get_backend(name):
    if name == "numba":
        return numba_impl.rasterize_gaussians, "cpu"
    if name == "triton":
        device = get_triton_device()
        from snapsplat.rasterizer.triton_impl.autograd import rasterize_gaussians

        return rasterize_gaussians, device
    if not gsplat_impl.GSPLAT.is_available(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        pytest.skip("needs gsplat on an NVIDIA GPU")
    return gsplat_impl.rasterize_gaussians, "cuda"


@pytest.mark.parametrize(
    ("scene", "eps2d"), [("random", 0.3), ("random", 0.01), ("screen-filling", 0.3), ("empty", 0.3)]
)
@pytest.mark.parametrize("backend", ["numba", "triton", "gsplat"])
def test_backend_matches_the_reference(backend, scene, eps2d):
    if (backend, scene) == ("gsplat", "empty"):
        pytest.skip("gsplat is never given an empty cloud")
    rasterize, device = get_backend(backend)
    image, *gradients = evaluate_backend(rasterize, scene, eps2d, dtype=torch.float32, device=device)
    expected_image, *expected_gradients = evaluate_backend(torch_impl.rasterize_gaussians, scene, eps2d)
    assert (expected_image[3].mean() > 0.1) == (scene != "empty")
    torch.testing.assert_close(image, expected_image, atol=2e-4, rtol=0)
    # A GPU's matrix units round their operands to TF32's 10-bit mantissa.
    relative_tolerance = 2**-9 if device == "cuda" else 2e-4
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        tolerance = relative_tolerance * max(expected.abs().flatten().tolist(), default=0)
        torch.testing.assert_close(gradient, expected, atol=tolerance, rtol=1e-3)


def test_interpreted_kernels_match_the_reference():
    run_interpreted(__file__, "test_backend_matches_the_reference and triton")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile(architecture):
    pytest.importorskip("triton")
    from snapsplat.rasterizer.triton_impl import blend_pass, blending, projection, tiles

    compile_kernel(blending.blend_tiles, architecture, **blend_pass.FORWARD_OPTIONS)
    compile_kernel(blending.blend_tiles_backward, architecture, **blend_pass.BACKWARD_OPTIONS)
    for kernel in projection.project_gaussians, projection.project_gaussians_backward, tiles._write_intersections:
        compile_kernel(kernel, architecture)
