"""The up vector and the scale of solved cameras, from the ground plane, gimbal angles and GPS."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image

import room_scene
from snapsplat.capture.loader import read_capture
from snapsplat.capture.sfm.georeference import estimate_gimbal_up, fit_gps_positions
from snapsplat.capture.sfm.gravity_alignment import estimate_up_vector
from snapsplat.capture.sfm.metadata import ImageMetadata, read_metadata

METERS_PER_DEGREE = 111_132, 78_847  # north and east, at a latitude of 45 degrees
GRID = [(x, y) for y, x in product((-0.5, 0.5), (-0.9, 0, 0.9))]
PLANE_COORDINATES = np.random.default_rng(0).uniform(-3, 3, (300, 2))


def create_pitched_camera(position, pitch_degrees):
    """Return a camera that heads along +y. A pitch of -90 looks straight down."""
    camera = room_scene.create_camera(position, np.add(position, (0, 1, 0)))
    camera.pose[:3, :3] = camera.pose[:3, :3] @ room_scene.create_rotation((pitch_degrees, 0, 0))
    return camera


def test_drone_photos_with_gps_are_upright_and_in_meters(tmp_path):
    meters_per_unit, gps = 20, ExifTags.GPS
    cameras = [create_pitched_camera((x, y, 5), -90) for x, y in GRID]
    for index, camera in enumerate(cameras):
        east, north, altitude = meters_per_unit * camera.position
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 28
        exif.get_ifd(ExifTags.IFD.GPSInfo).update(
            {
                gps.GPSLatitudeRef: "S",
                gps.GPSLatitude: (45, 0, 30 - 3600 * north / METERS_PER_DEGREE[0]),
                gps.GPSLongitudeRef: "E",
                gps.GPSLongitude: (170, 0, 30 + 3600 * east / METERS_PER_DEGREE[1]),
                gps.GPSAltitude: altitude,
            }
        )
        Image.fromarray(room_scene.render_photo(camera)).save(tmp_path / f"{index}.jpg", exif=exif, quality=95)
    solved = [view.camera for view in read_capture(tmp_path).views]
    assert solved[0].pose[2, 2] < -np.cos(np.radians(2))
    assert np.linalg.norm(solved[0].position - solved[2].position) == pytest.approx(1.8 * meters_per_unit, rel=0.01)


@pytest.mark.parametrize(
    ("pitch_degrees", "offsets"),
    [(-90, GRID), (-60, GRID), (-21, GRID), (-90, [(0, 0), (0, 1), (0, 2)]), (-40, GRID[:3])],
)
def test_ground_below_a_flight_is_horizontal(pitch_degrees, offsets):
    cameras = [create_pitched_camera((x, y, 5), pitch_degrees) for x, y in offsets]
    assert estimate_up_vector(cameras, points=np.insert(PLANE_COORDINATES, 2, 0, axis=1))[2] > 0.9999


@pytest.mark.parametrize("pitch_degrees", [-15, 0, 15])
def test_wall_beside_a_walk_is_not_the_ground(pitch_degrees):
    cameras = [create_pitched_camera((x, -4, 1.6 + 0.1 * np.sin(3 * x)), pitch_degrees) for x in range(4)]
    assert estimate_up_vector(cameras, points=np.insert(PLANE_COORDINATES, 1, 0, axis=1))[2] > 0.95


@pytest.mark.parametrize(
    "xmp",
    [b'<a drone-dji:GimbalPitchDegree="-70.00"/>', b"<drone-dji:GimbalPitchDegree>-70</drone-dji:GimbalPitchDegree>"],
)
def test_gimbal_pitch_gives_the_up_vector(tmp_path, xmp):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", xmp=xmp)
    metadata, camera = read_metadata(tmp_path / "a.jpg"), create_pitched_camera((0, 0, 5), -70)
    assert estimate_gimbal_up([camera], [metadata]) == pytest.approx([0, 0, 1], abs=1e-9)
    assert estimate_gimbal_up([camera, create_pitched_camera((1, 0, 5), -20)], [metadata] * 2) is None


@pytest.mark.parametrize(("meters_per_unit", "is_reliable"), [(100, True), (1, False)])
def test_gps_is_used_only_if_the_capture_is_larger_than_its_noise(meters_per_unit, is_reliable):
    cameras = [room_scene.create_orbit_camera(degrees) for degrees in range(0, 360, 20)]
    positions = np.random.default_rng(0).normal([meters_per_unit * camera.position for camera in cameras], 3)
    positions[0] += 5000  # a stale fix
    metadata = [ImageMetadata((45 + y / METERS_PER_DEGREE[0], x / METERS_PER_DEGREE[1], z)) for x, y, z in positions]
    rotation = np.eye(4)
    rotation[:3, :3] = room_scene.create_rotation((90, 0, 0))
    fit = fit_gps_positions([replace(camera, pose=rotation @ camera.pose) for camera in cameras], metadata)
    assert fit.meters_per_unit == (pytest.approx(meters_per_unit, rel=0.01) if is_reliable else None)
    assert fit.up_vector == (pytest.approx([0, -1, 0], abs=0.01) if is_reliable else None)
