"""The estimate of time and memory agrees with the measurements of docs/benchmarks.md, which are on two cores."""

import os

import pytest
from bl_ext.user_default.snapsplat.addon.reconstruction.estimate import estimate_reconstruction

from snapsplat.core.settings import Settings

TIME_TOLERANCE = 0.2  # the variation between two runs


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def estimate(view_count, **settings):
    return estimate_reconstruction(Settings(**settings), view_count, has_gpu=False)


@pytest.mark.parametrize(
    ("view_count", "seconds", "gigabytes"), [(219, 359, 1.952), (196, 272, 2.137), (26, 76, 1.340), (57, 141, 1.644)]
)
def test_dense_captures(view_count, seconds, gigabytes):
    assert estimate(view_count).seconds == pytest.approx(seconds, rel=TIME_TOLERANCE)
    assert estimate(view_count).gigabytes == pytest.approx(gigabytes, rel=0.1)


@pytest.mark.parametrize(("view_count", "mean_cpu_seconds"), [(2, 25.2), (5, 35.1)])
def test_few_views_keep_between_one_and_two_cores_busy(view_count, mean_cpu_seconds):
    assert 1.2 < mean_cpu_seconds / estimate(view_count).seconds < 2


@pytest.mark.parametrize(
    ("view_count", "quality", "gigabytes"), [(5, "draft", 1.08), (30, "draft", 3.562), (5, "standard", 1.599)]
)
def test_the_memory_of_drafts_and_few_views(view_count, quality, gigabytes):
    assert estimate(view_count, quality=quality).gigabytes == pytest.approx(gigabytes, rel=0.1)


def test_a_manual_step_count_has_an_estimate_with_few_views_only():
    assert estimate(100, refine=500) is None
    assert estimate(4, refine=0).seconds < estimate(4).seconds < estimate(4, refine=500).seconds
