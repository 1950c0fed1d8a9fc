import numpy as np
import torch

from snapsplat.ops.planes import apply_median_filter


def test_the_median_filter_matches_numpy():
    values = np.random.default_rng(0).random((7, 9), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, 1, "edge"), (3, 3))
    np.testing.assert_array_equal(apply_median_filter(torch.tensor(values)), np.median(windows, (2, 3)))
