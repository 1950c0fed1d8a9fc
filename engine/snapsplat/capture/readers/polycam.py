"""Reader for Polycam's raw data export, whose `keyframes` directory has one JSON camera file per image."""

import json
from pathlib import Path

import numpy as np

from snapsplat.capture.measured_depth import find_depth_map
from snapsplat.capture.readers.common import Y_UP, CameraFile, create_camera
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.views import View

# In order of preference: optimized poses with undistorted images, then ARKit's poses with the original images.
IMAGE_DIRECTORY_BY_CAMERA_DIRECTORY = {"corrected_cameras": "corrected_images", "cameras": "images"}


def matches_file(path: Path, header: bytes) -> bool:
    return path.parent.name in IMAGE_DIRECTORY_BY_CAMERA_DIRECTORY and b'"t_00"' in header


def find_camera_directory(directory: Path, file_index: FileIndex) -> Path | None:
    """Return the preferred camera directory, if `directory` is an export, its `keyframes` or a camera directory."""
    if directory.name in IMAGE_DIRECTORY_BY_CAMERA_DIRECTORY:
        candidates = [directory]
    else:
        keyframes = file_index.find_path(directory, "keyframes") or directory
        candidates = [keyframes / name for name in IMAGE_DIRECTORY_BY_CAMERA_DIRECTORY]
    for candidate in candidates:
        paths = file_index.list_files(candidate, (".json",))
        if paths and matches_file(paths[0], paths[0].read_bytes()):
            return candidate
    return None


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read the camera directory `path`, or that of the file `path`. Poses have ARKit's (OpenGL's) axes, in meters."""
    directory, views = path if path.is_dir() else path.parent, []
    image_directory = directory.with_name(IMAGE_DIRECTORY_BY_CAMERA_DIRECTORY[directory.name])
    for camera_path in file_index.list_files(directory, (".json",)):
        try:
            fields = json.loads(camera_path.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"{camera_path.name}: {error}") from error
        matrix = np.array([[fields[f"t_{row}{column}"] for column in range(4)] for row in range(3)], dtype=float)
        intrinsics = [fields[key] for key in ("fx", "fy", "cx", "cy")]
        camera = create_camera(camera_path.name, (fields["width"], fields["height"]), intrinsics, matrix @ FLIP_YZ)
        image_path = file_index.resolve_image_path(image_directory, camera_path.stem)
        image_path = image_path or image_directory / f"{camera_path.stem}.jpg"
        views.append(View(image_path.name, camera, image_path, depth=find_depth_map(image_path, file_index)))
    return CameraFile(views, Y_UP)
