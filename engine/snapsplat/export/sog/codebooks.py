"""Scalar and vector quantization for SOG. Both are deterministic."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

CODEBOOK_SIZE = 256
CODEBOOK_DECIMALS = 5  # shortens the JSON; the values are log scales and SH coefficients
QUANTILE_COUNT = 1024
MAX_QUANTILE_SAMPLE_COUNT = 1 << 18
MAX_INTERVAL_WEIGHT_RATIO = 16  # to the median interval, so that outliers cannot take most of the codebook
COARSE_SAMPLES_PER_CLUSTER = 96
COARSE_ITERATION_COUNT, FINE_ITERATION_COUNT = 6, 3
MAX_DISTANCE_MATRIX_SIZE = 1 << 17  # elements per matrix product, which then stays in the L2 cache
ROWS_PER_JOB = 1 << 16


def quantize_scalars(values: NDArray[np.float32]) -> tuple[list[float], NDArray[np.uint8]]:
    """Return an ascending codebook, and the index of the nearest entry for each of `values`.

    The density of the entries is the cube root of that of the values, which minimizes the squared error (Panter-Dite).
    """
    samples = values[:: 1 + values.size // MAX_QUANTILE_SAMPLE_COUNT]
    quantiles = np.quantile(np.sort(samples, None), np.linspace(0, 1, QUANTILE_COUNT + 1))
    quantiles = np.unique(np.r_[values.min(), quantiles[1:-1], values.max()])
    weights = np.diff(quantiles) ** (2 / 3)
    if len(weights):
        weights = np.minimum(weights, MAX_INTERVAL_WEIGHT_RATIO * np.median(weights))
    positions = np.linspace(0, weights.sum(), CODEBOOK_SIZE)
    codebook = np.interp(positions, np.r_[0, weights.cumsum()], quantiles).astype(np.float32)
    indices = np.searchsorted((codebook[1:] + codebook[:-1]) / 2, values).astype(np.uint8)
    return [round(value, CODEBOOK_DECIMALS) for value in codebook.tolist()], indices


def quantize_vectors(
    vectors: NDArray[np.float32], weights: NDArray[np.float32], max_centroid_count: int, executor: Executor
) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Return at most `max_centroid_count` centroids, and the label of each row of `vectors`.

    This is weighted k-means in two levels, so that a row is compared with about 2 sqrt(k) centroids instead of k.
    """
    if len(vectors) <= max_centroid_count:
        return vectors, np.arange(len(vectors))
    cluster_count = int(max_centroid_count**0.5)
    sample = slice(None, None, 1 + len(vectors) // (COARSE_SAMPLES_PER_CLUSTER * cluster_count))
    coarse_centroids, _ = _run_kmeans(vectors[sample], weights[sample], cluster_count, COARSE_ITERATION_COUNT)
    blocks = (vectors[start : start + ROWS_PER_JOB] for start in range(0, len(vectors), ROWS_PER_JOB))
    coarse_labels = np.concatenate(list(executor.map(lambda rows: _find_nearest(rows, coarse_centroids), blocks)))
    order, starts = _group_by_label(coarse_labels)
    clusters = np.split(order, starts[1:])

    # A cluster's share of the centroids follows its weighted deviation from its mean.
    deviations = np.array(list(executor.map(lambda rows: _measure_deviation(vectors[rows], weights[rows]), clusters)))
    shares = deviations / (deviations.sum() or 1)
    centroid_counts = 1 + (shares * (max_centroid_count - len(clusters))).astype(int)

    def split_cluster(rows: NDArray[np.intp], count: int) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        return _run_kmeans(vectors[rows], weights[rows], count, FINE_ITERATION_COUNT)

    labels, palette, label_offset = np.empty(len(vectors), np.intp), [], 0
    results = executor.map(split_cluster, clusters, centroid_counts)
    for rows, (centroids, cluster_labels) in zip(clusters, results, strict=True):
        labels[rows] = label_offset + cluster_labels
        label_offset += len(centroids)
        palette.append(centroids)
    return np.concatenate(palette), labels


def _run_kmeans(
    vectors: NDArray[np.float32], weights: NDArray[np.float32], centroid_count: int, iteration_count: int
) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Run Lloyd's algorithm from rows that are sampled in proportion to `weights`. Empty clusters are removed."""
    priorities = np.random.default_rng(0).exponential(size=len(vectors)) / weights
    centroids: NDArray = vectors[priorities.argsort()[:centroid_count]]
    weighted_vectors = vectors * weights[:, None]
    for _ in range(iteration_count):
        labels = _find_nearest(vectors, centroids)
        order, starts = _group_by_label(labels)
        centroids = np.add.reduceat(weighted_vectors[order], starts) / np.add.reduceat(weights[order], starts)[:, None]
    return centroids, np.searchsorted(labels[order[starts]], labels)


def _find_nearest(vectors: NDArray[np.float32], centroids: NDArray[np.float32]) -> NDArray[np.uint16]:
    labels = np.empty(len(vectors), np.uint16)  # numpy sorts 16-bit integers in linear time
    half_squared_norms, transposed = np.square(centroids).sum(1) / 2, np.ascontiguousarray(centroids.T)
    block_size = max(1, MAX_DISTANCE_MATRIX_SIZE // len(centroids))
    for start in range(0, len(vectors), block_size):
        scores = vectors[start : start + block_size] @ transposed
        scores -= half_squared_norms
        labels[start : start + block_size] = scores.argmax(1)
    return labels


def _group_by_label(labels: NDArray[np.uint16]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices that sort `labels`, and the position among them at which each distinct label starts."""
    order = labels.argsort(kind="stable")
    return order, np.flatnonzero(np.diff(labels[order].astype(int), prepend=-1))


def _measure_deviation(vectors: NDArray[np.float32], weights: NDArray[np.float32]) -> float:
    """Return the weighted sum of the rows' distances from their mean."""
    offsets = vectors - vectors.mean(0)
    return float(weights @ np.sqrt(np.einsum("ij,ij->i", offsets, offsets)))
