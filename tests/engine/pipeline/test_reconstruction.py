from dataclasses import replace

import numpy as np
import pytest
import torch

import snapsplat
from metrics import are_splats_equal, compute_novel_view_psnr, compute_psnr, create_capture
from snapsplat import InputError, Reconstruction, Settings
from synthetic import create_camera, trace_scene

ANALYTIC_SETTINGS = Settings(weights="none", device="cpu")


def test_results_are_deterministic_and_independent_of_the_default_device(three_view_capture):
    options = {"resolution": 96, "refine": 3, "sh_degree": 1, "device": "cpu"}
    expected = snapsplat.reconstruct(three_view_capture, **options)
    with torch.device("meta"):
        assert are_splats_equal(snapsplat.reconstruct(three_view_capture, **options), expected)


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (0.001, 0), (1, 5e6)])
def test_quality_is_invariant_to_world_scale_and_origin(three_view_capture, tmp_path, scale, shift):
    def transform_camera(camera):
        return camera.with_origin(np.full(3, -shift), 1 / scale)

    options, camera = {"resolution": 96, "refine": 0}, create_camera(5, (192, 144))
    views = tuple(replace(view, camera=transform_camera(view.camera)) for view in three_view_capture.views)
    snapsplat.reconstruct(replace(three_view_capture, views=views), tmp_path / "transformed.ply", **options)
    actual = snapsplat.render(snapsplat.read_splats(tmp_path / "transformed.ply"), transform_camera(camera))
    expected = snapsplat.render(snapsplat.reconstruct(three_view_capture, **options), camera)
    ground_truth = trace_scene(camera)[0]
    assert compute_psnr(actual, ground_truth) == pytest.approx(compute_psnr(expected, ground_truth), abs=0.1)


def test_a_single_view_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"transforms\.json.*1 view"):
        Reconstruction(create_capture(tmp_path, [create_camera(0)]), ANALYTIC_SETTINGS)


def test_a_capture_above_the_limits_is_rejected_before_any_image_is_read(tmp_path):
    capture = create_capture(tmp_path, [create_camera(0)])
    view = replace(capture.views[0], camera=create_camera(0, (4000, 3000)), photo=tmp_path / "absent.png")
    with pytest.raises(InputError, match="set resolution to 668 or less"):
        Reconstruction(replace(capture, views=(view,) * 50), replace(ANALYTIC_SETTINGS, resolution=2048, refine=0))
    with pytest.raises(InputError, match="3001 views; use 2 to 3000"):
        Reconstruction(replace(capture, views=(view,) * 3001), ANALYTIC_SETTINGS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_cuda_matches_the_psnr_of_the_cpu(three_view_capture):
    cpu, cuda = (snapsplat.reconstruct(three_view_capture, resolution=96, device=device) for device in ("cpu", "cuda"))
    assert compute_novel_view_psnr(cuda) == pytest.approx(compute_novel_view_psnr(cpu), abs=0.5)
