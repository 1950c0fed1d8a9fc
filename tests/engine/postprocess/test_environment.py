"""The environment map and `snapsplat environment`."""

import cv2
import numpy as np

import surface_splats as scene
from snapsplat import write_splats
from snapsplat.cli.entry_point import run_command
from snapsplat.core.transform import select_splats
from snapsplat.postprocess.environment import render_environment

SPLATS, LABELS = scene.create_surface_splats()


def test_each_pixel_shows_its_direction_in_the_upright_frame(tmp_path):
    write_splats(select_splats(SPLATS, LABELS == scene.SKY), tmp_path / "sky.ply", axes="y-down")
    arguments = ["environment", str(tmp_path / "sky.ply"), "-o", str(tmp_path / "sky.hdr"), "--width", "128"]
    assert run_command(arguments) == 2  # the file has no camera position
    assert run_command([*arguments, "--position", "0,0,0", "--device", "cpu"]) == 0
    srgb = 1.055 * cv2.imread(tmp_path / "sky.hdr", cv2.IMREAD_UNCHANGED)[..., ::-1] ** (1 / 2.4) - 0.055
    for pixel, direction in {(32, 64): (1, 0, 0), (32, 32): (0, 1, 0), (32, 0): (-1, 0, 0), (0, 9): (0, 0, 1)}.items():
        np.testing.assert_allclose(srgb[pixel], 0.5 + 0.4 * np.array(direction), atol=0.04)
    assert np.abs(np.diff(srgb, axis=1)).max() < 0.06  # no seams between the cube's faces


def test_directions_without_splats_are_filled_instead_of_black():
    pixels = render_environment(select_splats(SPLATS, LABELS == scene.FLOOR), np.array([0, 0, 0.5]), 64, "cpu")
    np.testing.assert_allclose(pixels, scene.FLOOR_COLOR[0], atol=0.02)
