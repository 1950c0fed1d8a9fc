"""Headers and sRGB pixels of image files and video frames.

An image is "upright" after its EXIF orientation is applied, and "stored" before.
"""

import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from snapsplat.capture import color, float_tiff
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.views import View

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool

type Size = tuple[int, int]  # width, height

MAX_IMAGE_PIXELS = 256_000_000
# Pillow's default limit warns about 108-megapixel phone images, and rejects 200-megapixel ones.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF")
MAX_PIXELS_PER_BYTE = 10_000  # no photo compresses this far, so a header that implies more is corrupt
AVIF_HEADER_BYTES = 4096
EXIF_COLOR_SPACE_SRGB, EXIF_COLOR_SPACE_ADOBE_RGB = 1, 2  # the second is not in the standard, but cameras write it
MAX_SRGB_CHROMATICITY_ERROR = 0.025  # also covers the BT.601 primaries with which FFmpeg tags video frames
FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
EXIF_RESOLUTION_UNIT_MM = {2: 25.4, 3: 10.0, 4: 1.0}

# By EXIF orientation: the transposition from the stored image to the upright image. 5 to 8 swap width and height.
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageHeader:
    """The metadata that is available without decoding an image."""

    size: Size  # of the stored image
    orientation: int = 1  # the EXIF value, 1 to 8
    decoder_applies_orientation: bool = False
    focal_length_px: float | None = None
    camera_id: str = ""  # equal for images from one camera model at one focal length

    def get_size(self, upright: bool) -> Size:
        """Return the size of the upright image if `upright` is true, and otherwise of the stored image."""
        return _get_oriented_size(self.size, self.orientation if upright else 1)

    def matches_camera(self, camera: Camera, upright: bool) -> bool:
        """Return whether the image has the aspect ratio of `camera`, up to a rounding error of one pixel."""
        width, height = self.get_size(upright)
        return abs(width * camera.height - height * camera.width) <= max(width, height, camera.width, camera.height)

    def infer_upright(self, camera: Camera) -> bool | None:
        """Return whether `camera` describes the upright image, or None if the aspect ratios do not determine it."""
        matches_upright = self.matches_camera(camera, True)
        return None if matches_upright == self.matches_camera(camera, False) else matches_upright


def resolve_orientations(views: Sequence[View], all_views: Sequence[View]) -> tuple[View, ...]:
    """Set `upright` for each of `views` whose aspect ratio determines it, overriding the camera format's convention.

    If the determined ones of `all_views`, the whole camera file, agree, their value also applies to the remaining
    EXIF-rotated views. A file that marks some views as upright has stated the value of each.
    """

    @cache
    def read_header(path: Path) -> ImageHeader | None:
        with suppress(InputError):  # an unreadable image is reported when it is validated or loaded
            return None if path.suffix.lower() == ".exr" else read_image_header(path)
        return None

    def infer_upright(view: View) -> bool | None:
        return header.infer_upright(view.camera) if (header := read_header(view.photo)) else None

    @cache
    def get_common_value() -> bool | None:
        values = set() if any(view.upright for view in all_views) else set(map(infer_upright, all_views)) - {None}
        return values.pop() if len(values) == 1 else None

    def resolve_view(view: View) -> View:
        upright, header = infer_upright(view), read_header(view.photo)
        if upright is None and header and header.orientation != 1:
            upright = get_common_value()
        return view if upright is None else replace(view, upright=upright)

    return tuple(map(resolve_view, views))


def read_image_header(path: Path, frame_index: int | None = None) -> ImageHeader:
    """Read the header of the image `path`, or of the video `path` if `frame_index` is given."""
    with _translate_read_errors(path):
        if frame_index is not None:
            from snapsplat.capture import video

            return ImageHeader(video.get_frame_size(path))
        if path.suffix.lower() == ".exr":
            from snapsplat.capture import exr

            header = ImageHeader(exr.read_size(path))
        elif tags := float_tiff.read_tags(path):
            size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
            header = _create_header(size, tags, _parse_orientation(tags.get(ExifTags.Base.Orientation)), True)
        else:
            with _open_image(path) as image:
                header = _parse_header(image)
        if math.prod(header.size) > MAX_IMAGE_PIXELS:
            raise _create_size_error(path, math.prod(header.size))
        return header


