"""Mapping and bundle adjustment under the lens model that the matches support: pinhole, fisheye or zoom."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.sfm.bundle_adjustment import (
    Bundle,
    IntrinsicsPrior,
    adjust_bundle,
    compute_reprojection_errors,
    subsample_points,
)
from snapsplat.capture.sfm.extraction import ImageFeatures
from snapsplat.capture.sfm.mapper_process import run_mapper
from snapsplat.capture.sfm.matching import Matches
from snapsplat.core.progress import Progress

MIN_CALIBRATION_IMAGE_COUNT = 3  # two images determine neither a fisheye lens nor a zoom
MIN_BARREL_DISTORTION = 0.08  # relative shrinkage at the image corner, from which the fisheye model is tried
INITIAL_FISHEYE_DIAGONAL_RADIANS = math.radians(150)
MAX_INLIER_ERROR_PX = 1.0
MIN_FISHEYE_INLIER_GAIN = 1.03
MIN_ZOOM_LOG_RATIO = 0.02  # of an image's focal length to its focal length without zoom
MAX_ZOOM_ERROR_RATIO = 0.9  # of those images' median reprojection error, with zoom over without
MIN_ZOOM_GAIN_PX = 0.03  # of that error; correlated feature noise explains a smaller gain


class Solution(NamedTuple):
    registered_indices: list[int]  # of the images of `bundle`
    bundle: Bundle


class InitialCamera(NamedTuple):
    """The mapper's initial intrinsics of one image. Images with equal values share their intrinsics."""

    camera_id: str
    model: str  # COLMAP's name
    focal: float
    is_calibrated: bool
    k1: float = 0.0


def solve_bundle(images: Sequence[ImageFeatures], matches: Matches, progress: Progress) -> Solution | None:
    """Return the cameras and points of the largest set of `images` that register in one model, or None."""
    cameras = [
        InitialCamera(
            image.info.camera_id,
            "EQUIRECTANGULAR" if image.info.is_panorama else "SIMPLE_RADIAL",
            image.camera.fx,
            image.info.has_exif_focal or image.info.is_panorama,
        )
        for image in images
    ]
    solution = _map_images(images, matches, cameras, progress)
    if any(image.info.is_panorama for image in images):
        return solution  # COLMAP's adjustment is final: `adjust_bundle` has no spherical model
    if len(images) >= MIN_CALIBRATION_IMAGE_COUNT:
        solution = _compare_with_fisheye(images, matches, cameras, solution, progress)
    if solution is None:
        return None
    fixed = _refine_solution(images, solution, progress)
    registered = [images[index] for index in fixed.registered_indices]
    if len(registered) < MIN_CALIBRATION_IMAGE_COUNT or all(image.info.has_exif_focal for image in registered):
        return fixed
    zoom_prior = _build_prior(registered, fixed.bundle, may_zoom=True)
    zoomed = fixed._replace(bundle=adjust_bundle(fixed.bundle, zoom_prior, progress))
    if not _is_zoom_supported(fixed.bundle, zoomed.bundle):
        return fixed
    # The mapper has discarded the observations, and perhaps the images, that contradict one focal length.
    remapped = _map_images(images, matches, _create_zoom_cameras(images, cameras, zoomed), progress)
    if remapped is None or len(remapped.registered_indices) < len(registered):
        return zoomed
    return _refine_solution(images, remapped, progress, may_zoom=True)


def _map_images(
    images: Sequence[ImageFeatures], matches: Matches, cameras: Sequence[InitialCamera], progress: Progress
) -> Solution | None:
    """Run COLMAP's mapper with one of `cameras` per image."""
    sizes = {camera: (image.camera.width, image.camera.height) for camera, image in zip(cameras, images, strict=True)}
    camera_indices = {camera: index for index, camera in enumerate(sizes)}
    problem: dict[str, Any] = {
        "cameras": [(*size, camera.focal, camera.k1, camera.is_calibrated) for camera, size in sizes.items()],
        "camera_models": [camera.model for camera in sizes],
        "camera_indices": [camera_indices[camera] for camera in cameras],
        "pairs": list(matches),
    }
    # COLMAP's pixel centers are at +0.5, and OpenCV's are integers.
    problem |= {f"keypoints {i}": image.features.keypoints[:, :2] + 0.5 for i, image in enumerate(images)}
    problem |= {f"matches {i} {j}": pair_matches for (i, j), pair_matches in matches.items()}
    arrays = run_mapper(problem, progress)
    return None if arrays is None else Solution(arrays.pop("registered_indices").tolist(), Bundle(**arrays))


def _refine_solution(
    images: Sequence[ImageFeatures], solution: Solution, progress: Progress, *, may_zoom: bool = False
) -> Solution:
    prior = _build_prior([images[index] for index in solution.registered_indices], solution.bundle, may_zoom=may_zoom)
    return solution._replace(bundle=adjust_bundle(subsample_points(solution.bundle), prior, progress))


