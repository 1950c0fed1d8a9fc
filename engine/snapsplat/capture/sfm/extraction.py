"""The per-image inputs of structure from motion: initial intrinsics, metadata, features and line segments."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.features import SiftFeatures
from snapsplat.capture.image_io import FULL_FRAME_DIAGONAL_MM, read_image_header
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.sfm.blur import measure_blur
from snapsplat.capture.sfm.matching import detect_sorted_features
from snapsplat.capture.sfm.metadata import ImageMetadata, read_metadata
from snapsplat.capture.sfm.parallel import map_in_threads
from snapsplat.capture.video import DecoderPool
from snapsplat.core.cameras import Camera
from snapsplat.core.progress import Progress
from snapsplat.core.views import LoadedImage, View

FEATURE_IMAGE_SIZE_PX = 1280  # long side at which features are detected
PANORAMA_FEATURE_IMAGE_SIZE_PX = 2048
LINE_IMAGE_SIZE_PX = 640  # long side at which line segments are detected
DEFAULT_FOCAL_PER_DIAGONAL = 28 / FULL_FRAME_DIAGONAL_MM  # without EXIF: a phone's main camera, 28 mm equivalent
MAX_LINE_SEGMENTS = 60  # per image
MAX_LINE_IMAGES = 64  # evenly spaced images in which line segments are detected


class UnposedImage(NamedTuple):
    """An image file or a video frame without a camera."""

    name: str
    path: Path
    mask_path: Path | None = None
    frame_index: int | None = None  # set if `path` is a video


class ImageInfo(NamedTuple):
    """What the header of one image determines."""

    view: View  # with the initial intrinsics at full size, and the identity pose
    camera_id: str  # equal for images that share intrinsics
    has_exif_focal: bool
    metadata: ImageMetadata
    is_panorama: bool = False


class ImageFeatures(NamedTuple):
    """The measurements of one image."""

    info: ImageInfo
    camera: Camera  # the initial camera, at the size in which the other fields are measured
    features: SiftFeatures
    line_segments: NDArray[np.float32]
    blur_px: float


def read_image_info(image: UnposedImage) -> ImageInfo:
    """Create the view of the upright `image`, with intrinsics from EXIF or else the default focal length."""
    header = read_image_header(image.path, image.frame_index)
    width, height = header.get_size(upright=True)
    focal = header.focal_length_px or DEFAULT_FOCAL_PER_DIAGONAL * math.hypot(width, height)
    camera = Camera(width, height, focal, focal, width / 2, height / 2, np.eye(4))
    is_photo = image.frame_index is None
    view = View(image.name, camera, image.path, mask=image.mask_path, frame=image.frame_index, upright=is_photo)
    metadata = read_metadata(image.path) if is_photo else ImageMetadata()
    return ImageInfo(view, f"{header.camera_id} {width} {height}", header.focal_length_px is not None, metadata)


def map_loaded_images[Result](
    function: Callable[[int, LoadedImage], Result],
    views: Sequence[View],
    max_sizes: Sequence[int],
    stage: str,
    progress: Progress,
) -> list[Result]:
    """Return `function(index, image)` for each of `views`, loaded at its entry of `max_sizes`, from a thread pool."""

    def process_view(item: tuple[int, LoadedImage | None]) -> Result:
        index, image = item
        return function(index, image or load_image(views[index], max_sizes[index]))

    with DecoderPool() as decoders:
        # The calling thread decodes video frames in order, so that no frame is decoded twice.
        items = (
            (index, None if view.frame is None else load_image(view, max_sizes[index], decoders))
            for index, view in enumerate(views)
        )
        return map_in_threads(process_view, items, len(views), stage, progress)


def extract_features(infos: Sequence[ImageInfo], progress: Progress) -> list[ImageFeatures]:
    """Load each image of `infos`, and measure its features, line segments and blur."""
    line_stride = math.ceil(len(infos) / MAX_LINE_IMAGES)

    def measure_image(index: int, image: LoadedImage) -> ImageFeatures:
        info, gray = infos[index], convert_to_gray(image)
        needs_lines = index % line_stride == 0 and not info.is_panorama
        line_segments = _detect_line_segments(gray) if needs_lines else np.zeros((0, 4), np.float32)
        features = detect_sorted_features(gray, image.mask)
        return ImageFeatures(info, image.camera, features, line_segments, measure_blur(gray, image.mask))

    max_sizes = [PANORAMA_FEATURE_IMAGE_SIZE_PX if info.is_panorama else FEATURE_IMAGE_SIZE_PX for info in infos]
    return map_loaded_images(measure_image, [info.view for info in infos], max_sizes, "Detecting features", progress)


def convert_to_gray(image: LoadedImage) -> NDArray[np.uint8]:
    return np.asarray(cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY), np.uint8)


def _detect_line_segments(gray: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the MAX_LINE_SEGMENTS longest line segments, as rows of x1, y1, x2, y2."""
    detected = cv2.createLineSegmentDetector(scale=min(0.8, LINE_IMAGE_SIZE_PX / max(gray.shape))).detect(gray)[0]
    segments = np.zeros((0, 4), np.float32) if detected is None else np.asarray(detected, np.float32).reshape(-1, 4)
    return segments[np.argsort(-np.linalg.norm(segments[:, :2] - segments[:, 2:], axis=1))[:MAX_LINE_SEGMENTS]]
