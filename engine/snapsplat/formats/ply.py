"""The PLY layout of the original 3DGS code: log scales, opacity logits, and channel-major SH coefficients."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.core.system.file_index import format_name_list
from snapsplat.core.transform import choose_origin
from snapsplat.formats.chunking import process_in_chunks
from snapsplat.formats.compressed_ply import decode_compressed_ply
from snapsplat.formats.conventions import flatten_to_disks, fuse_3d_filter, limit_opacities
from snapsplat.formats.metadata import apply_comments
from snapsplat.formats.ply_file import (
    ElementTable,
    PlyFile,
    encode_header,
    get_shN_names,
    list_numbered_names,
    open_ply,
    require_properties,
)
from snapsplat.formats.quantization import allocate_splat_arrays, compute_log_scales, normalize_quaternions_in_place

POSITION_NAMES = ["x", "y", "z"]
SH0_NAMES = list_numbered_names("f_dc", 3)
SCALE_NAMES = list_numbered_names("scale", 3)
ROTATION_NAMES = list_numbered_names("rot", 4)
OPACITY_EPS = 2.0**-24  # keeps the logits of 0 and 1 finite
RGB_NAMES = ["red", "green", "blue"]
LINEAR_OPACITY_NAME = "opacity_linear"  # splat-transform's, which may exceed 1
FILTER_NAME = "filter_3D"  # Mip-Splatting's
REDUNDANT_NAMES = ["nx", "ny", "nz", "alpha", "opacity", *RGB_NAMES]


def read_ply(path: Path, warn: Callable[[str], None]) -> Splats:
    """Read a standard, 2DGS or compressed PLY. The header decides which, not the suffix."""
    file = open_ply(path)
    is_compressed = "packed_position" in file.get_property_names("vertex")
    splats = decode_compressed_ply(file, warn) if is_compressed else _decode_standard_ply(file, warn)
    known_elements = ("vertex", "chunk", "sh") if is_compressed else ("vertex",)
    elements = (element.name for element, count in zip(file.header, file.row_counts, strict=True) if count)
    if ignored_elements := [name for name in elements if name not in known_elements]:
        warn(f"these elements are not read: {format_name_list(ignored_elements)}")
    return apply_comments(splats, file.list_comments(), warn)


def write_ply(splats: Splats, path: Path) -> None:
    shN_count = len(splats.sh) - 1
    shN_names = list_numbered_names("f_rest", 3 * shN_count)
    names = [*POSITION_NAMES, *SH0_NAMES, *shN_names, "opacity", *SCALE_NAMES, *ROTATION_NAMES]
    header = encode_header(splats, {"vertex": (len(splats), "float", names)})
    path.write_bytes(header)

    def write_chunk(chunk: slice) -> None:
        rows = np.empty((chunk.stop - chunk.start, len(names)), "<f4")
        opacities = splats.opacities[chunk].clip(OPACITY_EPS, 1 - OPACITY_EPS)
        _copy_rows(rows[:, :3], splats.means[chunk])
        _copy_rows(rows[:, 3:6], splats.sh[0, chunk])
        for channel in range(3):
            rows[:, 6 + channel * shN_count : 6 + (channel + 1) * shN_count] = splats.sh[1:, chunk, channel].T
        rows[:, -8] = np.log(opacities / (1 - opacities))
        _copy_rows(rows[:, -7:-4], compute_log_scales(splats.scales[chunk]))
        _copy_rows(rows[:, -4:], splats.rotations[chunk])
        with path.open("r+b") as file:
            file.seek(len(header) + chunk.start * rows.strides[0])
            file.write(rows.data)

    process_in_chunks(write_chunk, len(splats), 4 * len(names))


def _decode_standard_ply(file: PlyFile, warn: Callable[[str], None]) -> Splats:
    names = file.get_property_names("vertex")
    if not {*SH0_NAMES, *SCALE_NAMES, *ROTATION_NAMES} & {*names}:
        content = "a mesh" if "face" in file.header else "a plain point cloud"
        raise InputError(f"{content}, not splats: its points have no scale, rotation or SH color")
    color_names = RGB_NAMES if SH0_NAMES[0] not in names and RGB_NAMES[0] in names else SH0_NAMES
    opacity_name = LINEAR_OPACITY_NAME if LINEAR_OPACITY_NAME in names else "opacity"
    scale_names = SCALE_NAMES if SCALE_NAMES[2] in names else SCALE_NAMES[:2]
    shN_names = get_shN_names(names, warn)
    required_names = [*POSITION_NAMES, *color_names, *shN_names, opacity_name, *scale_names, *ROTATION_NAMES]
    require_properties(names, required_names)
    known_names = {*required_names, *REDUNDANT_NAMES, FILTER_NAME}
    if ignored_names := [name for name in names if name not in known_names and not name.startswith("f_rest_")]:
        warn(f"these properties are not read: {format_name_list(ignored_names)}")

    table = file.open_table("vertex")
    splats = _decode_vertices(table, color_names, opacity_name, scale_names, shN_names)
    if color_names == RGB_NAMES:
        dtype, colors = table.dtype[RGB_NAMES[0]], splats.sh[0]
        # Floats hold either 0..1 or 0..255.
        is_byte_range = dtype.kind != "f" or np.count_nonzero(colors > 2) > 0.01 * colors.size
        colors[:] = (colors / (65535 if dtype.str[1:] == "u2" else 255 if is_byte_range else 1) - 0.5) / SH_DC
    if opacity_name == LINEAR_OPACITY_NAME:
        splats = limit_opacities(splats)
    if len(scale_names) == 2:
        splats = flatten_to_disks(splats)
    if FILTER_NAME in names:
        splats = fuse_3d_filter(splats, table[:][FILTER_NAME].astype(np.float32))
        splats = replace(splats, antialiased=True)  # Mip-Splatting trains with both of its filters
    if table.dtype["x"].itemsize == 8:
        points = structured_to_unstructured(table[:][POSITION_NAMES], np.float64)
        splats.origin[:] = choose_origin(points[np.isfinite(points).all(1)])
        splats.means[:] = points - splats.origin
    return splats


def _decode_vertices(
    table: ElementTable, color_names: list[str], opacity_name: str, scale_names: list[str], shN_names: list[str]
) -> Splats:
    """Read `table` and apply the activations: exp for scales, sigmoid for opacities, normalization for rotations."""
    count, shN_count = table.row_count, len(shN_names) // 3
    means, scales, rotations, opacities, sh = allocate_splat_arrays(count, 1 + shN_count)
    is_float32 = all(table.dtype[name] == np.float32 for name in table.names)
    position_columns, sh0_columns, opacity_columns, scale_columns, rotation_columns = (
        _find_columns(table, names)
        for names in (POSITION_NAMES, color_names, [opacity_name], scale_names, ROTATION_NAMES)
    )
    shN_columns = _find_columns(table, shN_names) if shN_count else []

    @np.errstate(all="ignore")
    def decode_chunk(chunk: slice) -> None:
        records = table[chunk]
        if is_float32:
            rows = records.view(np.float32).reshape(len(records), -1)
        else:
            rows = structured_to_unstructured(records, np.float32)
        _copy_rows(means[chunk], rows[:, position_columns])
        _copy_rows(sh[0, chunk], rows[:, sh0_columns])
        if shN_count:
            coefficients = np.ascontiguousarray(rows[:, shN_columns]).reshape(-1, shN_count)
            sh[1:, chunk].reshape(shN_count, -1)[:] = coefficients.T
        stored_opacities = rows[:, opacity_columns][:, 0]
        opacities[chunk] = (
            stored_opacities if opacity_name == LINEAR_OPACITY_NAME else 1 / (1 + np.exp(-stored_opacities))
        )
        _copy_rows(scales[chunk, : len(scale_names)], rows[:, scale_columns])
        np.exp(scales[chunk], out=scales[chunk])
        _copy_rows(rotations[chunk], rows[:, rotation_columns])
        normalize_quaternions_in_place(rotations[chunk])

    process_in_chunks(decode_chunk, count, table.dtype.itemsize)
    return Splats(means, scales, rotations, opacities, sh)


def _find_columns(table: ElementTable, names: list[str]) -> slice | list[int]:
    """Return the column indices of the properties `names`: a slice if they are consecutive, which avoids a copy."""
    indices = [table.names.index(name) for name in names]
    return slice(indices[0], indices[-1] + 1) if indices == list(range(indices[0], indices[-1] + 1)) else indices


def _copy_rows(target: NDArray, source: NDArray) -> None:
    """Copy each row as one opaque item, since numpy is slow on rows of three or four elements."""
    if source.dtype != target.dtype or source.strides[1] != source.itemsize:
        source = np.ascontiguousarray(source, target.dtype)
    row_dtype = f"V{target.shape[1] * target.itemsize}"
    target.view(row_dtype)[:] = source.view(row_dtype)
