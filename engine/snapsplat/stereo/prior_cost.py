"""The cost that the planar prior and the depth limits add to each hypothesis."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.elementwise.dispatch import fuse_elementwise

BACKGROUND_DEPTH_COST = 0.5  # for a foreground pixel at the background's depth, or below the ground

Volume = Float[Tensor, "*b h w k"]


def add_hypothesis_costs(maps: list[Any], inverse_depths: Volume, cost: Volume) -> Volume:
    """Return `cost`, which may be overwritten, plus that of the hypotheses with `inverse_depths`.

    `maps` has the remaining arguments of `_add_prior_cost`, per pixel or per view.
    """
    return _add_prior_cost(cost, inverse_depths, *(m[..., None] if isinstance(m, Tensor) else m for m in maps))


@fuse_elementwise()
def _add_prior_cost(
    cost: Volume,
    inverse_depths: Volume,
    prior: Tensor,
    truncation: Tensor | float,
    weight: Tensor,
    min_inverse_depth: Tensor,
    confidence: Tensor | None,
) -> Volume:
    if confidence is not None:
        cost *= 0.2 + 0.8 * confidence
    cost.add_(inverse_depths < min_inverse_depth, alpha=BACKGROUND_DEPTH_COST)
    return cost.addcmul_((inverse_depths - prior).abs_().div_(truncation).clamp_(max=1), weight)
