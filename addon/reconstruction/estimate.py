"""The approximate time and memory of a reconstruction, for display before it starts."""

import os
from dataclasses import dataclass

from snapsplat.core.settings import MAX_DRAFT_VIEWS, Settings

# Fitted to docs/benchmarks.md: two CPU cores, images of about a megapixel, and the default resolution.
REFERENCE_CORE_COUNT = 2
STARTUP_SECONDS, DRAFT_SECONDS_PER_VIEW = 3, 1.3
STEP_SECONDS, STEP_SECONDS_PER_VIEW = 0.1, 0.011  # few-view refinement
BASE_GIGABYTES, DRAFT_GIGABYTES_PER_VIEW, REFINEMENT_GIGABYTES = 0.6, 0.1, 0.55
# The dense schedule's step count follows a power of the view count, and its splat count the square root.
# The values for "high" are extrapolated from its 3.8 times as many steps and 2.6 times as many splats.
DENSE_SECONDS_FACTORS, DENSE_SECONDS_EXPONENT = {"standard": 12, "high": 72}, 0.6
DENSE_BASE_GIGABYTES = 0.95
DENSE_GIGABYTES_PER_SQRT_VIEW = {"standard": 0.078, "high": 0.22}
MAX_DENSE_SPLAT_GIGABYTES = {"standard": 2.0, "high": 6.6}  # at the schedule's limit of the splat count
# Assumed, not measured.
CORE_SCALING_EXPONENT = 0.6
GPU_SPEEDUP = 10


@dataclass(frozen=True)
class Estimate:
    seconds: float
    gigabytes: float


def estimate_reconstruction(settings: Settings, view_count: int, *, has_gpu: bool) -> Estimate | None:
    """Return the estimate, or None if a manual step count replaces the dense schedule."""
    size_ratio, quality = settings.resolution / Settings().resolution, settings.quality
    if settings.is_dense(view_count):
        if settings.refine is not None:
            return None
        seconds = DENSE_SECONDS_FACTORS[quality] * view_count**DENSE_SECONDS_EXPONENT
        splat_gigabytes = DENSE_GIGABYTES_PER_SQRT_VIEW[quality] * view_count**0.5 * size_ratio
        gigabytes = DENSE_BASE_GIGABYTES + min(splat_gigabytes, MAX_DENSE_SPLAT_GIGABYTES[quality])
    else:
        keyframe_count, (step_count, _) = min(view_count, MAX_DRAFT_VIEWS), settings.few_view_refinement
        step_seconds = STEP_SECONDS + STEP_SECONDS_PER_VIEW * keyframe_count
        seconds = DRAFT_SECONDS_PER_VIEW * keyframe_count + step_seconds * step_count
        working_gigabytes = DRAFT_GIGABYTES_PER_VIEW * keyframe_count + (REFINEMENT_GIGABYTES if step_count else 0)
        gigabytes = BASE_GIGABYTES + working_gigabytes * size_ratio**2
    speedup = ((os.cpu_count() or 1) / REFERENCE_CORE_COUNT) ** CORE_SCALING_EXPONENT
    speedup = max(speedup, GPU_SPEEDUP) if has_gpu else speedup
    return Estimate(STARTUP_SECONDS + seconds * size_ratio**2 / speedup, gigabytes)
