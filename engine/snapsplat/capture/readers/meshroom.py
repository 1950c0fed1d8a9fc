"""Reader for Meshroom's (AliceVision's) cameras.sfm."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.readers.common import CameraFile, compose_pose, create_camera, estimate_oriented_up_vector
from snapsplat.core.distortion import create_distortion
from snapsplat.core.system.file_index import FileIndex, get_natural_sort_key, parse_portable_path
from snapsplat.core.views import Distortion, View

# The coefficient names of each distortion model, under its name in older and in newer file versions.
MODEL_COEFFICIENTS = {
    **dict.fromkeys(("pinhole", "none"), ""),
    **dict.fromkeys(("radial1", "radialk1"), "k1"),
    **dict.fromkeys(("radial3", "radialk3"), "k1 k2 k3"),
    **dict.fromkeys(("fisheye4", "fisheye"), "k1 k2 k3 k4"),
    "brown": "k1 k2 k3 p1 p2",
}


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read the views that have a pose and intrinsics, in natural path order."""
    document = json.loads(path.read_bytes())
    version = tuple(map(int, document["version"]))
    poses = {entry["poseId"]: _parse_pose(entry["pose"]["transform"]) for entry in document.get("poses") or ()}
    calibrations = {entry["intrinsicId"]: entry for entry in document.get("intrinsics") or ()}
    rig_sub_poses = {rig["rigId"]: rig["subPoses"] for rig in document.get("rigs") or ()}
    views, orientations, unregistered_names = [], [], []
    for view in sorted(document["views"], key=lambda view: get_natural_sort_key(view["path"])):
        stored_path = parse_portable_path(view["path"])
        pose = poses.get(view.get("poseId"))
        if pose is None or view.get("intrinsicId") not in calibrations:
            unregistered_names.append(stored_path.name)
            continue
        if "rigId" in view and str(view.get("isPoseIndependant")).lower() in ("false", "0"):
            pose = pose @ _parse_pose(rig_sub_poses[view["rigId"]][int(view["subPoseId"])]["pose"])
        calibration = calibrations[view["intrinsicId"]]
        size = int(calibration["width"]), int(calibration["height"])
        camera = create_camera(stored_path.name, size, _parse_intrinsics(calibration, size, version), pose)
        image_path = file_index.find_image([path.parent], view["path"]) or path.parent / stored_path
        views.append(View(stored_path.name, camera, image_path, _parse_distortion(calibration)))
        orientations.append(int((view.get("metadata") or {}).get("Orientation", 1)))
    return CameraFile(views, estimate_oriented_up_vector(views, orientations), unregistered_names)


def _parse_pose(transform: dict[str, Any]) -> NDArray[np.float64]:
    # The world-to-camera rotation is stored column-major, which equals the camera-to-world rotation row-major.
    return compose_pose(transform["rotation"], transform["center"])


def _parse_intrinsics(
    calibration: dict[str, Any], size: tuple[int, int], version: tuple[int, ...]
) -> tuple[float, ...]:
    """Return fx, fy, cx and cy. The meanings of the sensor width, pixel ratio and principal point vary by `version`."""
    if "pxFocalLength" in calibration:
        fx, fy = np.broadcast_to(np.array(calibration["pxFocalLength"], dtype=float), 2)
    else:
        sensor_width_px = size[0] if version < (1, 2, 11) else max(size)
        focal = float(calibration["focalLength"]) / float(calibration["sensorWidth"]) * sensor_width_px
        pixel_ratio = float(calibration.get("pixelRatio", 1))
        if version < (1, 2, 5):
            fx, fy = focal, focal / pixel_ratio
        else:
            fx, fy = (focal, focal * pixel_ratio) if version < (1, 2, 11) else (focal / pixel_ratio, focal)
    principal_point = np.array(calibration["principalPoint"], dtype=float) + 0.5  # its pixel centers are integers
    if version >= (1, 2, 1):
        principal_point += np.divide(size, 2)
    return fx, fy, *principal_point


def _parse_distortion(calibration: dict[str, Any]) -> Distortion | None:
    model = calibration.get("distortionType", "pinhole") if calibration["type"] == "pinhole" else calibration["type"]
    if calibration.get("undistortionType", "none") != "none":
        model = calibration["undistortionType"]
    if model not in MODEL_COEFFICIENTS:
        raise ValueError(f"the distortion model {model} is not supported; use radial, Brown or four-term fisheye")
    values = map(float, calibration.get("distortionParams") or ())
    dist_coeffs = dict(zip(MODEL_COEFFICIENTS[model].split(), values, strict=False))
    return create_distortion("fisheye" if model.startswith("fisheye") else "opencv", **dist_coeffs)
