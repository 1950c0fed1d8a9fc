"""Readers for depth, disparity and point maps from depth estimators and renderers."""

import re
from pathlib import Path
from zipfile import BadZipFile

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.measured_depth import find_confidence_map
from snapsplat.core.errors import InputError

NPZ_ARRAY_NAMES = ("depth", "depth_map", "disparity", "points", "pts3d", "world_points")  # in order of preference
# In order of preference: the depth pass, the position pass, Z, the mist pass, and files with only RGB or one value.
EXR_CHANNEL_PATTERNS = (r".*depth\.[ZVR]", r"(.*position\.)?[XYZ]", "Z", r".*mist\.[ZV]", "[RGB]", r"[^.]*\.?[YV]")
RECORD3D_DTYPES = {".depth": "<f4", ".conf": "u1"}
MAX_VALID_MAGNITUDE = 1e9  # renderers write 1e10 for background pixels


def read_prior_map(path: Path, aspect_ratio: float = 1.0) -> NDArray[np.float64]:
    """Return a height x width x 1 depth or disparity map, or a height x width x 3 point map.

    Pixels that are zero, not finite or at least MAX_VALID_MAGNITUDE become NaN, as do those to which a phone's LiDAR
    gives the lowest confidence. `aspect_ratio` (width / height) gives the shape of a file that stores none.
    """
    try:
        stored = _read_array(path, aspect_ratio)
        if confidence_path := find_confidence_map(path):
            stored = np.where(_read_array(confidence_path, aspect_ratio).astype(bool), stored, 0)
    except (OSError, ValueError, RuntimeError, EOFError, BadZipFile, cv2.error) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().split("\n")[0]
        raise InputError(f"{path}: cannot be read as a depth or point map ({cause})") from error
    values = np.squeeze(stored)
    if values.ndim == 3 and values.shape[0] == 3 < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "fiu" or values.ndim < 2 or values.shape[2:] not in ((), (3,)) or not values.size:
        raise InputError(
            f"{path}: the array has dtype {stored.dtype} and shape {stored.shape}; "
            "save one numeric array per view, of shape height x width (depth) or height x width x 3 (points)"
        )
    values = np.atleast_3d(values).astype(np.float64)
    if np.array_equal(values, np.broadcast_to(values[..., :1], values.shape), equal_nan=True):
        values = values[..., :1]
    elif stored.dtype.kind != "f":
        raise InputError(f"{path}: the file is a color image; save the depth as a numeric array or a grayscale image")
    values[~(np.abs(values) < MAX_VALID_MAGNITUDE).all(2) | (values == 0).all(2)] = np.nan
    return values


def _read_array(path: Path, aspect_ratio: float) -> NDArray[np.generic]:
    suffix = path.suffix.lower()
    if suffix in RECORD3D_DTYPES:
        return _read_record3d(path, aspect_ratio)
    return {".npy": _read_numpy, ".npz": _read_numpy, ".exr": _read_exr}.get(suffix, _read_image)(path)


def _read_record3d(path: Path, aspect_ratio: float) -> NDArray[np.generic]:
    """Read a depth or confidence map of an .r3d file: a row-major array without a header, compressed with LZFSE."""
    import lzfse

    try:
        values = np.frombuffer(lzfse.decompress(path.read_bytes()), RECORD3D_DTYPES[path.suffix.lower()])
    except lzfse.error as error:
        raise ValueError("it is not valid LZFSE data") from error
    return values.reshape(-1, max(1, round((len(values) * aspect_ratio) ** 0.5)))


def _read_numpy(path: Path) -> NDArray[np.generic]:
    """Read a .npy file, the only array of a .npz file, or the first of its NPZ_ARRAY_NAMES."""
    with path.open("rb") as file:
        stored = np.load(file)
        if isinstance(stored, np.ndarray):
            return stored
        names = stored.files if len(stored.files) == 1 else [name for name in NPZ_ARRAY_NAMES if name in stored.files]
        if not names:
            raise ValueError(f"none of its arrays is named {', '.join(NPZ_ARRAY_NAMES)}")
        return stored[names[0]]


def _read_exr(path: Path) -> NDArray[np.generic]:
    """Read the channels of the first of EXR_CHANNEL_PATTERNS that matches exactly one pass."""
    from snapsplat.capture import exr

    channels = exr.read_channels(path)
    for pattern in EXR_CHANNEL_PATTERNS:
        names = [name for name in channels if re.fullmatch(pattern, name, re.IGNORECASE)]
        if len(names) == (3 if "XYZ" in pattern else 1) or (names and pattern == "[RGB]"):
            break
    else:
        raise ValueError("it has no single depth or position pass")
    names.sort(key=lambda name: "RGBXYZ".find(name[-1].upper()))
    return exr.fit_to_display_window(np.dstack([channels[name].pixels for name in names]), channels[names[0]].header)


def _read_image(path: Path) -> NDArray[np.generic]:
    """Read a grayscale or RGB image at its stored bit depth."""
    # Pillow truncates 16-bit RGB to 8 bits, and cannot read floating-point RGB.
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is corrupt or not an image")
    return pixels[..., 2::-1] if pixels.ndim == 3 else pixels
