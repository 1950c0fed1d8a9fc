"""The fusion stage: remove floaters, and assign each surface to the view that sees it best."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.visibility import ViewVisibility, compute_view_score, compute_visibility, stack_surface_maps
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.posed_image import DepthView


def fuse_views(views: Sequence[DepthView], free_space: FreeSpace, progress: Progress) -> list[ViewVisibility]:
    """Return for each of `views` which of its pixels become Gaussians."""

    def score_view(view: DepthView, view_index: PerView) -> tuple[Tensor, Tensor]:
        free_mask = free_space.compute_pixel_mask(view)
        # A removed pixel must not take a surface from another view.
        score = compute_view_score(view, view_index).masked_fill_(free_mask, -math.inf)
        return stack_surface_maps(view, score), free_mask

    def get_arguments(i: int) -> tuple[Any, ...]:
        return views[i], *scored_views[i], [[views[j], scored_views[j][0]] for j in views[i].neighbors]

    def report_progress(done_count: int) -> None:
        progress.step("Fusing views", done_count, len(views))

    device = views[0].planes.device
    report_progress(0)
    scored_views = map_view_batches(score_view, lambda i: (views[i], i), len(views), device)
    return map_view_batches(compute_visibility, get_arguments, len(views), device, report_progress)
