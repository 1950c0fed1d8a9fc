"""Splat-SAP's L_CD: the Chamfer distance between two views' point maps, in position and color."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.image import is_inside_image, reproject_pixels
from snapsplat.ops.posed_image import DepthView
from snapsplat.splat_sap.point_map.control_points import compute_ray_directions

QUERY_POINT_COUNT = 96  # per direction
COLOR_SCALE = 0.1  # distance per unit of color difference, in median depths


def compute_chamfer_loss(
    view: DepthView, inverse_depth: Tensor, neighbor: DepthView, rng: np.random.Generator
) -> Tensor:
    """Return the symmetric Chamfer distance between `view` at `inverse_depth` and `neighbor`, bounded by tanh.

    Each direction samples QUERY_POINT_COUNT points, and ignores those outside the other view's image.
    """
    position_scale = view.inverse_depth.median()
    directions = (view, inverse_depth, neighbor), (neighbor, neighbor.inverse_depth, view)
    point_clouds = [_create_colored_points(query_view, depth, position_scale) for query_view, depth, _ in directions]
    loss = inverse_depth.new_zeros(())
    for (query_view, depth, other_view), query_points, other_points in zip(
        directions, point_clouds, point_clouds[::-1], strict=True
    ):
        u, v, _ = reproject_pixels(depth.detach(), query_view.camera, other_view.camera)
        overlap_mask = is_inside_image(u, v, other_view.camera) & query_view.posed_image.mask
        indices = torch.tensor(rng.integers(len(query_points), size=QUERY_POINT_COUNT), device=query_points.device)
        with torch.no_grad():
            # Squared distances less the query's squared norm, which does not affect the argmin.
            scores = torch.addmm(other_points.square().sum(1), query_points[indices], other_points.T, alpha=-2)
            nearest_indices = scores.min(1).indices
        distances = ((query_points[indices] - other_points[nearest_indices]).square().sum(1) + 1e-8).sqrt()
        loss = loss + (distances.tanh() * overlap_mask.flatten()[indices]).mean()
    return loss


def _create_colored_points(view: DepthView, inverse_depth: Tensor, position_scale: Tensor) -> Float[Tensor, "n 6"]:
    """Return each pixel's world position times `position_scale`, and its color times COLOR_SCALE."""
    pose = inverse_depth.new_tensor(view.camera.pose[:3])
    camera_points = (compute_ray_directions(view.camera, inverse_depth) / inverse_depth).flatten(1)
    positions = pose[:, :3] @ camera_points + pose[:, 3:]
    return torch.cat([positions * position_scale, COLOR_SCALE * view.posed_image.image.flatten(1)]).T
