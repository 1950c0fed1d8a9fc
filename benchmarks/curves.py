"""Feed-forward quality against splat count, for several weights and for input images smaller than the targets.

python benchmarks/curves.py SCENES sparsity [--plot FILE.svg]
python benchmarks/curves.py SCENES weights none A.safetensors ...
python benchmarks/curves.py SCENES subpixel
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cases import Case, find_cases
from matplotlib.figure import Figure

from snapsplat import InputError, Reconstruction, Settings
from snapsplat.capture.preprocess import load_image
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.stereo.solve import estimate_geometry

SPARSITIES = (0, 0.02, 0.035, 0.05, 0.07, 0.12)
DEFAULT_SETTINGS = Settings(device="cpu")


def compute_metrics(case: Case, reconstruction: Reconstruction, subpixel: int, sparsity: float) -> list[float]:
    """Return PSNR, SSIM and the splat count per input pixel."""
    splats = reconstruction.decode(subpixel, sparsity)
    score = case.score_splats(splats)
    return [score["PSNR"], score["SSIM"], len(splats) / case.input_pixels]


def create_reconstructions(case: Case, downscale_factor: int, weights: list[str | None]) -> list[Reconstruction]:
    """Return one reconstruction per entry of `weights`, sharing one geometry.

    If `downscale_factor` is above 1, the working resolution is the size of the downscaled images.
    """
    capture = case.read_views(case.inputs)
    long_side = max(capture.views[0].camera.width, capture.views[0].camera.height) // downscale_factor
    images = [load_image(view, long_side) for view in capture.views]
    resolution = long_side if downscale_factor > 1 else DEFAULT_SETTINGS.resolution
    geometry = estimate_geometry(capture.source, images, resolution, torch.device("cpu"), NULL_PROGRESS)
    return [Reconstruction(capture, replace(DEFAULT_SETTINGS, weights=name), geometry=geometry) for name in weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("variable", choices=["sparsity", "weights", "subpixel"])
    parser.add_argument("weights", nargs="*")
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--plot", type=Path)
    arguments, rows = parser.parse_args(), {}
    for case in find_cases(arguments.scenes, arguments.only):
        if arguments.variable == "weights":
            variants = zip(arguments.weights, create_reconstructions(case, 1, arguments.weights), strict=True)
            metrics = {
                name: compute_metrics(case, variant, DEFAULT_SETTINGS.subpixel, DEFAULT_SETTINGS.sparsity)
                for name, variant in variants
            }
        elif arguments.variable == "sparsity":
            variants = zip(("shipped", "none"), create_reconstructions(case, 1, [None, "none"]), strict=True)
            metrics = {
                (name, sparsity): compute_metrics(case, variant, DEFAULT_SETTINGS.subpixel, sparsity)
                for name, variant in variants
                for sparsity in SPARSITIES
            }
        else:
            try:
                variants = [
                    (downscale_factor, create_reconstructions(case, downscale_factor, [None])[0])
                    for downscale_factor in (2, 4)
                ]
            except InputError as error:
                print(f"{case.label} is skipped: {error}")
                continue
            metrics = {
                (f"1/{downscale_factor} size", factor): compute_metrics(
                    case, variant, factor, DEFAULT_SETTINGS.sparsity
                )
                for downscale_factor, variant in variants
                for factor in (1, 2, 4)
                if factor <= downscale_factor
            }
        for key, values in metrics.items():
            rows.setdefault(key, []).append(values)
    means = {key: np.mean(values, 0) for key, values in rows.items()}
    for key, (psnr, ssim, density) in means.items():
        print(f"{key}: {psnr:.2f} dB, SSIM {ssim:.3f}, {density:.3f} splats per full-size input pixel")
    if arguments.plot:
        figure = Figure((6, 3.6), layout="constrained")
        axes = figure.subplots()
        for name in ("shipped", "none"):
            psnr, _, density = np.transpose([means[name, sparsity] for sparsity in SPARSITIES])
            axes.semilogx(density, psnr, marker="o", label=f"weights: {name}")
        for sparsity in SPARSITIES:
            axes.annotate(
                str(sparsity), means["shipped", sparsity][[2, 0]], (0, -13), textcoords="offset points", ha="center"
            )
        axes.set(xlabel="splats per input pixel (labels: sparsity)", ylabel="mean PSNR (dB)")
        axes.legend()
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
