"""Camera files of every supported format: reading, validation, view selection and export."""

import json
import re
import subprocess
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import camera_files
import synthetic
from camera_files import IMAGE_NAMES, assert_cameras_equal, create_cameras, create_points_in_view, project_points
from progress_recorder import ProgressRecorder
from snapsplat.capture.loader import find_unposed_files, read_cameras, read_capture
from snapsplat.capture.preprocess import validate_image
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.views import Capture, Distortion, View

SAMPLE_DIRECTORY = Path(__file__).parents[4] / "shared" / "formats" / "cameras"
requires_samples = pytest.mark.skipif(not SAMPLE_DIRECTORY.is_dir(), reason="the third-party camera files are absent")


def read_camera_list(path, **options):
    return [view.camera for view in read_capture(path, **options).views]


def edit_json(path, modify):
    document = json.loads(path.read_bytes())
    modify(document)
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("write_cameras", camera_files.WRITERS)
def test_every_format_gives_the_same_cameras_from_its_file_or_directory(tmp_path, write_cameras):
    file = write_cameras(tmp_path)
    for directory in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        for unrelated_name in (".DS_Store", "._IMG.jpg", "._cameras.xml", "Thumbs.db", "notes.txt"):
            (directory / unrelated_name).write_bytes(b"\0\5\x16\7")
    for path in (file, tmp_path):
        assert_cameras_equal(read_camera_list(path), create_cameras())
        assert find_unposed_files(path) == []
    for view in read_capture(tmp_path).views:
        validate_image(view)
        assert view.lens is None


@pytest.mark.parametrize("write_cameras", camera_files.TEXT_WRITERS)
@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text + "\n\n \n",
        lambda text: text.replace("\n", " \n\n"),
        lambda text: re.sub(r"\n+", "\n", text),
        lambda text: re.sub(r"\d+\.\d{6,}(e-?\d+)?", lambda number: f"{float(number[0]):.16E}", text),
    ],
    ids=["windows", "trailing lines", "double spaced", "no blank lines", "exponents"],
)
def test_whitespace_encoding_and_number_variants_give_the_same_cameras(tmp_path, write_cameras, reformat):
    first = write_cameras(tmp_path)
    for file in first.parent.glob(f"*{first.suffix}"):
        file.write_bytes(reformat(file.read_text(encoding="utf-8")).encode())
    assert_cameras_equal(read_camera_list(tmp_path), create_cameras())


@pytest.mark.parametrize("write_cameras", camera_files.WRITERS)
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.6])
def test_truncated_camera_file_raises_a_one_line_error(tmp_path, write_cameras, kept_fraction):
    file = write_cameras(tmp_path)
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    with pytest.raises(InputError, match=re.escape(str(tmp_path))) as exception_info:
        read_cameras(file)
    assert "\n" not in str(exception_info.value)


def test_image_lookup_ignores_case_and_unicode_normalization(tmp_path):
    camera_files.write_transforms_json(tmp_path)
    renamed_paths = [tmp_path / "images" / unicodedata.normalize("NFD", name.upper()) for name in IMAGE_NAMES]
    for name, path in zip(IMAGE_NAMES, renamed_paths, strict=True):
        (tmp_path / "images" / name).rename(path)
    assert all(
        view.photo.samefile(path) for view, path in zip(read_capture(tmp_path).views, renamed_paths, strict=True)
    )


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("SIMPLE_PINHOLE", [70, 31, 25]),
        ("SIMPLE_RADIAL", [70, 31, 25, -0.2]),
        ("RADIAL", [70, 31, 25, -0.2, 0.1]),
        ("OPENCV", [70, 72, 31, 25, -0.2, 0.1, 0.01, -0.02]),
        ("FULL_OPENCV", [70, 72, 31, 25, -0.2, 0.1, 0.01, -0.02, 0.1, 0.2, -0.1, 0.3]),
        ("OPENCV_FISHEYE", [70, 72, 31, 25, -0.2, 0.1, 0.3, -0.4]),
        ("SIMPLE_RADIAL_FISHEYE", [70, 31, 25, -0.2]),
        ("RADIAL_FISHEYE", [70, 31, 25, -0.2, 0.1]),
        ("SIMPLE_DIVISION", [70, 31, 25, -0.2]),
        ("DIVISION", [70, 72, 31, 25, 0.2]),
        ("FISHEYE", [70, 72, 31, 25]),
    ],
)
def test_distortion_models_match_colmap_before_and_after_export(tmp_path, model, parameters):
    reconstruction = camera_files.create_colmap_model(create_cameras(), IMAGE_NAMES, model, parameters)
    reconstruction.write_binary(tmp_path)
    points = create_points_in_view(create_cameras()[0])
    expected = [reconstruction.image(1).project_point(point) for point in points]
    write_transforms(read_cameras(tmp_path), tmp_path / "out" / "transforms.json")
    for path in (tmp_path, tmp_path / "out"):
        np.testing.assert_allclose(project_points(read_cameras(path).views[0], points), expected, atol=0.01)


