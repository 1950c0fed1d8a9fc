from itertools import pairwise

import numpy as np
import pytest

from metrics import compute_novel_view_psnr
from snapsplat import InputError, Reconstruction, Settings
from snapsplat.decode import decoder
from synthetic import BALL_CENTER, BALL_RADIUS, WALL_Y, create_camera

NOVEL_CAMERA = create_camera(5, (192, 144))


def test_decoded_splats_match_a_novel_view(three_view_reconstruction):
    assert compute_novel_view_psnr(three_view_reconstruction.decode(2, 0.04), NOVEL_CAMERA) > 28


def test_splats_lie_on_the_true_surfaces(three_view_reconstruction):
    splats = three_view_reconstruction.decode(2, 0.04)
    points = splats.means[(splats.levels == 5) & (splats.confidence > 0)]
    ball_distances = np.linalg.norm(points - BALL_CENTER, axis=1) - BALL_RADIUS
    surface_distances = np.abs([ball_distances, points[:, 2], points[:, 1] - WALL_Y]).min(0)
    assert np.percentile(surface_distances, 90) < 0.12


def test_a_higher_subpixel_factor_raises_the_psnr(three_view_reconstruction):
    psnr_1x, psnr_2x = (
        compute_novel_view_psnr(three_view_reconstruction.decode(subpixel, 0), NOVEL_CAMERA) for subpixel in (1, 2)
    )
    assert psnr_2x > psnr_1x + 1


@pytest.mark.parametrize("subpixel", [1, 2, 4])
def test_the_splat_count_falls_monotonically_with_sparsity(three_view_reconstruction, subpixel):
    counts = [len(three_view_reconstruction.decode(subpixel, sparsity)) for sparsity in np.linspace(0, 1, 21) ** 2]
    assert all(a >= b for a, b in pairwise(counts))
    assert counts[0] > 4 * counts[-1]


def test_the_result_does_not_depend_on_earlier_sparsities(three_view_reconstruction):
    three_view_reconstruction.decode(1, 0.1)
    expected = three_view_reconstruction.decode(2, 0.1)
    three_view_reconstruction.decode(2, 0.01)
    actual = three_view_reconstruction.decode(2, 0.1)
    np.testing.assert_array_equal(actual.levels, expected.levels)
    np.testing.assert_allclose(actual.means, expected.means, atol=1e-5)


def test_the_factor_4_adds_the_detail_that_the_factor_2_cannot_show(three_view_capture):
    reconstruction = Reconstruction(three_view_capture, Settings(resolution=64, device="cpu", weights="none"))
    direct = reconstruction.decode(4, 0.01)
    psnr_2x = compute_novel_view_psnr(reconstruction.decode(2, 0.01), NOVEL_CAMERA)
    assert compute_novel_view_psnr(direct, NOVEL_CAMERA) > psnr_2x
    np.testing.assert_array_equal(reconstruction.decode(4, 0.01).means, direct.means)


def test_max_splats_selects_the_lowest_sparsity_that_fits(three_view_reconstruction):
    reconstruction = three_view_reconstruction
    sparsity = reconstruction.sparsity_for(2, 9000)
    assert len(reconstruction.decode(2, sparsity)) <= 9000 < len(reconstruction.decode(2, sparsity - 1e-4))
    with pytest.raises(InputError, match=f"at least {len(reconstruction.decode(2, 1))}") as error:
        reconstruction.sparsity_for(2, 10)
    assert error.value.parameter == "max_splats"


def test_a_splat_count_above_the_limit_is_rejected(three_view_reconstruction, monkeypatch):
    three_view_reconstruction.decode(1, 0.5)
    monkeypatch.setattr(decoder, "MAX_SPLATS", 5000)
    with pytest.raises(InputError, match="raise the sparsity"):
        three_view_reconstruction.decode(2, 0)
