"""SuperSplat's compressed PLY: 16 bytes per splat, quantized within the bounds of a chunk of 256 nearby splats."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.formats import quantization
from snapsplat.formats.chunking import process_in_chunks
from snapsplat.formats.ply_file import PlyFile, encode_header, get_shN_names, list_numbered_names, require_properties

SPLATS_PER_CHUNK = 256
PACKED_NAMES = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]
POSITION_BOUND_NAMES, SCALE_BOUND_NAMES, COLOR_BOUND_NAMES = (
    [f"{bound}_{name}" for bound in ("min", "max") for name in names]
    for names in ("xyz", ("scale_x", "scale_y", "scale_z"), "rgb")
)
VECTOR_BITS, ROTATION_BITS, COLOR_BITS = (11, 10, 11), (2, 10, 10, 10), (8, 8, 8, 8)
SH_STEPS_PER_UNIT = 32  # so that a byte spans -4..4
# The coefficient for each byte value: the center of its interval, except for 0 and 255, which are the range's limits.
SH_DEQUANTIZATION_TABLE = (np.r_[0, np.arange(1, 255) + 0.5, 256] / SH_STEPS_PER_UNIT - 4).astype(np.float32)


def decode_compressed_ply(file: PlyFile, warn: Callable[[str], None]) -> Splats:
    require_properties(file.get_property_names("vertex"), PACKED_NAMES)
    chunk_names = file.get_property_names("chunk")
    has_color_bounds = COLOR_BOUND_NAMES[0] in chunk_names  # early versions quantize colors within 0..1
    color_bound_names = COLOR_BOUND_NAMES if has_color_bounds else []
    require_properties(chunk_names, POSITION_BOUND_NAMES + SCALE_BOUND_NAMES + color_bound_names)
    shN_names = get_shN_names(file.get_property_names("sh"), warn)
    require_properties(file.get_property_names("sh"), shN_names)
    chunks, vertex_table = file.open_table("chunk")[:], file.open_table("vertex")
    count = vertex_table.row_count
    sh_table = file.open_table("sh") if shN_names else None
    if len(chunks) * SPLATS_PER_CHUNK < count or (sh_table and sh_table.row_count != count):
        raise InputError(f"its chunk or sh rows do not match its {count:,} splats; export it again")
    is_uint32 = all(vertex_table.dtype[name].str[1:] == "u4" for name in PACKED_NAMES)
    if not is_uint32 or (sh_table and sh_table.dtype.itemsize != len(sh_table.names)):
        raise InputError("its packed properties are not uint, or its sh properties not uchar; export it again")
    means, scales, rotations, opacities, sh = quantization.allocate_splat_arrays(count, 1 + len(shN_names) // 3)
    position_bounds = structured_to_unstructured(chunks[POSITION_BOUND_NAMES]).T
    scale_bounds = structured_to_unstructured(chunks[SCALE_BOUND_NAMES]).T
    if has_color_bounds:
        color_bounds = structured_to_unstructured(chunks[COLOR_BOUND_NAMES]).T
    else:
        color_bounds = np.tile([0, 0, 0, 1, 1, 1], (len(chunks), 1)).T

    @np.errstate(all="ignore")
    def decode_rows(rows: slice) -> None:
        position, rotation, scale, color = structured_to_unstructured(vertex_table[rows][PACKED_NAMES], np.uint32).T
        chunk_indices = np.arange(rows.start, rows.stop) // SPLATS_PER_CHUNK
        means[rows] = _interpolate_bounds(position_bounds, chunk_indices, _unpack_unorm(position, VECTOR_BITS))
        scales[rows] = np.exp(_interpolate_bounds(scale_bounds, chunk_indices, _unpack_unorm(scale, VECTOR_BITS)))
        components = 2 * _unpack_unorm(rotation, ROTATION_BITS[1:]) - 1
        rotations[rows] = quantization.decode_smallest_three(rotation >> 30, components)
        rgba = _unpack_unorm(color, COLOR_BITS)
        sh[0, rows] = (_interpolate_bounds(color_bounds, chunk_indices, rgba[:, :3]) - 0.5) / SH_DC
        opacities[rows] = rgba[:, 3]
        if sh_table:
            quantized = structured_to_unstructured(sh_table[rows][shN_names], np.uint8)
            sh[1:, rows].reshape(len(sh) - 1, -1)[:] = (
                SH_DEQUANTIZATION_TABLE.take(quantized).reshape(-1, len(sh) - 1).T
            )

    process_in_chunks(decode_rows, count, quantization.get_bytes_per_splat(len(sh)))
    return Splats(means, scales, rotations, opacities, sh)


def write_compressed_ply(splats: Splats, path: Path) -> None:
    """Write `splats` in Morton order."""
    count, shN_names = len(splats), list_numbered_names("f_rest", 3 * len(splats.sh) - 3)
    padding = -count % SPLATS_PER_CHUNK
    order = np.pad(quantization.compute_morton_order(splats.means), (0, padding), mode="edge").reshape(
        -1, SPLATS_PER_CHUNK
    )
    bounds, packed = np.empty((len(order), 18), "<f4"), np.empty((*order.shape, len(PACKED_NAMES)), "<u4")
    quantized_shN = np.empty((count, len(shN_names)), np.uint8)
    # take() would copy a whole non-contiguous array on every call.
    means, scales, rotations, sh0 = map(
        np.ascontiguousarray, (splats.means, splats.scales, splats.rotations, splats.sh[0])
    )

    def pack_chunks(chunks: slice) -> None:
        indices = order[chunks].ravel()
        chunk_scales = quantization.limit_anisotropy(scales.take(indices, 0))
        position_bounds, position = _quantize_chunks(means.take(indices, 0), VECTOR_BITS)
        scale_bounds, scale = _quantize_chunks(quantization.compute_log_scales(chunk_scales), VECTOR_BITS)
        color_bounds, rgb = _quantize_chunks(0.5 + SH_DC * sh0.take(indices, 0), COLOR_BITS[:3])
        largest_index, components = quantization.encode_smallest_three(rotations.take(indices, 0))
        rotation = largest_index << 30 | quantization.pack_bits(((components + 1) * 511.5).round(), ROTATION_BITS[1:])
        rgba = rgb << 8 | quantization.round_to_uint8(255 * splats.opacities[indices])
        bounds[chunks] = np.hstack([position_bounds, scale_bounds, color_bounds])
        packed[chunks] = np.column_stack([position, rotation, scale, rgba]).reshape(-1, *packed.shape[1:])

    def quantize_shN(rows: slice) -> None:
        quantized = ((splats.sh[1:, rows] + 4) * SH_STEPS_PER_UNIT).clip(0, 255).astype(np.uint8)
        quantized_shN[rows].reshape(-1, len(quantized))[:] = quantized.reshape(len(quantized), -1).T

    process_in_chunks(pack_chunks, len(order), SPLATS_PER_CHUNK * quantization.get_bytes_per_splat(1))
    elements = {
        "chunk": (len(order), "float", POSITION_BOUND_NAMES + SCALE_BOUND_NAMES + COLOR_BOUND_NAMES),
        "vertex": (count, "uint", PACKED_NAMES),
    }
    if shN_names:
        elements["sh"] = (count, "uchar", shN_names)
        process_in_chunks(quantize_shN, count, 4 * len(shN_names))
    with path.open("wb") as file:
        file.write(encode_header(splats, elements))
        file.writelines(rows.data for rows in (bounds, packed.reshape(-1, len(PACKED_NAMES))[:count]))
        file.write(quantized_shN.take(order.ravel()[:count], 0).data)


def _unpack_unorm(packed: NDArray[np.uint32], bit_widths: tuple[int, ...]) -> NDArray[np.float32]:
    """Unpack bit fields and normalize each to 0..1."""
    return quantization.unpack_bits(packed, bit_widths) / (2 ** np.array(bit_widths, np.float32) - 1)


def _interpolate_bounds(bounds: NDArray, chunk_indices: NDArray[np.intp], fractions: NDArray[np.float32]) -> NDArray:
    """Map `fractions` (0..1) into their chunks' ranges. `bounds` has a column per chunk: three minima, three maxima."""
    first, last = chunk_indices[0], chunk_indices[-1]
    low, high = np.split(bounds[:, first : last + 1].take(chunk_indices - first, 1).T, 2, 1)
    return low + (high - low) * fractions


def _quantize_chunks(values: NDArray, bit_widths: tuple[int, ...]) -> tuple[NDArray[np.float32], NDArray[np.uint32]]:
    """Return each chunk's bounds, and each row of the N x 3 `values` quantized within them and packed into a word."""
    chunks = np.ascontiguousarray(values.T).reshape(3, -1, SPLATS_PER_CHUNK)
    low, high = chunks.min(2, keepdims=True), chunks.max(2, keepdims=True)
    max_values = (2 ** np.array(bit_widths, np.float32) - 1)[:, None, None]
    quantized = ((chunks - low) / np.where(high > low, high - low, 1) * max_values).round()
    return np.concatenate([low, high])[..., 0].T, quantization.pack_bits(quantized.reshape(3, -1).T, bit_widths)
