"""Feature selection and matching for structure from motion."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.features import SiftFeatures, detect_sift, match_mutual_nearest
from snapsplat.capture.sfm.parallel import map_in_threads
from snapsplat.core.progress import Progress

type ImagePair = tuple[int, int]  # ascending image indices
type Matches = dict[ImagePair, NDArray[np.uint32]]  # n x 2 feature indices per pair

MAX_FEATURES = 4000
CONTRAST_THRESHOLD = 0.01  # a quarter of OpenCV's default, for weakly textured walls
MAX_DISTANCE_RATIO = 0.85  # of Lowe's test
SUFFICIENT_MATCH_COUNT = 300  # per pair; more matches slow the mapper without improving the poses


def detect_sorted_features(gray: NDArray[np.uint8], mask: NDArray[np.bool_] | None) -> SiftFeatures:
    """Return the MAX_FEATURES strongest features inside `mask`, sorted by descending keypoint size."""
    # OpenCV applies its limit before the mask, so with a mask only the limit below applies.
    features = detect_sift(
        gray, mask, max_features=MAX_FEATURES if mask is None else 0, contrast_threshold=CONTRAST_THRESHOLD
    )
    # Sort by response, then by every other column: the order of OpenCV's output depends on thread scheduling.
    indices = np.lexsort(features.keypoints.T)[::-1][:MAX_FEATURES]
    return features.select(indices[np.argsort(-features.keypoints[indices, 3], kind="stable")])


def match_image_pairs(features: Sequence[SiftFeatures], pairs: Sequence[ImagePair], progress: Progress) -> Matches:
    """Run `match_image_pair` on all `pairs` of indices into `features`."""
    matches = map_in_threads(
        lambda pair: match_image_pair(features[pair[0]], features[pair[1]]),
        pairs,
        len(pairs),
        "Matching images",
        progress,
    )
    return dict(zip(pairs, matches, strict=True))


def match_image_pair(first: SiftFeatures, second: SiftFeatures) -> NDArray[np.uint32]:
    """Return the matches between two results of `detect_sorted_features`, as n x 2 feature indices.

    The larger half of the features is matched first, at a quarter of the cost. That suffices for nearby views.
    """
    half_count = MAX_FEATURES // 2
    matches = match_largest_features(first, second, half_count)
    if len(matches) >= SUFFICIENT_MATCH_COUNT or max(len(first.keypoints), len(second.keypoints)) <= half_count:
        return matches
    return match_largest_features(first, second, MAX_FEATURES)


def match_largest_features(first: SiftFeatures, second: SiftFeatures, count: int) -> NDArray[np.uint32]:
    """Match the first `count` features of each image. Return n x 2 feature indices."""
    descriptors = first.compute_descriptors(count), second.compute_descriptors(count)
    return np.column_stack(match_mutual_nearest(*descriptors, ratio=MAX_DISTANCE_RATIO)).astype(np.uint32)
