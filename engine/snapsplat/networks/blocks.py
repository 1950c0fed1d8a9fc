"""Layers that the networks share. Hidden feature maps use the channels-last layout, in which convolution is fastest."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import interpolate, relu


def zero_init[LayerT: nn.Module](layer: LayerT) -> LayerT:
    """Zero the parameters of an output layer, so that the untrained network predicts a zero residual.

    Also set `layer.is_output_layer`, which excludes the layer from Muon updates in training.
    """
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    layer.is_output_layer = True  # type: ignore[assignment]
    return layer


def softsign(values: Tensor) -> Tensor:
    """Return 2 * softsign(values / 2), which has slope 1 at the origin and the range (-2, 2)."""
    return values / (values.abs() * 0.5 + 1)


def upsample_like(maps: Tensor, like: Tensor) -> Tensor:
    """Interpolate `maps` bilinearly to the height and width of `like`."""
    return interpolate(maps, like.shape[-2:], mode="bilinear")


class PointwiseLinear(nn.Linear):
    """A 1 x 1 convolution computed as a matrix product, which converts the memory layout at no cost.

    The output is channels-first if `planar` is true, and channels-last otherwise.
    """

    def __init__(self, in_channels: int, out_channels: int, planar: bool = False) -> None:
        super().__init__(in_channels, out_channels)
        self.planar = planar

    def forward(self, maps: Float[Tensor, "n c h w"]) -> Float[Tensor, "n d h w"]:
        pixels, weight = maps.flatten(2), self.weight.expand(len(maps), -1, -1)
        if self.planar:
            return torch.baddbmm(self.bias[:, None], weight, pixels).unflatten(2, maps.shape[2:])
        return torch.baddbmm(self.bias, pixels.mT, weight.mT).unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2)


class ResidualUNet(nn.Module):
    """A U-Net with additive skip connections. Level i has `channel_counts[i]` channels at 1 / 2^i of the input size."""

    def __init__(self, channel_counts: Sequence[int]) -> None:
        super().__init__()
        level_pairs = list(pairwise(channel_counts))
        self.downsample = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in level_pairs)
        self.encoder_convs = nn.ModuleList(nn.Conv2d(count, count, 3, padding=1) for count in channel_counts[1:])
        self.upsample_projection = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in level_pairs)
        self.decoder_convs = nn.ModuleList(nn.Conv2d(count, count, 3, padding=1) for count in channel_counts[:-1])

    def forward(self, x: Float[Tensor, "n c h w"]) -> Float[Tensor, "n c h w"]:
        skip_features = []
        for downsample, conv in zip(self.downsample, self.encoder_convs, strict=True):
            skip_features.append(x)
            x = downsample(relu(x))
            x = x + conv(relu(x))
        for projection, conv in zip(reversed(self.upsample_projection), reversed(self.decoder_convs), strict=True):
            skip = skip_features.pop()
            x = skip + upsample_like(projection(relu(x)), skip)
            x = x + conv(relu(x))
        return relu(x)
