"""Reader for the cameras.json that the reference implementation of 3D Gaussian Splatting writes beside its models."""

import json
import re
from pathlib import Path

from snapsplat.capture.readers.common import CameraFile, compose_pose, create_camera, find_labeled_image
from snapsplat.core.system.file_index import FileIndex, get_natural_sort_key, parse_portable_path
from snapsplat.core.views import View


def matches_file(path: Path, header: bytes) -> bool:
    return b'"img_name"' in header


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read the views in natural name order, since training shuffles them. The principal point is the image center."""
    root, views = _find_project_directory(path.parent, file_index), []
    for entry in sorted(json.loads(path.read_bytes()), key=lambda entry: get_natural_sort_key(entry["img_name"])):
        name, size = entry["img_name"], (float(entry["width"]), float(entry["height"]))
        intrinsics = entry["fx"], entry["fy"], size[0] / 2, size[1] / 2
        camera = create_camera(name, size, intrinsics, compose_pose(entry["rotation"], entry["position"]))
        image_path = find_labeled_image(root, name, file_index) or root / "images" / parse_portable_path(name)
        views.append(View(name, camera, image_path))
    return CameraFile(views)


def _find_project_directory(directory: Path, file_index: FileIndex) -> Path:
    """Return `directory` if it has images, and otherwise the `source_path` in its cfg_args file, if that exists."""
    arguments_path = file_index.find_path(directory, "cfg_args")
    if arguments_path is None or file_index.list_images(directory):
        return directory
    match = re.search(r"source_path='([^']+)'", arguments_path.read_text(encoding="utf-8", errors="replace"))
    source_path = directory / parse_portable_path(match[1]) if match else directory
    return source_path if source_path.is_dir() else directory
