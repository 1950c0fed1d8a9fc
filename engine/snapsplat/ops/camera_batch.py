"""The cameras of a batch of views, with intrinsics as tensors, and values that differ per view."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.ops.devices import get_device_constant

# A host value of one view: a number or an array. For a batch it is an array with three more axes, b x 1 x 1.
type PerView = Any


class CameraBatch(Camera):
    """Cameras of one image size. `fx`, `fy`, `cx` and `cy` are b x 1 x 1 tensors, and there is no `pose`.

    With `view_indices`, the tensors instead have one entry per index, for a list of points from several views.
    """

    cameras: Sequence[Camera]
    device: torch.device
    view_indices: Int[Tensor, " n"] | None

    def __init__(self, cameras: Sequence[Camera], device: torch.device, view_indices: Tensor | None = None) -> None:
        size = {"width": cameras[0].width, "height": cameras[0].height}
        vars(self).update(size, cameras=cameras, device=device, view_indices=view_indices)

    def __repr__(self) -> str:
        return f"CameraBatch({self.cameras!r})"

    @cached_property
    def _intrinsics(self) -> Tensor:
        return to_operand(evaluate_cameras(lambda c: (c.fx, c.fy, c.cx, c.cy), self), self)

    fx, fy, cx, cy = (property(lambda self, k=k: self._intrinsics[k]) for k in range(4))  # type: ignore[assignment,misc]

    def with_size(self, width: int, height: int) -> "CameraBatch":
        return CameraBatch([camera.with_size(width, height) for camera in self.cameras], self.device)


def select_point_cameras(camera: Camera, positions: Int[Tensor, "axes n"]) -> Camera:
    """Return the camera of each of `positions`, which are (row, column), or (view, row, column) in a batch."""
    return CameraBatch(camera.cameras, camera.device, positions[0]) if isinstance(camera, CameraBatch) else camera


def stack_per_view(values: Sequence[Any]) -> NDArray[Any]:
    """Return the PerView value of a batch from that of each view."""
    return np.moveaxis(np.array(values), 0, -1)[..., None, None]


def evaluate_cameras(function: Callable[..., Any], *cameras: Any) -> PerView:
    """Return `function(*cameras)`, evaluated per view if `cameras` are batches."""
    if not isinstance(cameras[0], CameraBatch):
        return function(*cameras)
    return stack_per_view([function(*row) for row in zip(*(batch.cameras for batch in cameras), strict=True)])


def to_operand(value: PerView, camera: Camera) -> Any:
    """Convert `value` for arithmetic with the tensors of `camera`: to a shared tensor for a batch, else to floats."""
    if not isinstance(camera, CameraBatch):
        return np.asarray(value).tolist()
    tensor = get_device_constant(value, camera.device)
    return tensor if camera.view_indices is None else tensor[..., 0, 0].index_select(-1, camera.view_indices)


def transform_vectors(
    get_matrix: Callable[[Camera], NDArray[np.float64]], camera: Camera, vectors: Float[Tensor, "k ..."]
) -> Float[Tensor, "n m"]:
    """Multiply `vectors` by the m x k matrix of their camera. A further column of the matrix is a translation."""
    size = len(vectors)
    if isinstance(camera, CameraBatch):
        matrix = to_operand(evaluate_cameras(get_matrix, camera), camera)
        matrix = matrix.unflatten(1, (-1, *[1] * (vectors.ndim + 1 - matrix.ndim)))
        products = (matrix[:, :size] * vectors).sum(1)
        return (products + matrix[:, size] if matrix.shape[1] > size else products).flatten(1).T.contiguous()
    matrix, rows = get_device_constant(get_matrix(camera), vectors.device), vectors.flatten(1).T
    return torch.addmm(matrix[:, size], rows, matrix[:, :size].T) if matrix.shape[1] > size else rows @ matrix.T
