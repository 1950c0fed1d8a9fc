"""Geometric verification and mapping with pycolmap. Import this only in the child of `mapper_process`."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

MAX_EPIPOLAR_ERROR_PX = 2.0
MAX_RANSAC_TRIALS = 2000  # sufficient for an inlier ratio of 1/3; pairs without overlap use all trials
MIN_POINTS_PER_IMAGE = 15  # an image with fewer triangulated points does not count as registered
MIN_REGISTERED_FRACTION = 0.75  # below it, mapping is repeated with the next INITIAL_PAIR_THRESHOLDS
# Minimum inlier count and triangulation angle (degrees) of the initial pair. COLMAP relaxes both further.
INITIAL_PAIR_THRESHOLDS = ((100, 8.0), (60, 2.0))
# The global mapper is faster with many images. The incremental one is more robust with few, and is the fallback.
MIN_GLOBAL_IMAGE_COUNT = 100
MIN_GLOBAL_REGISTERED_FRACTION = 0.9
GLOBAL_TRACKS_PER_IMAGE = 200


def map_images(
    problem: Mapping[str, Any], temp_directory: Path, on_image_registered: Callable[[], None]
) -> dict[str, Any] | None:
    """Return the model with the most registered images, or None if it has fewer than two.

    `problem` has these arrays: `cameras` (rows of width, height, focal length, k1, is calibrated), `camera_models`,
    `camera_indices` (per image), `pairs`, `keypoints {i}` and `matches {i} {j}`.
    The result has `registered_indices` and the fields of `bundle_adjustment.Bundle`.
    """
    image_count, database_path = len(problem["camera_indices"]), temp_directory / "database.db"
    _write_database(database_path, problem)
    models: list[pycolmap.Reconstruction] = []
    required_count = MIN_REGISTERED_FRACTION * image_count
    if image_count >= MIN_GLOBAL_IMAGE_COUNT:
        models += _map_globally(database_path, temp_directory)
        required_count = MIN_GLOBAL_REGISTERED_FRACTION * image_count
    for min_inliers, min_angle in INITIAL_PAIR_THRESHOLDS:
        if any(len(_get_registered_images(model)) >= required_count for model in models):
            break
        options = _create_options(image_count, min_inliers, min_angle)
        models += pycolmap.incremental_mapping(
            database_path, temp_directory, temp_directory, options, next_image_callback=on_image_registered
        ).values()
        required_count = MIN_REGISTERED_FRACTION * image_count
    best_model = max(models, key=lambda model: len(_get_registered_images(model)), default=None)
    if best_model is None or len(_get_registered_images(best_model)) < 2:
        return None
    return _extract_solution(best_model)


def _map_globally(database_path: Path, temp_directory: Path) -> list[pycolmap.Reconstruction]:
    """Run view graph calibration and the global mapper (GLOMAP) on a copy of the database, which they modify."""
    database_path = Path(shutil.copy(database_path, temp_directory / "global.db"))
    pycolmap.calibrate_view_graph(database_path, pycolmap.ViewGraphCalibrationOptions(random_seed=0))
    options = pycolmap.GlobalPipelineOptions(num_threads=1, random_seed=0)
    options.mapper.track_required_tracks_per_view = GLOBAL_TRACKS_PER_IMAGE
    options.mapper.skip_retriangulation = True
    options.mapper.bundle_adjustment.ceres.solver_options.function_tolerance = 1e-4
    options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 30
    return list(pycolmap.global_mapping(database_path, temp_directory, temp_directory, options).values())


def _get_registered_images(model: pycolmap.Reconstruction) -> list[pycolmap.Image]:
    images = (model.image(image_id) for image_id in sorted(model.reg_image_ids()))
    return [image for image in images if image.num_points3D >= MIN_POINTS_PER_IMAGE]


def _write_database(path: Path, problem: Mapping[str, Any]) -> None:
    """Write the cameras, keypoints and geometrically verified matches. COLMAP's ids are our indices plus 1."""
    cameras = []
    for index, (width, height, focal, k1, is_calibrated) in enumerate(problem["cameras"]):
        model = str(problem["camera_models"][index])
        camera = pycolmap.Camera(
            camera_id=index + 1,
            model=model,
            width=int(width),
            height=int(height),
            params=[width, height] if model == "EQUIRECTANGULAR" else [focal, width / 2, height / 2, k1],
        )
        camera.has_prior_focal_length = bool(is_calibrated)
        cameras.append(camera)
    options = pycolmap.TwoViewGeometryOptions()
    options.ransac.max_error = MAX_EPIPOLAR_ERROR_PX
    options.ransac.max_num_trials = MAX_RANSAC_TRIALS
    options.ransac.random_seed = 0

    def verify_pair(pair: tuple[int, int]) -> pycolmap.TwoViewGeometry:
        first, second = ((cameras[problem["camera_indices"][i]], problem[f"keypoints {i}"].astype(float)) for i in pair)
        return pycolmap.estimate_two_view_geometry(*first, *second, problem[f"matches {pair[0]} {pair[1]}"], options)

    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database), ThreadPoolExecutor() as pool:
        for camera in cameras:
            database.write_camera(camera, use_camera_id=True)
        for i, camera_index in enumerate(problem["camera_indices"]):
            image = pycolmap.Image(name=str(i), camera_id=camera_index + 1, image_id=i + 1)
            database.write_image(image, use_image_id=True)
            database.write_keypoints(i + 1, problem[f"keypoints {i}"])
        pairs = problem["pairs"].tolist()
        for (i, j), geometry in zip(pairs, pool.map(verify_pair, pairs), strict=True):
            database.write_matches(i + 1, j + 1, geometry.inlier_matches.reshape(-1, 2))
            database.write_two_view_geometry(i + 1, j + 1, geometry)


