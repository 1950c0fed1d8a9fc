"""The up vector and the EXIF rotation, as camera files state them and through `write_transforms`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import camera_files
import synthetic
from camera_files import assert_cameras_equal
from snapsplat import Film, write_splats
from snapsplat.capture.loader import read_cameras, read_capture
from snapsplat.capture.orientation import estimate_world_up_vector, get_upright_camera, resolve_up_vector
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.cli.entry_point import run_command
from snapsplat.core.errors import InputError
from snapsplat.core.views import Capture, View
from splat_factories import create_random_splats

CAMERA = synthetic.create_camera(0, (32, 24))


def save_image(path, orientation, upright_size=(32, 24)):
    exif = Image.Exif()
    exif[274] = orientation
    Image.new("RGB", upright_size[:: -1 if orientation >= 5 else 1], "white").save(path, exif=exif)
    return path


def export_and_read(capture, path):
    write_transforms(capture, path)
    return read_capture(path)


# With orientation 6, the left edge of the stored image is up: its x axis points down, as after a 90 degree roll.
@pytest.mark.parametrize(("orientation", "roll"), [(1, 0), (6, 90), (3, 180), (8, -90)])
def test_estimated_up_vector_accounts_for_exif_orientation(orientation, roll, tmp_path):
    path = save_image(tmp_path / "image.jpg", orientation, (8, 8))
    views = tuple(View("", synthetic.create_camera(degrees, (8, 8), roll=roll), path) for degrees in (-5, 5))
    assert resolve_up_vector(Capture(tmp_path, views)).tolist() == [0, 0, 1]


@pytest.mark.parametrize("up", [(0, 0, 1), (0.6, -0.8, 0)])
@pytest.mark.parametrize("marked_index", [0, 1])
def test_up_vector_and_exif_rotation_survive_repeated_export(tmp_path, up, marked_index):
    """The masked view stays upright in the file, and the others are rolled to their stored orientation."""
    views = [View(f"{i}.jpg", CAMERA, save_image(tmp_path / f"{i}.jpg", i), upright=True) for i in (6, 3, 8, 1)]
    views[marked_index] = replace(views[marked_index], mask=save_image(tmp_path / "m.png", 1))
    capture = Capture(tmp_path, tuple(views[: 2 + 2 * marked_index]), np.array(up))
    for name in ("first", "second"):
        capture = export_and_read(capture, tmp_path / name / "transforms.json")
        assert_cameras_equal([get_upright_camera(view) for view in capture.views], [CAMERA] * len(capture.views))
        np.testing.assert_allclose(resolve_up_vector(capture), up)
    assert ("orientation_override" in capture.source.read_text()) == (up == (0, 0, 1))


def test_inferred_rotation_does_not_depend_on_the_selected_views(tmp_path):
    synthetic.write_views(tmp_path, [CAMERA] * 2, [np.zeros((24, 32, 3), np.uint8)] * 2)
    save_image(tmp_path / "images/00.png", 3)
    save_image(tmp_path / "images/01.png", 6)
    assert read_capture(tmp_path, views=[0]).views[0].upright


def test_principal_point_gives_the_rotation_of_a_camera_without_a_size(tmp_path):
    save_image(tmp_path / "a.jpg", 6)
    frame = {"file_path": "a.jpg", "transform_matrix": np.eye(4).tolist(), "fl_x": 30}
    frames = [frame | {"cx": 15.5, "cy": 12}, frame | {"cx": 12, "cy": 15.5}]
    (tmp_path / "transforms.json").write_text(json.dumps({"frames": frames}))
    assert [(view.camera.width, view.upright) for view in read_cameras(tmp_path).views] == [(32, True), (24, False)]


@pytest.mark.parametrize(
    ("write_cameras", "expected"),
    [
        (camera_files.write_transforms_json, None),
        (lambda directory: camera_files.write_transforms_json(directory, up=[-3, 0, 0]), [-1, 0, 0]),
        (lambda directory: camera_files.write_transforms_json(directory, orientation_override="none"), [0, 0, 1]),
        (camera_files.write_metashape, None),
        (camera_files.write_realitycapture, [0, 0, 1]),
        (camera_files.write_realitycapture_csv, [0, 0, 1]),
        (camera_files.write_record3d, [0, 1, 0]),
    ],
)
def test_stated_up_vector_is_read(tmp_path, write_cameras, expected):
    up = read_cameras(write_cameras(tmp_path)).up
    assert (None if up is None else up.tolist()) == expected


def test_zero_up_vector_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"up is \[0, 0, 0\]"):
        read_cameras(camera_files.write_transforms_json(tmp_path, up=[0, 0, 0]))


def test_metashape_reference_and_image_orientation_give_the_up_vector(tmp_path):
    path = camera_files.write_metashape(tmp_path)
    text = path.read_text(encoding="utf-8")

    def read_up_vector(modified_text):
        path.write_text(modified_text, encoding="utf-8")
        return read_cameras(path).up

    reference = '<reference x="1" y="2" z="3" enabled="true"/></camera>'
    assert read_up_vector(text.replace("</camera>", reference)).tolist() == [0, 0, 1]
    up = read_up_vector(text.replace("</camera>", "<orientation>3</orientation></camera>"))
    np.testing.assert_allclose(up, -estimate_world_up_vector(camera_files.create_cameras()), atol=1e-9)
    # Earth-centered coordinates of latitude 45, longitude 0, where the geocentric direction is 0.19 degrees off.
    georeferenced = text.replace("10.0 20.0 30.0", "4517591 0 4487348")
    up = read_up_vector(georeferenced.replace("</chunk>", '<reference>PROJCS["UTM 31N"]</reference></chunk>'))
    np.testing.assert_allclose(up, [0.5**0.5, 0, 0.5**0.5], atol=1e-4)


def test_meshroom_image_orientation_gives_the_up_vector(tmp_path):
    path = camera_files.write_meshroom(tmp_path)
    path.write_text(path.read_text().replace('"path"', '"metadata": {"Orientation": "3"}, "path"'))
    expected = -estimate_world_up_vector(camera_files.create_cameras())
    np.testing.assert_allclose(read_cameras(path).up, expected, atol=1e-9)


def test_renders_from_exported_cameras_are_upright(tmp_path):
    cameras = [synthetic.create_camera(degrees, (32, 24)) for degrees in (-5, 5)]
    views = [View(str(i), cameras[i], save_image(tmp_path / f"{i}.jpg", 6), upright=True) for i in range(2)]
    write_transforms(Capture(tmp_path, tuple(views)), tmp_path / "transforms.json")
    assert_cameras_equal([Film(tmp_path, tmp_path).get_camera(1)], cameras[1:])
    assert Film(tmp_path).get_camera(10).pose[2, 1] < -0.9
    write_splats(create_random_splats(8), tmp_path / "a.ply")
    assert (
        run_command(["render", str(tmp_path / "a.ply"), "--cameras", str(tmp_path), "-o", str(tmp_path / "out")]) == 0
    )
    assert Image.open(tmp_path / "out/0000.png").size == (32, 24)
