"""Selection of the image pairs to match: sequential neighbors, retrieval and loop closure.

Retrieval uses VLAD (Jegou et al. 2010) with a vocabulary that is clustered from the capture's own descriptors.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.features import DESCRIPTOR_SIZE, SiftFeatures
from snapsplat.capture.sfm.matching import ImagePair, match_largest_features
from snapsplat.capture.sfm.parallel import map_in_threads
from snapsplat.core.progress import Progress

VOCABULARY_SIZE = 64
VOCABULARY_SAMPLE_COUNT = 30_000
KMEANS_ITERATIONS = 8
PREMATCH_FEATURE_COUNT = 400  # features per image that are matched to rank the candidate pairs
CANDIDATE_COUNT = 24  # most similar images that each image is prematched with
SEQUENTIAL_CANDIDATE_COUNT = 3  # following images that each image is prematched with
MATCH_NEIGHBOR_COUNT = 8  # best-ranked candidates that each image is matched with
LOOP_CANDIDATE_COUNT = 6
MIN_LOOP_PREMATCH_COUNT = 25  # unrelated images have about 10 matches
PROGRESS_STAGE = "Pairing images"


def select_image_pairs(features: Sequence[SiftFeatures], progress: Progress) -> list[ImagePair]:
    """Return the sorted index pairs to match. Their number, and that of the prematches, is linear in the image count.

    They are consecutive images, each image's MATCH_NEIGHBOR_COUNT best candidates, and its best loop closure.
    """
    image_count = len(features)
    similarity = _compute_similarity(features) if image_count > CANDIDATE_COUNT + 1 else np.ones((image_count,) * 2)
    np.fill_diagonal(similarity, -np.inf)
    offsets = abs(np.arange(image_count)[:, None] - np.arange(image_count))
    is_candidate = _select_top(similarity, CANDIDATE_COUNT) | (offsets <= SEQUENTIAL_CANDIDATE_COUNT)
    match_counts = np.full((image_count, image_count), -np.inf, np.float32)
    _prematch(features, is_candidate, match_counts, progress)
    is_pair = _select_top(match_counts, MATCH_NEIGHBOR_COUNT)

    # In a densely sampled path, all best candidates are from the same pass. A loop closure is a similar image that
    # is more than two edges away in the graph of those pairs.
    is_near = np.array([is_pair[row].any(0) | row for row in is_pair])
    _prematch(
        features, _select_top(np.where(is_near, -np.inf, similarity), LOOP_CANDIDATE_COUNT), match_counts, progress
    )
    is_loop = ~is_near & (match_counts >= MIN_LOOP_PREMATCH_COUNT)
    return _list_pairs(is_pair | _select_top(np.where(is_loop, match_counts, -np.inf), 1) | (offsets == 1))


def _select_top(scores: NDArray[np.floating], count: int) -> NDArray[np.bool_]:
    """Return the symmetric adjacency matrix of each row's `count` highest finite `scores`."""
    is_selected = np.zeros(scores.shape, bool)
    np.put_along_axis(is_selected, np.argsort(-scores, axis=1, kind="stable")[:, :count], True, axis=1)
    is_selected &= np.isfinite(scores)
    return is_selected | is_selected.T


def _list_pairs(adjacency: NDArray[np.bool_]) -> list[ImagePair]:
    return [(i, j) for i, j in np.argwhere(np.triu(adjacency, 1)).tolist()]


def _prematch(
    features: Sequence[SiftFeatures], is_pair: NDArray[np.bool_], match_counts: NDArray[np.float32], progress: Progress
) -> None:
    """Fill the entries of `match_counts` that `is_pair` selects and that are not finite yet."""

    def count_matches(pair: ImagePair) -> int:
        return len(match_largest_features(features[pair[0]], features[pair[1]], PREMATCH_FEATURE_COUNT))

    pairs = _list_pairs(is_pair & ~np.isfinite(match_counts))
    counts = map_in_threads(count_matches, pairs, len(pairs), PROGRESS_STAGE, progress) if pairs else []
    for (i, j), count in zip(pairs, counts, strict=True):
        match_counts[i, j] = match_counts[j, i] = count


def _compute_similarity(features: Sequence[SiftFeatures]) -> NDArray[np.float32]:
    """Return the cosine similarity of all images' VLAD vectors, which are normalized per word against burstiness."""
    vocabulary = _cluster_vocabulary(features)
    vectors = np.empty((len(features), VOCABULARY_SIZE * DESCRIPTOR_SIZE), np.float32)
    for vector, image_features in zip(vectors, features, strict=True):
        descriptors = image_features.compute_descriptors()
        assignment = _assign_words(descriptors, vocabulary)
        vector[:] = _normalize_rows(assignment @ descriptors - assignment.sum(1, keepdims=True) * vocabulary).ravel()
    vectors = _normalize_rows(vectors - vectors.mean(0))
    return vectors @ vectors.T


def _cluster_vocabulary(features: Sequence[SiftFeatures]) -> NDArray[np.float32]:
    """Return VOCABULARY_SIZE k-means centers of a sample of the descriptors."""
    stride = max(1, sum(len(image.keypoints) for image in features) // VOCABULARY_SAMPLE_COUNT)
    samples = np.concatenate([image.select(slice(None, None, stride)).compute_descriptors() for image in features])
    if not len(samples):
        return np.zeros((VOCABULARY_SIZE, DESCRIPTOR_SIZE), np.float32)
    centers = np.random.default_rng(0).choice(samples, VOCABULARY_SIZE)
    for _ in range(KMEANS_ITERATIONS):
        assignment = _assign_words(samples, centers)
        centers = assignment @ samples / np.maximum(assignment.sum(1, keepdims=True), 1)
    return centers


def _assign_words(descriptors: NDArray[np.float32], vocabulary: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the one-hot matrix, word x descriptor, of each descriptor's nearest word."""
    word_indices = (descriptors @ vocabulary.T - 0.5 * (vocabulary**2).sum(1)).argmax(1)
    return (np.arange(len(vocabulary))[:, None] == word_indices).astype(np.float32)


def _normalize_rows(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-9), np.float32)
