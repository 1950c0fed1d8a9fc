"""Reader for transforms.json in the variants of nerfstudio, instant-ngp and NeRF-synthetic."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.readers.common import Z_UP, CameraFile, create_camera
from snapsplat.core.cameras import FLIP_YZ, Camera
from snapsplat.core.distortion import COEFFICIENT_NAMES, create_brown_distortion, create_distortion
from snapsplat.core.system.file_index import FileIndex, parse_portable_path
from snapsplat.core.views import Distortion, View

NERF_SYNTHETIC_IMAGE_SIZE = (800, 800)  # its camera files do not store the size
PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE")
FISHEYE_MODELS = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "FISHEYE")


def matches_file(path: Path, header: bytes) -> bool:
    return path.name.lower().startswith("transforms") or b'"transform_matrix"' in header


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read one view per element of `frames`. Its fields override those at the top level."""
    document = json.loads(path.read_bytes())
    frames = [
        {key: value for level in (document, frame) for key, value in level.items() if value is not None}
        for frame in document["frames"]
    ]
    # A camera path for rendering has no `file_path`.
    stored_paths = [fields.get("file_path", f"{index:04d}") for index, fields in enumerate(frames)]
    image_paths = [_resolve_path(path.parent, stored_path, file_index) for stored_path in stored_paths]
    first_existing_path, views = next(filter(Path.exists, image_paths), None), []
    for fields, image_path in zip(frames, image_paths, strict=True):
        mask_path, depth_path = (
            _resolve_path(path.parent, fields[key], file_index) if fields.get(key) else None
            for key in ("mask_path", "depth_file_path")
        )
        camera = _parse_camera(fields, image_path.name, _parse_size(fields, image_path, first_existing_path))
        distortion, upright = _parse_distortion(fields, camera), fields.get("upright") is True
        depth_path = depth_path if depth_path and depth_path.is_file() else None
        views.append(
            View(image_path.name, camera, image_path, distortion, mask_path, upright=upright, depth=depth_path)
        )
    return CameraFile(views, _parse_up_vector(document))


def _parse_up_vector(document: dict[str, Any]) -> NDArray[np.float64] | None:
    """Return instant-ngp's `up`, or +z if nerfstudio's `orientation_override` marks the poses as already level."""
    if document.get("up") is None:
        return Z_UP if document.get("orientation_override") == "none" else None
    up = np.array(document["up"], dtype=float)
    if up.shape != (3,) or not 0 < np.linalg.norm(up) < np.inf:
        raise ValueError(f"up is {document['up']}, but must be a nonzero vector of three numbers")
    return up / np.linalg.norm(up)


def _resolve_path(root: Path, stored_path: str, file_index: FileIndex) -> Path:
    """Return the image at `stored_path`, or else a downscaled copy in nerfstudio's `images_N`. It may not exist."""
    path = parse_portable_path(stored_path)
    return (
        file_index.resolve_image_path(root, stored_path)
        or file_index.find_image([root], str(path).removeprefix("images/"))
        or root / path
    )


def _parse_size(fields: dict[str, Any], image_path: Path, fallback_path: Path | None) -> tuple[float, float]:
    """Return `w` and `h`, or else the size of `image_path`, or of `fallback_path` if that image is missing."""
    if "w" in fields and "h" in fields:
        return float(fields["w"]), float(fields["h"])
    if fallback_path is None and fields.keys().isdisjoint({"fl_x", "fl_y", "cx", "camera_angle_y"}):
        return NERF_SYNTHETIC_IMAGE_SIZE
    from snapsplat.capture.image_io import read_image_header

    header = read_image_header(fallback_path if fallback_path and not image_path.exists() else image_path)
    if not fields.keys() >= {"cx", "cy"}:
        return header.get_size(fields.get("upright") is True)
    # The principal point is near the center, which tells the stored image from the EXIF-rotated one.
    expected_size = 2 * float(fields["cx"]), 2 * float(fields["cy"])
    return min(header.size, header.get_size(upright=True), key=lambda size: math.dist(size, expected_size))


def _parse_camera(fields: dict[str, Any], name: str, size: tuple[float, float]) -> Camera:
    width, height = size
    if not fields.keys() & {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y"}:
        raise ValueError(f"{name} has no intrinsics: neither fl_x nor camera_angle_x is given")
    fx, fy = _parse_focal_length(fields, "x", width), _parse_focal_length(fields, "y", height)
    focal_lengths = [focal for focal in (fx, fy) if focal is not None]
    intrinsics = (focal_lengths[0], focal_lengths[-1], fields.get("cx", width / 2), fields.get("cy", height / 2))
    matrix = np.array(fields["transform_matrix"], dtype=float)
    if matrix.shape not in ((4, 4), (3, 4)):
        raise ValueError(f"the transform_matrix of {name} has shape {matrix.shape}, but must be 4 x 4 or 3 x 4")
    if len(matrix) == 4 and np.abs(matrix[3, :3]).max() > 1e-6:
        raise ValueError(f"the last row of the transform_matrix of {name} is not 0 0 0 1; it may be transposed")
    return create_camera(name, (width, height), intrinsics, matrix * FLIP_YZ.diagonal())


def _parse_focal_length(fields: dict[str, Any], axis: str, size_px: float) -> float | None:
    """Return the focal length in pixels along `axis` ("x" or "y"), from `fl_*` or `camera_angle_*`, or None."""
    if f"fl_{axis}" in fields:
        return float(fields[f"fl_{axis}"])
    if f"camera_angle_{axis}" not in fields:
        return None
    field_of_view = float(fields[f"camera_angle_{axis}"])
    if not 0 < field_of_view < math.pi:
        raise ValueError(f"camera_angle_{axis} is {field_of_view:g}, but must be in radians, between 0 and pi")
    return size_px / 2 / math.tan(field_of_view / 2)


def _parse_distortion(fields: dict[str, Any], camera: Camera) -> Distortion | None:
    dist_coeffs = {name: float(fields[name]) for name in COEFFICIENT_NAMES["opencv"] if name in fields}
    values = map(float, fields.get("distortion_params", ()))
    dist_coeffs |= zip(("k1", "k2", "k3", "k4", "p1", "p2"), values, strict=False)
    projection_flags = (flag for flag in ("latlong", "equirectangular", "orthographic") if fields.get(flag))
    model = next(projection_flags, str(fields.get("camera_model", "OPENCV"))).upper()
    if model in FISHEYE_MODELS or fields.get("is_fisheye"):
        return create_distortion("fisheye", **dist_coeffs)
    if model == "FULL_OPENCV":
        return create_distortion("opencv", **dist_coeffs)
    if model in PERSPECTIVE_MODELS:
        return create_brown_distortion(camera, **dist_coeffs)
    raise ValueError(f"the camera model {model} is not supported; use perspective or fisheye images")