def test_unsupported_distortion_model_is_named_in_the_error(tmp_path):
    camera_files.create_colmap_model(create_cameras(), IMAGE_NAMES, "FOV", [70, 70, 32, 24, 0.9]).write_binary(tmp_path)
    with pytest.raises(InputError, match=r"FOV.*image_undistorter"):
        read_cameras(tmp_path)
    with pytest.raises(InputError, match="EQUIRECTANGULAR"):
        read_cameras(camera_files.write_transforms_json(tmp_path, camera_model="EQUIRECTANGULAR"))
    with pytest.raises(InputError, match="division"):
        read_cameras(
            camera_files.write_realitycapture(tmp_path, 'x:DistortionModel="division" x:DistortionCoeficients="0.1 0"')
        )


def apply_brown_distortion(is_fisheye=False):
    """Distort the test points as in Metashape's manual, appendix "Camera models".

    The coefficients are k1..k4 = -0.2 0.1 0.3 -0.9 and p1 p2 = 0.01 -0.02.
    """
    camera = create_cameras()[0]
    camera_points = (create_points_in_view(camera) - camera.position) @ camera.pose[:3, :3]
    x, y = (camera_points[:, :2] / camera_points[:, 2:]).T
    if is_fisheye:
        x, y = np.array([x, y]) * np.arctan(np.hypot(x, y) + 1e-12) / (np.hypot(x, y) + 1e-12)
    r2 = x * x + y * y
    radial_factor = 1 - 0.2 * r2 + 0.1 * r2**2 + 0.3 * r2**3 - 0.9 * r2**4
    distorted_x = x * radial_factor + 0.01 * (r2 + 2 * x * x) - 0.04 * x * y
    distorted_y = y * radial_factor - 0.02 * (r2 + 2 * y * y) + 0.02 * x * y
    return distorted_x, distorted_y


@pytest.mark.parametrize("sensor_type", ["frame", "fisheye"])
def test_metashape_affinity_skew_and_tangential_order_are_converted(tmp_path, sensor_type):
    calibration = {"cx": 1, "cy": -2, "b1": 3, "b2": 4}
    calibration |= {"k1": -0.2, "k2": 0.1, "k3": 0.3, "k4": -0.9, "p1": 0.01, "p2": -0.02}
    calibration_xml = "".join(f"<{key}>{value}</{key}>" for key, value in calibration.items())
    camera_files.write_metashape(tmp_path, calibration_xml, sensor_type)
    progress, focal = ProgressRecorder(), create_cameras()[0].fx
    x, y = apply_brown_distortion(sensor_type == "fisheye")
    write_transforms(read_capture(tmp_path, progress=progress), tmp_path / "transforms.json")
    expected = np.column_stack([32 + 1 + x * focal + x * 3 + y * 4, 24 - 2 + y * focal])
    np.testing.assert_allclose(
        project_points(read_cameras(tmp_path).views[0], create_points_in_view(create_cameras()[0])), expected, atol=0.01
    )
    assert "blurred" in progress.text


def test_realitycapture_intrinsics_are_relative_to_the_long_side(tmp_path):
    attributes = (
        'x:PrincipalPointU="0.01" x:PrincipalPointV="-0.02" x:DistortionCoeficients="-0.2 0.1 0.3 -0.9 0.01 -0.02"'
    )
    view = read_cameras(camera_files.write_realitycapture(tmp_path, attributes)).views[0]
    expected = np.column_stack(apply_brown_distortion()) * create_cameras()[0].fx + [32 + 0.64, 24 - 1.28]
    np.testing.assert_allclose(project_points(view, create_points_in_view(create_cameras()[0])), expected, atol=0.01)


def test_meshroom_version_1_intrinsics_are_in_pixels_from_the_corner(tmp_path):
    version_1_fields = {"pxFocalLength": "70.4", "principalPoint": ["31.5", "23.5"], "type": "brown"}
    views = read_cameras(
        camera_files.write_meshroom(tmp_path, "100", distortionParams=list("12345"), **version_1_fields)
    ).views
    assert_cameras_equal([view.camera for view in views], create_cameras())
    assert views[0].lens == Distortion("opencv", (1, 2, 4, 5, 3))


