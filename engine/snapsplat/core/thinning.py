"""The meaning of sparsity and `max_splats` for an optimized cloud: the splats of highest contribution are kept."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.settings import DEFAULT_SPARSITY
from snapsplat.core.splat_statistics import compute_opaque_areas, estimate_viewing_distances
from snapsplat.core.splats import Splats
from snapsplat.core.transform import select_splats


def compute_kept_count(splat_count: int, sparsity: float, max_splats: int | None = None) -> int:
    """Return `splat_count` up to DEFAULT_SPARSITY, and above it a count inversely proportional to `sparsity`."""
    kept_count = math.ceil(splat_count * (DEFAULT_SPARSITY / max(sparsity, DEFAULT_SPARSITY)))
    return min(kept_count, max_splats or splat_count)


def compute_thinning_sparsity(splat_count: int, max_splats: int) -> float:
    """Return the sparsity, at most 1, that keeps about `max_splats` of `splat_count` splats."""
    return min(1.0, DEFAULT_SPARSITY * max(1.0, splat_count / max_splats))


def compute_contribution_ranks(contributions: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return each splat's index in the order of descending contribution. Ties keep their order."""
    ranks = np.empty(len(contributions), np.int32)
    ranks[np.argsort(-contributions, kind="stable")] = np.arange(len(contributions))
    return ranks


def estimate_contributions(splats: Splats) -> NDArray[np.float32]:
    """Return the measured contributions or, without them, each splat's opaque solid angle times its opacity."""
    if splats.contributions is not None:
        return splats.contributions
    return splats.opacities * compute_opaque_areas(splats) / estimate_viewing_distances(splats.means) ** 2


def reduce_splats(splats: Splats, max_splats: int | None, sh_degree: int | None) -> Splats:
    """Return at most `max_splats` splats of highest contribution, with at most `sh_degree`. None is no limit."""
    if sh_degree is not None:
        splats = replace(splats, sh=splats.sh[: (sh_degree + 1) ** 2])
    if max_splats is None or len(splats) <= max_splats:
        return splats
    return select_splats(splats, compute_contribution_ranks(estimate_contributions(splats)) < max_splats)


def thin_splats(splats: Splats, sparsity: float, max_splats: int | None = None) -> Splats:
    """Return the splats that `compute_kept_count` keeps. A cloud without `contributions` is returned unchanged."""
    kept_count = compute_kept_count(len(splats), sparsity, max_splats)
    if splats.contributions is None or kept_count == len(splats):
        return splats
    return select_splats(splats, compute_contribution_ranks(splats.contributions) < kept_count)
