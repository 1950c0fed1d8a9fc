"""RootSIFT detection and mutual nearest neighbor matching, for structure from motion and for stereo."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

DESCRIPTOR_SIZE = 128


class Features(NamedTuple):
    keypoints: NDArray[np.float32]  # n x 5: x, y, angle, size, response; pixel centers are integers, as in OpenCV
    descriptors: NDArray[np.float32]  # n x 128, with unit L2 norm


class SiftFeatures(NamedTuple):
    """Features before the RootSIFT transform, in a quarter of the memory."""

    keypoints: NDArray[np.float32]  # as in `Features`
    histograms: NDArray[np.uint8]  # n x 128

    def select(self, indices: NDArray | slice) -> "SiftFeatures":
        return SiftFeatures(self.keypoints[indices], self.histograms[indices])

    def compute_descriptors(self, count: int | None = None) -> NDArray[np.float32]:
        """Return the RootSIFT descriptors of the first `count` features (default: all)."""
        histograms = self.histograms[:count].astype(np.float32)
        return np.sqrt(histograms / np.maximum(histograms.sum(1, keepdims=True), 1))


def detect_sift(
    gray: cv2.typing.MatLike, mask: ArrayLike | None, *, max_features: int, contrast_threshold: float
) -> SiftFeatures:
    """Detect and describe SIFT keypoints in the 8-bit image `gray`.

    OpenCV keeps the `max_features` strongest keypoints (0 keeps all), and then removes those where `mask` is zero.
    """
    sift = cv2.SIFT.create(max_features, contrastThreshold=contrast_threshold, enable_precise_upscale=True)
    keypoints, histograms = sift.detectAndCompute(gray, None if mask is None else np.asarray(mask, np.uint8))
    if not keypoints:
        return SiftFeatures(np.zeros((0, 5), np.float32), np.zeros((0, DESCRIPTOR_SIZE), np.uint8))
    rows = [(*keypoint.pt, keypoint.angle, keypoint.size, keypoint.response) for keypoint in keypoints]
    return SiftFeatures(np.array(rows, np.float32), np.asarray(histograms, np.uint8))  # OpenCV's values are 0 to 255


def detect_root_sift(
    gray: cv2.typing.MatLike, mask: ArrayLike | None, *, max_features: int, contrast_threshold: float
) -> Features:
    """Return the result of `detect_sift` with RootSIFT descriptors."""
    features = detect_sift(gray, mask, max_features=max_features, contrast_threshold=contrast_threshold)
    return Features(features.keypoints, features.compute_descriptors())


def match_mutual_nearest(
    descriptors_a: NDArray[np.float32], descriptors_b: NDArray[np.float32], *, ratio: float
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices into `descriptors_a` and `descriptors_b` of mutual nearest neighbors.

    Descriptors must have unit norm. A match must pass Lowe's test: its distance is below `ratio` (0 to 1) times the
    distance to the second nearest descriptor in `descriptors_b`.
    """
    if min(len(descriptors_a), len(descriptors_b)) < 2:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    similarity = descriptors_a @ descriptors_b.T
    indices_a, indices_b = np.arange(len(descriptors_a)), similarity.argmax(1)
    best_similarity = similarity[indices_a, indices_b]
    is_mutual = best_similarity == similarity.max(0)[indices_b]
    similarity[indices_a, indices_b] = -1
    # The squared distance between unit vectors is 2 * (1 - cosine similarity).
    is_match = is_mutual & (1 - best_similarity < ratio**2 * (1 - similarity.max(1)))
    return indices_a[is_match], indices_b[is_match]
