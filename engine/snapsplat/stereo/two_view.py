"""Geometric verification of feature matches against the known cameras of two views."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.features import detect_root_sift, match_mutual_nearest
from snapsplat.core.cameras import Camera
from snapsplat.ops.posed_image import PosedImage

MAX_FEATURE_COUNT = 2000
SIFT_CONTRAST_THRESHOLD = 0.015
DETECTION_LONG_SIDE_PX = 512  # the upper limit, at any working resolution
LOWE_RATIO = 0.8  # the maximum ratio of the best to the second best descriptor distance
MAX_REPROJECTION_ERROR_PX = 2.0
MIN_INLIER_COUNT = 8  # of matches that fit the cameras, to verify a pair
MIN_CONTRADICTING_COUNT = 30  # of matches that fit a different fundamental matrix, to reject the cameras


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    camera: Camera  # at the detection size
    coords: NDArray[np.float64]  # n x 3, homogeneous pixel coordinates
    descriptors: NDArray[np.float32]  # n x 128, RootSIFT
    colors: NDArray[np.float32]  # n x 3
    gray: NDArray[np.uint8]  # the image in which the features were detected


@dataclass(frozen=True, eq=False)
class TwoViewGeometry:
    """The triangulated inlier matches of two views."""

    points: NDArray[np.float64]  # n x 3; empty unless the matches verify the cameras
    colors: NDArray[np.float32]  # 2 x n x 3, the color of each point in each image
    contradicts_cameras: bool  # the matches fit a fundamental matrix, but not that of the cameras


def detect_view_features(posed_image: PosedImage) -> ViewFeatures:
    """Detect RootSIFT features in the unmasked pixels, and sample their mean colors over 5 x 5 pixels."""
    camera = posed_image.camera.limit_size(DETECTION_LONG_SIDE_PX)
    size = camera.width, camera.height
    image = cv2.resize(
        posed_image.image.permute(1, 2, 0).contiguous().cpu().numpy(), size, interpolation=cv2.INTER_AREA
    )
    mask = cv2.resize(posed_image.mask.byte().cpu().numpy(), size, interpolation=cv2.INTER_NEAREST)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    gray = cv2.convertScaleAbs(gray, alpha=255 / max(float(gray.max()), 0.1))
    keypoints, descriptors = detect_root_sift(
        gray, mask, max_features=MAX_FEATURE_COUNT, contrast_threshold=SIFT_CONTRAST_THRESHOLD
    )
    coords = np.column_stack([keypoints[:, :2].astype(np.float64) + 0.5, np.ones(len(keypoints))])
    colors = cv2.blur(image, (5, 5))[coords[:, 1].astype(int), coords[:, 0].astype(int)]
    return ViewFeatures(camera, coords, descriptors, colors, np.asarray(gray, np.uint8))


def estimate_two_view_geometry(a: ViewFeatures, b: ViewFeatures) -> TwoViewGeometry:
    """Match the features of two views, and triangulate the matches that fit their cameras."""
    indices_a, indices_b = match_mutual_nearest(a.descriptors, b.descriptors, ratio=LOWE_RATIO)
    points, is_inlier = _triangulate_matches(a.camera, b.camera, a.coords[indices_a], b.coords[indices_b])
    ransac_inlier_count = 0
    if len(indices_a) >= MIN_CONTRADICTING_COUNT and is_inlier.mean() < 0.5:
        coords = a.coords[indices_a, :2], b.coords[indices_b, :2]
        ransac_mask = cv2.findFundamentalMat(*coords, cv2.USAC_DEFAULT, MAX_REPROJECTION_ERROR_PX / 2, 0.99, 500)[1]
        ransac_inlier_count = 0 if ransac_mask is None else int(ransac_mask.sum())
    inlier_count = int(is_inlier.sum())
    contradicts_cameras = ransac_inlier_count >= MIN_CONTRADICTING_COUNT and inlier_count < 0.35 * ransac_inlier_count
    if contradicts_cameras or inlier_count < max(MIN_INLIER_COUNT, 0.1 * len(is_inlier)):
        is_inlier[:] = False
    colors = np.stack([a.colors[indices_a[is_inlier]], b.colors[indices_b[is_inlier]]])
    return TwoViewGeometry(points[is_inlier], colors, contradicts_cameras)


def _triangulate_matches(
    camera_a: Camera, camera_b: Camera, coords_a: NDArray[np.float64], coords_b: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the point on each ray of `camera_a` that projects closest to `coords_b`, and an inlier mask.

    An inlier lies in front of both cameras and reprojects within MAX_REPROJECTION_ERROR_PX.
    """
    transfer = camera_a.compute_transfer_matrix(camera_b)
    at_infinity, epipole = coords_a @ transfer[:, :3].T, transfer[:, 3]
    offset = at_infinity[:, :2] - coords_b[:, :2] * at_infinity[:, 2:]
    direction = epipole[:2] - coords_b[:, :2] * epipole[2]
    inverse_depth = -(offset * direction).sum(1) / np.maximum((direction**2).sum(1), 1e-30)
    # Noise gives half of the very distant points a negative inverse depth.
    baseline = float(np.linalg.norm(camera_a.position - camera_b.position))
    inverse_depth = np.maximum(inverse_depth, 1e-4 / max(baseline, 1e-30))
    projected = at_infinity + inverse_depth[:, None] * epipole
    scaled_error = np.linalg.norm(projected[:, :2] - coords_b[:, :2] * projected[:, 2:], axis=1)
    rays = coords_a @ (camera_a.pose[:3, :3] @ np.linalg.inv(camera_a.intrinsics)).T
    return camera_a.position + rays / inverse_depth[:, None], scaled_error < MAX_REPROJECTION_ERROR_PX * projected[:, 2]
