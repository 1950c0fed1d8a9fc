"""The bundled sample, and the self test that follows an installation."""

import numpy as np
from PIL import Image

from snapsplat.capture.loader import read_cameras
from snapsplat.cli import self_test
from snapsplat.demo import SAMPLE
from snapsplat.formats.dispatch import read_splats
from snapsplat.pipeline import api


def test_self_test_reconstructs_the_sample(tmp_path):
    self_test.main(tmp_path)
    assert (tmp_path / "device.txt").read_text()

    # The sample scene has its back wall at y = 0 and its ground at z = 0.
    splats = read_splats(tmp_path / "splats.ply")
    x, y, z = splats.means.T
    assert abs(np.median(y[(x > -2) & (z > 1.5)])) < 0.15
    assert abs(np.median(z[(x > -2) & (y < -1.9)])) < 0.1

    image = np.asarray(Image.open(tmp_path / "new-view.png"))
    red, green, blue = image[170:270, 350:420].mean((0, 1))
    assert min(green, blue) > 2 * red, "the teal door must be in the center"
    assert (image.max(2) < 8).mean() < 0.01, "the render must have no holes"
    for view in read_cameras(SAMPLE).views:
        assert np.abs(image - api.render(splats, view.camera).astype(float)).mean() > 10, "the view must be novel"


def test_sample_is_smaller_than_one_megabyte():
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) < 1e6
