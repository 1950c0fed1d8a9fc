"""Storage of the images that the camera solver derives from its input: panorama crops and background masks.

They are written to a bounded cache. Whatever refers to them after the job, a .blend or a camera file, gets copies.
"""

import hashlib
import io
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.views import View

DIRECTORY_NAME = "snapsplat-generated-images"
JPEG_QUALITY = 97
MAX_CACHE_BYTES = 2 * 10**9
MIN_RETENTION_SECONDS = 24 * 3600  # after an image's last use, even above MAX_CACHE_BYTES: its job may still be running


def get_cache_directory() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("snapsplat", appauthor=False) / DIRECTORY_NAME


def get_persistent_directory() -> Path:
    """Return the directory of the images that .blend files refer to. Nothing deletes from it."""
    from platformdirs import user_data_path

    return user_data_path(DIRECTORY_NAME, appauthor=False)


def export_generated_images(view: View, output_directory: Path) -> View:
    """Return `view` with its generated image and mask, if it has any, replaced by copies in `output_directory`."""

    def export_image(path: Path) -> Path:
        if path.parent.name != DIRECTORY_NAME:
            return path
        content, output_path = path.read_bytes(), output_directory / path.name
        if not output_path.is_file() or output_path.read_bytes() != content:  # a rewrite would change its signature
            with write_atomically(output_path) as temp_path:
                temp_path.write_bytes(content)
        return output_path

    return replace(view, photo=export_image(view.photo), mask=view.mask and export_image(view.mask))


def save_generated_image(pixels: NDArray[np.uint8] | NDArray[np.bool_]) -> Path:
    """Save RGB `pixels` as a JPEG, or a mask as a PNG, and return the path. Equal content has one file."""
    from PIL import Image

    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:24]
    is_mask = pixels.dtype == bool
    path = get_cache_directory() / f"{digest}.{'png' if is_mask else 'jpg'}"
    if not path.exists():
        buffer = io.BytesIO()  # Pillow's JPEG encoder ignores a short write to a file
        image = Image.fromarray(pixels).convert("L" if is_mask else "RGB")
        image.save(buffer, "PNG" if is_mask else "JPEG", quality=JPEG_QUALITY, subsampling=0)
        with write_atomically(path) as temp_path:
            temp_path.write_bytes(buffer.getbuffer())
    elif time.time() - path.stat().st_mtime > MIN_RETENTION_SECONDS:
        path.touch()  # not on every use, since a new mtime invalidates the checkpoints that include the file
    return path


def prune_cache() -> None:
    """Delete the least recently used images until the cache has at most MAX_CACHE_BYTES."""
    files = []
    for path in get_cache_directory().glob("*"):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total_bytes = 0
    for mtime, size_bytes, path in sorted(files, reverse=True):
        total_bytes += size_bytes
        # An mtime may precede the last use by MIN_RETENTION_SECONDS.
        if total_bytes > MAX_CACHE_BYTES and time.time() - mtime > 2 * MIN_RETENTION_SECONDS:
            with suppress(OSError):
                path.unlink()
