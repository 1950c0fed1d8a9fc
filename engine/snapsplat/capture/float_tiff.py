"""Floating-point TIFF images, which Pillow cannot decode in color. Without an ICC profile they are linear Rec. 709."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from snapsplat.capture import color
from snapsplat.core.errors import InputError

BIGTIFF_SIGNATURE = b"II+\0"
SIGNATURES = (b"II*\0", b"MM\0*", BIGTIFF_SIGNATURE)
PLANAR_CONFIGURATION_SEPARATE = 2
SAMPLE_FORMAT_FLOAT = PREDICTOR_FLOAT = 3
EXTRA_SAMPLE_PREMULTIPLIED_ALPHA = 1


def read_tags(path: Path) -> dict[int, Any] | None:
    """Return the tags of `path` if it is a floating-point TIFF file, and otherwise None."""
    with path.open("rb") as file:
        if not (header := file.read(16)).startswith(SIGNATURES):
            return None
        tags = Image.Exif()
        tags.bigtiff, tags.endian = header.startswith(BIGTIFF_SIGNATURE), "<" if header.startswith(b"II") else ">"
        tags.load_from_fp(file, TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if tags.bigtiff else 8]).next)
        if SAMPLE_FORMAT_FLOAT not in np.ravel(tags.get(ExifTags.Base.SampleFormat, ())):
            return None
        return {**tags, **tags.get_ifd(ExifTags.IFD.Exif)}


def read_image(path: Path, tags: dict[int, Any]) -> Image.Image:
    """Decode the upright image of `path` to 8-bit sRGB with straight alpha."""
    is_half = 16 in np.ravel(tags[ExifTags.Base.BitsPerSample])
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == PLANAR_CONFIGURATION_SEPARATE
    is_planar &= tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1
    decoded = _decode_with_ffmpeg(path, tags) if is_half or is_planar else _decode_with_opencv(path)
    values = np.atleast_3d(decoded).astype(np.float32)
    channel_count = 3 if values.shape[2] >= 3 else 1
    rgb, alpha = values[..., :channel_count].repeat(3 // channel_count, 2), values[..., channel_count:][..., :1]
    alpha = np.nan_to_num(alpha).clip(0, 1)
    if alpha.size and EXTRA_SAMPLE_PREMULTIPLIED_ALPHA in np.ravel(tags.get(ExifTags.Base.ExtraSamples, ())):
        np.divide(rgb, alpha, out=rgb, where=alpha > 1e-3)
    pixels = color.float_to_srgb(rgb, tags.get(ExifTags.Base.InterColorProfile))
    return Image.fromarray(np.dstack([pixels, np.round(255 * alpha).astype(np.uint8)]))


def _decode_with_opencv(path: Path) -> NDArray[np.generic]:
    import cv2

    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)  # it applies a TIFF's orientation
    if values is None:
        raise ValueError("its floating-point pixels cannot be decoded")
    return np.dstack([values[..., 2::-1], values[..., 3:]]) if values.ndim == 3 else values


def _decode_with_ffmpeg(path: Path, tags: dict[int, Any]) -> NDArray[np.generic]:
    """Decode 16-bit floats, which OpenCV rejects, and separate planes, which it scrambles."""
    import av

    if tags.get(ExifTags.Base.Predictor) == PREDICTOR_FLOAT or ExifTags.Base.TileWidth in tags:
        raise InputError(
            f"{path}: 16-bit or planar floats are unsupported with tiles or a predictor; "
            "save interleaved 32-bit floats, or EXR"
        )
    with path.open("rb") as file, av.open(file, "r", format="tiff_pipe") as container:
        frame = next(container.decode(video=0), None)
        if frame is None:
            raise ValueError("its floating-point pixels cannot be decoded")
        values = np.atleast_3d(frame.to_ndarray())
    if values.dtype.kind == "u":  # FFmpeg returns the bits of 16-bit floats as integers
        values = values.astype(np.uint16).view(np.float16)
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    values = values.transpose(1, 0, 2) if orientation >= 5 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