def read_pixels(
    path: Path,
    header: ImageHeader,
    size: Size,
    upright: bool,
    frame_index: int | None = None,
    decoders: "DecoderPool | None" = None,
) -> tuple[NDArray[np.uint8], NDArray[np.uint8] | None]:
    """Return the sRGB pixels and the alpha channel (None if opaque) of the upright or stored image, at `size`.

    If `frame_index` is given, `path` is a video, which is read through `decoders`.
    """
    orientation = 1
    if upright != header.decoder_applies_orientation:
        orientation = header.orientation if upright else invert_orientation(header.orientation)
    size = _get_oriented_size(size, orientation)
    with _translate_read_errors(path):
        if frame_index is not None:
            from snapsplat.capture import video

            return video.read_frame(path, frame_index, size, decoders), None
        if path.suffix.lower() == ".exr":
            from snapsplat.capture import exr

            image, alpha = _decode_to_srgb(exr.read_image(path), size)
        elif tags := float_tiff.read_tags(path):
            image, alpha = _decode_to_srgb(float_tiff.read_image(path, tags), size)
        else:
            with _open_image(path) as file:
                if file.format == "AVIF":
                    file.info["nclx_profile"] = _read_nclx_profile(path)
                image, alpha = _decode_to_srgb(file, size)
    pixels = np.array(apply_orientation(image, orientation))
    return pixels, None if alpha is None else np.array(apply_orientation(alpha, orientation))


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Rotate or flip `image` as the EXIF `orientation` specifies."""
    return image.transpose(ORIENTATION_TRANSPOSES[orientation]) if orientation in ORIENTATION_TRANSPOSES else image


def invert_orientation(orientation: int) -> int:
    """Return the EXIF orientation that undoes `orientation`."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def _get_oriented_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert file system and decoder exceptions to a one-line InputError that names `path`."""
    if not path.exists():
        raise InputError(f"{path}: the file is missing")
    try:
        yield
    except Image.DecompressionBombError as error:
        pixel_count = re.search(r"\d+", str(error))  # Pillow reports it in the message only
        raise _create_size_error(path, int(pixel_count[0]) if pixel_count else 2 * MAX_IMAGE_PIXELS) from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path}: the file is corrupt, or is not a JPEG, PNG, TIFF, WebP, HEIC, AVIF or EXR image"
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, KeyError, struct.error) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}") from error
        raise InputError(f"{path}: the file is truncated or corrupt ({' '.join(str(error).split())})") from error


def _create_size_error(path: Path, pixel_count: int) -> InputError:
    """Return the error for an image above MAX_IMAGE_PIXELS, which is either too large or has a corrupt header."""
    size_text, byte_count = f"{pixel_count / 1e6:,.0f} megapixels", path.stat().st_size
    limit_text = f"above the limit of {MAX_IMAGE_PIXELS // 10**6}"
    if pixel_count > MAX_PIXELS_PER_BYTE * byte_count:
        return InputError(
            f"{path}: the header states {size_text}, {limit_text}, in a file of {byte_count:,} bytes; "
            "the file is corrupt, so replace or remove it"
        )
    return InputError(f"{path}: the image has {size_text}, {limit_text}; downscale it")


def _read_nclx_profile(path: Path) -> dict[str, int] | None:
    """Return the H.273 code points of an AVIF file, which Pillow does not expose, in pillow-heif's form."""
    with path.open("rb") as file:
        payload = file.read(AVIF_HEADER_BYTES).partition(b"colrnclx")[2][:4]
    keys = "color_primaries", "transfer_characteristics"
    return dict(zip(keys, struct.unpack(">HH", payload), strict=True)) if len(payload) == 4 else None


