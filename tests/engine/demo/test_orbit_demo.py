"""The procedural orbit, from its images to a render."""

import numpy as np
from PIL import Image

from metrics import compute_psnr
from snapsplat import read_splats, render
from snapsplat.capture.loader import read_cameras
from snapsplat.cli.entry_point import run_command
from snapsplat.demo import runner


def test_orbit_is_reconstructed_between_its_cameras(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "ORBIT_WIDTH_PX", 96)
    monkeypatch.setattr(runner, "ORBIT_VIEW_COUNT", 24)
    options = ["--resolution", "192", "--refine", "300", "--max-splats", "6000", "--weights", "none", "--holdout", "8"]
    assert run_command(["demo", "--orbit", "-o", str(tmp_path), *options]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"orbit", "splats.ply", "new-view.png"}
    splats = read_splats(tmp_path / "splats.ply")
    for view in read_cameras(tmp_path / "orbit").views[::8]:
        assert compute_psnr(render(splats, view.camera), np.asarray(Image.open(view.photo))) > 22
