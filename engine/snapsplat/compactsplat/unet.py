"""CompactSplat's backbone: a multi-scale U-Net whose levels are fused by a DPT-style head."""

from itertools import pairwise

from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import relu

from snapsplat.networks.blocks import upsample_like

LEVEL_CHANNEL_COUNTS = (16, 32, 48, 64)  # at 1, 1/2, 1/4 and 1/8 of the working resolution
FUSION_CHANNEL_COUNT = 24
FEATURE_CHANNEL_COUNT = LEVEL_CHANNEL_COUNTS[0]
KEY_CHANNEL_COUNT = LEVEL_CHANNEL_COUNTS[2]


class UNet(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        coarse_channels, fusion_channels = LEVEL_CHANNEL_COUNTS[1:], FUSION_CHANNEL_COUNT
        self.stem = nn.Conv2d(in_channels, LEVEL_CHANNEL_COUNTS[0], 3, padding=1)
        self.downsample = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(LEVEL_CHANNEL_COUNTS))
        self.residual_convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for channels in coarse_channels)
        self.reassemble = nn.ModuleList(nn.Conv2d(channels, fusion_channels, 1) for channels in coarse_channels)
        self.fuse = nn.ModuleList(nn.Conv2d(fusion_channels, fusion_channels, 3, padding=1) for _ in coarse_channels)
        self.output_projection = nn.Conv2d(fusion_channels, FEATURE_CHANNEL_COUNT, 1)
        self.output_conv = nn.Conv2d(FEATURE_CHANNEL_COUNT, FEATURE_CHANNEL_COUNT, 3, padding=1)

    def forward(self, inputs: Float[Tensor, "b c h w"]) -> tuple[Float[Tensor, "b f h w"], Float[Tensor, "b k p q"]]:
        """Return the per-pixel features, and the keys for cross-view attention at 1/4 of the resolution."""
        levels = [self.stem(inputs)]
        for downsample, residual_conv in zip(self.downsample, self.residual_convs, strict=True):
            x = downsample(relu(levels[-1]))
            levels.append(x + residual_conv(relu(x)))
        fused = None
        for level, reassemble, fuse in reversed(list(zip(levels[1:], self.reassemble, self.fuse, strict=True))):
            x = reassemble(level) if fused is None else reassemble(level) + upsample_like(fused, level)
            fused = x + fuse(relu(x))
        x = levels[0] + upsample_like(self.output_projection(fused), levels[0])
        return relu(x + self.output_conv(relu(x))), levels[2]