def _build_prior(images: Sequence[ImageFeatures], bundle: Bundle, *, may_zoom: bool) -> IntrinsicsPrior:
    mean = np.array([[np.log(image.camera.fx), image.camera.cx, image.camera.cy, 0, 0] for image in images])
    # Neither EXIF nor the default focal length describes a fisheye lens well.
    mean[bundle.is_fisheye, 0] = bundle.intrinsics[bundle.is_fisheye, 0]
    return IntrinsicsPrior.from_cameras(
        mean,
        [max(image.camera.width, image.camera.height) for image in images],
        [image.info.camera_id for image in images],
        [image.info.has_exif_focal for image in images],
        may_zoom=may_zoom,
    )


def _compare_with_fisheye(
    images: Sequence[ImageFeatures],
    matches: Matches,
    cameras: Sequence[InitialCamera],
    pinhole: Solution | None,
    progress: Progress,
) -> Solution | None:
    """Map again with the fisheye model if `pinhole` is None or has strong barrel distortion. Return the better one."""
    diagonals = np.array([math.hypot(image.camera.width, image.camera.height) for image in images])
    fisheye_ids = {camera.camera_id for camera in cameras}
    if pinhole is not None:
        log_focals, _, _, k1, _ = pinhole.bundle.intrinsics.T
        shrinkage = -k1 * (diagonals[pinhole.registered_indices] / 2 / np.exp(log_focals)) ** 2
        distorted_indices = np.compress(shrinkage > MIN_BARREL_DISTORTION, pinhole.registered_indices)
        fisheye_ids = {cameras[index].camera_id for index in distorted_indices}
    if not fisheye_ids:
        return pinhole
    cameras = [
        InitialCamera(camera.camera_id, "SIMPLE_RADIAL_FISHEYE", diagonal / INITIAL_FISHEYE_DIAGONAL_RADIANS, True)
        if camera.camera_id in fisheye_ids
        else camera
        for camera, diagonal in zip(cameras, diagonals, strict=True)
    ]
    fisheye = _map_images(images, matches, cameras, progress)
    if fisheye is None or len(fisheye.registered_indices) < MIN_CALIBRATION_IMAGE_COUNT:
        return pinhole
    # A second pass verifies the matches with the estimated intrinsics instead of the guess.
    estimates = {
        cameras[index]: cameras[index]._replace(focal=math.exp(log_focal), k1=k1)
        for index, (log_focal, _, _, k1, _) in zip(fisheye.registered_indices, fisheye.bundle.intrinsics, strict=True)
    }
    second_pass = _map_images(images, matches, [estimates.get(camera, camera) for camera in cameras], progress)
    fisheye = max(fisheye, second_pass, key=_count_inliers)
    return fisheye if _count_inliers(fisheye) > MIN_FISHEYE_INLIER_GAIN * _count_inliers(pinhole) else pinhole


def _count_inliers(solution: Solution | None) -> int:
    """Return the number of accurate observations, without the one per point that its position absorbs."""
    if solution is None:
        return 0
    return int((compute_reprojection_errors(solution.bundle) < MAX_INLIER_ERROR_PX).sum()) - len(solution.bundle.points)


def _is_zoom_supported(fixed: Bundle, zoomed: Bundle) -> bool:
    """Return whether the images whose focal lengths vary in `zoomed` fit clearly better there than in `fixed`."""
    log_ratios: NDArray[np.float64] = zoomed.intrinsics[:, 0] - fixed.intrinsics[:, 0]
    has_zoom = (abs(log_ratios - np.median(log_ratios)) > MIN_ZOOM_LOG_RATIO)[fixed.image_indices]
    if not has_zoom.any():
        return False
    fixed_error, zoomed_error = (np.median(compute_reprojection_errors(b)[has_zoom]) for b in (fixed, zoomed))
    return bool(zoomed_error < min(MAX_ZOOM_ERROR_RATIO * fixed_error, fixed_error - MIN_ZOOM_GAIN_PX))


def _create_zoom_cameras(
    images: Sequence[ImageFeatures], cameras: Sequence[InitialCamera], solution: Solution
) -> list[InitialCamera]:
    """Give each image without an EXIF focal length its own camera, from the nearest registered image of its camera."""
    zoom_cameras = []
    for index, (image, camera) in enumerate(zip(images, cameras, strict=True)):
        distances = {
            row: abs(other - index)
            for row, other in enumerate(solution.registered_indices)
            if cameras[other].camera_id == camera.camera_id
        }
        if image.info.has_exif_focal or not distances:
            zoom_cameras.append(camera)
            continue
        row = min(distances, key=distances.__getitem__)
        log_focal, _, _, k1, _ = solution.bundle.intrinsics[row]
        model = "SIMPLE_RADIAL_FISHEYE" if solution.bundle.is_fisheye[row] else camera.model
        zoom_cameras.append(InitialCamera(f"{camera.camera_id} {index}", model, math.exp(log_focal), True, k1))
    return zoom_cameras
