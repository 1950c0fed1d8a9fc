"""Periodic tasks and the estimate of the time left, on a simulated clock."""

from types import SimpleNamespace

import pytest

from snapsplat.interface.console import LineProgress
from snapsplat.pipeline import pacing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


@pytest.mark.parametrize(("duration", "expected_start_times"), [(0, list(range(3, 50, 3))), (1, [3, 23, 43])])
def test_periodic_task_takes_at_most_its_time_fraction(clock, duration, expected_start_times):
    start_times = []

    def run_task():
        start_times.append(clock.seconds)
        clock.seconds += duration

    task = pacing.PeriodicTask(run_task, 3, 0.05)
    while clock.seconds < 50:
        task.run_if_due()
        clock.seconds += 1
    assert start_times == expected_start_times


def test_estimate_weights_the_steps_and_ignores_a_slow_first_step(clock):
    estimator = pacing.TimeEstimator([1, 1, 4, 4])
    clock.seconds = 100
    assert estimator.estimate_remaining_seconds(1) is None
    clock.seconds = 102
    assert estimator.estimate_remaining_seconds(2) == 16


def test_log_line_shows_the_estimate_during_its_stage_only(capsys, monkeypatch):
    monkeypatch.setattr("snapsplat.interface.console.LOG_INTERVAL_SECONDS", 0)
    progress = LineProgress()
    progress.step("Optimizing", 0, 9)
    progress.update_estimate(64.2, 25.04)
    progress.step("Optimizing", 1, 9)
    progress.step("Scoring", 0, 2)
    assert capsys.readouterr().err.splitlines()[1:] == ["Optimizing: 1/9, 1:05 left, 25.0 dB", "Scoring: 0/2"]
