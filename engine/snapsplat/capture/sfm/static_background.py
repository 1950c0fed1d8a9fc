"""Detection and masking of a background that stays fixed in the image while the subject moves, as on a turntable."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.generated_images import prune_cache, save_generated_image
from snapsplat.capture.sfm.extraction import ImageFeatures, map_loaded_images
from snapsplat.capture.sfm.matching import match_image_pair
from snapsplat.core.progress import Progress
from snapsplat.core.views import LoadedImage

TEST_PAIR_COUNT = 9
MAX_STATIONARY_DISTANCE_PX = 1.0
MIN_MOVING_DISTANCE_PX = 3.0
MIN_MATCH_COUNT = 12  # of stationary matches, and of moving matches with one epipolar geometry
MIN_STATIONARY_FRACTION = 0.05  # of the matches
MAX_EPIPOLAR_ERROR_PX = 1.0
MAX_CONSISTENT_FRACTION = 0.6  # of the stationary or the moving matches, in one epipolar geometry of both
MASK_SIZE_PX = 512  # long side
SMOOTHING_SIGMA_PX = 1.0
MIN_CHANGE = 8  # of 255, in any channel after smoothing; it exceeds sensor noise and compression artifacts
CLOSING_FRACTION = 0.05  # of the long side
MIN_REGION_FRACTION = 0.05  # of the area of the largest moving region
MAX_MOVING_BORDER_FRACTION = 0.4  # above it the camera moves, and the static part is an overlay such as a watermark
PROGRESS_STAGE = "Masking the background"


def has_static_background(images: Sequence[ImageFeatures]) -> bool:
    """Return whether most of a sample of consecutive `images` have a static part that contradicts the moving part."""
    indices = range(0, len(images) - 1, math.ceil((len(images) - 1) / TEST_PAIR_COUNT))
    is_single_camera = len({image.info.camera_id for image in images}) == 1 and not images[0].info.is_panorama
    return is_single_camera and np.mean([_has_static_part(images[i], images[i + 1]) for i in indices]).item() > 0.5


def mask_static_background(images: Sequence[ImageFeatures], progress: Progress) -> list[ImageFeatures]:
    """Return `images` with masks of the moving subject, and without the features outside those masks.

    The subject is where an image differs from both the previous and the next image. Images with a mask keep it.
    """

    def smooth_image(index: int, image: LoadedImage) -> NDArray[np.uint8]:
        return np.asarray(cv2.GaussianBlur(image.pixels, (0, 0), SMOOTHING_SIGMA_PX), np.uint8)

    views = [image.info.view for image in images]
    pixels = map_loaded_images(smooth_image, views, [MASK_SIZE_PX] * len(views), PROGRESS_STAGE, progress)
    masked_images = []
    for index, image in enumerate(images):
        progress.step(PROGRESS_STAGE, index, len(images))
        nearest_indices = sorted(range(max(0, index - 2), min(len(images), index + 3)), key=lambda i: abs(i - index))
        changes = [_detect_change(pixels[index], pixels[other]) for other in nearest_indices[1:3]]
        # A repeated image has no change, and is no evidence.
        mask = _fill_regions(np.all([change for change in changes if change.any()] or changes, axis=0))
        border = np.concatenate([mask[1], mask[-2], mask[:, 1], mask[:, -2]])
        if not mask.any() or border.mean() > MAX_MOVING_BORDER_FRACTION:
            masked_images.append(image)
            continue
        scale = np.divide(mask.shape[::-1], (image.camera.width, image.camera.height))
        columns, rows = ((image.features.keypoints[:, :2] + 0.5) * scale).astype(int).T
        view = replace(image.info.view, mask=image.info.view.mask or save_generated_image(mask))
        features = image.features.select(mask[rows.clip(0, len(mask) - 1), columns.clip(0, mask.shape[1] - 1)])
        masked_images.append(image._replace(info=image.info._replace(view=view), features=features))
    prune_cache()
    if any(masked is not image for masked, image in zip(masked_images, images, strict=True)):
        progress.note("Masked the background, which stays fixed in the images while the subject moves.")
    return masked_images


def find_moving_matches(first: ImageFeatures, second: ImageFeatures, matches: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Return which `matches` have different image positions in `first` and `second`."""
    offsets = first.features.keypoints[matches[:, 0], :2] - second.features.keypoints[matches[:, 1], :2]
    return np.linalg.norm(offsets, axis=1) > MAX_STATIONARY_DISTANCE_PX


def _has_static_part(first: ImageFeatures, second: ImageFeatures) -> bool:
    """Return whether no epipolar geometry fits both the stationary and the moving matches.

    A camera that translates without rotating also leaves distant points stationary, but one geometry fits those.
    """
    matches = match_image_pair(first.features, second.features)
    start, end = first.features.keypoints[matches[:, 0], :2], second.features.keypoints[matches[:, 1], :2]
    is_stationary = ~find_moving_matches(first, second, matches)
    is_moving = np.linalg.norm(end - start, axis=1) > MIN_MOVING_DISTANCE_PX
    if min(is_stationary.sum(), is_moving.sum()) < MIN_MATCH_COUNT or is_stationary.mean() < MIN_STATIONARY_FRACTION:
        return False
    inlier_masks = []
    for is_fitted in (is_moving, is_moving | is_stationary):
        _, is_inlier = cv2.findFundamentalMat(
            start[is_fitted], end[is_fitted], cv2.USAC_ACCURATE, MAX_EPIPOLAR_ERROR_PX, 0.999, 5000
        )
        inlier_mask = np.zeros(len(matches), bool)
        inlier_mask[is_fitted] = False if is_inlier is None else is_inlier.ravel()
        inlier_masks.append(inlier_mask)
    moving_inliers, joint_inliers = inlier_masks
    if moving_inliers.sum() < MIN_MATCH_COUNT:
        return False
    consistent_fraction = min(joint_inliers[is_stationary].mean(), joint_inliers[moving_inliers].mean())
    return bool(consistent_fraction < MAX_CONSISTENT_FRACTION)


def _detect_change(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the regions in which two images differ by more than their exposure does."""
    samples = np.array([first[::4, ::4], second[::4, ::4]], np.float32) + 1
    gain = np.median(samples[0] / samples[1], axis=(0, 1))
    is_changed = abs(first - np.minimum(second * gain, 255)).max(2) > MIN_CHANGE
    diameter = round(CLOSING_FRACTION * max(is_changed.shape)) | 1
    opened = cv2.morphologyEx(is_changed.astype(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    return cv2.morphologyEx(opened, cv2.MORPH_CLOSE, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter,) * 2)) > 0


def _fill_regions(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the large regions of `mask` without holes: a subject's textureless parts show no change."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    min_area = MIN_REGION_FRACTION * max(map(cv2.contourArea, contours), default=0)
    large_contours = [contour for contour in contours if cv2.contourArea(contour) >= min_area]
    return cv2.drawContours(np.zeros(mask.shape, np.uint8), large_contours, -1, (1,), cv2.FILLED) > 0
