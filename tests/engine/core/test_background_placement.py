"""The camera of a background image, given its placement in a Blender camera's frame."""

import math
from pathlib import Path

import numpy as np
import pytest

import synthetic
from snapsplat.core.background_image import BackgroundPlacement, BackgroundView, compute_image_view
from snapsplat.core.cameras import Camera
from snapsplat.core.views import View


@pytest.mark.parametrize(
    ("placement", "expected_corner"),
    [
        (BackgroundPlacement("FIT"), (50, 0)),
        (BackgroundPlacement("CROP"), (0, -50)),
        (BackgroundPlacement("FIT", scale=0.5), (75, 25)),
        (BackgroundPlacement("FIT", offset=(0.1, 0.2)), (60, -20)),
        (BackgroundPlacement("FIT", rotation=math.pi / 2), (150, 0)),
    ],
)
def test_image_origin_projects_to_its_position_in_the_camera_frame(placement, expected_corner):
    frame_camera = Camera(200, 100, 100, 100, 90, 55, synthetic.create_camera(10).pose)
    background = BackgroundView(View("square", frame_camera, Path("square.png")), placement)
    image_camera = compute_image_view(background, (400, 400)).camera
    corner_ray = np.linalg.solve(image_camera.intrinsics, [0, 0, 1])
    projected = frame_camera.projection @ image_camera.pose @ [*corner_ray, 1]
    assert np.allclose(projected[:2] / projected[2], expected_corner)
