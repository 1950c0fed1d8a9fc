"""Reader for Record3D's exports: an unzipped .r3d file (metadata, rgbd/) or EXR + JPG (metadata.json, rgb/, depth/)."""

import json
from pathlib import Path

import numpy as np

from snapsplat.capture.measured_depth import find_depth_map
from snapsplat.capture.readers.common import Y_UP, CameraFile, compose_pose, create_camera, quaternion_to_matrix
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.views import View

IMAGE_DIRECTORY_BY_FILE_NAME = {"metadata": "rgbd", "metadata.json": "rgb"}
FILE_NAMES = tuple(IMAGE_DIRECTORY_BY_FILE_NAME)


def matches_file(path: Path, header: bytes) -> bool:
    directory_name = IMAGE_DIRECTORY_BY_FILE_NAME.get(path.name)
    # The keys are in no fixed order, and the per-frame arrays are longer than the header.
    return bool(directory_name) and path.with_name(str(directory_name)).is_dir() and b'"K"' in path.read_bytes()


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read one view per pose: qx qy qz qw tx ty tz, camera to world, with ARKit's (OpenGL's) axes, in meters."""
    document = json.loads(path.read_bytes())
    poses = np.array(document.get("poses") or (), dtype=float)
    if poses.ndim != 2 or poses.shape[1] != 7 or not np.ptp(poses, axis=0).any():
        raise ValueError("it has no camera motion; record with the LiDAR camera, or give the directory of the images")
    shared_intrinsics = np.array(document["K"], dtype=float)[[0, 4, 6, 7]]  # K is column-major
    frame_intrinsics = document.get("perFrameIntrinsicCoeffs") or [shared_intrinsics] * len(poses)
    if len(frame_intrinsics) != len(poses):
        raise ValueError(f"it has {len(poses)} poses, but {len(frame_intrinsics)} perFrameIntrinsicCoeffs")
    image_directory, views = path.with_name(IMAGE_DIRECTORY_BY_FILE_NAME.get(path.name, "rgbd")), []
    for index, (values, intrinsics) in enumerate(zip(poses, frame_intrinsics, strict=True)):
        image_path = image_directory / f"{index}.jpg"
        pose = compose_pose(quaternion_to_matrix(values[[3, 0, 1, 2]]), values[4:]) @ FLIP_YZ
        camera = create_camera(image_path.name, (document["w"], document["h"]), intrinsics, pose)
        views.append(View(image_path.name, camera, image_path, depth=find_depth_map(image_path, file_index)))
    return CameraFile(views, Y_UP)
