"""The Gaussians that a dense optimization starts from: a thinned draft, patches for its holes, and the background."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from snapsplat.fusion.free_space import FreeSpace, unproject_pixels
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import create_pixel_centers, is_inside_image, max_filter, project_points, push_pull_fill
from snapsplat.ops.surfels import create_surface_gaussians
from snapsplat.optimize.dense.background import SHELL_RADIUS_RATIO, create_background_shell
from snapsplat.optimize.dense.dataset import TrainingSet
from snapsplat.optimize.dense.loss import MASKED_LABEL, WINDOW_SIZE
from snapsplat.optimize.dense.schedule import Schedule

SHELL_COUNT, MAX_SHELL_FRACTION = 12_000, 0.2  # the fraction is of the initial Gaussians
OPACITY_SCALE = 0.5  # lets gradients reach the surfaces behind a wrong one
THINNING_GROWTH_EXPONENT = 0.3  # scales grow by the thinning ratio to this power; 0.5 would keep the total area
MAX_CHECKED_VIEW_COUNT = 256
MAX_POINT_COUNT = 20_000  # of the draft's means, which stand for its surfaces
HOLE_SIGMA, HOLE_OPACITY = 0.7, 0.95  # sigma is in windows


def create_initial_gaussians(
    dataset: TrainingSet, schedule: Schedule, draft: Gaussians, free_space: FreeSpace, background_radius: float
) -> Gaussians:
    """Return at most `schedule.initial_splats` Gaussians."""
    shell_count = min(SHELL_COUNT, math.ceil(MAX_SHELL_FRACTION * schedule.initial_splats))
    shell = create_background_shell(list(dataset.keyframes.values()), background_radius, shell_count)
    surface = Gaussians.concatenate([draft, *fill_holes(dataset, free_space, draft, schedule.get_long_side(0))])
    candidates = (surface.means.norm(dim=1) < SHELL_RADIUS_RATIO * background_radius).nonzero()[:, 0]
    order = copy_to_device(np.random.default_rng(0).permutation(len(candidates)), candidates.device)
    surface = surface.select(candidates[order[: schedule.initial_splats - shell_count]])
    growth = (len(candidates) / max(1, len(surface))) ** THINNING_GROWTH_EXPONENT
    surface = replace(surface, opacities=surface.opacities * OPACITY_SCALE, scales=surface.scales * growth)
    return Gaussians.concatenate([surface, shell])


def fill_holes(dataset: TrainingSet, free_space: FreeSpace, draft: Gaussians, long_side: int) -> list[Gaussians]:
    """Return one Gaussian for each window of an image at `long_side` that shows no surface of any keyframe.

    Its depth is extrapolated from the surfaces around it. Gradients cannot create a surface where there is none.
    """
    points, parts = draft.means[:: len(draft) // MAX_POINT_COUNT + 1], []
    indices = range(0, dataset.view_count, math.ceil(dataset.view_count / MAX_CHECKED_VIEW_COUNT))
    unchecked = [index for index in indices if index not in dataset.keyframes]
    dataset.prefetch_targets(unchecked, long_side)
    for index in unchecked:
        camera, windows = dataset.get_target(index, long_side)
        rows, columns = windows.shape[:2]
        x, y, depth = project_points(points, camera)
        is_inside = is_inside_image(x / depth, y / depth, camera) & (depth > dataset.near_plane)
        cells = torch.where(is_inside, y / depth // WINDOW_SIZE * columns + x / depth // WINDOW_SIZE, 0).long()
        nearest = points.new_zeros(rows * columns).scatter_reduce_(
            0, cells, torch.where(is_inside, 1 / depth, 0), "amax"
        )
        nearest = nearest.view(rows, columns)
        inverse_depth = push_pull_fill(nearest[None], nearest > 0)[0]
        u, v = (centers * WINDOW_SIZE for centers in torch.broadcast_tensors(*create_pixel_centers(nearest)))
        is_covered = free_space.is_in_any_frustum(unproject_pixels(camera, u, v, inverse_depth)).view(rows, columns)
        is_hole = (
            ~(is_covered | max_filter(nearest > 0, 1)) & (inverse_depth > 0) & (windows[:, :, 3].amin(2) > MASKED_LABEL)
        )
        if len((holes := is_hole.nonzero(as_tuple=True))[0]):
            coords, ones = torch.stack([u[holes], v[holes]]), torch.ones_like(u[holes])
            planes, colors = (
                pad(inverse_depth[holes][None], (0, 0, 0, 2)),
                windows[holes][:, :3].float().mean(2).T / 255,
            )
            parts.append(
                create_surface_gaussians(
                    camera, coords, planes, HOLE_SIGMA * WINDOW_SIZE * ones, HOLE_OPACITY * ones, colors
                )
            )
            points = torch.cat([points, parts[-1].means])
    return parts
