"""PLY files with the header comments of release 0.1.0."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from snapsplat import read_splats

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def test_capture_axes_file_keeps_its_attributes_and_coordinate_frame():
    splats = read_splats(DATA_DIRECTORY / "capture_axes.ply")
    assert_array_equal(splats.origin, [500_000, 4_100_000, 30])
    assert_array_equal(splats.anchor, [500_001.5, 4_100_002.25, 31])
    assert_allclose(splats.up, [0, 0.6, 0.8])
    assert_array_equal(splats.means, [[1, 2, 3], [-4, 5, 6]])
    assert_allclose(splats.scales, [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], rtol=1e-6)
    assert_allclose(splats.rotations, [[1, 0, 0, 0], [0, 0.6, 0.8, 0]], rtol=1e-6)
    assert_allclose(splats.opacities, [0.25, 0.75], rtol=1e-6)
    assert_array_equal(splats.sh, np.arange(24).reshape(4, 2, 3) / 32)


def test_z_up_file_keeps_its_axes_and_origin():
    original, rotated = (read_splats(DATA_DIRECTORY / name) for name in ("capture_axes.ply", "z_up.ply"))
    assert_array_equal(rotated.up, [0, 0, 1])
    assert rotated.anchor is None
    expected_heights = (original.origin + original.means) @ original.up
    assert_allclose((rotated.origin + rotated.means)[:, 2], expected_heights, rtol=0, atol=1e-5)
