"""Reader for Agisoft Metashape's camera XML."""

from collections import Counter
from pathlib import Path
from xml.etree.ElementTree import Element, parse

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.readers.common import (
    Z_UP,
    CameraFile,
    compose_pose,
    compute_geocentric_up_vector,
    create_camera,
    estimate_oriented_up_vector,
    find_labeled_image,
    parse_floats,
)
from snapsplat.core.cameras import Camera
from snapsplat.core.distortion import create_brown_distortion, create_distortion
from snapsplat.core.system.file_index import FileIndex, parse_portable_path
from snapsplat.core.views import Distortion, View

CALIBRATION_TAGS = ("f", "fx", "fy", "cx", "cy", "b1", "b2", "skew", "k1", "k2", "k3", "k4", "p1", "p2")
MIN_REFERENCE_COUNT = 3  # cameras or markers with coordinates, which determine a rotation


def matches_file(path: Path, header: bytes) -> bool:
    return b"<document" in header and b"<chunk" in header


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read the enabled, aligned cameras of the largest component.

    Each component of each chunk has its own coordinate system, so components cannot be combined.
    """
    entries = [
        (chunk, element)
        for chunk in parse(path).iter("chunk")
        for element in chunk.iterfind("cameras//camera")
        if element.get("enabled") not in ("false", "0") and element.get("type") != "keyframe"
    ]
    if not entries:
        raise ValueError("it lists no cameras; in Metashape, use File > Export > Export Cameras")
    component_sizes = Counter(
        (chunk, element.get("component_id")) for chunk, element in entries if element.findtext("transform")
    )
    if not component_sizes:
        raise ValueError(f"none of its {len(entries)} cameras is aligned; align the images, then export again")
    main_chunk, component_id = component_sizes.most_common(1)[0][0]
    component_to_world = _parse_component_transform(main_chunk, component_id)
    is_transformed = not np.array_equal(component_to_world, np.eye(4))
    sensors = {sensor.get("id"): sensor for sensor in main_chunk.iterfind("sensors/sensor")}
    group_labels = {element: group.get("label") for group in main_chunk.iter("group") for element in group}
    views, orientations, unregistered_names = [], [], []
    for chunk, element in entries:
        label = element.attrib["label"]
        if chunk is not main_chunk or element.get("component_id") != component_id or not element.findtext("transform"):
            unregistered_names.append(label)
            continue
        pose = component_to_world @ parse_floats(element.findtext("transform")).reshape(4, 4)
        camera, distortion = _parse_calibration(label, sensors[element.get("sensor_id")], pose)
        # Metashape makes a camera group of each directory that is added to a project.
        image_path = (
            (file_index.find_image([path.parent], f"{group}/{label}") if (group := group_labels.get(element)) else None)
            or find_labeled_image(path.parent, label, file_index)
            or path.parent / parse_portable_path(label)
        )
        views.append(View(label, camera, image_path, distortion))
        orientations.append(int(element.findtext("orientation", "1")))
    image_path, camera_count = Counter(view.photo for view in views).most_common(1)[0]
    if camera_count > 1 and image_path.exists():
        raise ValueError(f"{camera_count} cameras have the label {image_path.stem}; give the images unique names")
    up = _get_referenced_up_vector(main_chunk, views[0].camera.position) if is_transformed else None
    return CameraFile(views, estimate_oriented_up_vector(views, orientations) if up is None else up, unregistered_names)


def _get_referenced_up_vector(chunk: Element, position: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return the up vector at `position` in the reference frame of `chunk`, or None if nothing references the chunk.

    With a geographic or projected coordinate system, the frame is geocentric. With a local one, z is the altitude.
    """
    if not chunk.findtext("reference", "LOCAL_CS").strip().startswith("LOCAL_CS"):
        return compute_geocentric_up_vector(position)
    references = (*chunk.iterfind("cameras//reference[@z]"), *chunk.iterfind("markers//reference[@z]"))
    enabled_count = sum(reference.get("enabled") in ("true", "1") for reference in references)
    return Z_UP if enabled_count >= MIN_REFERENCE_COUNT else None


def _parse_component_transform(chunk: Element, component_id: str | None) -> NDArray[np.float64]:
    """Return the 4 x 4 similarity transform from the component's coordinates to the chunk's reference frame."""
    components = [element for element in chunk.iterfind("components/component") if element.get("id") == component_id]
    transforms = [transform for parent in (*components, chunk) if (transform := parent.find("transform")) is not None]
    if not transforms:
        return np.eye(4)
    rotation = parse_floats(transforms[0].findtext("rotation", "1 0 0 0 1 0 0 0 1"))
    scale = float(transforms[0].findtext("scale", "1"))
    return compose_pose(scale * rotation, parse_floats(transforms[0].findtext("translation", "0 0 0")))


def _parse_calibration(label: str, sensor: Element, pose: NDArray[np.float64]) -> tuple[Camera, Distortion | None]:
    """Return the camera and distortion of `sensor` at `pose`. The adjusted calibration takes precedence."""
    sensor_type = sensor.get("type", "frame")
    if sensor_type not in ("frame", "fisheye", "equidistant_fisheye"):
        raise ValueError(f"{label} has the sensor type {sensor_type}; use frame or fisheye cameras")
    calibrations = sensor.findall("calibration")
    if not calibrations:
        raise ValueError(f"{label} has no intrinsics: its sensor is not calibrated")
    calibration = max(calibrations, key=lambda element: element.get("class") == "adjusted")
    resolution = [*calibration.findall("resolution"), *sensor.findall("resolution")][0]
    width, height = int(resolution.attrib["width"]), int(resolution.attrib["height"])
    params = {name: float(calibration.findtext(name, "0")) for name in CALIBRATION_TAGS}
    if params["fx"]:  # PhotoScan: the principal point is relative to the corner, and p1 and p2 are in OpenCV's order
        intrinsics = (params["fx"], params["fy"], params["cx"], params["cy"])
    else:
        intrinsics = (params["f"] + params["b1"], params["f"], width / 2 + params["cx"], height / 2 + params["cy"])
        params |= {"p1": params["p2"], "p2": params["p1"], "skew": params["b2"]}
    camera = create_camera(label, (width, height), intrinsics, pose)
    params["skew"] /= camera.fx
    if sensor_type == "frame":
        return camera, create_brown_distortion(camera, **params)
    return camera, create_distortion("fisheye", **params)
