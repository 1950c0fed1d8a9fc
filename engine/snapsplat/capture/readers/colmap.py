"""Reader for COLMAP's binary and text sparse models.

A model with rigs also stores the pose of each image, so the `rigs` and `frames` files are not read.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from snapsplat.capture.readers.common import CameraFile, create_camera, invert_extrinsics, quaternion_to_matrix
from snapsplat.core.cameras import Camera
from snapsplat.core.distortion import create_distortion, fit_distortion
from snapsplat.core.system.file_index import FileIndex, get_natural_sort_key, parse_portable_path
from snapsplat.core.views import Distortion, View

MODEL_FILE_NAMES = {
    f"{stem}.{extension}"
    for stem in ("cameras", "images", "points3d", "rigs", "frames")
    for extension in ("bin", "txt")
}
# The files that identify a binary and a text model. images.txt alone may be any list of images.
IDENTIFYING_FILE_NAMES = (("images.bin", "cameras.bin"), ("cameras.txt",))
SPARSE_DIRECTORY_NAMES = ("sparse", "colmap/sparse")
# The parameter names of each camera model, in the order of COLMAP's model ids. None marks an unsupported model.
MODEL_PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": None,
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": None,
    "RAD_TAN_THIN_PRISM_FISHEYE": None,
    "SIMPLE_DIVISION": "f cx cy division",
    "DIVISION": "fx fy cx cy division",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": None,
    "EQUIRECTANGULAR": None,
}
OBSERVATION_BYTES = 24  # x, y and the point id in images.bin


class ColmapCamera(NamedTuple):
    model: str
    size: tuple[int, int]
    params: dict[str, float]


class ColmapImage(NamedTuple):
    name: str
    camera_id: int
    extrinsics: Sequence[float]  # world to camera: qw qx qy qz tx ty tz


def list_models(directory: Path, file_index: FileIndex) -> list[Path]:
    """Return the directory of each sparse model in the project `directory`.

    A directory with both a binary and a text model is represented by one file of each.
    """

    def list_numbered_directories(parent: Path) -> list[Path]:
        return [path for path in file_index.list_subdirectories(parent) if path.name.isdecimal()]

    directories = [directory]
    for sparse_directory in filter(None, (file_index.find_path(directory, name) for name in SPARSE_DIRECTORY_NAMES)):
        directories += [*list_numbered_directories(sparse_directory), sparse_directory]
    # Elsewhere, further numbered directories may be the frames of a sequence.
    is_sparse = directory.name.lower() == "sparse"
    directories += [path for path in list_numbered_directories(directory) if is_sparse or path.name == "0"]
    models = []
    for member in directories:
        matches = ([file_index.find_path(member, name) for name in names] for names in IDENTIFYING_FILE_NAMES)
        files = [next(filter(None, paths)) for paths in matches if any(paths)]
        models += [member] if len(files) == 1 else files
    return models


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read the registered images in natural name order. `path` is a model's directory, or one of its files."""
    model_directory = path if path.is_dir() else path.parent

    def get_path(name: str) -> Path:
        return file_index.find_path(model_directory, name) or model_directory / name

    binary_paths = map(get_path, IDENTIFYING_FILE_NAMES[0])
    if any(map(Path.exists, binary_paths)) if path.is_dir() else path.suffix.lower() == ".bin":
        colmap_cameras = dict(_read_binary_cameras(get_path("cameras.bin")))
        images = list(_read_binary_images(get_path("images.bin")))
    else:
        colmap_cameras = dict(_read_text_cameras(get_path("cameras.txt")))
        images = list(_read_text_images(get_path("images.txt")))
    roots = _list_project_roots(model_directory)
    image_directory = next(filter(None, (file_index.find_path(root, "images") for root in roots)), roots[-1] / "images")
    distortions: dict[int, Distortion | None] = {}
    views = []
    for image in sorted(images, key=lambda image: get_natural_sort_key(image.name)):
        if image.camera_id not in colmap_cameras:
            raise ValueError(f"{image.name} uses camera {image.camera_id}, which is not in the cameras file")
        colmap_camera = colmap_cameras[image.camera_id]
        params = colmap_camera.params
        intrinsics = [params.get(key, params.get("f", 0.0)) for key in ("fx", "fy", "cx", "cy")]
        pose = invert_extrinsics(quaternion_to_matrix(image.extrinsics[:4]), image.extrinsics[4:])
        camera = create_camera(image.name, colmap_camera.size, intrinsics, pose)
        if image.camera_id not in distortions:
            distortions[image.camera_id] = _convert_distortion(colmap_camera, camera)
        image_path = file_index.find_image(roots, image.name) or image_directory / parse_portable_path(image.name)
        views.append(View(image.name, camera, image_path, distortions[image.camera_id]))
    return CameraFile(views)


