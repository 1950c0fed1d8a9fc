"""Reader for RealityCapture's (RealityScan's) XMP sidecar files, one per image, and that program's camera model."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError, fromstring

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.readers.common import (
    Z_UP,
    CameraFile,
    compose_pose,
    compute_geocentric_up_vector,
    create_camera,
    parse_floats,
    read_image_size,
)
from snapsplat.core.distortion import create_brown_distortion
from snapsplat.core.errors import InputError
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.views import View

XML_NAMESPACE = "capturingreality.com/ns/xcr"
FULL_FRAME_WIDTH_MM = 36  # corresponds to the image's long side
DISTORTION_NAMES = ("k1", "k2", "k3", "k4", "p2", "p1")  # OpenCV's names for k1 k2 k3 k4 t1 t2
MAX_ALTITUDE_M = 10_000  # distinguishes geocentric coordinates from projected ones with a northing near 6,370 km


def matches_file(path: Path, header: bytes) -> bool:
    """Match only XMP files with a pose: not those of image editors, nor RealityCapture's calibration-only files."""
    return XML_NAMESPACE.encode() in header and b"Rotation" in header


def list_sidecars(directory: Path, file_index: FileIndex) -> list[Path]:
    """Return the XMP files beside the images of the project `directory`, or else those in `directory` itself."""
    directories = dict.fromkeys(path.parent for path in file_index.list_images(directory))
    paths = [path for member in directories for path in file_index.list_files(member, (".xmp",))]
    return paths or file_index.list_files(directory, (".xmp",))


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read each XMP file with a pose in the project directory `path`, or in the directory of the file `path`."""
    if path.is_file() and "Rotation" not in _read_fields(path):
        raise ValueError("it has no camera pose")
    views, unregistered_names, missing_names = [], [], []
    xmp_paths = list_sidecars(path, file_index) if path.is_dir() else file_index.list_files(path.parent, (".xmp",))
    for xmp_path in xmp_paths:
        fields = _read_fields(xmp_path)
        if "Rotation" not in fields:
            unregistered_names += [xmp_path.stem] if fields else []
        elif image_path := file_index.find_image([xmp_path.parent], xmp_path.stem):
            views.append(_parse_view(xmp_path, fields, image_path))
        else:
            missing_names.append(xmp_path.name)
    if missing_names and not views:
        raise ValueError(f"the image is missing for {missing_names[0]}, and XMP has no size; put the image beside it")
    return CameraFile(views, get_up_vector(views), unregistered_names, missing_names)


def get_up_vector(views: Sequence[View]) -> NDArray[np.float64]:
    """Return +z, the normal of the program's ground plane, unless the positions of `views` are geocentric."""
    if views and abs(views[0].camera.position[2]) > MAX_ALTITUDE_M:
        up = compute_geocentric_up_vector(views[0].camera.position)
        return Z_UP if up is None else up
    return Z_UP


def create_view(
    image_path: Path,
    pose: NDArray[np.float64],
    focal_mm: float,
    principal_offset: Sequence[float],
    dist_coeffs: dict[str, float],
    aspect_ratio: float = 1.0,
    skew: float = 0.0,
) -> View:
    """Create the view of `image_path`. `principal_offset` and `skew` are fractions of the image's long side."""
    width, height = read_image_size(image_path)
    long_side = max(width, height)
    focal = focal_mm / FULL_FRAME_WIDTH_MM * long_side
    principal_point = np.multiply(principal_offset, long_side) + np.divide((width, height), 2)
    camera = create_camera(image_path.name, (width, height), (focal, focal * aspect_ratio, *principal_point), pose)
    distortion = create_brown_distortion(camera, skew=skew * long_side / focal, **dist_coeffs)
    return View(image_path.name, camera, image_path, distortion)


def _read_fields(path: Path) -> dict[str, str]:
    """Return the attributes and elements in XML_NAMESPACE by local name. A field may be stored as either."""
    try:
        elements = list(fromstring(path.read_bytes()).iter())
    except ParseError as error:
        raise InputError(f"{path}: the file is not valid XML: {error}") from error
    items = [item for element in elements for item in ((element.tag, element.text or ""), *element.items())]
    return {key.rpartition("}")[2]: value for key, value in items if XML_NAMESPACE in key}


def _parse_view(path: Path, fields: dict[str, str], image_path: Path) -> View:
    """Convert the `fields` of the XMP file `path`."""
    if not {"Position", "FocalLength35mm"} <= fields.keys():
        raise InputError(f"{path}: Position or FocalLength35mm is missing; export the XMP files again")
    values = parse_floats(fields.get("DistortionCoeficients"))  # RealityCapture's spelling
    model = fields.get("DistortionModel", "brown").strip().lower()
    if values.any() and not model.startswith("brown"):
        raise InputError(
            f"{path}: the {model} distortion model is not supported; align with a Brown model and export again"
        )
    return create_view(
        image_path,
        compose_pose(parse_floats(fields["Rotation"]).reshape(3, 3).T, parse_floats(fields["Position"])),
        float(fields["FocalLength35mm"]),
        [float(fields.get(name, 0)) for name in ("PrincipalPointU", "PrincipalPointV")],
        dict(zip(DISTORTION_NAMES, values, strict=False)),
        float(fields.get("AspectRatio", 1)),
        float(fields.get("Skew", 0)),
    )
