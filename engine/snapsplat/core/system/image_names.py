"""File and directory naming conventions for images, masks and other per-image files. Names are lowercase."""

import re
from typing import NamedTuple

# In order of preference, for a camera file that names an image without its suffix.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".heic", ".heif", ".exr"),
    *(".jfif", ".jpe", ".avif", ".hif", ".bmp"),
)
# Camera raw and other image formats that cannot be decoded, and are therefore reported.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".gpr", ".3fr", ".iiq"),
    *(".jxl", ".jp2", ".tga", ".dpx", ".hdr", ".psd", ".ppm", ".pgm", ".gif", ".insp"),
)

DOWNSCALED_DIRECTORY_NAMES = ("images_2", "images_4", "images_8")
# In order of preference. The empty name is the project directory itself; .geometry is a RealityScan image layer.
IMAGE_DIRECTORY_NAMES = ("images", "", "photos", ".geometry", *DOWNSCALED_DIRECTORY_NAMES)
MASK_DIRECTORY_NAMES = ("masks", "mask", ".mask", "_mask", "_masks", "masks_2", "masks_4", "masks_8")
# Subdirectories without input images: hidden ones, masks, depth and normal maps, and file managers' thumbnails.
AUXILIARY_DIRECTORY_PATTERN = re.compile(
    r"[.@].*|__macosx|(.*[_-])?(masks?|depths?|normals?|confidence|thumbnails|thumbs)(_\d+)?"
)

INVERTED_MASK_PREFIX = "dynamic_mask_"  # instant-ngp, in whose masks white pixels are excluded
MASK_STEM_PATTERNS = (
    re.compile(r"(?P<image>.+?)[._ -]+(masks?|matte|alpha)"),  # a_mask, a.jpg.mask, a-matte
    re.compile(rf"({INVERTED_MASK_PREFIX}|mask[._ -]+)(?P<image>.+)"),
    re.compile(rf"(?P<image>.+\.({'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}))"),  # COLMAP: a.jpg.png
)
# A depth map, normal map or RealityScan texture layer beside its image.
AUXILIARY_FILE_PATTERN = re.compile(r"(.+?)(?:[._-](?:depth|normals?)(?:_\d+)?\.(?:png|exr|tiff?)|\.texture\d*\.\w+)")


class MaskName(NamedTuple):
    image_key: str  # the name of the image, with or without its suffix
    convention: int  # index into MASK_STEM_PATTERNS


def get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def parse_mask_name(name: str) -> MaskName | None:
    """Return the image for which the file `name` would be the mask, or None if it is not named as a mask."""
    stem = get_stem(name)
    for convention, pattern in enumerate(MASK_STEM_PATTERNS):
        if match := pattern.fullmatch(stem):
            return MaskName(match["image"], convention)
    return None


def filter_input_images(names: list[str]) -> list[str]:
    """Return the image file `names` of one directory without its masks and other per-image files.

    A file that is named as a mask but has no image is a mask only if another file of that convention has an image:
    tribal_mask.jpg may be a photo.
    """
    image_keys = {*names, *map(get_stem, names)}
    mask_names = {name: mask_name for name in names if (mask_name := parse_mask_name(name))}
    conventions = {mask_name.convention for mask_name in mask_names.values() if mask_name.image_key in image_keys}

    def is_input_image(name: str) -> bool:
        if get_stem(name) == "mask" or (name in mask_names and mask_names[name].convention in conventions):
            return False
        return not ((match := AUXILIARY_FILE_PATTERN.fullmatch(name)) and match[1] in image_keys)

    return list(filter(is_input_image, names))
