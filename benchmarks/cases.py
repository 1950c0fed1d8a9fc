"""Test cases: scenes with a transforms.json, and a cases.json that names each case's input and target views."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch

from snapsplat import Capture, Splats
from snapsplat.capture.loader import read_cameras
from snapsplat.capture.preprocess import load_image
from snapsplat.ops.gaussians import Gaussians
from snapsplat.rasterizer.rendering import render_gaussians


@dataclass(frozen=True)
class Case:
    scene: Path
    name: str
    inputs: list[int]
    targets: list[int]

    @property
    def label(self) -> str:
        return f"{self.scene.name} {self.name}"

    def read_views(self, views: list[int]) -> Capture:
        capture = read_cameras(self.scene)
        return replace(capture, views=tuple(capture.views[i] for i in views))

    @property
    def input_pixels(self) -> int:
        return sum(view.camera.width * view.camera.height for view in self.read_views(self.inputs).views)

    def score_splats(self, splats: Splats) -> dict[str, float]:
        """Return mean metrics over the target views. All but `whole` crop 10% of each edge, which few inputs cover."""
        arrays = splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh
        gaussians, rows = Gaussians(*map(torch.tensor, arrays)), []
        for view in self.read_views(self.targets).views:
            reference, camera = load_image(view, 1 << 16).pixels / 255, view.camera.with_origin(splats.origin)
            depth = float(np.median((splats.means - camera.position) @ camera.pose[:3, 2]))
            near_plane, close_up_camera = 1e-3 * abs(depth), camera.with_origin(-0.5 * depth * camera.pose[:3, 2])
            rendered, undilated = (
                render_gaussians(gaussians, camera, near_plane, eps2d).color.clamp(0, 1).permute(1, 2, 0).numpy()
                for eps2d in (0.3, 0)
            )
            coverage = (
                _crop_border(render_gaussians(gaussians, close_up_camera, near_plane).alpha.numpy()) > 0.9
            ).mean()
            a, b = _crop_border(rendered), _crop_border(reference)
            rows.append(
                (
                    _compute_psnr(a, b),
                    _compute_ssim(a, b),
                    _compute_psnr(rendered, reference),
                    _compute_psnr(_crop_border(undilated), b),
                    coverage,
                )
            )
        return dict(zip(("PSNR", "SSIM", "whole", "undilated", "covered"), np.mean(rows, 0), strict=True))

    def score_images(self, images: Iterator[np.ndarray]) -> np.ndarray:
        """Return the mean PSNR and SSIM of `images` (values 0 to 1), consuming one image per target view."""
        references = (load_image(view, 1 << 16).pixels / 255 for view in self.read_views(self.targets).views)
        pairs = [(_crop_border(next(images)), _crop_border(reference)) for reference in references]
        return np.mean([(_compute_psnr(*pair), _compute_ssim(*pair)) for pair in pairs], 0)


def find_cases(directory: Path, keywords: list[str]) -> list[Case]:
    """Return the cases in `directory` whose label contains one of `keywords`, or all if `keywords` is empty."""
    cases = [
        Case(path.parent, name, view_indices["inputs"], view_indices["targets"])
        for path in sorted(directory.glob("*/cases.json"))
        if path.with_name("transforms.json").exists()
        for name, view_indices in json.loads(path.read_text()).items()
    ]
    return [case for case in cases if not keywords or any(keyword in case.label for keyword in keywords)]


def _crop_border(image: np.ndarray) -> np.ndarray:
    y, x = image.shape[0] // 10, image.shape[1] // 10
    return image[y : image.shape[0] - y, x : image.shape[1] - x]


def _compute_psnr(a: np.ndarray, b: np.ndarray) -> float:
    return cv2.PSNR(a.astype(np.float64), b, 1.0)


def _compute_ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean SSIM of two images (values 0 to 1), with an 11-pixel Gaussian window of sigma 1.5."""
    maps = (a.astype(np.float64), b, a * a + b * b, a * b)
    x, y, squares, product = (cv2.GaussianBlur(m, (11, 11), 1.5)[5:-5, 5:-5] for m in maps)
    mean_product, mean_squares = x * y, x * x + y * y
    return float(
        np.mean(
            (2 * mean_product + 1e-4)
            / (mean_squares + 1e-4)
            * (2 * (product - mean_product) + 9e-4)
            / (squares - mean_squares + 9e-4)
        )
    )
