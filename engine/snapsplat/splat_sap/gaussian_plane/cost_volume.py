"""The 3D refinement of Splat-SAP stage 2: depth = sum of w_n d_n over a few candidates d_n on each target ray."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, grid_sample, relu

from snapsplat.networks.blocks import zero_init
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import box_blur, reproject_pixels, resize_image
from snapsplat.splat_sap.gaussian_plane.warping import DepthLayers

DISPARITY_OFFSETS_PX = (-5.0, -2.5, -1.0, 0.0, 1.0, 2.5, 5.0)  # the candidates, relative to the merged depth
GRAY_NOISE_STD = 0.004
COST_WEIGHT, OFFSET_PENALTY = 4.0, 0.8  # analytic logits per unit of log cost, and per pixel of offset
HIDDEN_DIM = 8
STATISTIC_COUNT = 3


class CostVolume(nn.Module):
    """Regresses depth from a variance cost volume at half the plane's resolution, regularized by 3D convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.depth_conv = nn.Conv3d(5, HIDDEN_DIM, (3, 1, 1), padding=(1, 0, 0))
        self.spatial_conv = nn.Conv3d(HIDDEN_DIM, HIDDEN_DIM, (1, 3, 3), padding=(0, 1, 1))
        self.output_conv = zero_init(nn.Conv3d(HIDDEN_DIM, 1, 1))

    def forward(self, layers: DepthLayers) -> tuple[Float[Tensor, "h w"], Float[Tensor, "s h w"]]:
        """Return the refined inverse depth, and three statistics: offset deviation, expected cost and offset size."""
        merged = layers.merged_inverse_depth
        deviations = (layers.inverse_depths - merged) * (layers.disparity_scale / DISPARITY_OFFSETS_PX[-1])
        weights = layers.view_weights * (layers.has_point / (1 + deviations.square()) + 0.01)
        weights = weights / weights.sum(0)
        offsets = copy_to_device(DISPARITY_OFFSETS_PX, weights.device)[:, None, None]
        variances = avg_pool2d(_compute_variance_volume(layers, weights, offsets), 2, ceil_mode=True)
        fine_cost, coarse_cost = ((box_blur(variances, radius) + GRAY_NOISE_STD**2).log() * 0.5 for radius in (1, 3))
        source_diversity = avg_pool2d(2 * (1 - weights.square().sum(0, keepdim=True)), 2, ceil_mode=True)
        mean_cost = fine_cost.mean(0)
        fine_cost, coarse_cost, distances = fine_cost - mean_cost, coarse_cost - coarse_cost.mean(0), offsets.abs()
        channels = 2 * fine_cost, 2 * coarse_cost, distances / 2 - 1, mean_cost / 2 + 2, source_diversity
        volume = torch.stack(torch.broadcast_tensors(*channels), -1)[None].permute(0, 4, 1, 2, 3)
        learned_logits = self.output_conv(relu(self.spatial_conv(relu(self.depth_conv(volume)))))[0, 0]
        logits = 2 * learned_logits - COST_WEIGHT * (fine_cost + coarse_cost) - OFFSET_PENALTY * distances
        probabilities = logits.softmax(0)
        offset = (probabilities * offsets).sum(0)
        offset_deviation = (probabilities * (offsets - offset).abs()).sum(0)
        outputs = torch.stack([offset, offset_deviation, (probabilities * fine_cost).sum(0), offset.abs()])
        offset, *statistics = resize_image(outputs, *merged.shape)
        return (merged + offset / layers.disparity_scale).clamp(merged / 2, merged * 2), torch.stack(statistics)


def _compute_variance_volume(
    layers: DepthLayers, weights: Float[Tensor, "n h w"], offsets: Tensor
) -> Float[Tensor, "k h w"]:
    """Return the weighted variance of the sources' high-pass gray values at each of the disparity `offsets`."""
    mean = mean_square = weights.new_zeros(())
    for source, weight in zip(layers.sources, weights, strict=True):
        normalized_camera = source.camera.with_size(2, 2)  # its pixel coordinates less 1 are those of grid_sample
        # The offsets are small, so the projection is linearized with a finite difference of 0.1 pixels.
        probe_depths = (layers.merged_inverse_depth + step / layers.disparity_scale for step in (0, 0.1))
        coords, shifted_coords = (
            torch.stack(reproject_pixels(inverse_depth, layers.camera, normalized_camera)[:2], -1).clamp(-1, 3)
            for inverse_depth in probe_depths
        )
        grid = torch.addcmul(coords - 1, offsets[..., None], shifted_coords - coords, value=10)
        high_pass = source.high_pass_gray.expand(len(grid), 1, -1, -1)
        samples = grid_sample(high_pass, grid, padding_mode="border", align_corners=False)[:, 0]
        weighted = weight * samples
        mean, mean_square = mean + weighted, torch.addcmul(mean_square, weighted, samples)
    return (mean_square - mean.square()).clamp(min=0)
