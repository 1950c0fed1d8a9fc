import torch

from snapsplat.ops.devices import CPU
from snapsplat.stereo.match_density import compute_frontier_weights, get_morton_order, remove_isolated_matches


def test_only_patches_among_unmatched_pixels_are_removed():
    surface = torch.zeros(128, 96, dtype=torch.bool)
    surface[:, 5:50], surface[40:70, 50:62] = True, True
    is_consistent = surface.clone()
    is_consistent[90:110, 92:], is_consistent[10:18, 72:80] = True, True  # at the border, and in the interior
    kept = remove_isolated_matches(is_consistent)
    assert not kept[~surface].any()
    assert (~kept[surface]).sum() == 6  # the tips of its six convex corners


def test_sampling_weights_rise_next_to_unmatched_pixels():
    is_consistent = torch.arange(128).expand(96, 128) < 64
    weights = compute_frontier_weights(is_consistent)
    assert torch.allclose(weights[:, :40], torch.tensor(1.0))
    assert (weights[:, 63] > 2).all()


def test_the_morton_order_visits_each_pixel_once_block_by_block():
    assert get_morton_order(3, 4, CPU).tolist() == [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 10, 11]
