"""The GPS position, gimbal angles and projection type in an image's EXIF and XMP."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

APPLE_PANORAMA_RENDERING = 6  # of the EXIF tag CustomRendered


class ImageMetadata(NamedTuple):
    position: tuple[float, float, float] | None = None  # latitude and longitude in degrees, altitude in meters or NaN
    up_vector: tuple[float, float, float] | None = None  # in camera coordinates: x right, y down, z forward
    projection: str | None = None  # of a panorama: Photo Sphere's ProjectionType


def read_metadata(path: Path) -> ImageMetadata:
    """Return the metadata of the image `path`. Absent or malformed tags, and formats without tags, give None."""
    with suppress(OSError, ValueError, SyntaxError), Image.open(path) as image:
        # `getexif` would decode a whole PNG to search for an EXIF chunk after the pixel data.
        exif = Image.Exif() if image.format == "PNG" and "exif" not in image.info else image.getexif()
        xmp = image.info.get("xmp") or b""
        xmp_text = xmp.decode(errors="replace") if isinstance(xmp, bytes) else str(xmp)
        position = _parse_position(exif.get_ifd(ExifTags.IFD.GPSInfo))
        is_sweep = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.CustomRendered) == APPLE_PANORAMA_RENDERING
        projection = _find_property(xmp_text, "GPano:ProjectionType") or ("cylindrical" if is_sweep else None)
        return ImageMetadata(position, _parse_gimbal_up(xmp_text), projection)
    return ImageMetadata()


def _find_property(xmp: str, name: str) -> str | None:
    """Return the value of the property `name`, which XMP stores as an attribute or as an element."""
    match = re.search(rf"""{name}\s*(?:=\s*["']|>)([^"'<]+)""", xmp)
    return match[1].strip() if match else None


def _parse_position(tags: dict) -> tuple[float, float, float] | None:
    gps = ExifTags.GPS
    try:
        latitude, longitude = (
            sum(float(part) / 60**index for index, part in enumerate(tags[tag]))
            for tag in (gps.GPSLatitude, gps.GPSLongitude)
        )
        altitude = float(tags.get(gps.GPSAltitude, math.nan))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    if not math.isfinite(latitude + longitude) or latitude == longitude == 0:  # written without a GPS fix
        return None
    return (
        -latitude if tags.get(gps.GPSLatitudeRef) == "S" else latitude,
        -longitude if tags.get(gps.GPSLongitudeRef) == "W" else longitude,
        -altitude if tags.get(gps.GPSAltitudeRef) in (1, b"\x01") else altitude,
    )


def _parse_gimbal_up(xmp: str) -> tuple[float, float, float] | None:
    """Convert DJI's gimbal angles: a pitch of 0 is level and -90 is straight down, and a positive roll is clockwise."""
    try:
        pitch = math.radians(float(_find_property(xmp, ":GimbalPitchDegree") or ""))
        roll = math.radians(float(_find_property(xmp, ":GimbalRollDegree") or 0))
        return -math.sin(roll) * math.cos(pitch), -math.cos(roll) * math.cos(pitch), math.sin(pitch)
    except ValueError:
        return None
