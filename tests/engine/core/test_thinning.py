"""Sparsity and `max_splats` on an optimized cloud."""

import numpy as np
import pytest

from snapsplat import Settings, Splats
from snapsplat.core.thinning import compute_kept_count, compute_thinning_sparsity, thin_splats


@pytest.fixture
def splats():
    """1000 splats whose x coordinate and contribution are a permutation of 0 to 999."""
    values = np.random.default_rng(0).permutation(1000).astype(np.float32)
    columns = np.repeat(values[:, None], 4, 1)
    means = columns[:, :3]
    return Splats(means, means, columns, values, means[None], contributions=values, background=values < 990)


@pytest.mark.parametrize(
    ("sparsity", "max_splats", "expected_count"),
    [(0, None, 1000), (Settings().sparsity, None, 1000), (0.07, None, 500), (0.07, 20, 20), (0, 5000, 1000)],
)
def test_thinning_keeps_the_highest_contributions(splats, sparsity, max_splats, expected_count):
    thinned = thin_splats(splats, sparsity, max_splats)
    assert sorted(thinned.means[:, 0]) == list(range(1000 - expected_count, 1000))
    np.testing.assert_array_equal(thinned.contributions, thinned.means[:, 0])
    np.testing.assert_array_equal(thinned.background, thinned.means[:, 0] < 990)


def test_kept_count_is_monotone_and_never_zero():
    counts = [compute_kept_count(20, sparsity) for sparsity in np.linspace(0, 1, 200)]
    assert counts == sorted(counts, reverse=True) and counts[-1] == 1


@pytest.mark.parametrize("max_splats", [50, 333, 1000])
def test_sparsity_of_a_budget_keeps_that_count(max_splats):
    assert compute_kept_count(1000, compute_thinning_sparsity(1000, max_splats)) == pytest.approx(max_splats, abs=1)
