"""RootSIFT detection and mutual nearest neighbor matching."""

import numpy as np
import pytest

import synthetic
from snapsplat.capture.features import detect_root_sift, match_mutual_nearest


def create_unit_vectors(*degrees):
    angles = np.radians(degrees)
    return np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def test_detection_respects_the_feature_count_the_contrast_threshold_and_the_mask():
    gray = synthetic.trace_scene(synthetic.create_camera(0, (320, 240)))[0][..., 1].copy()
    features = detect_root_sift(gray, None, max_features=0, contrast_threshold=0.01)
    assert len(features.keypoints) > 100
    np.testing.assert_allclose(np.linalg.norm(features.descriptors, axis=1), 1, atol=1e-5)
    # OpenCV also keeps the keypoints whose response ties with the last one.
    assert 50 <= len(detect_root_sift(gray, None, max_features=50, contrast_threshold=0.01).keypoints) < 55
    assert detect_root_sift(gray, None, max_features=0, contrast_threshold=10).descriptors.shape == (0, 128)
    left_half = np.indices(gray.shape)[1] < 160
    assert detect_root_sift(gray, left_half, max_features=0, contrast_threshold=0.01).keypoints[:, 0].max() < 160


@pytest.mark.parametrize(("ratio", "expected"), [(0.7, [[0], [1]]), (0.9, [[0, 2], [1, 0]])])
def test_matches_are_mutual_and_pass_the_ratio_test(ratio, expected):
    # 5 degrees is nearest to 1, which prefers 0. 60 degrees has its two nearest neighbors at 4 and 5: ratio 0.8.
    indices = match_mutual_nearest(create_unit_vectors(0, 5, 60), create_unit_vectors(56, 1, 65), ratio=ratio)
    assert np.array(indices).tolist() == expected
