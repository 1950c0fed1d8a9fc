"""Quantization, bit packing and array validation for several formats."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.splats import Splats
from snapsplat.core.transform import select_splats

MIN_SCALE = 1e-30  # replaces a scale of 0, whose logarithm is infinite
# Of a splat's largest scale. A smaller scale renders identically but would widen the quantization range.
MIN_SCALE_RATIO = 1e-4
# Row i lists the three quaternion components other than i.
OTHER_COMPONENT_INDICES = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])


def remove_nonfinite_splats(splats: Splats, warn: Callable[[str], None]) -> Splats:
    """Remove the splats that contain NaN or infinity, and pass their count to `warn`. Raise if none remain."""
    if not len(splats):
        raise InputError("there are no splats")
    arrays = (
        splats.means[None],
        splats.scales[None],
        splats.rotations[None],
        splats.opacities[None, :, None],
        splats.sh,
    )
    with np.errstate(all="ignore"):
        if all(np.isfinite(np.vdot(values, values)) for values in arrays):  # the fastest full pass over an array
            return splats
    is_finite = np.logical_and.reduce([np.isfinite(values).all((0, 2)) for values in arrays])
    if not is_finite.any():
        raise InputError("every splat contains NaN or infinity")
    if not is_finite.all():
        warn(f"removed {np.count_nonzero(~is_finite):,} of {len(is_finite):,} splats, which contain NaN or infinity")
    return select_splats(splats, is_finite)


def allocate_splat_arrays(count: int, sh_count: int) -> list[NDArray[np.float32]]:
    """Return uninitialized means, scales, rotations, opacities and SH for `count` splats of `sh_count` coefficients."""
    return [np.empty(shape, np.float32) for shape in ((count, 3), (count, 3), (count, 4), count, (sh_count, count, 3))]


def get_bytes_per_splat(sh_count: int) -> int:
    """Return the size in memory of one splat with `sh_count` RGB coefficients."""
    return 4 * (11 + 3 * sh_count)


def compute_log_scales(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.log(scales.clip(MIN_SCALE, np.inf))


def limit_anisotropy(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """Raise each scale to at least MIN_SCALE_RATIO times the largest of its splat."""
    return np.maximum(scales, MIN_SCALE_RATIO * np.maximum.reduce(list(scales.T))[:, None])


def to_unit_quaternions(quaternions: NDArray) -> NDArray[np.float32]:
    """Return a normalized float32 copy of the wxyz `quaternions`."""
    return normalize_quaternions_in_place(np.array(quaternions, np.float32, order="C"))


@np.errstate(all="ignore")
def normalize_quaternions_in_place(quaternions: NDArray[np.float32]) -> NDArray[np.float32]:
    """Normalize and return the wxyz `quaternions`. A zero quaternion becomes the identity."""
    squares = np.square(quaternions).ravel()  # flattened, since numpy reduces rows of four slowly
    pair_sums = squares[::2] + squares[1::2]
    norms = np.sqrt(pair_sums[::2] + pair_sums[1::2])
    if not norms.all():
        quaternions[norms == 0, 0], norms[norms == 0] = 1, 1
    quaternions /= norms.repeat(4).reshape(-1, 4)
    return quaternions


def round_to_uint8(values: NDArray) -> NDArray[np.uint8]:
    """Round `values` and clip them to 0..255."""
    return values.round().clip(0, 255).astype(np.uint8)


def encode_smallest_three(quaternions: NDArray[np.float32]) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """Return the index of each unit quaternion's largest component, and the other three scaled to -1..1.

    Each quaternion's sign is chosen so that the omitted component is positive.
    """
    largest_index = np.abs(quaternions).argmax(1)
    row_offsets = 4 * np.arange(len(quaternions))
    sign = np.sign(quaternions.take(row_offsets + largest_index))
    components = quaternions.take(row_offsets + OTHER_COMPONENT_INDICES.T.take(largest_index, 1))
    return largest_index.astype(np.uint32), (components * (sign * 2**0.5)).T.clip(-1, 1)


def decode_smallest_three(largest_index: NDArray[np.uint32], components: NDArray[np.float32]) -> NDArray[np.float32]:
    """Invert `encode_smallest_three`."""
    components = components * np.float32(0.5**0.5)
    quaternions = np.sqrt((1 - np.einsum("ij,ij->i", components, components)).clip(0))[:, None].repeat(4, 1)
    quaternions.put(4 * np.arange(len(components)) + OTHER_COMPONENT_INDICES.T.take(largest_index, 1), components.T)
    return normalize_quaternions_in_place(quaternions)


def pack_bits(fields: NDArray, bit_widths: tuple[int, ...]) -> NDArray[np.uint32]:
    """Pack each row of integer-valued `fields` into one word, with the first field in the most significant bits."""
    packed = np.zeros(fields.shape[:-1], np.uint32)
    for index, bit_width in enumerate(bit_widths):
        packed = packed << bit_width | fields[..., index].astype(np.uint32)
    return packed


def unpack_bits(packed: NDArray[np.uint32], bit_widths: tuple[int, ...]) -> NDArray[np.float32]:
    """Invert `pack_bits`. Bits above the sum of `bit_widths` are ignored."""
    fields = np.empty((len(packed), len(bit_widths)), np.float32, order="F")  # numpy is slow on short rows
    for index, bit_width in enumerate(bit_widths):
        fields[:, index] = packed >> sum(bit_widths[index + 1 :]) & (1 << bit_width) - 1
    return fields


def compute_morton_order(means: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the indices that sort `means` along a Z-order curve, so that consecutive splats are near each other."""
    axis_bits, table_bits = 21, 7
    table_inputs = np.arange(1 << table_bits, dtype=np.uint64)
    interleave_table = sum((table_inputs >> bit & 1) << 3 * bit for bit in range(table_bits))
    coordinates = np.ascontiguousarray(means.T, np.float64)
    coordinates -= coordinates.min(1, keepdims=True)
    cells = (coordinates * (((1 << axis_bits) - 1) / (coordinates.max() or 1))).astype(np.uint32)
    codes = np.zeros(len(means), np.uint64)
    for axis in range(3):
        for shift in range(0, axis_bits, table_bits):
            codes |= np.take(interleave_table, cells[axis] >> shift & (1 << table_bits) - 1) << 3 * shift + axis
    return codes.argsort()
