"""Conversion of linear, wide-gamut, HDR and ICC-tagged pixels to 8-bit sRGB."""

import io
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Primaries = tuple[float, ...]  # CIE xy chromaticities of red, green, blue and the white point

REC709 = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, 0.3127, 0.3290)
DISPLAY_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, 0.3127, 0.3290)
REC2020 = (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, 0.3127, 0.3290)
ADOBE_RGB = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, 0.3127, 0.3290)
ADOBE_RGB_GAMMA = 563 / 256
ICC_WHITE_POINT = (0.3457, 0.3585)  # D50, to which a profile's colorants are adapted
ACES_AP0 = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
ACES_AP1 = (0.713, 0.293, 0.165, 0.830, 0.128, 0.044, 0.32168, 0.33767)
BRADFORD_XYZ_TO_LMS = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])

# ITU-T H.273 code points, which identify the color space of a video or a HEIF file.
WIDE_GAMUT_PRIMARIES = {9: REC2020, 12: DISPLAY_P3}
TRANSFER_PQ, TRANSFER_HLG = 16, 18
REFERENCE_WHITE_NITS = 203  # diffuse white in HDR video (ITU-R BT.2408)
TONE_MAP_KNEE = 0.6  # linear value, with reference white at 1, above which HDR highlights are compressed
MAX_LUT_INDEX = 65_535


def linear_to_srgb(linear: NDArray[np.float32], primaries: Primaries = REC709) -> NDArray[np.uint8]:
    """Encode linear RGB as 8-bit sRGB. Channels are clipped to [0, 1], as in Blender's Standard view transform."""
    linear = np.nan_to_num(linear, posinf=MAX_LUT_INDEX, neginf=0)
    if not np.allclose(primaries, REC709, atol=1e-3):
        linear = linear @ _compute_rgb_to_rec709(primaries).T
    return _build_srgb_encoding_lut()[(np.clip(linear, 0, 1) * MAX_LUT_INDEX + 0.5).astype(np.uint16)]


def gamma_to_srgb(pixels: NDArray[np.uint8], primaries: Primaries, gamma: float) -> NDArray[np.uint8]:
    """Convert 8-bit RGB `pixels` in `primaries`, whose linear values are `signal ** gamma`, to sRGB."""
    return linear_to_srgb((np.linspace(0, 1, 256, dtype=np.float32) ** gamma)[pixels], primaries)


def float_to_srgb(rgb: NDArray[np.float32], icc_profile: bytes | None) -> NDArray[np.uint8]:
    """Convert floating-point `rgb` to 8-bit sRGB. It is linear Rec. 709 unless `icc_profile` states otherwise."""
    if primaries := _get_linear_profile_primaries(icc_profile) if icc_profile else REC709:
        return linear_to_srgb(rgb, primaries)
    signal = Image.fromarray(np.round(255 * np.nan_to_num(rgb).clip(0, 1)).astype(np.uint8))
    return np.asarray(icc_to_srgb(signal, icc_profile))


def is_wide_gamut_or_hdr(primaries_code: int, transfer_code: int) -> bool:
    """Return whether pixels with these H.273 code points need `signal_to_srgb`."""
    return primaries_code in WIDE_GAMUT_PRIMARIES or transfer_code in (TRANSFER_PQ, TRANSFER_HLG)


def signal_to_srgb(signal: NDArray[np.uint16], primaries_code: int, transfer_code: int) -> NDArray[np.uint8]:
    """Convert a 16-bit RGB `signal` with the given H.273 code points to 8-bit sRGB. HDR is tone mapped."""
    linear = _build_decoding_lut(transfer_code)[signal]
    if transfer_code == TRANSFER_HLG:  # the OOTF of a 1000-nit display: system gamma 1.2 on the luminance
        luminance = linear @ np.array([0.2627, 0.6780, 0.0593], np.float32)
        linear *= luminance[..., None] ** 0.2 * (1000 / REFERENCE_WHITE_NITS)
    linear = linear @ _compute_rgb_to_rec709(WIDE_GAMUT_PRIMARIES.get(primaries_code, REC709)).T
    if transfer_code in (TRANSFER_PQ, TRANSFER_HLG):
        excess = np.maximum(linear - TONE_MAP_KNEE, 0)
        linear += excess / (1 + excess / (1 - TONE_MAP_KNEE)) - excess
    return linear_to_srgb(linear)


