"""A cloud of 3D Gaussians as numpy arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

SH_DC = 0.28209479177387814  # the SH basis of degree 0: color = 0.5 + SH_DC * sh[0]


@dataclass(frozen=True, eq=False)
class Splats:
    """Float32 arrays for N splats. The world position of splat i is `origin + means[i]`."""

    means: NDArray[np.float32]  # N x 3
    scales: NDArray[np.float32]  # N x 3, standard deviations
    rotations: NDArray[np.float32]  # N x 4, unit quaternions, wxyz
    opacities: NDArray[np.float32]  # N, 0..1
    sh: NDArray[np.float32]  # K x N x 3, K = 1, 4, 9 or 16; coefficients of sRGB values
    origin: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))  # zero unless float32 would lose precision
    up: NDArray[np.float64] = field(default_factory=lambda: np.array([0.0, -1.0, 0.0]))  # opposite to gravity
    anchor: NDArray[np.float64] | None = None  # the position of one capture camera; None outside the capture's frame
    # Set by a reconstruction only; files do not store them.
    levels: NDArray[np.float32] | None = None  # N, quadtree depth: 0 is a root, 4 a working pixel, 6 a quarter of one
    confidence: NDArray[np.float32] | None = None  # N, from 0 (unverified depth) to 1 (multi-view consistent)
    input_psnr: float | None = None  # dB, of renders against a few input images; not measured for a slider's draft
    contributions: NDArray[np.float32] | None = None  # N, blending weight in the training images; dense results only
    background: NDArray[np.bool_] | None = None  # N, True for the background layer
    completion: float | None = None  # the finished fraction of a dense optimization: below 1 if it was stopped
    holdout_psnr: float | None = None  # dB, mean over the views that `Settings.holdout` excluded
    holdout_ssim: float | None = None
    device: str | None = None  # "CPU", or the GPU's model
    backends: dict[str, str] | None = None  # stage -> the implementation of its kernels
    # Stored by files.
    capture_transform: NDArray[np.float64] | None = None  # 4 x 4 similarity from the capture's frame; None: identity
    capture_anchor: NDArray[np.float64] | None = None  # `anchor` in the capture's frame, once the cloud has left it
    antialiased: bool = False  # trained with Mip-Splatting's screen-space filter
    comments: tuple[str, ...] = ()  # other tools' header comments

    def describe_backends(self) -> str:
        """Return a text such as "CPU with numba" for the result of a reconstruction."""
        return f"{self.device} with {', '.join(dict.fromkeys((self.backends or {}).values()))}"

    def __len__(self) -> int:
        return len(self.means)

    @property
    def sh_degree(self) -> int:
        return round(len(self.sh) ** 0.5) - 1
