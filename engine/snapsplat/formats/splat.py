"""The .splat format of web viewers: 32 bytes per splat, no header, and SH degree 0 only.

SnapSplat stores its metadata in the least significant byte of the first splats' scales, which changes each by at most
0.003%. The file's size, rows and coordinates are then those that other readers expect.
"""

import struct
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.formats.metadata import apply_comments, encode_comments
from snapsplat.formats.quantization import round_to_uint8, to_unit_quaternions

ROW_DTYPE = np.dtype([("mean", "<f4", 3), ("scale", "<f4", 3), ("rgb", "u1", 3), ("opacity", "u1"), ("wxyz", "u1", 4)])
QUATERNION_NORM_TOLERANCE = 0.05  # quantization to bytes changes the norm by less than 0.01
METADATA_MAGIC = b"SNSP"
# Magic, text length, and a CRC-32 that covers the text and its rows' positions, so that an edit invalidates it.
METADATA_HEADER = struct.Struct("<4sII")
METADATA_COLUMNS = slice(12, 24, 4)  # of a row's bytes
DEFAULT_COMMENTS = ["snapsplat axes y-down"]


def read_splat(path: Path, warn: Callable[[str], None]) -> Splats:
    if path.stat().st_size % ROW_DTYPE.itemsize:
        raise InputError(
            f"its size is not a multiple of {ROW_DTYPE.itemsize} bytes, so it is truncated or not a .splat file"
        )
    rows = np.fromfile(path, ROW_DTYPE)
    quaternions = (rows["wxyz"] - np.float32(128)) / 128
    # The format has no magic number, so a file of another format is detected by its non-unit quaternions.
    norms = np.linalg.norm(quaternions[:: 1 + len(rows) // 1000], axis=1)
    if len(rows) and np.mean(abs(norms - 1) < QUATERNION_NORM_TOLERANCE) < 0.5:
        raise InputError("its rows contain no unit quaternions, so it is not a .splat file; check its extension")
    sh = (rows["rgb"][None] / np.float32(255) - 0.5) / SH_DC
    opacities = rows["opacity"] / np.float32(255)
    splats = Splats(rows["mean"].copy(), np.abs(rows["scale"]), to_unit_quaternions(quaternions), opacities, sh)
    return apply_comments(splats, _extract_comments(rows), warn)


def write_splat(splats: Splats, path: Path, warn: Callable[[str], None]) -> None:
    rows = np.empty(len(splats), ROW_DTYPE)
    rows["mean"], rows["scale"] = splats.means, splats.scales
    rows["rgb"] = round_to_uint8(255 * (0.5 + SH_DC * splats.sh[0]))
    rows["opacity"] = round_to_uint8(255 * splats.opacities)
    rows["wxyz"] = round_to_uint8(128 * splats.rotations + 128)
    if not _embed_comments(rows, encode_comments(splats)):
        essentials = replace(splats, anchor=None, capture_anchor=None, capture_transform=None, comments=())
        if not _embed_comments(rows, encode_comments(essentials)):
            warn(f"{len(rows)} splats are too few to store the axes and the origin, so it will be read as y-down")
    path.write_bytes(rows.view(np.uint8).data)


def _embed_comments(rows: NDArray, comments: list[str]) -> bool:
    """Store `comments` in `rows`, unless they are the default. Return False if they do not fit."""
    if comments == DEFAULT_COMMENTS:
        return True
    text = "\n".join(comments).encode()
    payload = METADATA_HEADER.pack(METADATA_MAGIC, len(text), _compute_checksum(rows, text)) + text
    if len(payload) > (carrier := _get_carrier_bytes(rows)).size:
        return False
    carrier.flat[: len(payload)] = np.frombuffer(payload, np.uint8)
    return True


def _extract_comments(rows: NDArray) -> list[str]:
    carrier = _get_carrier_bytes(rows)
    header = carrier.flat[: METADATA_HEADER.size].tobytes().ljust(METADATA_HEADER.size)
    magic, length, checksum = METADATA_HEADER.unpack(header)
    if magic != METADATA_MAGIC:
        return []
    text = carrier.flat[METADATA_HEADER.size : METADATA_HEADER.size + length].tobytes()
    return text.decode("latin-1").splitlines() if checksum == _compute_checksum(rows, text) else []


def _get_carrier_bytes(rows: NDArray) -> NDArray[np.uint8]:
    return rows.view(np.uint8).reshape(-1, ROW_DTYPE.itemsize)[:, METADATA_COLUMNS]


def _compute_checksum(rows: NDArray, text: bytes) -> int:
    return zlib.crc32(text + rows["mean"][: len(text) // 3].tobytes())