def _create_options(image_count: int, min_inliers: int, min_angle: float) -> pycolmap.IncrementalPipelineOptions:
    # One thread keeps the order of floating-point sums, and therefore the poses, deterministic.
    options = pycolmap.IncrementalPipelineOptions(min_model_size=2, extract_colors=False, num_threads=1, random_seed=0)
    options.mapper.init_min_num_inliers, options.mapper.init_min_tri_angle = min_inliers, min_angle
    options.structure_less_registration_fallback = False  # it registers images without 3D points, often wrongly
    options.mapper.abs_pose_min_num_inliers = MIN_POINTS_PER_IMAGE
    options.mapper.abs_pose_max_error = 3 * MAX_EPIPOLAR_ERROR_PX
    options.mapper.init_max_forward_motion = 1.0
    options.triangulation.ignore_two_view_tracks = False
    options.ba_refine_focal_length = options.ba_refine_extra_params = image_count > 2
    options.ba_local_function_tolerance = options.ba_global_function_tolerance = 1e-4
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.4
    options.ba_global_max_refinements, options.ba_local_max_refinements = 2, 1
    return options


def _extract_solution(model: pycolmap.Reconstruction) -> dict[str, Any]:
    """Convert the registered images of `model`, and the points that they observe, to the result of `map_images`."""
    images = _get_registered_images(model)
    cameras = [model.camera(image.camera_id) for image in images]
    camera_params = [(1, 0, 0, 0) if camera.model_name == "EQUIRECTANGULAR" else camera.params for camera in cameras]
    observations = [(i, point2d) for i, image in enumerate(images) for point2d in image.get_observation_points2D()]
    point_ids, point_indices = np.unique([point2d.point3D_id for _, point2d in observations], return_inverse=True)
    return {
        "registered_indices": [image.image_id - 1 for image in images],
        "rotations": [image.cam_from_world().rotation.matrix() for image in images],
        "positions": [image.projection_center() for image in images],
        "intrinsics": [[np.log(focal), cx, cy, k1, 0] for focal, cx, cy, k1 in camera_params],
        "is_fisheye": [camera.model_name == "SIMPLE_RADIAL_FISHEYE" for camera in cameras],
        "points": [model.point3D(point_id).xyz for point_id in point_ids],
        "image_indices": [i for i, _ in observations],
        "point_indices": point_indices,
        "observations": [point2d.xy for _, point2d in observations],
    }
