"""The cameras of the source views as a table, and the Triton function that projects with it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.batching import list_views
from snapsplat.ops.devices import get_device_constant
from snapsplat.ops.triton_port import Value
from snapsplat.stereo.stereo_view import MIN_DISPARITY_SCALE_RATIO, StereoView, compute_disparity_scale

# Columns of a row, after the flattened 3 x 4 transfer matrix.
WIDTH, HEIGHT, MIN_DISPARITY_SCALE, ROW_SIZE = map(tl.constexpr, range(12, 16))


def create_source_table(reference: StereoView, source_views: Sequence[StereoView]) -> Float[Tensor, "sources b 15"]:
    def create_row(view: StereoView, source: StereoView) -> list[float]:
        min_scale = MIN_DISPARITY_SCALE_RATIO * compute_disparity_scale(source.camera, view.camera)
        transfer = view.camera.compute_transfer_matrix(source.camera)
        return [*transfer.flat, source.camera.width, source.camera.height, min_scale]

    rows = [list(map(create_row, list_views(reference), list_views(source))) for source in source_views]
    return get_device_constant(rows, reference.colors.device)


@triton.jit
def apply_transfer_row(row: Value, u: Value, v: Value, inverse_depth: Value) -> Value:
    return tl.load(row) * u + tl.load(row + 1) * v + tl.load(row + 2) + tl.load(row + 3) * inverse_depth


@triton.jit
def project_to_source(row: Value, u: Value, v: Value, inverse_depth: Value) -> Value:
    """Return x, y, the inverse depth's ratio, whether the point is in the frustum, and the local disparity scale."""
    z = apply_transfer_row(row + 8, u, v, inverse_depth)
    inv_z = 1.0 / tl.maximum(z, 1e-4)
    x, y = (
        apply_transfer_row(row, u, v, inverse_depth) * inv_z,
        apply_transfer_row(row + 4, u, v, inverse_depth) * inv_z,
    )
    is_inside = (z > 1e-4) & (x > 0) & (x < tl.load(row + WIDTH)) & (y > 0) & (y < tl.load(row + HEIGHT))
    dx, dy = tl.load(row + 3) - x * tl.load(row + 11), tl.load(row + 7) - y * tl.load(row + 11)
    return x, y, inv_z, is_inside, tl.maximum(tl.sqrt(dx * dx + dy * dy), tl.load(row + MIN_DISPARITY_SCALE))


@triton.jit
def get_source_size(row: Value) -> Value:
    return tl.load(row + HEIGHT).to(tl.int32), tl.load(row + WIDTH).to(tl.int32)


@triton.jit
def clamp_coordinate(value: Value, size: Value) -> Value:
    """Clamp to 0 to `size` - 1. NaN gives 0, so that an index made from the result is always in bounds."""
    return tl.where(value > 0, tl.minimum(value, size - 1.0), 0.0)
