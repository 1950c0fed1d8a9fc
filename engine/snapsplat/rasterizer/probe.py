"""A tiny scene on which a GPU backend is compared with the reference before its first use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.gaussians import Gaussians
from snapsplat.rasterizer import torch_impl
from snapsplat.rasterizer.projection import VIEWER_EPS2D

PROBE_CAMERA = Camera(21, 13, 20.0, 19.0, 10.0, 7.0, np.eye(4))
PROBE_NEAR_PLANE = 0.1
MAX_RELATIVE_ERROR = 5e-3  # of a tensor's norm; the matrix units' TF32 format gives about 5e-4

type Rasterizer = Callable[[tuple[Tensor, ...], Camera, float, float], tuple[Tensor, Tensor, Tensor]]


def create_probe_gaussians(sh_count: int = 1, count: int = 40) -> Gaussians:
    """Return translucent, anisotropic Gaussians, of which some lie outside PROBE_CAMERA's image or behind it."""
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal([0, 0, 2], [0.7, 0.5, 1], (count, 3)),
        rng.uniform(0.02, 0.25, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.uniform(0.1, 0.8, count),
        rng.normal(0, 0.3, (sh_count, count, 3)),
    )
    return Gaussians(*(torch.tensor(array, dtype=torch.float32) for array in arrays))


def assert_similar(name: str, actual: Tensor, expected: Tensor) -> None:
    """Raise RuntimeError if the relative error exceeds MAX_RELATIVE_ERROR or is NaN."""
    error = float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())
    if not error < MAX_RELATIVE_ERROR:
        raise RuntimeError(f"its {name} differ from the reference by {error:.2g}, above {MAX_RELATIVE_ERROR}")


@torch.enable_grad()
def compare_with_reference(rasterize: Rasterizer, device: torch.device) -> None:
    """Raise unless `rasterize` on `device` gives the reference's images and gradients."""

    def evaluate_backend(function: Rasterizer, target_device: torch.device) -> tuple[Tensor, ...]:
        *geometry, sh = vars(create_probe_gaussians()).values()
        tensors = tuple(tensor.to(target_device).requires_grad_() for tensor in (*geometry, sh[0].abs()))
        color, alpha, depth = function(tensors, PROBE_CAMERA, PROBE_NEAR_PLANE, VIEWER_EPS2D)
        image = torch.cat([color, alpha[None], depth[None]])
        return image, *torch.autograd.grad(image.square().sum(), tensors)

    names = "images", *(f"gradients of the {name}" for name in ("means", "scales", "quats", "opacities", "colors"))
    expected = evaluate_backend(torch_impl.rasterize_gaussians, torch.device("cpu"))
    for comparison in zip(names, evaluate_backend(rasterize, device), expected, strict=True):
        assert_similar(*comparison)
