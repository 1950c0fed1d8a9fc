"""Read SOG versions 1 to 3, from an archive or from a meta.json with its images beside it."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import SOG_METADATA_NAME
from snapsplat.core.splats import Splats
from snapsplat.formats import quantization
from snapsplat.formats.conventions import SH_DEGREE_4_WARNING, flatten_to_disks, limit_opacities
from snapsplat.formats.metadata import apply_comments

PALETTE_ENTRIES_PER_ROW = 64
QUATERNION_TAG_OFFSET = 252  # alpha is this plus the index of the omitted component
VERSION_3_OPAQUE_BYTE = 204  # opacity = (byte / 204)^2
MAX_MEMBER_BYTES = 1 << 30  # uncompressed

type FileReader = Callable[[str], bytes]


def read_sog(path: Path, warn: Callable[[str], None]) -> Splats:
    try:
        if path.name.lower() == SOG_METADATA_NAME:
            return _decode_sog(path.read_bytes(), lambda name: path.with_name(name).read_bytes(), warn)
        with zipfile.ZipFile(path) as archive:
            # A directory that the user zipped has its files one level down.
            members = {PurePosixPath(member.filename).name: member for member in archive.infolist()}

            def read_member(name: str) -> bytes:
                if name not in members:
                    raise InputError(f"the archive lacks {name}; export it again")
                if (size := members[name].file_size) > MAX_MEMBER_BYTES:
                    raise InputError(f"its {name} has {size:,} bytes, above the limit of {MAX_MEMBER_BYTES:,}")
                return archive.read(members[name])

            return _decode_sog(read_member(SOG_METADATA_NAME), read_member, warn)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError("not a complete ZIP archive: the file is truncated or not SOG; export it again") from error
    except FileNotFoundError as error:
        if error.filename == str(path):
            raise
        raise InputError(f"its image {Path(error.filename).name} is missing") from error
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise InputError(f"its {SOG_METADATA_NAME} is invalid or does not match its images ({error!r})") from error


@np.errstate(all="ignore")
def _decode_sog(metadata_json: bytes, read_file: FileReader, warn: Callable[[str], None]) -> Splats:
    metadata = json.loads(metadata_json)
    if (version := metadata.get("version", 1)) not in (1, 2, 3):
        raise InputError(f"it has SOG version {version!r}; versions 1 to 3 are read")
    count = metadata["means"]["shape"][0] if version == 1 else metadata["count"]

    def read_pixels(attribute: str, file_index: int = 0) -> NDArray[np.uint8]:
        name = metadata[attribute]["files"][file_index]
        pixels = _decode_image(name, read_file(name)).reshape(-1, 4)
        if not 0 <= count <= len(pixels):
            raise InputError(f"it declares {count:,} splats, but {name} has {len(pixels):,} pixels")
        return pixels[:count]

    low_bytes, high_bytes = read_pixels("means"), read_pixels("means", 1)
    scale_bytes, color_bytes = read_pixels("scales"), read_pixels("sh0")
    log_means = _interpolate_range(metadata["means"], (low_bytes[:, :3] + 256.0 * high_bytes[:, :3]) / 65535)
    means = np.copysign(np.expm1(np.abs(log_means)), log_means).astype(np.float32)
    if version < 3:
        rotations = _decode_smallest_three(read_pixels("quats"))
    elif "quats" in metadata:
        rotations = _decode_exponential_map(read_pixels("quats")[:, :3])
    else:  # version 3 has a second layout, with the rotations in three alpha channels
        rotations = _decode_exponential_map(np.column_stack([low_bytes[:, 3], high_bytes[:, 3], scale_bytes[:, 3]]))
    scales = np.exp(_dequantize(metadata["scales"], scale_bytes[:, :3]))
    if version == 1:
        sh0, logits = np.hsplit(_dequantize(metadata["sh0"], color_bytes), [3])
        opacities = 1 / (1 + np.exp(-logits[:, 0]))
    else:
        sh0, alpha = _dequantize(metadata["sh0"], color_bytes[:, :3]), color_bytes[:, 3].astype(np.float32)
        opacities = alpha / 255 if version == 2 else np.square(alpha / VERSION_3_OPAQUE_BYTE)

    palette = _read_palette(metadata["shN"], read_file, warn) if "shN" in metadata else np.empty((0, 1, 3), np.float32)
    sh = np.empty((1 + len(palette), count, 3), np.float32)
    sh[0] = sh0
    if len(palette):
        labels = read_pixels("shN", 1).view("<u4")[:, 0] & (0xFFFFFF if version == 3 else 0xFFFF)
        palette.take(labels, 1, sh[1:], "clip")

    model = metadata.get("model", "default")
    if model not in ("default", "antialiased", "2dgs"):
        warn(f"its model, {model!r}, is unknown; it is read as plain Gaussians")
    if ignored_keys := [key for key in ("blind", "extras") if key in metadata]:
        warn(f"its application data ({', '.join(ignored_keys)}) is not read")
    splats = limit_opacities(Splats(means, scales, rotations, opacities, sh))
    splats = apply_comments(flatten_to_disks(splats) if model == "2dgs" else splats, metadata.get("comments", ()), warn)
    return replace(splats, antialiased=model == "antialiased" or bool(metadata.get("antialias")))


def _read_palette(entry: dict[str, Any], read_file: FileReader, warn: Callable[[str], None]) -> NDArray[np.float32]:
    """Return coefficient x entry x RGB. The last entry is zero, and stands for any label beyond the palette."""
    name = entry["files"][0]
    pixels = _decode_image(name, read_file(name))
    coefficient_count = pixels.shape[1] / PALETTE_ENTRIES_PER_ROW
    if coefficient_count not in (3, 8, 15, 24):
        raise InputError(f"its {name} is {pixels.shape[1]} pixels wide; SH palettes have 192, 512, 960 or 1536")
    if coefficient_count > 15:
        warn(SH_DEGREE_4_WARNING)
    palette = _dequantize(entry, pixels.reshape(-1, int(coefficient_count), 4)[: entry.get("count"), :15, :3])
    return np.ascontiguousarray(np.pad(palette, ((0, 1), (0, 0), (0, 0))).transpose(1, 0, 2))


def _decode_image(name: str, data: bytes) -> NDArray[np.uint8]:
    """Return height x width x RGBA."""
    try:
        return np.asarray(Image.open(io.BytesIO(data), formats=("WEBP", "PNG")).convert("RGBA"))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"its {name} is not a valid WebP image ({error}); export it again") from error


def _dequantize(entry: dict[str, Any], values: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Look up `values` in the entry's codebook or, in version 1, map them to its range."""
    if "codebook" not in entry:
        return _interpolate_range(entry, values / 255).astype(np.float32)
    return np.array([value or 0 for value in entry["codebook"]], np.float32).take(values)


def _interpolate_range(entry: dict[str, Any], fractions: NDArray) -> NDArray[np.float64]:
    low, high = np.array(entry["mins"], np.float64), np.array(entry["maxs"], np.float64)
    return low + (high - low) * fractions


def _decode_smallest_three(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    is_valid: NDArray = pixels[:, 3] >= QUATERNION_TAG_OFFSET  # other pixels stand for the identity
    largest_index = ((pixels[:, 3] - QUATERNION_TAG_OFFSET) * is_valid).astype(np.uint32)
    return quantization.decode_smallest_three(
        largest_index, (pixels[:, :3] / np.float32(127.5) - 1) * is_valid[:, None]
    )


def _decode_exponential_map(values: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decode rotation vectors whose length is 1 for a half turn."""
    vectors = (values - np.float32(128)) / 127
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.hstack([np.cos(np.pi / 2 * lengths), vectors * (np.pi / 2) * np.sinc(lengths / 2)])
