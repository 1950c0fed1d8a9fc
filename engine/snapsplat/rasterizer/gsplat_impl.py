"""The second CUDA rasterizer, which calls gsplat."""

import sys
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.toolchain import configure_extension_build, get_cache_directory, resolve_cuda_home
from snapsplat.rasterizer.probe import compare_with_reference


def rasterize_gaussians(
    tensors: tuple[Tensor, ...], camera: Camera, near_plane: float, eps2d: float
) -> tuple[Float[Tensor, "3 h w"], Float[Tensor, "h w"], Float[Tensor, "h w"]]:
    """Return color, alpha and accumulated depth for `tensors`: (means, scales, quats, opacities, colors)."""
    load_kernels(tensors[0].device)
    from gsplat import rasterization

    means, scales, quats, opacities, colors = tensors
    render_colors, render_alphas, _ = rasterization(
        means=means,
        quats=quats,
        scales=scales,
        opacities=opacities,
        colors=colors,
        viewmats=copy_to_device(np.linalg.inv(camera.pose), means.device)[None],
        Ks=copy_to_device(camera.intrinsics, means.device)[None],
        width=camera.width,
        height=camera.height,
        near_plane=near_plane,
        far_plane=1e30,
        eps2d=eps2d,
        packed=False,
        render_mode="RGB+D",
    )
    return render_colors[0, ..., :3].permute(2, 0, 1), render_alphas[0, ..., 0], render_colors[0, ..., 3]


@cache
def load_kernels(device: torch.device) -> None:
    """Make gsplat load its CUDA extension. The first call on a machine compiles it, which takes minutes."""
    import gsplat
    from filelock import FileLock
    from torch.utils import cpp_extension

    if find_spec("gsplat.csrc") is None:  # a prebuilt wheel has that module
        if cpp_extension.CUDA_HOME is None:
            raise FileNotFoundError(f"it is compiled at first use, which needs the CUDA Toolkit {torch.version.cuda}")
        cpp_extension.CUDA_HOME = resolve_cuda_home(cpp_extension.CUDA_HOME)
    # Concurrent first builds share one build directory and corrupt it. gsplat prints its status to stdout.
    with (
        FileLock(get_cache_directory() / "gsplat.lock"),
        configure_extension_build(torch.cuda.get_device_capability(device)),
        redirect_stdout(sys.stderr),
    ):
        gsplat.quat_scale_to_covar_preci(torch.ones(1, 4, device=device), torch.ones(1, 3, device=device))


def _probe_gsplat(device: torch.device) -> None:
    compare_with_reference(rasterize_gaussians, device)


GSPLAT = OptionalBackend("gsplat", "rasterization runs on the CPU", _probe_gsplat)
