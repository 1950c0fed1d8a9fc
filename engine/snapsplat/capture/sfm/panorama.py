"""Equirectangular 360-degree images: their detection, and their conversion to a rig of perspective crops."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.generated_images import prune_cache, save_generated_image
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.sfm.extraction import ImageInfo, convert_to_gray, map_loaded_images
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_VIEWS
from snapsplat.core.views import LoadedImage, View

# The rotation vector, in quarter turns, from each crop's camera coordinates to the panorama's.
CROP_ROTATIONS = {
    "front": (0, 0, 0),
    "right": (0, 1, 0),
    "back": (0, 2, 0),
    "left": (0, -1, 0),
    "up": (1, 0, 0),
    "down": (-1, 0, 0),
}
CROP_HALF_EXTENT = math.tan(math.radians(50))  # on the plane z = 1; adjacent crops overlap by 10 degrees
MAX_PANORAMA_WIDTH_PX = 6144  # at which crops are sampled
MIN_UNMASKED_FRACTION = 0.05  # of a crop
SEAM_TEST_WIDTH_PX = 512
SEAM_TEST_IMAGE_COUNT = 5  # per camera
SEAM_TEST_OFFSET_PX = 24
MAX_SEAM_DIFFERENCE_RATIO = 0.5


def detect_panoramas(source: Path, infos: Sequence[ImageInfo]) -> list[ImageInfo]:
    """Set `is_panorama` for the 2:1 images that have Photo Sphere metadata, or whose left and right edges join.

    Raise InputError for a partial panorama, and for more crops than MAX_VIEWS. `source` is the path that it names.
    """
    candidates = defaultdict(list)
    for info in infos:
        is_two_to_one = abs(info.view.camera.width - 2 * info.view.camera.height) <= 2
        if info.metadata.projection and not (is_two_to_one and info.metadata.projection == "equirectangular"):
            raise InputError(
                f"{info.view.photo}: a partial or non-equirectangular panorama is not supported; "
                "use full 2:1 equirectangular panoramas, or ordinary photos"
            )
        if is_two_to_one:
            candidates[info.camera_id].append(info)
    panorama_ids = set()
    for camera_id, members in candidates.items():
        samples = members[:: math.ceil(len(members) / SEAM_TEST_IMAGE_COUNT)]
        if np.mean([bool(info.metadata.projection) or _has_continuous_seam(info.view) for info in samples]) > 0.5:
            panorama_ids.add(camera_id)
    infos = [info._replace(is_panorama=info.camera_id in panorama_ids) for info in infos]
    view_count = sum(len(CROP_ROTATIONS) if info.is_panorama else 1 for info in infos)
    if view_count > MAX_VIEWS and infos[0].view.frame is not None:
        return infos[:: math.ceil(len(infos) / (MAX_VIEWS // len(CROP_ROTATIONS)))]
    if view_count > MAX_VIEWS:
        raise InputError(
            f"{source}: each panorama gives {len(CROP_ROTATIONS)} views, {view_count} in all, "
            f"above the limit of {MAX_VIEWS}; select fewer images"
        )
    return infos


def create_crop_views(panoramas: Sequence[View], progress: Progress) -> list[list[View]]:
    """Save the crops of the posed `panoramas`, and return each panorama's pinhole views."""

    def crop_panorama(index: int, image: LoadedImage) -> list[View]:
        panorama, views = panoramas[index], []
        for name in CROP_ROTATIONS:
            camera, coordinates = _compute_crop_map(name, image.camera.width, image.camera.height)
            mask_path = None
            if image.mask is not None:
                mask = _sample_panorama(image.mask.astype(np.uint8), coordinates, cv2.INTER_NEAREST) > 0
                if mask.mean() < MIN_UNMASKED_FRACTION:
                    continue
                mask_path = save_generated_image(mask)
            path = save_generated_image(_sample_panorama(image.pixels, coordinates, cv2.INTER_CUBIC))
            camera = replace(camera, pose=panorama.camera.pose @ camera.pose)
            views.append(View(f"{panorama.name} {name}", camera, path, mask=mask_path))
        return views

    try:
        max_sizes = [MAX_PANORAMA_WIDTH_PX] * len(panoramas)
        return map_loaded_images(crop_panorama, panoramas, max_sizes, "Cropping panoramas", progress)
    finally:
        _compute_crop_map.cache_clear()
        prune_cache()


def _has_continuous_seam(view: View) -> bool:
    """Return whether the first and last columns differ much less from each other than from columns near them."""
    gray = convert_to_gray(load_image(view, SEAM_TEST_WIDTH_PX)).astype(np.float32)
    offset = min(SEAM_TEST_OFFSET_PX, gray.shape[1] // 4)
    seam, left, right = abs(gray[:, [0, 0, -1]] - gray[:, [-1, offset, -1 - offset]]).mean(0)
    # Uniform edges, such as black bars, are equal without being continuous.
    return bool(seam < MAX_SEAM_DIFFERENCE_RATIO * min(left, right) and gray[:, 0].std() > seam + 1)


@lru_cache(maxsize=len(CROP_ROTATIONS))
def _compute_crop_map(name: str, width: int, height: int) -> tuple[Camera, NDArray[np.float32]]:
    """Return the camera of the crop `name` relative to the panorama, and the panorama coordinates of its pixels."""
    size = round(CROP_HALF_EXTENT * width / math.pi)  # the panorama's resolution at the crop's center
    focal, pose = size / (2 * CROP_HALF_EXTENT), np.eye(4)
    pose[:3, :3] = cv2.Rodrigues(np.multiply(CROP_ROTATIONS[name], math.pi / 2))[0].round()
    axis = (np.arange(size) + 0.5 - size / 2) / focal
    x, y, z = np.tensordot(pose[:3, :3], [*np.meshgrid(axis, axis), np.ones((size, size))], 1)
    columns = (np.arctan2(x, z) / (2 * math.pi) + 0.5) * width - 0.5
    rows = (np.arctan2(y, np.hypot(x, z)) / math.pi + 0.5) * height - 0.5
    # The rows are clipped because sampling wraps around both axes.
    coordinates = np.dstack([columns, rows.clip(1, height - 2)]).astype(np.float32)
    return Camera(size, size, focal, focal, size / 2, size / 2, pose), coordinates


def _sample_panorama(
    pixels: NDArray[np.uint8], coordinates: NDArray[np.float32], interpolation: int
) -> NDArray[np.uint8]:
    sampled = cv2.remap(pixels, coordinates[..., 0], coordinates[..., 1], interpolation, borderMode=cv2.BORDER_WRAP)
    return np.asarray(sampled, np.uint8)
