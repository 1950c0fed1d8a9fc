"""Detect floaters: small clusters of splats that are detached from every surface."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from snapsplat.core.splat_statistics import estimate_viewing_distances
from snapsplat.core.splats import Splats

NEIGHBOR_COUNT = 7
RADIUS_SIGMAS = 2.0  # two splats are connected if spheres of this radius intersect
MIN_SURFACE_SUPPORT = 20.0  # the sum of opacities from which a cluster is a surface


def compute_surface_gaps(splats: Splats) -> NDArray[np.float32]:
    """Return each splat's distance from the nearest surface, over its viewing distance. It is 0 on a surface.

    The background layer counts as a surface. If most splats belong to no surface, the cloud is sparse by design, and
    all gaps are 0.
    """
    gaps = np.zeros(len(splats), np.float32)
    if len(splats) <= MIN_SURFACE_SUPPORT:
        return gaps
    radii = RADIUS_SIGMAS * splats.scales.max(1)
    labels = _label_clusters(splats.means, radii)
    is_surface = (np.bincount(labels, splats.opacities) >= MIN_SURFACE_SUPPORT)[labels]
    if splats.background is not None:
        is_surface |= splats.background
    if not len(splats) / 2 < is_surface.sum() < len(splats):
        return gaps
    is_detached = ~is_surface
    distances, neighbors = _build_tree(splats.means[is_surface]).query(
        splats.means[is_detached], NEIGHBOR_COUNT, workers=-1
    )
    clearances = (distances - radii[is_surface][neighbors]).min(1) - radii[is_detached]
    # A cluster is kept or removed whole, so its gap is that of its nearest splat.
    cluster_gaps = np.full(labels.max() + 1, np.inf)
    np.minimum.at(cluster_gaps, labels[is_detached], clearances / estimate_viewing_distances(splats.means)[is_detached])
    gaps[is_detached] = cluster_gaps[labels[is_detached]].clip(0)
    return gaps


def _build_tree(points: NDArray[np.float32]) -> KDTree:
    return KDTree(points, balanced_tree=False, compact_nodes=False)


def _label_clusters(means: NDArray[np.float32], radii: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return the connected components of the graph that links each splat to those nearest neighbors that it touches."""
    tree = _build_tree(means)
    order = tree.indices  # consecutive queries then visit the same nodes
    distances, neighbors = tree.query(means[order], NEIGHBOR_COUNT + 1, workers=-1)
    rows, columns = np.nonzero(distances <= radii[order, None] + radii[neighbors])
    edges = order[rows].astype(np.int32), neighbors[rows, columns].astype(np.int32)
    return connected_components(coo_array((np.ones(len(rows), bool), edges), (len(means),) * 2), directed=False)[1]
