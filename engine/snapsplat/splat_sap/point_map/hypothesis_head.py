"""Predict a point's translation by classifying depth hypotheses: its neighbors' extrapolated planes, and a few extra.

Classification generalizes from synthetic scenes to real images, whereas direct regression of depth does not.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from snapsplat.networks.blocks import PointwiseLinear, softsign, zero_init
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import box_blur
from snapsplat.ops.planes import Planes

AFFINITY_CHANNEL_COUNT = 4  # size of an embedding in which points of one surface are close
CENTER_INDEX = 4  # the hypothesis that keeps the current depth: the center of the 3 x 3 window
CENTER_LOGIT_BIAS = 2.0  # makes the untrained head prefer the current depth
BLEND_RADIUS_PX = 0.7  # disparity difference within which hypotheses are blended with the best one


@dataclass(frozen=True, eq=False)
class HypothesisPrediction:
    hypotheses: Float[Tensor, "k h w"]  # inverse depths
    logits: Float[Tensor, "k h w"]
    planes: Planes  # the selected plane per pixel


class HypothesisHead(nn.Module):
    """Scores 9 neighbor hypotheses and `extra_count` extra hypotheses per pixel, and selects one."""

    def __init__(self, channel_count: int, extra_count: int) -> None:
        super().__init__()
        self.affinity_embedding = PointwiseLinear(channel_count, AFFINITY_CHANNEL_COUNT, planar=True)
        self.logit_head = zero_init(PointwiseLinear(channel_count, 5 + extra_count, planar=True))

    def forward(
        self,
        features: Float[Tensor, "1 f h w"],
        image: Float[Tensor, "3 h w"],
        planes: Planes,
        extra_planes: Float[Tensor, "m 3 h w"],
        dilation: int,
        disparity_scale: float,
    ) -> HypothesisPrediction:
        """Neighbors are `dilation` pixels away. `disparity_scale` converts inverse depth to pixels of disparity."""
        logit_terms = 2 * self.logit_head(features)[0]
        confidence, center_bias, offset_weight, distance_weight, color_weight = logit_terms[:5]
        embedding = self.affinity_embedding(features)[0]
        with torch.no_grad():
            neighbors = _gather_neighbors(torch.cat([planes, image]), dilation)
            pixel_offsets = copy_to_device([dilation, 0.0, -dilation], planes.device)
            low, high = neighbors[0].amin(0), neighbors[0].amax(0)
            neighbors[0].addcmul_(neighbors[1], pixel_offsets.repeat(3)[:, None, None])
            neighbors[0].addcmul_(neighbors[2], pixel_offsets.repeat_interleave(3)[:, None, None])
            # A noisy slope must not extrapolate far outside the depth range of the window.
            neighbors[0].clamp_(low - (high - low) / 4, high + (high - low) / 4)
            slopes = torch.cat([neighbors[1:3], extra_planes[:, 1:].transpose(0, 1)], 1)
            color_distance = (neighbors[3:] - image[:, None]).abs().sum(0).sqrt()
        hypotheses = torch.cat([neighbors[0], extra_planes[:, 0]]).clamp(min=planes[0].min())
        disparity_offsets = softsign((hypotheses.detach() - planes[0]) * disparity_scale)
        neighbor_features = _gather_neighbors(torch.cat([embedding, confidence[None]]), dilation)
        neighbor_logits = (
            neighbor_features[AFFINITY_CHANNEL_COUNT]
            - confidence
            - (neighbor_features[:AFFINITY_CHANNEL_COUNT] - embedding[:, None]).square().sum(0)
            - color_distance * (1 + 2 * color_weight)
        )
        logits = (
            torch.cat([neighbor_logits, logit_terms[5:]])
            + offset_weight * disparity_offsets
            + distance_weight * disparity_offsets.abs()
        )
        logits[CENTER_INDEX] += CENTER_LOGIT_BIAS + center_bias

        if not self.training:
            logits = box_blur(logits, 1)  # near ties would otherwise make depth edges noisy
        best_index = logits.detach().max(0, keepdim=True).indices
        best_hypothesis = hypotheses.detach().gather(0, best_index)[0]
        deviations = hypotheses - best_hypothesis
        deviation_penalty = (deviations.detach() * (disparity_scale / BLEND_RADIUS_PX)).square().clamp(max=60)
        inverse_depth = best_hypothesis + ((logits - deviation_penalty).softmax(0) * deviations).sum(0)
        if self.training:
            # Straight-through estimator: argmax has no gradient, so use that of the expected depth.
            expected_deviation = (logits.softmax(0) * deviations).sum(0)
            inverse_depth = inverse_depth + 0.1 * (expected_deviation - expected_deviation.detach())
        best_slopes = slopes.gather(1, best_index.expand(2, 1, -1, -1))[:, 0]
        return HypothesisPrediction(hypotheses, logits, torch.cat([inverse_depth[None], best_slopes]))


def _gather_neighbors(maps: Float[Tensor, "c h w"], dilation: int) -> Float[Tensor, "c 9 h w"]:
    """Return each pixel's dilated 3 x 3 window in row-major order, with replicated borders."""
    padded = pad(maps[None], (dilation,) * 4, "replicate")
    return unfold(padded, 3, dilation).view(len(maps), 9, *maps.shape[1:])
