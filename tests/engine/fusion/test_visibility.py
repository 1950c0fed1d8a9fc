from dataclasses import replace

import numpy as np
from PIL import Image

import snapsplat
from metrics import compute_psnr
from synthetic import BALL_RADIUS, create_camera, trace_scene


def test_a_surface_in_three_views_is_stored_about_once(three_view_reconstruction):
    assert np.sum(three_view_reconstruction.decode(1, 0).levels == 4) < 1.6 * 96 * 72


def compute_ball_mask(camera):
    u, v = np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)
    angular_radius = np.arcsin(BALL_RADIUS / 4 / np.hypot(1, 0.3))
    return np.hypot(u - camera.cx, v - camera.cy) < camera.fx * np.tan(angular_radius)


def test_masked_pixels_get_no_splats(three_view_capture, tmp_path):
    views = tuple(replace(view, mask=tmp_path / f"{i}.png") for i, view in enumerate(three_view_capture.views))
    for view in views:
        Image.fromarray(compute_ball_mask(view.camera)).save(view.mask)
    camera = create_camera(5, (192, 144))
    image = snapsplat.render(snapsplat.reconstruct(replace(three_view_capture, views=views), refine=5), camera)
    ball_mask = compute_ball_mask(camera)
    assert compute_psnr(image[ball_mask], trace_scene(camera)[0][ball_mask]) > 24
    assert np.mean(image[~ball_mask].max(1) > 30) < 0.03