def _open_image(path: Path) -> Image.Image:
    """Open `path` by its content, because HEIC files from phones are often named .jpg, and the reverse."""
    try:
        return Image.open(path, formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        from pillow_heif import register_heif_opener

        register_heif_opener(thumbnails=False)
        return Image.open(path, formats=["HEIF"])


def _parse_header(image: Image.Image) -> ImageHeader:
    exif, decoder_applies_orientation = _get_exif(image), image.format in ("TIFF", "HEIF")
    orientation = _parse_orientation(image.info.get("original_orientation") or exif.get(ExifTags.Base.Orientation))
    size = _get_oriented_size(image.size, orientation if decoder_applies_orientation else 1)
    return _create_header(size, {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}, orientation, decoder_applies_orientation)


def _get_exif(image: Image.Image) -> Image.Exif:
    # `getexif` would decode a whole PNG to search for an EXIF chunk after the pixel data.
    return Image.Exif() if image.format == "PNG" and "exif" not in image.info else image.getexif()


def _parse_orientation(tag: object) -> int:
    return next((orientation for orientation in ORIENTATION_TRANSPOSES if orientation == tag), 1)


def _create_header(
    size: Size, tags: dict[int, object], orientation: int, decoder_applies_orientation: bool
) -> ImageHeader:
    camera_tags = [tags.get(ExifTags.Base[name]) for name in ("Make", "Model", "FocalLength", "FocalLengthIn35mmFilm")]
    focal_length_px = _compute_focal_length_px(tags, size)
    return ImageHeader(size, orientation, decoder_applies_orientation, focal_length_px, str(camera_tags))


def _compute_focal_length_px(tags: dict[int, object], size: Size) -> float | None:
    """Derive the focal length from the EXIF 35 mm equivalent or the focal plane resolution. None if both are absent."""

    def get_float(name: str) -> float:
        with suppress(TypeError, ValueError):
            return max(0.0, float(tags.get(ExifTags.Base[name], 0)))  # type: ignore[arg-type]
        return 0.0

    if equivalent_mm := get_float("FocalLengthIn35mmFilm"):
        return equivalent_mm / FULL_FRAME_DIAGONAL_MM * math.hypot(*size)
    unit_mm = EXIF_RESOLUTION_UNIT_MM.get(int(get_float("FocalPlaneResolutionUnit")), 25.4)
    pixels_per_mm = get_float("FocalPlaneXResolution") / unit_mm
    resize_factor = max(size) / (max(get_float("ExifImageWidth"), get_float("ExifImageHeight")) or max(size))
    return get_float("FocalLength") * pixels_per_mm * resize_factor or None


def _decode_to_srgb(image: Image.Image, size: Size) -> tuple[Image.Image, Image.Image | None]:
    """Decode `image` and resize it to `size`. Return 8-bit sRGB and the alpha channel (None if opaque)."""
    icc_profile, nclx_profile = image.info.get("icc_profile"), image.info.get("nclx_profile")
    gamma_space = None if icc_profile else _get_gamma_color_space(image)
    # Draft mode decodes a JPEG faster at 1/2, 1/4 or 1/8 scale. Its box is exact even if the size is not divisible.
    draft = image.draft(None, size) if image.format in ("JPEG", "MPO") else None
    image.load()
    if image.mode.startswith("I"):
        image = Image.fromarray(((np.asarray(image).clip(0, 65_535).astype(np.uint32) + 128) // 257).astype(np.uint8))
    opaque_mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    mode = f"{opaque_mode}A" if image.has_transparency_data else opaque_mode
    image = image if image.mode == mode else image.convert(mode)
    image = image.resize(size, Image.Resampling.LANCZOS, draft[1] if draft else None, reducing_gap=2)
    alpha = None
    if mode != opaque_mode:
        alpha, image = image.getchannel("A"), image.convert(opaque_mode)
        alpha = None if alpha.getextrema()[0] == 255 else alpha
    if nclx_profile and not icc_profile:
        code_points = nclx_profile["color_primaries"], nclx_profile["transfer_characteristics"]
        if color.is_wide_gamut_or_hdr(*code_points):
            signal = np.asarray(image.convert("RGB")).astype(np.uint16) * 257
            return Image.fromarray(color.signal_to_srgb(signal, *code_points)), alpha
    if gamma_space and image.mode == "RGB":
        return Image.fromarray(color.gamma_to_srgb(np.asarray(image), *gamma_space)), alpha
    return color.icc_to_srgb(image, icc_profile), alpha


def _get_gamma_color_space(image: Image.Image) -> tuple[color.Primaries, float] | None:
    """Return the primaries and gamma that PNG chunks or EXIF tags declare in place of a profile. None for sRGB."""
    chromaticity, encoding_gamma = image.info.get("chromaticity"), image.info.get("gamma")
    if chromaticity and encoding_gamma and "srgb" not in image.info:
        primaries = (*chromaticity[2:], *chromaticity[:2])  # cHRM starts with the white point
        if len(primaries) == 8 and not np.allclose(primaries, color.REC709, atol=MAX_SRGB_CHROMATICITY_ERROR):
            return primaries, 1 / encoding_gamma
    exif = _get_exif(image)
    exif_tags = exif.get_ifd(ExifTags.IFD.Exif)
    color_space = exif_tags.get(ExifTags.Base.ColorSpace)
    # Cameras follow DCF, which marks Adobe RGB as an uncalibrated color space with the interoperability index R03.
    has_index = color_space != EXIF_COLOR_SPACE_SRGB and ExifTags.IFD.Interop in exif_tags
    index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) if has_index else None
    return (
        (color.ADOBE_RGB, color.ADOBE_RGB_GAMMA)
        if index == "R03" or color_space == EXIF_COLOR_SPACE_ADOBE_RGB
        else None
    )
