"""Plot the curves of a training run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from snapsplat.core.system.atomic_write import write_atomically


def plot_training_curves(path: Path, losses: Sequence[float], scores: Sequence[tuple[int, float]]) -> None:
    """Write the moving average of the per-step `losses`, and the (step, PSNR gain) pairs of `scores`, to `path`."""
    figure = Figure((9, 3.2), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)
    window_size = len(losses) // 50 + 1
    moving_average = np.convolve(losses, np.full(window_size, 1 / window_size), "valid")
    loss_axes.plot(range(window_size, len(losses) + 1), moving_average)
    loss_axes.set(xlabel="step", ylabel="training loss")
    score_axes.plot(*zip(*scores, strict=True), marker="o")
    score_axes.set(xlabel="step", ylabel="validation PSNR gain (dB)")
    with write_atomically(path) as temp_path:
        figure.savefig(temp_path)
