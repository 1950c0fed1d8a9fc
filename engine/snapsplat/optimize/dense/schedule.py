"""How long a dense capture is optimized, with how many Gaussians, and at which image size and rates in each step.

`progress` is the finished fraction of the steps, from 0 to 1.
"""

import math
from dataclasses import dataclass

from snapsplat.optimize.dense.step_params import StepOptions
from snapsplat.rasterizer.projection import ALPHA_THRESHOLD

KEYFRAME_COUNT = 48
KEYFRAME_RESOLUTION = 256  # pixels on the long side, at the default resolution
# Its multiples modulo 1 are a low-discrepancy sequence, which has no common period with any view count.
INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# By quality. Further views mostly overlap, so Gaussians grow with the square root of the view count. Steps grow a
# little faster, because a small capture overfits before a large one has converged.
STEP_FACTORS, STEP_COUNT_EXPONENT = {"standard": 265, "high": 1000}, 0.6
SPLAT_FACTORS = {"standard": 25, "high": 65}  # per pixel of the long side
MAX_SPLAT_COUNTS = {"standard": 600_000, "high": 2_000_000}
INITIAL_SPLAT_FRACTION = 0.5

HALF_SIZE_PROGRESS, FULL_SIZE_PROGRESS = 0.2, 0.7  # images are at a quarter of their size before
MIN_LEVEL_LONG_SIDE = 128  # pixels
SH_DEGREE_PROGRESS = 0.1  # per additional degree
DENSIFICATION_END_PROGRESS = 0.8
# Before it, faint tails and nearly hidden Gaussians are culled, which saves a third of the time at no loss.
EXACT_BLENDING_PROGRESS, COARSE_CUTOFF = 0.93, 4 / 255
BLENDER_STEP_FRACTION = 0.3  # of the full-size steps

INITIAL_MEAN_LR, FINAL_MEAN_LR = 1e-3, 1.5e-5  # in the image's long side; the decay is exponential
SCALE_LR, QUAT_LR, OPACITY_LR, COLOR_LR = 0.025, 0.004, 0.06, 0.003
SH_LR_PER_VIEW, MAX_SH_LR = 6e-5, 0.015  # with few views, quickly changing SH coefficients overfit
LR_DECAY_PROGRESS, FINAL_LR_SCALE = 0.55, 0.04  # the other rates decay linearly from there
FULL_RATE_STEP_COUNT = 4500  # a longer schedule has lower rates
DEPTH_WEIGHT = 0.05  # at the start; it falls to 0, because the images then know better than stereo


@dataclass(frozen=True)
class Schedule:
    step_count: int
    max_splats: int
    initial_splats: int
    long_side: int  # pixels; the finest image size that is fitted
    sh_degree: int

    def get_long_side(self, progress: float) -> int:
        downscale_factor = 4 if progress < HALF_SIZE_PROGRESS else 2 if progress < FULL_SIZE_PROGRESS else 1
        return max(self.long_side // downscale_factor, min(self.long_side, MIN_LEVEL_LONG_SIDE))

    def get_splat_count(self, progress: float) -> int:
        """Return the number of Gaussians that densification aims for."""
        growth = min(1, progress / DENSIFICATION_END_PROGRESS)
        return round(self.initial_splats + (self.max_splats - self.initial_splats) * growth)

    def get_step_options(self, progress: float, step: int, view_count: int) -> StepOptions:
        lr_scale = min(1, math.sqrt(FULL_RATE_STEP_COUNT / self.step_count))
        mean_lr = lr_scale * INITIAL_MEAN_LR * (FINAL_MEAN_LR / INITIAL_MEAN_LR) ** progress
        lr_scale *= min(1, FINAL_LR_SCALE + (1 - FINAL_LR_SCALE) * (1 - progress) / (1 - LR_DECAY_PROGRESS))
        sh_degree = min(self.sh_degree, int(progress / SH_DEGREE_PROGRESS))
        return StepOptions(
            emulate_blender=progress >= FULL_SIZE_PROGRESS and step * INVERSE_GOLDEN_RATIO % 1 < BLENDER_STEP_FRACTION,
            sh_rest_count=(sh_degree + 1) ** 2 - 1,
            step=step,
            mean_lr=mean_lr * self.get_long_side(progress),
            scale_lr=SCALE_LR * lr_scale,
            quat_lr=QUAT_LR * lr_scale,
            opacity_lr=OPACITY_LR * lr_scale,
            color_lr=COLOR_LR * lr_scale,
            sh_lr=min(MAX_SH_LR, SH_LR_PER_VIEW * view_count) * lr_scale,
            depth_weight=DEPTH_WEIGHT * (1 - progress),
            cutoff=COARSE_CUTOFF if progress < EXACT_BLENDING_PROGRESS else ALPHA_THRESHOLD,
        )


def plan_schedule(
    view_count: int,
    quality: str,
    long_side: int,
    step_count: int | None = None,
    max_splats: int | None = None,
    sh_degree: int | None = None,
) -> Schedule:
    """Return the schedule for `view_count` views. The arguments that are None follow from the capture and `quality`."""
    quality, size = "high" if quality == "high" else "standard", math.sqrt(view_count)
    max_splats = max_splats or min(MAX_SPLAT_COUNTS[quality], round(SPLAT_FACTORS[quality] * long_side * size))
    step_count = step_count or round(STEP_FACTORS[quality] * view_count**STEP_COUNT_EXPONENT)
    initial_splats = math.ceil(INITIAL_SPLAT_FRACTION * max_splats)
    return Schedule(step_count, max_splats, initial_splats, long_side, 3 if sh_degree is None else sh_degree)
