"""The optimization of a dense capture, one step at a time, so that callers can preview, stop and resume it."""

import math
from dataclasses import astuple, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.dense.background import estimate_background_radius
from snapsplat.optimize.dense.dataset import TrainingSet
from snapsplat.optimize.dense.densification import PRUNE_OPACITY, densify_and_prune
from snapsplat.optimize.dense.dispatch import select_step_backend
from snapsplat.optimize.dense.initialization import create_initial_gaussians
from snapsplat.optimize.dense.loss import PIXEL_COUNT, RENDER_SUM, SQUARED_ERROR, STATISTIC_COUNT, TARGET_SUM
from snapsplat.optimize.dense.schedule import DENSIFICATION_END_PROGRESS, FULL_SIZE_PROGRESS, Schedule
from snapsplat.optimize.dense.size_limit import limit_apparent_size
from snapsplat.optimize.dense.step_params import pack_step_params
from snapsplat.optimize.dense.table import (
    CONTRIBUTION,
    MEAN,
    OPACITY_LOGIT,
    PADDING_LOGIT,
    create_table,
    export_gaussians,
    read_fields,
)

PREFETCH_COUNT = 16  # views
PSNR_VIEW_COUNT = 32
INTERVAL_COUNT, MIN_DENSIFICATION_INTERVAL = 20, 20  # the intervals between densifications, and their fewest steps
ORBIT_PRUNING_PERIOD = 3  # densifications
MIN_CONTRIBUTION_PIXELS = 1.0  # summed over an epoch
REPLACED_FRACTION = 0.05  # of the Gaussians, the least contributing, at each densification
EXPOSURE_LR = 0.3  # per epoch, of the logarithm of a view's gain
EXPOSURE_NEIGHBOR_COUNT = 5  # views, including the view itself
GPU_BYTES_PER_GAUSSIAN = 2000  # two tables during densification, a step's buffers, and a margin for fragmentation
OUT_OF_MEMORY_BUDGET_RATIO = 0.7
MIN_SPLAT_BUDGET = 1000  # running out of memory below it is not caused by the Gaussians


class OptimizedGaussians(NamedTuple):
    gaussians: Gaussians
    contributions: Float[Tensor, " n"]  # proportional to the image area that each colors, summed over the views
    is_background: Bool[Tensor, " n"]


