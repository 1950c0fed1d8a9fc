"""Timing helpers for a long loop: periodic side tasks, and the estimate of the time left."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

RATE_SAMPLE_COUNT = 30  # the rate is measured over this many recent estimates


class PeriodicTask:
    """Runs `function` every `interval_seconds`, or less often if it would take over `max_time_fraction` of the time."""

    def __init__(self, function: Callable[[], None], interval_seconds: float, max_time_fraction: float = 1.0) -> None:
        self._function, self._interval_seconds, self._max_time_fraction = function, interval_seconds, max_time_fraction
        self._due_time = time.monotonic() + interval_seconds

    def run_if_due(self) -> None:
        if (start_time := time.monotonic()) >= self._due_time:
            self._function()
            duration = time.monotonic() - start_time
            self._due_time = start_time + max(self._interval_seconds, duration / self._max_time_fraction)


class TimeEstimator:
    """Extrapolates the recent rate of a loop whose steps have the relative `step_costs`."""

    def __init__(self, step_costs: Sequence[float]) -> None:
        self._cumulative_costs = [0.0, *accumulate(step_costs)]
        self._samples: deque[tuple[float, float]] = deque(maxlen=RATE_SAMPLE_COUNT)

    def estimate_remaining_seconds(self, step: int) -> float | None:
        """Return the time for the steps from `step` on. `step` must increase with each call.

        The first call returns None and starts the measurement, which thus excludes the compilation of kernels.
        """
        now, cost = time.monotonic(), self._cumulative_costs[step]
        self._samples.append((now, cost))
        if len(self._samples) == 1:
            return None
        start_time, start_cost = self._samples[0]
        return (self._cumulative_costs[-1] - cost) * (now - start_time) / (cost - start_cost)
