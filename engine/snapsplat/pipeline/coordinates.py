"""Conversion between Gaussians in a geometry's local coordinates and Splats in its capture's world coordinates."""

from typing import Any

import torch
from torch import Tensor

from snapsplat.capture.orientation import resolve_up_vector
from snapsplat.core.splats import Splats
from snapsplat.core.transform import choose_origin
from snapsplat.core.views import Capture
from snapsplat.ops.gaussians import Gaussians
from snapsplat.stereo.solve import Geometry


def to_world_splats(gaussians: Gaussians, geometry: Geometry, capture: Capture, **attributes: Tensor) -> Splats:
    """Convert `gaussians`, whose means and scales are overwritten. `attributes` are further arrays of `Splats`."""
    cameras = [view.camera for view in capture.views]
    origin = choose_origin([camera.position for camera in cameras])
    gaussians.means.mul_(geometry.unit).add_(gaussians.means.new_tensor(geometry.center - origin))
    gaussians.scales.mul_(geometry.unit)
    arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in (vars(gaussians) | attributes).items()}
    return Splats(**arrays, origin=origin, up=resolve_up_vector(capture), anchor=cameras[0].position)


def to_local_gaussians(splats: Splats, geometry: Geometry, device: torch.device) -> Gaussians:
    center, unit = geometry.center - splats.origin, geometry.unit
    arrays = (splats.means - center) / unit, splats.scales / unit, splats.rotations, splats.opacities, splats.sh
    return Gaussians(*(torch.as_tensor(array, dtype=torch.float32, device=device) for array in arrays))
