"""Evaluate spherical harmonics to view-dependent colors."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.core.spherical_harmonics import evaluate_sh_basis
from snapsplat.core.splats import SH_DC
from snapsplat.ops.gaussians import Gaussians


def compute_sh_basis(means: Float[Tensor, "n 3"], camera: Camera, degree: int) -> list[Float[Tensor, " n"]]:
    """Return the SH basis of degrees 1 to `degree` for the directions from `camera` to `means`, without gradients."""
    x, y, z = (column - float(origin) for column, origin in zip(means.detach().T, camera.position, strict=True))
    inv_norm = (x * x).addcmul_(y, y).addcmul_(z, z).clamp_(min=1e-30).rsqrt_()
    return evaluate_sh_basis(x.mul_(inv_norm), y.mul_(inv_norm), z.mul_(inv_norm), degree)


def compute_colors(gaussians: Gaussians, camera: Camera) -> Float[Tensor, "n 3"]:
    """Return the sRGB color of each Gaussian as seen from `camera`, clamped below at 0."""
    if len(gaussians.sh) == 1:
        return (gaussians.sh.squeeze(0) * SH_DC).add_(0.5).relu_()
    sh0, *shN = gaussians.sh.unbind()
    colors, degree = sh0 * SH_DC + 0.5, round(len(gaussians.sh) ** 0.5) - 1
    for basis, coefficients in zip(compute_sh_basis(gaussians.means, camera, degree), shN, strict=True):
        colors = torch.addcmul(colors, basis[:, None], coefficients)
    return colors.relu()