def test_equal_file_names_in_different_directories_get_unique_view_names(tmp_path):
    names = ("left/1.png", "left/2.png", "right/1.png")
    camera_files.write_images(tmp_path / "images", names)
    camera_files.create_colmap_model(create_cameras(), names).write_text(tmp_path)
    assert tuple(view.name for view in read_capture(tmp_path).views) == names
    assert_cameras_equal(read_camera_list(tmp_path, views=["right/1.png"]), create_cameras()[2:])
    with pytest.raises(InputError, match=r"left/1\.png, right/1\.png"):
        read_capture(tmp_path, views=["1.png"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"transform_matrix": np.diag([1, 1, 0, 1]).tolist()}, "singular"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": np.diag([1, np.nan, 1, 1]).tolist()}, "not finite"),
        ({"transform_matrix": [[1, 0, 0, np.inf], [0, 1, 0, 0], [0, 0, 1, 0]]}, "not finite"),
        ({"transform_matrix": [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]}, "sheared"),
        ({"transform_matrix": create_cameras()[0].pose.T.tolist()}, "transposed"),
        ({"transform_matrix": [1, 2]}, "4 x 4"),
        ({"fl_x": 0}, "focal length"),
        ({"fl_y": np.nan}, "focal length"),
        ({"w": 0}, "size"),
    ],
)
def test_invalid_camera_raises_an_error_with_the_view_name(tmp_path, fields, cause):
    edit_json(camera_files.write_transforms_json(tmp_path), lambda document: document["frames"][1].update(fields))
    with pytest.raises(InputError, match=r"transforms\.json.*café 2\.png") as exception_info:
        read_capture(tmp_path)
    assert cause in str(exception_info.value)


def test_scale_is_removed_from_a_pose(tmp_path):
    scaled_pose = (create_cameras()[1].pose * [0.01, -0.01, -0.01, 1]).tolist()
    edit_json(
        camera_files.write_transforms_json(tmp_path),
        lambda document: document["frames"][1].update(transform_matrix=scaled_pose),
    )
    assert_cameras_equal(read_camera_list(tmp_path), create_cameras())


def test_views_are_selected_by_index_or_name(tmp_path):
    camera_files.write_transforms_json(tmp_path)
    assert_cameras_equal(read_camera_list(tmp_path, views=["CAFÉ 10", 0, "café 1.png"]), create_cameras()[::2])
    for invalid_view in (3, -1, "tea.png"):
        with pytest.raises(InputError, match="no view"):
            read_capture(tmp_path, views=[0, invalid_view])
    with pytest.raises(InputError, match="video"):
        read_capture(tmp_path, frames=range(2))


def test_all_views_are_read_up_to_the_limit(tmp_path):
    views = [View(str(angle), synthetic.create_camera(angle), tmp_path / f"{angle}.png") for angle in range(287)]
    write_transforms(Capture(tmp_path, tuple(views)), tmp_path / "transforms.json")
    assert len(read_capture(tmp_path).views) == len(read_cameras(tmp_path).views) == 287
    with pytest.raises(InputError, match="287 views exceed the limit of 200"):
        read_capture(tmp_path, limit=200)


def test_unwritable_output_path_is_rejected(tmp_path):
    capture = read_cameras(file := camera_files.write_transforms_json(tmp_path))
    with pytest.raises(InputError, match="cannot be written"):
        write_transforms(capture, file / "cameras.json")


def test_missing_empty_or_ambiguous_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_capture(tmp_path / "absent")
    with pytest.raises(InputError, match="no cameras"):
        read_capture(tmp_path)
    (tmp_path / "other.xml").write_bytes(camera_files.write_metashape(tmp_path).read_bytes())
    with pytest.raises(InputError, match=r"cameras\.xml, other\.xml"):
        read_capture(tmp_path)


def test_image_editor_sidecars_are_not_camera_files(tmp_path):
    camera_files.write_images(tmp_path, [*IMAGE_NAMES, "café 1_mask.png", ".hidden.png"])
    (tmp_path / "café 1.xmp").write_text('<x:xmpmeta xmlns:x="adobe:ns:meta/"/>')
    assert find_unposed_files(tmp_path) == [tmp_path / name for name in IMAGE_NAMES]


def test_camera_files_need_only_numpy(tmp_path):
    camera_files.write_transforms_json(tmp_path)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["PIL", "cv2", "av", "pycolmap", "torch", "OpenEXR"]))
