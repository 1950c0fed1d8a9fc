from dataclasses import replace

import numpy as np
import pytest
import torch

from metrics import are_splats_equal, compute_novel_view_psnr
from snapsplat import Cancelled, Progress
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.damping import SINGLE_VIEW_SCALE, UNSUPPORTED_SCALE, StepScales, compute_step_scales
from snapsplat.optimize.parameters import GaussianParameters
from snapsplat.pipeline.coordinates import to_local_gaussians
from snapsplat.rasterizer.rendering import render_gaussians
from snapsplat.rasterizer.shading import compute_colors
from synthetic import create_camera


def test_the_surface_has_no_gaps_in_a_close_up_view(three_view_reconstruction):
    splats = three_view_reconstruction.refine(2, 0.04, 6)
    arrays = splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh
    without_fill_layer = Gaussians(*map(torch.tensor, arrays)).select(torch.tensor(splats.levels > 0).nonzero()[:, 0])
    alpha = render_gaussians(without_fill_layer, create_camera(3, distance=2), 0.1, 0).alpha
    assert (alpha > 0.8).float().mean() > 0.9


@pytest.mark.parametrize("sh_degree", [0, 2])
def test_refinement_improves_a_novel_view(three_view_reconstruction, sh_degree):
    refined, camera = three_view_reconstruction.refine(2, 0.04, 15, sh_degree), create_camera(5, (192, 144))
    initial_psnr = compute_novel_view_psnr(three_view_reconstruction.decode(2, 0.04), camera)
    assert compute_novel_view_psnr(refined, camera) > initial_psnr + 0.5
    assert refined.sh_degree == sh_degree
    assert len(refined.levels) == len(refined)
    np.testing.assert_allclose(np.linalg.norm(refined.rotations, axis=1), 1, atol=1e-5)


def test_canceling_refinement_leaves_the_decoded_splats_unchanged(three_view_reconstruction):
    class CancelingProgress(Progress):
        def step(self, stage, done, total):
            if done == 2:
                raise Cancelled

    expected = three_view_reconstruction.decode(2, 0.04)
    with pytest.raises(Cancelled):
        three_view_reconstruction.refine(2, 0.04, 10, progress=CancelingProgress())
    assert are_splats_equal(three_view_reconstruction.decode(2, 0.04), expected)


def test_the_exported_sh_coefficients_give_the_optimized_colors():
    cameras = [create_camera(degrees, (192, 144)) for degrees in (-10, 0, 10)]
    generator = torch.Generator().manual_seed(0)
    means, scales, rotations, sh = (
        torch.rand(*shape, generator=generator) for shape in ((50, 3), (50, 3), (50, 4), (1, 50, 3))
    )
    initial = Gaussians(means, scales, rotations, torch.full((50,), 0.5), sh)
    parameters = GaussianParameters(initial, StepScales(*torch.rand(2, 50, generator=generator)), cameras, 2)
    with torch.no_grad():
        for name in ("mean_offsets", "sh0_offsets", "shN"):
            parameters.params[name].normal_(generator=generator)
    for camera in cameras:
        expected = compute_colors(parameters.compute_view_gaussians(camera), camera)
        torch.testing.assert_close(compute_colors(parameters.export_gaussians(), camera), expected)


def test_steps_are_damped_where_the_views_do_not_verify_the_draft(three_view_reconstruction):
    geometry = three_view_reconstruction.geometry
    draft = to_local_gaussians(three_view_reconstruction.decode(1, 0.04), geometry, torch.device("cpu"))
    empty = draft.select(torch.arange(0))

    def compute_median_scales(gaussians, views=geometry.views):
        return [float(scales.median()) for scales in compute_step_scales(gaussians, empty, views, geometry.near_plane)]

    geometry_scale, appearance_scale = compute_median_scales(draft)
    assert geometry_scale == 1 and appearance_scale > 0.6
    # The cameras surround the origin, so these Gaussians lie in front of every depth map.
    assert compute_median_scales(replace(draft, means=0.8 * draft.means))[1] <= UNSUPPORTED_SCALE
    assert compute_median_scales(replace(draft, sh=draft.sh + 1)) == [1, pytest.approx(0, abs=0.1)]
    assert compute_median_scales(draft, geometry.views[:1])[0] == SINGLE_VIEW_SCALE
