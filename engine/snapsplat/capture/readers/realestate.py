"""Reader for RealEstate10K: a video URL, then one line per frame. Images are named after their timestamps."""

import re
from pathlib import Path

from snapsplat.capture.readers.common import CameraFile, create_camera, invert_extrinsics, parse_floats, read_image_size
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.views import View

DEFAULT_WIDTH_PX = 1280  # for a missing image; the file's intrinsics are normalized by the image size


def matches_file(path: Path, header: bytes) -> bool:
    return any(re.fullmatch(rb"\d+(\s+[-+.\deE]+){18}", line.strip()) for line in header.splitlines())


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read one view per line: timestamp, fx, fy, cx, cy, two unused values and a 3 x 4 world-to-camera matrix."""
    all_lines = path.read_text(encoding="utf-8-sig").splitlines()
    lines = [(line_number, line) for line_number, line in enumerate(all_lines, 1) if line.strip()]
    if lines and not lines[0][1].split()[0].isdecimal():
        del lines[0]
    views = []
    for line_number, line in lines:
        if len(line.split()) != 19:
            raise ValueError(f"line {line_number} is not a timestamp and 18 numbers")
        timestamp, values = line.split()[0], parse_floats(line)
        fx, fy, cx, cy = values[1:5].tolist()
        image_path = file_index.find_image([path.with_suffix(""), path.parent], timestamp)
        if image_path:
            width, height = read_image_size(image_path)
        else:
            width, height = DEFAULT_WIDTH_PX, round(DEFAULT_WIDTH_PX * fx / fy)
        extrinsics = values[7:].reshape(3, 4)
        pose = invert_extrinsics(extrinsics[:, :3], extrinsics[:, 3])
        camera = create_camera(timestamp, (width, height), (fx * width, fy * height, cx * width, cy * height), pose)
        views.append(View(timestamp, camera, image_path or path.with_suffix("") / f"{timestamp}.png"))
    return CameraFile(views)
