"""glTF 2.0 with KHR_gaussian_splatting: one point primitive, which other viewers display as colored points."""

import base64
import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat import __version__
from snapsplat.core.errors import InputError
from snapsplat.core.splats import SH_DC, Splats
from snapsplat.core.srgb import decode_srgb
from snapsplat.formats.chunking import CHUNK_BYTES
from snapsplat.formats.metadata import encode_comments
from snapsplat.formats.quantization import round_to_uint8

EXTENSION = "KHR_gaussian_splatting"
POINTS, ARRAY_BUFFER, UNSIGNED_BYTE, FLOAT = 0, 34962, 5121, 5126  # glTF's enum values
MAX_GLB_BYTES = 2**32 - 1
DATA_URI_PREFIX = "data:application/octet-stream;base64,"


def write_gltf(splats: Splats, path: Path) -> None:
    """Write JSON with an embedded buffer if `path` ends with .gltf, and GLB otherwise."""
    attributes = _build_attributes(splats)
    document = _build_document(splats, attributes)
    if path.suffix.lower() == ".gltf":
        _write_embedded(document, attributes.values(), path)
    else:
        _write_binary(document, attributes.values(), path)


def _write_embedded(document: dict[str, Any], arrays: Iterable[NDArray], path: Path) -> None:
    """Stream `arrays` as base64 into the buffer's URI. As one JSON string, they could take gigabytes of memory."""
    document["buffers"][0]["uri"] = DATA_URI_PREFIX
    head, uri_prefix, tail = json.dumps(document).encode().partition(DATA_URI_PREFIX.encode())
    with path.open("wb") as file:
        file.write(head + uri_prefix)
        pending = b""
        for values in arrays:
            data = values.data.cast("B")
            for start in range(0, len(data), CHUNK_BYTES):
                pending += data[start : start + CHUNK_BYTES]
                aligned_length = len(pending) // 3 * 3  # any other length would get base64 padding
                file.write(base64.b64encode(pending[:aligned_length]))
                pending = pending[aligned_length:]
        file.write(base64.b64encode(pending) + tail)


def _write_binary(document: dict[str, Any], arrays: Iterable[NDArray], path: Path) -> None:
    json_chunk = json.dumps(document).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    buffer_bytes = document["buffers"][0]["byteLength"]
    file_bytes = 28 + len(json_chunk) + buffer_bytes  # the file header takes 12 bytes, and each chunk header 8
    if file_bytes > MAX_GLB_BYTES:
        raise InputError(f"it would take {file_bytes:,} bytes, above GLB's limit of 4 GB; write PLY or fewer splats")
    with path.open("wb") as file:
        file.write(struct.pack("<4sIII4s", b"glTF", 2, file_bytes, len(json_chunk), b"JSON") + json_chunk)
        file.write(struct.pack("<I4s", buffer_bytes, b"BIN"))
        file.writelines(values.data for values in arrays)


def _build_attributes(splats: Splats) -> dict[str, NDArray]:
    """Return the contiguous vertex attributes by name. COLOR_0 is the fallback for viewers without the extension."""
    float_attributes = {
        "POSITION": splats.means,
        f"{EXTENSION}:ROTATION": splats.rotations[:, [1, 2, 3, 0]],
        f"{EXTENSION}:SCALE": splats.scales,
        f"{EXTENSION}:OPACITY": splats.opacities[:, None],
    }
    for degree in range(splats.sh_degree + 1):
        for index in range(2 * degree + 1):
            float_attributes[f"{EXTENSION}:SH_DEGREE_{degree}_COEF_{index}"] = splats.sh[degree**2 + index]
    srgb = np.linspace(0, 1, 256, dtype=np.float32)
    srgb_to_linear = round_to_uint8(255 * decode_srgb(srgb))
    linear_rgb = srgb_to_linear[round_to_uint8(255 * (0.5 + SH_DC * splats.sh[0]))]
    rgba = np.column_stack([linear_rgb, round_to_uint8(255 * splats.opacities)])
    return {name: np.ascontiguousarray(values, "<f4") for name, values in float_attributes.items()} | {"COLOR_0": rgba}


def _build_document(splats: Splats, attributes: dict[str, NDArray]) -> dict[str, Any]:
    """Return the glTF JSON for one buffer that holds `attributes` consecutively."""
    buffer_views, accessors, offset = [], [], 0
    for index, values in enumerate(attributes.values()):
        width = values.shape[1]
        accessor = {"bufferView": index, "count": len(values), "type": f"VEC{width}" if width > 1 else "SCALAR"}
        is_uint8 = values.dtype == np.uint8
        accessors.append(
            accessor | ({"componentType": UNSIGNED_BYTE, "normalized": True} if is_uint8 else {"componentType": FLOAT})
        )
        buffer_views.append({"buffer": 0, "byteOffset": offset, "byteLength": values.nbytes, "target": ARRAY_BUFFER})
        offset += values.nbytes
    axes = attributes["POSITION"].T
    accessors[0] |= {"min": [float(axis.min()) for axis in axes], "max": [float(axis.max()) for axis in axes]}
    primitive = {
        "mode": POINTS,
        "attributes": {name: index for index, name in enumerate(attributes)},
        "extensions": {EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    asset: dict[str, Any] = {"version": "2.0", "generator": f"SnapSplat {__version__}"}
    asset["extras"] = {"comments": encode_comments(splats)}
    if splats.origin.any():
        asset["extras"]["origin"] = splats.origin.tolist()
    return {
        "asset": asset,
        "extensionsUsed": [EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"name": "Splats", "mesh": 0}],
        "meshes": [{"name": "Splats", "primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": buffer_views,
        "buffers": [{"byteLength": offset}],
    }
