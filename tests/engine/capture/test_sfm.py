"""Structure from motion on images and videos."""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image

import synthetic
from camera_files import assert_cameras_equal, compute_max_rotation_error_degrees
from progress_recorder import ProgressRecorder
from snapsplat.capture.features import SiftFeatures
from snapsplat.capture.loader import read_cameras, read_capture, solve_image_poses
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.sfm.gravity_alignment import estimate_up_vector
from snapsplat.capture.sfm.matching import match_image_pair
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.errors import Cancelled, InputError
from snapsplat.core.progress import Progress
from video_files import save_video

SCENE_DIRECTORY = Path(__file__).parents[4] / "shared" / "scenes"
IMAGE_SIZE = (320, 240)
CAMERAS = [
    synthetic.create_camera(degrees, IMAGE_SIZE, distance)
    for degrees, distance in ((-18, 4), (-6, 4.5), (6, 3.7), (18, 4.2))
]
EQUIVALENT_FOCAL_MM = 38  # 35 mm equivalent of the synthetic focal length, 1.1 times the long side


@pytest.fixture(scope="module")
def images():
    return [synthetic.trace_scene(camera)[0] for camera in CAMERAS]


@pytest.fixture(autouse=True)
def check_temp_files_are_removed(tmp_path_factory, monkeypatch):
    """Check that structure from motion removes its temporary files, also after an error or a cancellation."""
    directory = tmp_path_factory.mktemp("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield
    assert list(directory.iterdir()) == []


def save_phone_images(directory, images):
    """Save JPEG files with an EXIF rotation and focal length."""
    exif = Image.Exif()
    exif[0x0112] = 6
    exif.get_ifd(0x8769)[0xA405] = EQUIVALENT_FOCAL_MM
    for index, pixels in enumerate(images):
        Image.fromarray(np.rot90(pixels)).save(directory / f"IMG é{index}.JPG", exif=exif, quality=95)


def test_phone_images_are_registered_upright_and_an_unrelated_image_is_reported(tmp_path, images):
    save_phone_images(tmp_path, [*images, synthetic.trace_scene(CAMERAS[0], seed=5)[0][::-1]])
    progress = ProgressRecorder()
    solved = [view.camera for view in read_capture(tmp_path, progress=progress).views]
    assert "IMG é4.JPG" in progress.text
    assert compute_max_rotation_error_degrees(solved, CAMERAS) < 1
    assert solved[0].fx == pytest.approx(CAMERAS[0].fx, rel=0.02)
    assert np.degrees(np.arccos(solved[0].pose[2, :3] @ CAMERAS[0].pose[2, :3])) < 4
    assert_cameras_equal([view.camera for view in read_capture(tmp_path).views], solved, tolerance=0)


def test_two_selected_images_are_sufficient(tmp_path, images):
    save_phone_images(tmp_path, images)
    views = read_capture(tmp_path, views=[0, "IMG é1"]).views
    assert compute_max_rotation_error_degrees([view.camera for view in views], CAMERAS[:2]) < 1


@pytest.mark.parametrize("case", ["blank", "identical", "pure rotation"])
def test_images_without_parallax_are_rejected(tmp_path, images, case):
    rotation = np.eye(4)
    rotation[:3, :3] = cv2.Rodrigues(np.array([0, 0.15, 0]))[0]
    pairs = {
        "blank": [images[0] * 0] * 2,
        "identical": [images[0]] * 2,
        "pure rotation": [images[0], synthetic.trace_scene(replace(CAMERAS[0], pose=CAMERAS[0].pose @ rotation))[0]],
    }
    save_phone_images(tmp_path, pairs[case])
    with pytest.raises(InputError, match="no two images could be registered"):
        read_capture(tmp_path)


def test_single_image_is_rejected(tmp_path, images):
    save_phone_images(tmp_path, images[:1])
    for path in (tmp_path, tmp_path / "IMG é0.JPG"):
        with pytest.raises(InputError, match="one image"):
            read_capture(path)


def test_cancellation_terminates_the_mapper_process(tmp_path, images):
    class CancelingProgress(Progress):
        def step(self, stage, done, total):
            if stage == "Solving cameras":
                raise Cancelled

    save_phone_images(tmp_path, images)
    initial_children = psutil.Process().children()
    with pytest.raises(Cancelled):
        read_capture(tmp_path, progress=CancelingProgress())
    assert set(psutil.Process().children()) <= set(initial_children)


@pytest.mark.parametrize(("large_match_count", "expected_count"), [(400, 400), (100, 600)])
def test_small_features_are_matched_only_if_large_features_give_too_few_matches(large_match_count, expected_count):
    histograms = np.random.default_rng(0).integers(0, 256, (2, 2500, 128), np.uint8)
    shared_indices = np.r_[:large_match_count, 2000:2500]
    histograms[1, shared_indices] = histograms[0, shared_indices]
    matches = match_image_pair(
        *(SiftFeatures(np.zeros((2500, 5)), image_histograms) for image_histograms in histograms)
    )
    assert matches[matches[:, 0] == matches[:, 1], 0].tolist() == shared_indices[:expected_count].tolist()


def test_vertical_line_segments_correct_the_up_vector_of_a_pitched_camera():
    camera = synthetic.create_camera(0, IMAGE_SIZE)
    endpoints = (
        np.array([[(x, y, 0, 1), (x, y, 1, 1)] for x in (-1.5, -1, 0.5, 1, 1.5) for y in (0, 1)]) @ camera.projection.T
    )
    line_segments = (endpoints[..., :2] / endpoints[..., 2:]).reshape(-1, 4)
    assert estimate_up_vector([camera])[2] < 0.97
    assert estimate_up_vector([camera], [line_segments])[2] > 0.9999


def test_video_is_solved_and_its_export_does_not_depend_on_the_video_file(tmp_path):
    path_cameras = [
        synthetic.create_camera(degrees, IMAGE_SIZE, 4 + np.sin(degrees / 8) / 3) for degrees in range(-16, 17, 2)
    ]
    path = save_video(
        tmp_path / "my clip.MOV", [synthetic.trace_scene(camera)[0] for camera in path_cameras], rotation=-90
    )
    capture = read_capture(tmp_path, frames=range(1, 17))
    assert list(tmp_path.iterdir()) == [path]
    assert len(capture.views) >= 5
    assert min(view.frame for view in capture.views) >= 1
    assert (
        compute_max_rotation_error_degrees(
            [view.camera for view in capture.views], [path_cameras[view.frame] for view in capture.views]
        )
        < 1.5
    )
    write_transforms(capture, tmp_path / "out" / "transforms.json")
    expected_images = [load_image(view, 160).pixels.astype(int) for view in capture.views]
    path.unlink()
    for view, pixels in zip(read_capture(tmp_path / "out").views, expected_images, strict=True):
        assert np.abs(load_image(view, 160).pixels - pixels).mean() < 2


@pytest.mark.skipif(not SCENE_DIRECTORY.is_dir(), reason="the real scenes are absent")
def test_real_stabilized_phone_images_are_registered_within_one_degree():
    expected = read_cameras(SCENE_DIRECTORY / "livingroom").views[::3]
    solved = solve_image_poses([view.photo for view in expected]).views
    assert compute_max_rotation_error_degrees([view.camera for view in solved], [view.camera for view in expected]) < 1
