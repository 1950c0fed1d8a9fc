"""The reference implementation of semi-global matching, for one view: the textbook recursion."""

import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.stereo.sgm_parameters import PATH_DIRECTIONS


def select_labels(cost: Tensor, guide: Tensor, p2: Tensor, p1: float, has_planes: bool) -> Float[Tensor, "h w"]:
    """Compute `numba_impl.select_labels`."""
    aggregated = cost * (len(PATH_DIRECTIONS) * (1 if has_planes else 2))
    for path in range(len(PATH_DIRECTIONS)):
        for sign in (1, -1):
            aggregated += _compute_transition_costs(cost, guide, p2, p1, has_planes, path, sign)
    (min_cost, best), max_label = aggregated.min(2, keepdim=True), cost.shape[2] - 1
    cost_below, cost_above = (aggregated.gather(2, (best + shift).clamp(0, max_label)) - min_cost for shift in (-1, 1))
    parabola_offset = (cost_below - cost_above) / (2 * (cost_below + cost_above)).clamp(min=1e-6)
    return (best + parabola_offset * ((best > 0) & (best < max_label) & (not has_planes)))[..., 0]


def _compute_transition_costs(
    cost: Tensor, guide: Tensor, p2: Tensor, p1: float, has_planes: bool, path: int, sign: int
) -> Float[Tensor, "h w d"]:
    """Return the costs of `path`, traversed forward (`sign` = 1) or backward (-1), without each pixel's own `cost`."""
    (height, width, label_count), (dy, dx) = cost.shape, (sign * step for step in PATH_DIRECTIONS[path])
    transition_costs, labels = torch.zeros_like(cost), torch.arange(label_count, device=cost.device)
    for step in list(range(height if dy else width))[::sign][1:]:
        scanlines = torch.arange(*((max(0, dx), width + min(0, dx)) if dy else (height,)), device=cost.device)
        y, x = (step, scanlines) if dy else (scanlines, step)
        edge = (y, x) if sign > 0 else (y - dy, x - dx)
        if has_planes:
            current, previous = guide[:, y, x, :, None], guide[:, y - dy, x - dx, None]
            errors = [current[0] - previous[0] - planes[1] * dx - planes[2] * dy for planes in (current, previous)]
            penalties = p1 * (errors[0].abs() + errors[1].abs())
        else:
            distances = (labels[:, None] - sign * guide[path][edge][:, None, None] - labels).abs()
            penalties = torch.where(distances > 1, torch.inf, p1 * distances)
        previous_costs = transition_costs[y - dy, x - dx] + cost[y - dy, x - dx]
        totals = penalties.minimum(p2[path][edge][:, None, None]) + previous_costs[:, None]
        transition_costs[y, x] = totals.amin(2) - previous_costs.amin(1, keepdim=True)
    return transition_costs
