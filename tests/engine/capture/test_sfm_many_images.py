"""The parts of structure from motion that only large captures use, and its limits."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import room_scene
from snapsplat.capture.features import SiftFeatures
from snapsplat.capture.loader import read_capture
from snapsplat.capture.sfm import pair_selection, schur_solver
from snapsplat.capture.sfm.blur import find_blurred_images, measure_blur
from snapsplat.capture.sfm.bundle_adjustment import Bundle, IntrinsicsPrior, adjust_bundle, compute_reprojection_errors
from snapsplat.capture.sfm.mapper_process import run_mapper
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import MAX_VIEWS


def create_path_features(offsets):
    """Return the features of images that each see 60 consecutive landmarks, from `offsets` on."""
    rng = np.random.default_rng(0)
    landmarks = rng.exponential(25, (max(offsets) + 60, 128))
    histograms = (rng.normal(landmarks[offset : offset + 60], 3).clip(0, 255).astype(np.uint8) for offset in offsets)
    return [SiftFeatures(np.zeros((60, 5), np.float32), image_histograms) for image_histograms in histograms]


def create_orbit_bundle(image_count):
    """Return exact observations of random points, each by 6 consecutive cameras of an orbit."""
    cameras = [room_scene.create_orbit_camera(360 * index / image_count) for index in range(image_count)]
    points = np.random.default_rng(0).uniform(-1.2, 1.2, (8 * image_count, 3))
    image_indices = np.repeat(np.arange(image_count), 48)
    point_indices = (8 * image_indices + np.tile(np.arange(48), image_count)) % len(points)
    projections = np.array([camera.projection for camera in cameras])[image_indices]
    pixels = np.einsum("nij,nj->ni", projections, np.insert(points, 3, 1, axis=1)[point_indices])
    return Bundle(
        rotations=np.array([camera.pose[:3, :3].T for camera in cameras]),
        positions=np.array([camera.position for camera in cameras]),
        intrinsics=np.tile([np.log(room_scene.FOCAL_PX), 128, 96, 0, 0], (image_count, 1)),
        points=points,
        is_fisheye=np.zeros(image_count, bool),
        image_indices=image_indices,
        point_indices=point_indices,
        observations=pixels[:, :2] / pixels[:, 2:],
    )


def test_overlapping_images_are_paired_in_any_order():
    order = np.random.default_rng(0).permutation(80)
    pairs = pair_selection.select_image_pairs(create_path_features(15 * order), NULL_PROGRESS)
    assert {frozenset(order[list(pair)]) for pair in pairs} >= {frozenset((i, i + 1)) for i in range(79)}
    assert len(pairs) <= 80 * (pair_selection.MATCH_NEIGHBOR_COUNT + 2)


def test_loop_is_closed_between_densely_sampled_passes():
    offsets = [0] * 30 + list(range(100, 400, 30)) + [25] * 30
    pairs = pair_selection.select_image_pairs(create_path_features(offsets), NULL_PROGRESS)
    assert sum(offsets[i] == 0 and offsets[j] == 25 for i, j in pairs) >= 30


@pytest.mark.parametrize("max_direct_image_count", [0, 64])
def test_direct_and_iterative_solvers_recover_perturbed_cameras(monkeypatch, max_direct_image_count):
    monkeypatch.setattr(schur_solver, "MAX_DIRECT_IMAGE_COUNT", max_direct_image_count)
    bundle = create_orbit_bundle(20)
    prior = IntrinsicsPrior.from_cameras(bundle.intrinsics, [256] * 20, ["camera"] * 20, [False] * 20)
    positions = np.random.default_rng(0).normal(bundle.positions, 0.02)
    adjusted = adjust_bundle(
        replace(bundle, positions=positions, intrinsics=bundle.intrinsics + 0.01), prior, NULL_PROGRESS
    )
    assert compute_reprojection_errors(adjusted).max() < 0.01
    assert adjusted.intrinsics == pytest.approx(bundle.intrinsics, abs=0.002)


@pytest.mark.parametrize("model", ["SIMPLE_RADIAL", "EQUIRECTANGULAR"])
def test_global_mapper_registers_a_long_orbit(model):
    bundle, size = create_orbit_bundle(100), room_scene.IMAGE_SIZE
    if model == "EQUIRECTANGULAR":
        x, y = (bundle.observations - (128, 96)).T / room_scene.FOCAL_PX
        angles = np.column_stack([np.arctan(x), np.arctan2(y, np.hypot(x, 1))])
        bundle, size = replace(bundle, observations=angles * 1024 / np.pi + (1024, 512)), (2048, 1024)
    pairs = [(i, j) for j in range(100) for i in range(j) if min(j - i, 100 + i - j) <= 2]
    point_indices = bundle.point_indices.reshape(100, -1)
    problem = {
        "cameras": [(*size, room_scene.FOCAL_PX, 0, True)],
        "camera_models": [model],
        "camera_indices": [0] * 100,
        "pairs": pairs,
    }
    problem |= {
        f"keypoints {i}": pixels for i, pixels in enumerate(np.float32(bundle.observations).reshape(100, -1, 2))
    }
    for i, j in pairs:
        problem[f"matches {i} {j}"] = np.argwhere(point_indices[i, :, None] == point_indices[j]).astype(np.uint32)
    rotations = run_mapper(problem, NULL_PROGRESS)["rotations"]
    assert rotations @ rotations[0].T == pytest.approx(bundle.rotations @ bundle.rotations[0].T, abs=0.002)


def test_many_images_without_matches_give_no_solution():
    problem = {"cameras": [(256, 192, 200, 0, False)], "camera_models": ["SIMPLE_RADIAL"], "camera_indices": [0] * 100}
    problem |= {f"keypoints {i}": np.zeros((0, 2), np.float32) for i in range(100)}
    assert run_mapper(problem | {"pairs": [(0, 1)], "matches 0 1": np.zeros((0, 2), np.uint32)}, NULL_PROGRESS) is None


def test_only_blurred_images_with_sharp_neighbors_are_found():
    images = [room_scene.render_photo(room_scene.create_orbit_camera(8 * index))[..., 0] for index in range(8)]
    images[2] = cv2.blur(images[2], (15, 1))  # motion blur
    images[4] = cv2.GaussianBlur(images[4], (0, 0), 3.5)
    images[5] = images[5] // 4  # low contrast
    blur_px = [measure_blur(image, None) for image in images]
    assert find_blurred_images(blur_px, [(i, j) for j in range(8) for i in range(j)]) == {2, 4}
    assert find_blurred_images(blur_px, [(i, i + 1) for i in range(7)]) == set()


def test_too_many_images_are_rejected_before_any_is_decoded(tmp_path):
    for index in range(MAX_VIEWS + 1):
        (tmp_path / f"{index}.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match="3001 images exceed the limit of 3000"):
        read_capture(tmp_path)
