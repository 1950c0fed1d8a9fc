"""Image metrics and captures for tests on the synthetic scene."""

from dataclasses import fields
from pathlib import Path

import numpy as np

import synthetic
from snapsplat import Capture, read_capture, render

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"


def compute_psnr(a, b):
    """Return the PSNR in dB of two images with values from 0 to 255."""
    return -10 * np.log10(np.mean((a / 255 - b / 255) ** 2))


def compute_novel_view_psnr(splats, camera=None):
    """Return the PSNR of `splats` against the ray-traced image of a held-out `camera`, without a 10% border."""
    camera = camera or synthetic.create_camera(2.5)
    y, x = camera.height // 10, camera.width // 10
    return compute_psnr(render(splats, camera)[y:-y, x:-x], synthetic.trace_scene(camera)[0][y:-y, x:-x])


def are_splats_equal(a, b):
    return all(np.array_equal(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))


def create_capture(directory, cameras, images=None) -> Capture:
    """Write a capture into `directory` and read it back. `images` defaults to the ray-traced scene."""
    images = images or [synthetic.trace_scene(camera)[0] for camera in cameras]
    return read_capture(synthetic.write_views(directory, cameras, images))