from snapsplat.capture.loader import read_capture
assert len(read_capture({str(tmp_path)!r}).views) == 3"""
    subprocess.run([sys.executable, "-c", script], check=True)


coefficients = st.floats(-1, 1).filter(bool)
distortions = st.one_of(
    st.none(),
    *(st.builds(Distortion, st.just("opencv"), st.tuples(*[coefficients] * count)) for count in (4, 5, 8, 9)),
    *(st.builds(Distortion, st.just("fisheye"), st.tuples(*[coefficients] * count)) for count in (4, 7)),
)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.tuples(coefficients, coefficients, coefficients),
    st.floats(-5e6, 5e6),
    st.integers(1, 9000),
    st.floats(1, 1e5),
    distortions,
    distortions,
)
def test_transforms_json_round_trips(
    tmp_path_factory, rotation_vector, offset, width, focal, distortion_a, distortion_b
):
    directory, pose = tmp_path_factory.mktemp("out"), np.eye(4)
    pose[:3] = np.column_stack([cv2.Rodrigues(3 * np.array(rotation_vector))[0], [offset, 1, -offset]])
    camera = Camera(width, 480, focal, focal * 1.01, width / 3, 200, pose)
    view = View("é 1.jpg", camera, directory / "é 1.jpg", distortion_a, directory / "m.png")
    views = (view, replace(view, name="2.heic", photo=directory / "2.heic", lens=distortion_b, mask=None, upright=True))
    write_transforms(Capture(directory, views), directory / "deep" / "cameras.json")
    for actual, expected in zip(read_cameras(directory / "deep" / "cameras.json").views, views, strict=True):
        assert_cameras_equal([actual.camera], [camera], 1e-9)
        assert (actual.name, actual.lens, actual.upright) == (expected.name, expected.lens, expected.upright)
        assert (actual.photo.resolve(), actual.mask and actual.mask.resolve()) == (expected.photo, expected.mask)


@requires_samples
@pytest.mark.parametrize("directory", sorted(SAMPLE_DIRECTORY.glob("colmap*")), ids=lambda path: path.name)
def test_real_colmap_models_reproject_their_points(directory):
    model, views = pycolmap.Reconstruction(directory), {view.name: view for view in read_cameras(directory).views}
    errors = []
    for image in model.images.values():
        observations = image.get_observation_points2D()
        projected = project_points(
            views[image.name], [model.point3D(point2d.point3D_id).xyz for point2d in observations]
        )
        np.testing.assert_allclose(
            projected,
            [image.project_point(model.point3D(point2d.point3D_id).xyz) for point2d in observations],
            atol=1e-3,
        )
        errors += np.linalg.norm(projected - [point2d.xy for point2d in observations], axis=1).tolist()
    assert np.mean(errors) < 2


@requires_samples
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("dnerf", 150),
        ("instant_ngp", 67),
        ("llff", 3),
        ("meshroom", 553),
        ("metashape/rig_94_sensors.xml", 94),
        ("metashape/road.xml", 78),
        ("nerf_synthetic", 1),
        ("nerfstudio", 111),
        ("re10k", 16),
        ("metashape/multi_sensor.xml", "none of its 120 cameras is aligned"),
        ("realitycapture/parking_opk.csv", "no intrinsics"),
        ("realitycapture/IMG_8834.xmp", "image is missing"),
    ],
)
def test_real_files_give_the_expected_view_count_or_error(path, expected):
    if isinstance(expected, int):
        assert len(read_cameras(SAMPLE_DIRECTORY / path).views) == expected
    else:
        with pytest.raises(InputError, match=expected):
            read_cameras(SAMPLE_DIRECTORY / path)


@requires_samples
def test_real_aerial_cameras_match_their_gps_positions_and_point_down():
    path = SAMPLE_DIRECTORY / "metashape" / "road.xml"
    gps_positions = np.array(re.findall(r'<reference x="(.*?)" y="(.*?)" z="(.*?)"', path.read_text()), float)
    poses = np.array([view.camera.pose for view in read_cameras(path).views])
    assert np.abs(poses[:, :3, 3] - gps_positions).max() < 0.2
    assert np.median(poses[:, 2, 2]) < -0.99


@requires_samples
def test_real_xmp_camera_is_level(tmp_path):
    (tmp_path / "IMG_8834.xmp").write_bytes((SAMPLE_DIRECTORY / "realitycapture" / "IMG_8834.xmp").read_bytes())
    camera_files.write_images(tmp_path, ["IMG_8834.JPG"])
    assert read_cameras(tmp_path).views[0].camera.pose[2, 1] < -0.99