def _list_project_roots(model_directory: Path) -> list[Path]:
    """Return the directories in which to search for the images, nearest first."""
    roots = [model_directory, model_directory.parent]
    while roots[-1].name.lower() in ("sparse", "colmap"):
        roots.append(roots[-1].parent)
    return roots


def _convert_distortion(colmap_camera: ColmapCamera, camera: Camera) -> Distortion | None:
    """Return the distortion of `colmap_camera`. A division model is approximated by OpenCV's rational model."""
    if k := colmap_camera.params.get("division"):
        return fit_distortion(camera, lambda radius: 2 * radius / (1 + np.sqrt(1 - 4 * k * radius**2)))
    return create_distortion("fisheye" if "FISHEYE" in colmap_camera.model else "opencv", **colmap_camera.params)


def _get_parameter_names(model: str) -> list[str]:
    names = MODEL_PARAMETERS.get(model)
    if names is None:
        raise ValueError(f"the camera model {model} is not supported; run COLMAP's image_undistorter first")
    return names.split()


def _read_struct(file: BinaryIO, struct_format: str) -> tuple[Any, ...]:
    """Read little-endian values without padding."""
    return struct.unpack(f"<{struct_format}", file.read(struct.calcsize(f"<{struct_format}")))


def _read_binary_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    with path.open("rb") as file:
        for _ in range(*_read_struct(file, "Q")):
            camera_id, model_id, width, height = _read_struct(file, "IiQQ")
            model = dict(enumerate(MODEL_PARAMETERS)).get(model_id, str(model_id))
            names = _get_parameter_names(model)
            params = dict(zip(names, _read_struct(file, f"{len(names)}d"), strict=True))
            yield camera_id, ColmapCamera(model, (width, height), params)


def _read_binary_images(path: Path) -> Iterator[ColmapImage]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        for _ in range(*_read_struct(file, "Q")):
            _, *extrinsics, camera_id = _read_struct(file, "I7dI")
            name = b"".join(iter(lambda: _read_struct(file, "c")[0], b"\0"))
            observations_size = _read_struct(file, "Q")[0] * OBSERVATION_BYTES
            if file.tell() + observations_size > file_size:
                raise ValueError(f"{path.name} is truncated")
            file.seek(observations_size, os.SEEK_CUR)
            yield ColmapImage(name.decode(), camera_id, extrinsics)


def _read_data_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each line that is neither blank nor a comment."""
    with path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            if (line := line.strip()) and not line.startswith("#"):
                yield line_number, line


def _read_text_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    for line_number, line in _read_data_lines(path):
        fields = line.split()
        names = _get_parameter_names(fields[1]) if fields[0].isdecimal() and len(fields) > 1 else []
        if not names or len(fields) != 4 + len(names):
            raise ValueError(f"line {line_number} of {path.name} is not CAMERA_ID MODEL WIDTH HEIGHT PARAMS[]")
        params = dict(zip(names, map(float, fields[4:]), strict=True))
        yield int(fields[0]), ColmapCamera(fields[1], (int(fields[2]), int(fields[3])), params)


def _read_text_images(path: Path) -> Iterator[ColmapImage]:
    """Yield the image lines of images.txt.

    Observation lines are recognized by their integer last field, not by alternation, because editors and scripts
    remove or duplicate the empty ones.
    """
    for line_number, line in _read_data_lines(path):
        fields = line.split(maxsplit=9)
        if line[-32:].split()[-1].removeprefix("-").isdecimal() and not _has_ten_fields(fields):
            continue
        if len(fields) < 10:
            raise ValueError(f"line {line_number} of {path.name} is not IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
        yield ColmapImage(fields[9], int(fields[8]), [float(field) for field in fields[1:8]])


def _has_ten_fields(fields: Sequence[str]) -> bool:
    """Observations are triples, so a line of exactly ten fields is an image, even if its name is an integer."""
    return len(fields) == 10 and len(fields[9].split(maxsplit=1)) == 1
