"""Drives the optimizer of a dense capture, with progress, previews, checkpoints, stopping and continuation."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from snapsplat.core.errors import Cancelled, Stopped
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_SPLATS, Settings
from snapsplat.core.splats import Splats
from snapsplat.core.views import Capture, View
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.dense.dataset import TrainingSet
from snapsplat.optimize.dense.optimizer import DenseOptimizer
from snapsplat.optimize.dense.schedule import Schedule, plan_schedule
from snapsplat.optimize.dense.table import CONTRIBUTION, compute_morton_order, create_table, write_fields
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.coordinates import to_local_gaussians, to_world_splats
from snapsplat.pipeline.pacing import PeriodicTask, TimeEstimator
from snapsplat.pipeline.training_images import TrainingImages
from snapsplat.stereo.solve import Geometry

STAGE = "Optimizing"
ESTIMATE_INTERVAL_SECONDS = 1.0
PREVIEW_INTERVAL_SECONDS, MAX_PREVIEW_TIME_FRACTION = 3.0, 0.05
CHECKPOINT_INTERVAL_SECONDS, MAX_CHECKPOINT_TIME_FRACTION = 30.0, 0.02
MIN_BUDGET = 1000  # splats; a lower `max_splats` is met by thinning the result
MIN_CONTINUATION_FRACTION = 0.25  # of a schedule's steps, run after a change of settings


class DenseOptimization:
    """The optimization of the `views` of `capture`, from the `draft` of the keyframes in `geometry`."""

    def __init__(
        self,
        capture: Capture,
        views: Sequence[View],
        geometry: Geometry,
        draft: Gaussians,
        settings: Settings,
        progress: Progress,
        splat_limit: int | None = None,
    ) -> None:
        self.capture, self.settings, self._geometry = capture, settings, geometry
        self._images = TrainingImages(views, geometry)
        # By pose as well, because the names in a caller's own Capture need not be unique.
        keys = [(view.name, geometry.to_local_camera(view.camera).pose.tobytes()) for view in views]
        keyframes = {keys.index((view.loaded_image.name, view.camera.pose.tobytes())): view for view in geometry.views}
        device = geometry.views[0].planes.device
        self._create_dataset = partial(
            TrainingSet, len(views), self._images.load_image, keyframes, geometry.near_plane, device
        )
        if splat_limit and splat_limit < self._plan_schedule(settings).max_splats:
            self.settings = replace(settings, max_splats=splat_limit)
        schedule = self._plan_schedule(self.settings)
        self._images.transcode_images(schedule.long_side, progress)  # the optimizer's constructor already reads some
        self._optimizer = DenseOptimizer(self._create_dataset(), schedule, draft, progress)
        self._is_continuation = self._has_full_result = False
        self._export_signatures: set[int | None] = set()

    @property
    def completion(self) -> float:
        return self._optimizer.step / self._optimizer.schedule.step_count

    def run(self, progress: Progress, checkpoint: Checkpoint | None = None) -> Splats:
        """Optimize until the schedule ends or `progress` raises Stopped, and return the whole cloud.

        After any Cancelled exception, another call goes on from the same step.
        """
        optimizer = self._optimizer
        if checkpoint and (state := checkpoint.load_state(self.capture, self.settings, progress)):
            optimizer.set_state(state)
            del state
            progress.inform(f"Resuming from the checkpoint at step {optimizer.step} of {optimizer.schedule.step_count}")
        first_step = optimizer.step
        try:
            self._images.transcode_images(optimizer.schedule.long_side, progress)
            self._run_steps(progress, checkpoint)
        except Cancelled as error:
            if checkpoint and optimizer.step > first_step:
                checkpoint.save_state(optimizer.get_state(), progress)
            if not (isinstance(error, Stopped) and optimizer.step):
                raise
        finally:
            optimizer.dataset = self._create_dataset()  # frees the cached images
        return self.export_splats()

    def export_splats(self, is_preview: bool = False) -> Splats:
        gaussians, contributions, is_background = self._optimizer.export()
        self._has_full_result |= not is_preview
        if not self._has_full_result:  # a client replaces its stored result by the preview, and must not lose the SH
            gaussians = replace(gaussians, sh=gaussians.sh[:1].clone())
        attributes = {"contributions": contributions, "background": is_background}
        splats = to_world_splats(gaussians, self._geometry, self.capture, **attributes)
        self._export_signatures.add(_compute_signature(splats))
        return replace(splats, completion=self.completion)

    def has_exported(self, splats: Splats) -> bool:
        """Return whether `splats` is a result or a preview of this optimization."""
        return _compute_signature(splats) in self._export_signatures

    def update_settings(self, settings: Settings) -> None:
        """Schedule further steps if `settings` asks for another image size, step count or SH degree."""
        settings = replace(settings, max_splats=self.settings.max_splats)  # it only thins an optimized cloud
        schedule, previous_schedule = self._plan_schedule(settings), self._plan_schedule(self.settings)
        self.settings = settings
        if schedule != previous_schedule:
            done_step_count = round(self.completion * previous_schedule.step_count)
            self._extend_schedule(schedule, done_step_count, len(self._optimizer.export().gaussians))

    def load_splats(self, splats: Splats) -> None:
        """Replace the Gaussians by an earlier result whose optimizer state is lost, and schedule further steps."""
        self._has_full_result = True
        gaussians = to_local_gaussians(splats, self._geometry, torch.device("cpu"))
        table = create_table(gaussians)
        if splats.contributions is not None:
            contributions = torch.tensor(splats.contributions)[compute_morton_order(gaussians.means)]
            write_fields(table, CONTRIBUTION, pad(contributions, (0, table[:, 0].numel() - len(splats)))[:, None])
        self._optimizer.set_state(self._optimizer.get_state() | {"table": table})
        schedule = self._plan_schedule(self.settings)
        completion = 1.0 if splats.completion is None else splats.completion
        self._extend_schedule(schedule, round(completion * schedule.step_count), len(splats))

    def _plan_schedule(self, settings: Settings) -> Schedule:
        long_side = min(settings.resolution * settings.subpixel, self._images.max_long_side)
        return plan_schedule(
            len(self._images.views),
            settings.quality,
            long_side,
            settings.refine,
            settings.max_splats and min(max(settings.max_splats, MIN_BUDGET), MAX_SPLATS),
            settings.sh_degree,
        )

    def _extend_schedule(self, schedule: Schedule, done_step_count: int, splat_count: int) -> None:
        """Run what is left of `schedule` as fine steps, without shrinking the `splat_count` splats to its budget."""
        min_step_count = math.ceil(MIN_CONTINUATION_FRACTION * schedule.step_count)
        step_count = max(schedule.step_count - done_step_count, min_step_count)
        max_splats = max(schedule.max_splats, splat_count)
        self._optimizer.extend(
            replace(schedule, step_count=step_count, initial_splats=splat_count, max_splats=max_splats)
        )
        self._is_continuation = True

    def _run_steps(self, progress: Progress, checkpoint: Checkpoint | None) -> None:
        optimizer = self._optimizer
        estimator = TimeEstimator(self._estimate_step_costs())

        def report_estimate() -> None:
            psnr = optimizer.psnr  # first, because it waits for the GPU
            if (seconds := estimator.estimate_remaining_seconds(optimizer.step)) is not None:
                progress.update_estimate(seconds, psnr)

        tasks = [PeriodicTask(report_estimate, ESTIMATE_INTERVAL_SECONDS)]
        if progress.accepts_previews:
            tasks.append(
                PeriodicTask(
                    lambda: progress.preview(self.export_splats(is_preview=True)),
                    PREVIEW_INTERVAL_SECONDS,
                    MAX_PREVIEW_TIME_FRACTION,
                )
            )
        if checkpoint:
            tasks.append(
                PeriodicTask(
                    lambda: checkpoint.save_state(optimizer.get_state(), progress),
                    CHECKPOINT_INTERVAL_SECONDS,
                    MAX_CHECKPOINT_TIME_FRACTION,
                )
            )
        while not optimizer.is_finished:
            progress.step(STAGE, optimizer.step, optimizer.schedule.step_count)
            optimizer.run_step()
            for task in () if optimizer.is_finished else tasks:
                task.run_if_due()

    def _estimate_step_costs(self) -> list[float]:
        """Return each step's relative time, which grows with the image size and the splat count."""
        schedule = self._optimizer.schedule
        if self._is_continuation:
            return [1.0] * schedule.step_count
        fractions = np.arange(schedule.step_count) / schedule.step_count
        return [schedule.get_long_side(x) * math.sqrt(schedule.get_splat_count(x)) for x in fractions.tolist()]


def _compute_signature(splats: Splats) -> int | None:
    """Return a checksum of the contributions, which a client stores unchanged."""
    return None if splats.contributions is None else zlib.crc32(splats.contributions.tobytes())
