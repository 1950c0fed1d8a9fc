"""Reader for LLFF's poses_bounds.npy, which has one row per image in file name order."""

from pathlib import Path

import numpy as np

from snapsplat.capture.readers.common import CameraFile, compose_pose, create_camera
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.views import View


def matches_file(path: Path, header: bytes) -> bool:
    return path.name.lower() == "poses_bounds.npy"


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read one view per row: a 3 x 5 matrix of axes, position and (height, width, focal), then two depth bounds."""
    rows = np.lib.format.open_memmap(path, mode="r")
    if rows.ndim != 2 or rows.shape[1] != 17:
        raise ValueError(f"the array has shape {rows.shape}, but must have shape (image count, 17)")
    # LLFF sorts lexicographically, not in natural order.
    image_sets = list(file_index.list_image_sets(path.parent).values())
    complete_sets = [paths for paths in image_sets if len(paths) == len(rows)]
    image_paths, views = sorted((complete_sets or image_sets or [[]])[0], key=str), []
    if image_paths and len(image_paths) != len(rows):
        raise ValueError(
            f"it has {len(rows)} cameras, but {image_paths[0].parent} has {len(image_paths)} images; "
            "the format pairs them by order, so restore the original set of images"
        )
    for index, row in enumerate(np.array(rows, dtype=float)):
        image_path = image_paths[index] if image_paths else path.parent / "images" / f"{index:03d}.png"
        down, right, backward, position, (height, width, focal) = row[:15].reshape(3, 5).T
        pose = compose_pose(np.column_stack([right, down, -backward]), position)
        camera = create_camera(image_path.name, (width, height), (focal, focal, width / 2, height / 2), pose)
        views.append(View(image_path.name, camera, image_path))
    return CameraFile(views)
