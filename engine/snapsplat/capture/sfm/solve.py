"""The structure-from-motion pipeline, from unposed images to a capture."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from snapsplat.capture.readers.common import compose_pose
from snapsplat.capture.sfm.blur import find_blurred_images
from snapsplat.capture.sfm.bundle_adjustment import Bundle
from snapsplat.capture.sfm.calibration import solve_bundle
from snapsplat.capture.sfm.extraction import ImageFeatures, UnposedImage, extract_features, read_image_info
from snapsplat.capture.sfm.georeference import estimate_gimbal_up, fit_gps_positions
from snapsplat.capture.sfm.gravity_alignment import align_to_gravity, estimate_up_vector, snap_to_rotation_axis
from snapsplat.capture.sfm.matching import Matches, match_image_pairs
from snapsplat.capture.sfm.pair_selection import select_image_pairs
from snapsplat.capture.sfm.panorama import create_crop_views, detect_panoramas
from snapsplat.capture.sfm.parallel import map_in_threads
from snapsplat.capture.sfm.static_background import find_moving_matches, has_static_background, mask_static_background
from snapsplat.core.distortion import create_distortion
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_VIEWS
from snapsplat.core.views import Capture, View

MIN_OVERLAP_MATCH_COUNT = 50
MIN_REDUNDANT_IMAGE_COUNT = 12  # with fewer images, every one is kept


def solve_poses(source: Path, images: Sequence[UnposedImage], progress: Progress) -> Capture:
    """Estimate the cameras of the largest set of `images` that register in one model. Name the other images in notes.

    `source` becomes `Capture.source`, the path that error messages name.
    """
    if len(images) < 2:
        raise InputError(f"{source}: one image is not enough; at least two are needed, from different positions")
    if len(images) > MAX_VIEWS:
        raise InputError(f"{source}: {len(images)} images exceed the limit of {MAX_VIEWS}; select fewer views")
    infos = map_in_threads(read_image_info, images, len(images), "Reading images", progress)
    image_features = extract_features(detect_panoramas(source, infos), progress)
    is_turntable = has_static_background(image_features)
    if is_turntable:
        image_features = mask_static_background(image_features, progress)
    matches = _match_images(image_features, is_turntable, progress)
    solution = solve_bundle(image_features, matches, progress)
    if solution is None:
        raise InputError(
            f"{source}: no two images could be registered; they must overlap, have texture, "
            "and be taken from different positions, not by rotating the camera in place"
        )
    registered = [image_features[index] for index in solution.registered_indices]
    if len(registered) == 2 and not all(image.info.has_exif_focal or image.info.is_panorama for image in registered):
        progress.note("Two images without an EXIF focal length may give stretched depth; add a third image.")
    registered_views = _create_views(registered, solution.bundle, is_turntable, progress)
    views = dict(zip(solution.registered_indices, registered_views, strict=True))
    if names := [image.info.view.name for index, image in enumerate(image_features) if index not in views]:
        progress.note(f"Skipped images that could not be registered with the others: {', '.join(names)}.")
    if len(views) >= MIN_REDUNDANT_IMAGE_COUNT:
        pairs = [
            (i, j) for i, j in matches if i in views and j in views and len(matches[i, j]) >= MIN_OVERLAP_MATCH_COUNT
        ]
        blurred_indices = find_blurred_images([image.blur_px for image in image_features], pairs)
        if names := [views.pop(index).name for index in sorted(blurred_indices)]:
            progress.note(f"Skipped blurred images: {', '.join(names)}.")
    panoramas = {index: view for index, view in views.items() if image_features[index].info.is_panorama}
    crops = dict(zip(panoramas, create_crop_views([*panoramas.values()], progress), strict=True)) if panoramas else {}
    all_views = tuple(view for index in views for view in crops.get(index, [views[index]]))
    return Capture(source, all_views, up=np.array([0.0, 0.0, 1.0]))


def _match_images(images: Sequence[ImageFeatures], is_turntable: bool, progress: Progress) -> Matches:
    """Return the matches of the selected pairs. On a turntable, stationary matches are background and are removed."""
    features = [image.features for image in images]
    matches = match_image_pairs(features, select_image_pairs(features, progress), progress)
    if is_turntable:
        matches = {(i, j): rows[find_moving_matches(images[i], images[j], rows)] for (i, j), rows in matches.items()}
    return matches


def _create_views(
    images: Sequence[ImageFeatures], bundle: Bundle, is_turntable: bool, progress: Progress
) -> list[View]:
    """Convert the cameras of `bundle` to full-size views in a gravity-aligned world, in meters if GPS gives a scale."""
    cameras, distortions = [], []
    for index, image in enumerate(images):
        log_focal, cx, cy, k1, k2 = bundle.intrinsics[index].tolist()
        focal, pose = math.exp(log_focal), compose_pose(bundle.rotations[index].T, bundle.positions[index])
        cameras.append(replace(image.camera, fx=focal, fy=focal, cx=cx, cy=cy, pose=pose))
        distortions.append(create_distortion("fisheye" if bundle.is_fisheye[index] else "opencv", k1=k1, k2=k2))
    metadata = [image.info.metadata for image in images]
    gps_fit, up_vector = fit_gps_positions(cameras, metadata), estimate_gimbal_up(cameras, metadata)
    if up_vector is None:
        up_vector = gps_fit.up_vector
    if up_vector is None and all(image.info.is_panorama for image in images):
        up_vector = estimate_up_vector(cameras)  # 360-degree cameras level their images
    if up_vector is None:
        # A fisheye lens bends lines.
        line_segments = [image.line_segments[: 0 if bundle.is_fisheye[i] else None] for i, image in enumerate(images)]
        up_vector = estimate_up_vector(cameras, line_segments, bundle.points)
    if is_turntable:
        up_vector = snap_to_rotation_axis(cameras, up_vector)
    if gps_fit.meters_per_unit:
        progress.note("The scale is in meters, from the images' GPS positions.")
    poses = align_to_gravity(cameras, bundle.points, up_vector, gps_fit.meters_per_unit)
    views = []
    for image, camera, pose, distortion in zip(images, cameras, poses, distortions, strict=True):
        view = image.info.view
        full_size_camera = replace(camera, pose=pose).with_size(view.camera.width, view.camera.height)
        views.append(replace(view, camera=full_size_camera, lens=distortion))
    return views
