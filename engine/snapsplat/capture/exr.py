"""OpenEXR images, whose colors are linear and premultiplied by alpha."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import OpenEXR
from numpy.typing import NDArray
from PIL import Image

from snapsplat.capture import color

# Patterns for the color space name, which some renderers write in place of the `chromaticities` attribute.
PRIMARIES_BY_NAME_PATTERN = {
    "ap1|acescg": color.ACES_AP1,
    "ap0|aces2065": color.ACES_AP0,
    "2020": color.REC2020,
    "p3": color.DISPLAY_P3,
}


class Channel(NamedTuple):
    pixels: NDArray
    header: dict[str, Any]  # of the part that contains the channel


def read_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the display window."""
    display_min, display_max = OpenEXR.File(str(path), header_only=True).header()["displayWindow"]
    return int(display_max[0] - display_min[0] + 1), int(display_max[1] - display_min[1] + 1)


def read_channels(path: Path) -> dict[str, Channel]:
    """Return the channels of all parts of the file, by name."""
    parts = OpenEXR.File(str(path), separate_channels=True).parts
    if not parts:
        raise ValueError("no pixels could be decoded")
    return {name: Channel(channel.pixels, part.header) for part in parts for name, channel in part.channels.items()}


def fit_to_display_window(pixels: NDArray, header: dict[str, Any]) -> NDArray:
    """Zero-pad (border render) or crop (overscan) `pixels` from the data window to the display window."""
    (display_min, display_max), (data_min, data_max) = header["displayWindow"], header["dataWindow"]
    (left, top), (right, bottom) = (data_min - display_min).clip(0), (display_max - data_max).clip(0)
    (x, y), (width, height) = (display_min - data_min).clip(0), display_max - display_min + 1
    return np.pad(pixels, ((top, bottom), (left, right), (0, 0)))[y : y + height, x : x + width]


def read_image(path: Path) -> Image.Image:
    """Decode the RGB channels, the Combined pass or the luminance channel to 8-bit sRGB with straight alpha."""
    channels = read_channels(path)
    layers = [name[:-1] for name in channels if name == "R" or name.endswith("Combined.R")]
    if not layers and not channels.keys() & {"Y", "V"}:
        raise ValueError("it has no RGB channels and no Combined pass")
    layer = min(layers, key=len, default="")
    names = [layer + channel for channel in "RGB"] if layers else ["Y" if "Y" in channels else "V"] * 3
    if missing_names := [name for name in names if name not in channels]:
        raise ValueError(f"it has no channel {missing_names[0]}")
    linear = np.stack([channels[name].pixels for name in names], -1, dtype=np.float32)
    header = channels[names[0]].header
    stored_alpha = channels[f"{layer}A"].pixels if f"{layer}A" in channels else np.ones(linear.shape[:2])
    alpha = np.nan_to_num(stored_alpha.astype(np.float32)).clip(0, 1)[..., None]
    np.divide(linear, alpha, out=linear, where=alpha > 1e-3)
    pixels = np.dstack([color.linear_to_srgb(linear, _get_primaries(header)), np.round(alpha * 255).astype(np.uint8)])
    return Image.fromarray(fit_to_display_window(pixels, header))


def _get_primaries(header: dict[str, Any]) -> color.Primaries:
    """Return the primaries that `header` gives as chromaticities or by name. The default is Rec. 709."""
    if "chromaticities" in header:
        return tuple(header["chromaticities"])
    name = " ".join(str(header.get(key, "")) for key in ("colorInteropID", "oiio:ColorSpace")).lower()
    matches = (primaries for pattern, primaries in PRIMARIES_BY_NAME_PATTERN.items() if re.search(pattern, name))
    return next(matches, color.REC709)
