"""Write SOG version 2, which every viewer of the format reads."""

import io
import json
import math
import os
import zipfile
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snapsplat import __version__
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import SOG_METADATA_NAME
from snapsplat.core.splats import Splats
from snapsplat.export.sog.codebooks import quantize_scalars, quantize_vectors
from snapsplat.export.sog.reader import PALETTE_ENTRIES_PER_ROW, QUATERNION_TAG_OFFSET
from snapsplat.formats import quantization
from snapsplat.formats.chunking import MAX_THREADS, process_in_chunks
from snapsplat.formats.metadata import encode_comments

WRITTEN_VERSION = 2
MIN_PALETTE_SIZE, MAX_PALETTE_SIZE = 256, 1 << 16
PALETTE_BYTES_PER_SPLAT = 2.5  # before compression; it sets the palette size within those limits
MAX_WEIGHT_RATIO = 30.0  # between a splat's weight in the palette and the median weight
# For lossless WebP, both set the encoder's effort.
WEBP_METHOD, WEBP_QUALITY = 1, 20


def write_sog(splats: Splats, path: Path) -> None:
    """Write `splats` in Morton order, in which neighboring pixels are similar."""
    order = quantization.compute_morton_order(log_means := np.copysign(np.log1p(np.abs(splats.means)), splats.means))
    width = 4 * math.ceil(len(splats) ** 0.5 / 4)
    height = 4 * math.ceil(len(splats) / width / 4)
    images: dict[str, Future[bytes]] = {}
    metadata: dict[str, Any] = {
        "version": WRITTEN_VERSION,
        "asset": {"generator": f"SnapSplat {__version__}"},
        "count": len(splats),
        **({"model": "antialiased"} if splats.antialiased else {}),
        "comments": encode_comments(splats),
    }

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as executor:

        def add_image(name: str, *channels: NDArray[np.uint8]) -> str:
            """Start encoding the per-splat `channels`, and return the file name."""
            images[f"{name}.webp"] = executor.submit(_encode_webp, np.column_stack(channels)[order], width, height)
            return f"{name}.webp"

        metadata["means"], positions = _quantize_positions(log_means, splats)
        low_bytes, high_bytes = positions.astype(np.uint8), (positions >> 8).astype(np.uint8)
        metadata["means"]["files"] = [add_image("means_l", low_bytes), add_image("means_u", high_bytes)]
        largest_index, components = quantization.encode_smallest_three(splats.rotations)
        tags = (QUATERNION_TAG_OFFSET + largest_index).astype(np.uint8)
        metadata["quats"] = {"files": [add_image("quats", quantization.round_to_uint8(127.5 * (components + 1)), tags)]}
        codebook, indices = quantize_scalars(
            quantization.compute_log_scales(quantization.limit_anisotropy(splats.scales))
        )
        metadata["scales"] = {"codebook": codebook, "files": [add_image("scales", indices)]}
        codebook, indices = quantize_scalars(splats.sh[0])
        alpha = quantization.round_to_uint8(255 * splats.opacities)
        metadata["sh0"] = {"codebook": codebook, "files": [add_image("sh0", indices, alpha)]}
        if splats.sh_degree:
            palette, labels = _compute_palette(splats, executor)
            codebook, indices = quantize_scalars(palette)
            palette_size = PALETTE_ENTRIES_PER_ROW * palette.shape[1], math.ceil(len(palette) / PALETTE_ENTRIES_PER_ROW)
            images["shN_centroids.webp"] = executor.submit(_encode_webp, indices.reshape(-1, 3), *palette_size)
            label_bytes = labels.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
            metadata["shN"] = {
                "count": len(palette),
                "bands": splats.sh_degree,
                "codebook": codebook,
                "files": ["shN_centroids.webp", add_image("shN_labels", label_bytes)],
            }

    with zipfile.ZipFile(path, "w") as archive:
        for name, image in images.items():
            archive.writestr(zipfile.ZipInfo(name), image.result())  # a ZipInfo has a constant timestamp
        archive.writestr(zipfile.ZipInfo(SOG_METADATA_NAME), json.dumps(metadata))


def _quantize_positions(log_means: NDArray[np.float32], splats: Splats) -> tuple[dict[str, Any], NDArray[np.uint16]]:
    """Return the range of `log_means`, and their 16-bit values. Raise InputError if the steps exceed the splats."""
    low, high = (np.array([reduce(axis) for axis in log_means.T], np.float64) for reduce in (np.min, np.max))
    steps = np.where(high > low, high - low, 1e-30) / 65535  # readers replace an empty range with 0..1
    sample = slice(None, None, 1 + len(splats) // 10_000)
    world_steps = (steps * (1 + np.abs(splats.means[sample]))).max(1)
    if np.mean(world_steps > 2 * splats.scales[sample].max(1)) > 0.5:
        raise InputError(
            f"coordinates reach {np.abs(splats.means).max():.3g} units, where SOG's 16-bit positions are coarser than "
            "the splats; crop the cloud or write PLY"
        )
    return {"mins": low.tolist(), "maxs": high.tolist()}, ((log_means - low) / steps).round().astype(np.uint16)


def _compute_palette(splats: Splats, executor: Executor) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Return the SH above degree 0 as a palette of entry x coefficient x RGB, and each splat's label."""
    vectors = np.empty((len(splats), len(splats.sh) - 1, 3), np.float32)

    def transpose_chunk(chunk: slice) -> None:
        vectors[chunk].view("V12")[:] = np.ascontiguousarray(splats.sh[1:, chunk]).view("V12").transpose(1, 0, 2)

    process_in_chunks(transpose_chunk, len(splats), vectors[0].nbytes)
    # A splat's color matters in proportion to the pixels that it covers.
    x, y, z = splats.scales.T.astype(np.float64)
    weights = splats.opacities * np.sqrt(x * y + y * z + z * x)
    weights = (weights / (np.median(weights) or 1)).clip(1 / MAX_WEIGHT_RATIO, MAX_WEIGHT_RATIO).astype(np.float32)
    size = min(max(int(PALETTE_BYTES_PER_SPLAT * len(splats) / vectors[0].size), MIN_PALETTE_SIZE), MAX_PALETTE_SIZE)
    palette, labels = quantize_vectors(vectors.reshape(len(splats), -1), weights, size, executor)
    return palette.reshape(len(palette), -1, 3), labels


def _encode_webp(pixels: NDArray[np.uint8], width: int, height: int) -> bytes:
    """Encode the rows of RGB or RGBA `pixels`, padded with zeros to `width` x `height`."""
    padded = np.pad(pixels, ((0, width * height - len(pixels)), (0, 0))).reshape(height, width, -1)
    buffer = io.BytesIO()
    # `exact` keeps the RGB of pixels whose alpha is 0.
    Image.fromarray(padded).save(buffer, "WEBP", lossless=True, exact=True, method=WEBP_METHOD, quality=WEBP_QUALITY)
    return buffer.getvalue()
