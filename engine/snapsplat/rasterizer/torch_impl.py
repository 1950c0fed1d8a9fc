"""The reference rasterizer, which evaluates every Gaussian at every pixel. It suits tests and probes only."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from snapsplat.core.cameras import Camera
from snapsplat.rasterizer.projection import ALPHA_THRESHOLD, FRUSTUM_MARGIN, MAX_ALPHA


def rasterize_gaussians(
    tensors: tuple[Tensor, ...], camera: Camera, near_plane: float, eps2d: float
) -> tuple[Float[Tensor, "3 h w"], Float[Tensor, "h w"], Float[Tensor, "h w"]]:
    """Return color, alpha and accumulated depth for `tensors`: (means, scales, quats, opacities, colors)."""
    means, scales, quats, opacities, colors = tensors
    pose, focal = means.new_tensor(camera.pose), means.new_tensor([camera.fx, camera.fy])
    center, size = means.new_tensor([camera.cx, camera.cy]), means.new_tensor([camera.width, camera.height])
    points = (means - pose[:3, 3]) @ pose[:3, :3]
    order = points[:, 2].argsort(stable=True)
    order = order[points[order, 2] > near_plane]
    points, quats, identity = points[order], normalize(quats[order], dim=1), torch.eye(3).to(means)

    skew = torch.linalg.cross(identity[None], quats[:, None, 1:])
    rotations = identity + 2 * quats[:, :1, None] * skew + 2 * skew @ skew
    slopes = points[:, :2] / points[:, 2:]
    clamped = slopes.clamp((-FRUSTUM_MARGIN * size - center) / focal, ((1 + FRUSTUM_MARGIN) * size - center) / focal)
    jacobians = (identity[:2] - pad(clamped[..., None], (2, 0))) * focal[:, None] / points[:, 2, None, None]
    axes2d = jacobians @ pose[:3, :3].T @ rotations * scales[order, None]
    conics = torch.linalg.inv(axes2d @ axes2d.mT + eps2d * identity[:2, :2])

    rows, columns = (torch.arange(0.5, count).to(means) for count in (camera.height, camera.width))
    offsets = torch.cartesian_prod(rows, columns).flip(1) - (slopes * focal + center)[:, None]
    alphas = (opacities[order, None] * torch.exp(-0.5 * (offsets @ conics * offsets).sum(2))).clamp(max=MAX_ALPHA)
    alphas = alphas * (alphas > ALPHA_THRESHOLD)
    transmittances = pad(1 - alphas, (0, 0, 1, 0), value=1).cumprod(0)
    blended = torch.cat([colors[order], points[:, 2:]], 1).T @ (alphas * transmittances[:-1])
    image = torch.cat([blended, 1 - transmittances[-1:]]).view(5, camera.height, camera.width)
    return image[:3], image[4], image[3]
