"""3D Gaussians as device tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The arrays of `Splats` as tensors, in a coordinate system whose magnitudes suit float32."""

    means: Float[Tensor, "n 3"]
    scales: Float[Tensor, "n 3"]
    rotations: Float[Tensor, "n 4"]
    opacities: Float[Tensor, " n"]
    sh: Float[Tensor, "k n 3"]

    def __len__(self) -> int:
        return len(self.means)

    def select(self, indices: Tensor) -> "Gaussians":
        """Return a copy of the Gaussians at `indices`."""
        means, scales, rotations, opacities = (
            tensor.index_select(0, indices) for tensor in (self.means, self.scales, self.rotations, self.opacities)
        )
        return Gaussians(means, scales, rotations, opacities, self.sh.index_select(1, indices))

    @staticmethod
    def concatenate(parts: Sequence["Gaussians"]) -> "Gaussians":
        """Concatenate `parts`, which must have the same SH degree."""
        return Gaussians(
            torch.cat([part.means for part in parts]),
            torch.cat([part.scales for part in parts]),
            torch.cat([part.rotations for part in parts]),
            torch.cat([part.opacities for part in parts]),
            torch.cat([part.sh for part in parts], 1),
        )
