"""Pruning of Gaussians that contribute little, and splitting of those with the largest errors."""

import math

import torch
from torch.nn.functional import normalize, one_hot

from snapsplat.optimize.dense.table import (
    CONTRIBUTION,
    LOG_SCALE,
    MEAN,
    OPACITY_LOGIT,
    QUAT,
    SPLIT_SCORE,
    Table,
    compute_morton_order,
    read_fields,
    select_gaussians,
    write_fields,
)

PRUNE_OPACITY = 0.02
# A parent is replaced by two children along its longest axis.
CHILD_OFFSET = 0.7  # from the parent's mean, in its standard deviations
CHILD_LENGTH, CHILD_WIDTH, CHILD_OPACITY = 0.6, 0.9, 0.8  # relative to the parent's


def densify_and_prune(table: Table, target_count: int, min_contribution: float, replaced_fraction: float) -> Table:
    """Return a table of at most `target_count` Gaussians in Morton order, with split scores of zero.

    It prunes the transparent Gaussians and those below `min_contribution`, and then the least contributing ones until
    `replaced_fraction` of `target_count` is free. It fills that room by splitting those with the highest scores.
    """
    scores, contributions = read_fields(table, SPLIT_SCORE, 2).T
    is_opaque = read_fields(table, OPACITY_LOGIT)[:, 0].sigmoid() > PRUNE_OPACITY
    kept = (is_opaque & (contributions >= min_contribution)).nonzero()[:, 0]
    if len(kept) > (max_kept := math.ceil(target_count * (1 - replaced_fraction))):
        kept = kept[contributions[kept].topk(max_kept, sorted=False).indices]
    parents = scores[kept].topk(min(target_count - len(kept), len(kept) // 2), sorted=False).indices
    # -1 and 1 for the two children of a split, and 0 for the others.
    sides = torch.cat([torch.zeros_like(kept).index_fill_(0, parents, -1), torch.ones_like(parents)])
    sources = torch.cat([kept, kept[parents]])
    order = compute_morton_order(read_fields(table, MEAN, 3)[sources])
    table, sides = select_gaussians(table, sources[order]), sides[order]

    children, rows = sides.nonzero()[:, 0], read_fields(table, MEAN, OPACITY_LOGIT + 1)
    child_rows = rows[children]
    log_length, axis = child_rows[:, LOG_SCALE:QUAT].max(1)
    quats, local_axis = normalize(child_rows[:, QUAT:OPACITY_LOGIT], dim=1), one_hot(axis, 3).float()
    cross = 2 * torch.linalg.cross(quats[:, 1:], local_axis)
    world_axis = local_axis + quats[:, :1] * cross + torch.linalg.cross(quats[:, 1:], cross)
    child_rows[:, MEAN:LOG_SCALE] += world_axis * (CHILD_OFFSET * sides[children] * log_length.exp())[:, None]
    child_rows[:, LOG_SCALE:QUAT] += local_axis * math.log(CHILD_LENGTH / CHILD_WIDTH) + math.log(CHILD_WIDTH)
    child_rows[:, OPACITY_LOGIT] = (child_rows[:, OPACITY_LOGIT].sigmoid() * CHILD_OPACITY).logit()
    write_fields(table, MEAN, rows.index_copy_(0, children, child_rows))
    contributions = read_fields(table, CONTRIBUTION)
    contributions[children] *= 0.5
    write_fields(table, CONTRIBUTION, contributions)
    table[:, SPLIT_SCORE] = 0
    return table