class DenseOptimizer:
    """Fits the Gaussians of `draft`, and a background shell, to all images of `dataset`."""

    def __init__(
        self, dataset: TrainingSet, schedule: Schedule, draft: Gaussians, progress: Progress = NULL_PROGRESS
    ) -> None:
        self.dataset, self.schedule, self.step, self._progress = dataset, schedule, 0, progress
        self._run_backend_step, self._device = select_step_backend(dataset.device, progress)
        self._first_step, self._first_progress = 0, 0.0
        if self._device.type == "cuda":
            cached_bytes = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            self._limit_budget((torch.cuda.mem_get_info(self._device)[0] + cached_bytes) // GPU_BYTES_PER_GAUSSIAN)
        keyframes = list(dataset.keyframes.values())
        self._free_space = FreeSpace(keyframes)
        self._background_radius = estimate_background_radius(keyframes)
        initial = create_initial_gaussians(dataset, self.schedule, draft, self._free_space, self._background_radius)
        self._table = create_table(initial).to(self._device)
        self._statistics = self._table.new_zeros(dataset.view_count, STATISTIC_COUNT)
        self._log_gains = np.zeros((dataset.view_count, 3), np.float32)
        self._viewpoints = np.zeros((dataset.view_count, 6), np.float32)  # position and optical axis, once fitted

    @property
    def is_finished(self) -> bool:
        return self.step >= self.schedule.step_count

    @property
    def psnr(self) -> float | None:
        """The mean over the images of the last steps, in dB. Reading it waits for the GPU."""
        indices = [self._get_view_index(step) for step in range(max(0, self.step - PSNR_VIEW_COUNT), self.step)]
        statistics = self._statistics[indices]
        mean_squared_errors = statistics[:, SQUARED_ERROR] / statistics[:, PIXEL_COUNT].clamp(min=1)
        return float(-10 * mean_squared_errors.clamp(min=1e-10).log10().mean()) if indices else None

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self.dataset.nbytes

    @torch.no_grad()
    def run_step(self) -> None:
        """Fit one image. Exposures are updated after each epoch, and the Gaussians are densified at intervals."""
        fraction = (self.step - self._first_step) / max(1, self.schedule.step_count - self._first_step)
        progress = self._first_progress + (1 - self._first_progress) * fraction
        index, long_side = self._get_view_index(self.step), self.schedule.get_long_side(progress)
        self.dataset.prefetch_targets(
            map(self._get_view_index, range(self.step, self.step + PREFETCH_COUNT)), long_side
        )
        while True:
            try:
                self._fit_view(index, long_side, progress)
                break
            except torch.OutOfMemoryError:
                if self.schedule.max_splats < MIN_SPLAT_BUDGET:
                    raise
            self._limit_budget(round(OUT_OF_MEMORY_BUDGET_RATIO * self._table[:, 0].numel()))
            self._table = self._table.cpu()  # frees the GPU's copy before the pruned one is made
            self._table = densify_and_prune(self._table, self.schedule.max_splats, 0, 0).to(self._device)
        self.step += 1
        if self.step % self.dataset.view_count == 0:
            self._update_exposures()

    def export(self) -> OptimizedGaussians:
        """Return the Gaussians so far, at the mean exposure of the images."""
        gaussians = export_gaussians(self._table, self.schedule.sh_degree)
        indices = (gaussians.opacities > PRUNE_OPACITY).nonzero()[:, 0]
        gaussians, contributions = gaussians.select(indices), read_fields(self._table, CONTRIBUTION)[indices, 0]
        gaussians = limit_apparent_size(gaussians, [view.camera for view in self.dataset.keyframes.values()])
        return OptimizedGaussians(gaussians, contributions, gaussians.means.norm(dim=1) > self._background_radius)

    def extend(self, schedule: Schedule) -> None:
        """Continue for `schedule.step_count` further steps: the full-size part of `schedule`."""
        self._first_step, self._first_progress = self.step, FULL_SIZE_PROGRESS
        self.schedule = replace(schedule, step_count=self.step + schedule.step_count)

    def get_state(self) -> dict[str, Tensor]:
        scalars = self.step, self._first_step, self._first_progress, *astuple(self.schedule)
        tensors = {"table": self._table, "statistics": self._statistics}
        tensors |= {"log_gains": torch.tensor(self._log_gains), "viewpoints": torch.tensor(self._viewpoints)}
        return {"scalars": torch.tensor(scalars, dtype=torch.float64)} | {k: v.cpu() for k, v in tensors.items()}

    def set_state(self, state: dict[str, Tensor]) -> None:
        step, first_step, self._first_progress, *schedule = state["scalars"].tolist()
        self.step, self._first_step, self.schedule = int(step), int(first_step), Schedule(*map(int, schedule))
        self._table, self._statistics = (state[name].to(self._device, copy=True) for name in ("table", "statistics"))
        self._log_gains, self._viewpoints = (state[name].cpu().numpy().copy() for name in ("log_gains", "viewpoints"))

    def _get_view_index(self, step: int) -> int:
        epoch, position = divmod(step, self.dataset.view_count)
        return _shuffle_views(self.dataset.view_count, epoch)[position]

    def _fit_view(self, index: int, long_side: int, progress: float) -> None:
        interval = max(MIN_DENSIFICATION_INTERVAL, (self.schedule.step_count - self._first_step) // INTERVAL_COUNT)
        if self.step and self.step % interval == 0 and progress <= DENSIFICATION_END_PROGRESS:
            self._densify_table(progress, interval)
        camera, target = self.dataset.get_target(index, long_side)
        self._viewpoints[index] = *camera.position, *camera.pose[:3, 2]
        options = self.schedule.get_step_options(progress, self.step, self.dataset.view_count)
        params = pack_step_params(camera, self.dataset.near_plane, np.exp(self._log_gains[index]), options)
        self._statistics[index] = self._run_backend_step(self._table, params, target.to(self._device))

    def _densify_table(self, progress: float, interval: int) -> None:
        if self.step // interval % ORBIT_PRUNING_PERIOD == 1 and self._free_space.has_orbit:
            # No image shows the gaps between the cameras, so no gradient removes what drifts into them.
            votes = self._free_space.count_votes(read_fields(self._table, MEAN, 3).to(self.dataset.device))
            is_floater = votes.hides_subject.view(len(self._table), -1).to(self._device)
            self._table[:, OPACITY_LOGIT].masked_fill_(is_floater, PADDING_LOGIT)
        # Until every view has been rendered, a contribution of zero may only mean that its views are still to come.
        has_seen_all = self.step >= self.dataset.view_count
        min_contribution = MIN_CONTRIBUTION_PIXELS / self.schedule.long_side**2 * has_seen_all
        splat_count = self.schedule.get_splat_count(progress)
        self._table = densify_and_prune(self._table, splat_count, min_contribution, REPLACED_FRACTION * has_seen_all)
        self._table[:, CONTRIBUTION] *= math.exp(-interval / self.dataset.view_count)  # a memory of about one epoch

    def _update_exposures(self) -> None:
        """Move each view's RGB gain toward the ratio of its image to its render.

        Only the difference from similar viewpoints is kept. A gain that they share cannot be told from the colors of
        what they see, so it would drift, and darken a clipped sky that it brightens again in those images alone.
        """
        statistics = self._statistics.cpu().numpy() + 1
        ratios = statistics[:, TARGET_SUM : TARGET_SUM + 3] / statistics[:, RENDER_SUM : RENDER_SUM + 3]
        log_gains = self._log_gains + EXPOSURE_LR * np.log(ratios)
        viewpoints, neighbor_count = torch.from_numpy(self._viewpoints), min(EXPOSURE_NEIGHBOR_COUNT, len(log_gains))
        neighbors = torch.cdist(viewpoints, viewpoints).topk(neighbor_count, largest=False).indices.numpy()
        # Averaged twice, or a fifth of each view's own gain would be subtracted in every epoch.
        self._log_gains = log_gains - log_gains[neighbors].mean(1)[neighbors].mean(1)

    def _limit_budget(self, max_splats: int) -> None:
        if max_splats < self.schedule.max_splats:
            self._progress.note(f"the GPU's free memory limits the result to {max_splats:,} splats")
            initial_splats = min(self.schedule.initial_splats, max_splats)
            self.schedule = replace(self.schedule, max_splats=max_splats, initial_splats=initial_splats)


@lru_cache(4)
def _shuffle_views(view_count: int, epoch: int) -> list[int]:
    return np.random.default_rng(epoch).permutation(view_count).tolist()