def icc_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert an RGB, grayscale or CMYK `image` to sRGB. A corrupt `icc_profile` is ignored, as in image viewers."""
    transform = _build_icc_transform(icc_profile, image.mode) if icc_profile else None
    if transform is not None:
        return transform.point(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _build_icc_transform(icc_profile: bytes, mode: str) -> Image.ImagePointHandler | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is corrupt or equivalent to sRGB."""
    from PIL import ImageCms

    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        # A transform is thread-safe only without its one-pixel cache.
        transform = ImageCms.buildTransform(
            source_profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        test_colors = np.indices((6, 6, 6), dtype=np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 51
        if np.abs(np.asarray(transform.point(Image.fromarray(test_colors))) - test_colors.astype(int)).max() <= 1:
            return None
    return transform


@lru_cache(maxsize=8)
def _get_linear_profile_primaries(icc_profile: bytes) -> Primaries | None:
    """Return the primaries of a profile for linear RGB, or None for any other profile.

    An ICC transform takes 8 bits, which is too coarse for linear shadows.
    """
    from PIL import ImageCms

    mid_gray = np.asarray(icc_to_srgb(Image.new("RGB", (1, 1), (128, 128, 128)), icc_profile))
    if np.abs(mid_gray.astype(int) - int(_build_srgb_encoding_lut()[128 * 257])).max() > 2:
        return None
    profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile)).profile
    colorants = [profile.red_colorant, profile.green_colorant, profile.blue_colorant]
    chromaticities = [value for colorant in colorants if colorant for value in colorant[1][:2]]
    return (*chromaticities, *ICC_WHITE_POINT) if len(chromaticities) == 6 else None


@cache
def _build_srgb_encoding_lut() -> NDArray[np.uint8]:
    """Tabulate the 8-bit sRGB value of linear values from 0 to 1."""
    linear = np.linspace(0, 1, MAX_LUT_INDEX + 1)
    signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.round(255 * signal).astype(np.uint8)


@cache
def _build_decoding_lut(transfer_code: int) -> NDArray[np.float32]:
    """Tabulate the linear value of each 16-bit signal value, for HLG, PQ (ITU-R BT.2100) or otherwise sRGB."""
    signal = np.linspace(0, 1, MAX_LUT_INDEX + 1)
    if transfer_code == TRANSFER_HLG:
        linear = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif transfer_code == TRANSFER_PQ:
        root = signal ** (1 / 78.84375)
        linear = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        linear *= 10_000 / REFERENCE_WHITE_NITS
    else:
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


def _compute_rgb_to_rec709(primaries: Primaries) -> NDArray[np.float32]:
    """Return the 3 x 3 matrix from linear RGB in `primaries` to Rec. 709, with Bradford chromatic adaptation."""
    return np.linalg.solve(_compute_rgb_to_lms(REC709), _compute_rgb_to_lms(primaries)).astype(np.float32)


def _compute_rgb_to_lms(primaries: Primaries) -> NDArray[np.float64]:
    """Return the 3 x 3 matrix from linear RGB to LMS cone responses, normalized to 1 at the white point."""
    x, y = np.reshape(primaries, (4, 2)).T
    lms = BRADFORD_XYZ_TO_LMS @ np.array([x, y, 1 - x - y])
    primaries_lms, white_lms = lms[:, :3], lms[:, 3]
    return primaries_lms * np.linalg.solve(primaries_lms, white_lms) / white_lms[:, None]
