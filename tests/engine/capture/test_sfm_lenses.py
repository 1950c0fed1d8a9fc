"""Structure from motion on zooming, fisheye, panoramic and turntable captures."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import room_scene
from camera_files import compute_max_rotation_error_degrees
from progress_recorder import ProgressRecorder
from snapsplat.capture import generated_images
from snapsplat.capture.loader import read_capture
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.sfm.extraction import UnposedImage, extract_features, read_image_info
from snapsplat.capture.sfm.panorama import detect_panoramas
from snapsplat.capture.sfm.static_background import has_static_background, mask_static_background
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS

PHOTO_SPHERE_XMP = b'<rdf:Description GPano:ProjectionType="equirectangular"/>'


@pytest.fixture(autouse=True)
def generated_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("data") / generated_images.DIRECTORY_NAME
    monkeypatch.setattr(generated_images, "get_cache_directory", lambda: directory)
    return directory


def read_infos(directory):
    return [read_image_info(UnposedImage(path.name, path)) for path in sorted(directory.iterdir())]


@pytest.mark.parametrize("last_focal", [190, 300])
def test_each_image_has_its_own_focal_length_only_if_the_lens_zooms(tmp_path, last_focal):
    focals = np.linspace(190, last_focal, 6)
    cameras = [room_scene.create_orbit_camera(9 * index, focal) for index, focal in enumerate(focals)]
    room_scene.save_photos(tmp_path, map(room_scene.render_photo, cameras))
    solved_focals = np.array([view.camera.fx for view in read_capture(tmp_path).views])
    assert solved_focals == pytest.approx(focals, rel=0.03)
    assert (np.ptp(solved_focals) < 0.5) == (last_focal == 190)


def test_fisheye_lens_is_recognized(tmp_path):
    cameras = [room_scene.create_orbit_camera(12 * index, 115) for index in range(5)]
    room_scene.save_photos(tmp_path, (room_scene.render_photo(camera, is_fisheye=True) for camera in cameras))
    views = read_capture(tmp_path).views
    assert [view.lens.model for view in views] == ["fisheye"] * 5
    assert views[0].camera.fx == pytest.approx(115, rel=0.03)
    assert compute_max_rotation_error_degrees([view.camera for view in views], cameras) < 1


def test_panoramas_without_metadata_become_a_rig_of_perspective_crops(tmp_path, generated_directory):
    positions = np.array([(-0.6, -2.4, 1.5), (0, -2, 1.7), (0.6, -2.5, 1.4)])
    room_scene.save_photos(tmp_path, (room_scene.render_panorama(position, 512) for position in positions))
    capture = read_capture(tmp_path)
    views = {view.name: view for view in capture.views}
    assert len(views) == 18
    assert views["00.jpg up"].camera.pose[2, 2] > 0.999
    # Each crop shows what a pinhole camera with its solved orientation sees from the true position.
    for name in ("01.jpg front", "02.jpg left", "00.jpg back", "00.jpg down"):
        camera = views[name].camera
        camera.pose[:3, 3] = positions[int(name[:2])]
        actual, expected = load_image(views[name], 1000).pixels, room_scene.render_photo(camera)
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9
    write_transforms(capture, tmp_path / "export" / "transforms.json")
    for path in generated_directory.iterdir():
        path.unlink()
    assert [view.photo.is_file() for view in read_capture(tmp_path / "export").views] == [True] * 18


def test_ordinary_two_to_one_photos_are_not_panoramas(tmp_path):
    pixels = room_scene.render_photo(room_scene.create_orbit_camera(0))[:128]
    room_scene.save_photos(tmp_path, [pixels, np.pad(pixels[:, 8:-8], ((0, 0), (8, 8), (0, 0)))])
    assert not any(detect_panoramas(tmp_path, [info])[0].is_panorama for info in read_infos(tmp_path))


@pytest.mark.parametrize("is_iphone_sweep", [False, True])
def test_partial_panoramas_are_rejected(tmp_path, is_iphone_sweep):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.CustomRendered] = 6
    options = {"exif": exif} if is_iphone_sweep else {"xmp": PHOTO_SPHERE_XMP}
    room_scene.save_photos(tmp_path, np.zeros((2, 40, 200, 3), np.uint8), **options)
    with pytest.raises(InputError, match=r"00\.jpg: a partial or non-equirectangular panorama"):
        read_capture(tmp_path)


def test_turntable_background_is_masked(tmp_path):
    camera = room_scene.create_camera((0, -4.4, 3.4), (0, 0, 0.9))
    boxes = ((-1.3, -1.3, 0), (1.3, 1.3, 1.2)), ((-0.8, -0.8, 1.2), (1, 0.8, 2.2))
    images = [room_scene.render_photo(camera, boxes=boxes, box_yaw_degrees=10 * index) for index in range(5)]
    rng = np.random.default_rng(0)
    room_scene.save_photos(tmp_path, (np.uint8(np.clip(rng.normal(pixels, 2), 0, 255)) for pixels in images))
    progress = ProgressRecorder()
    views = read_capture(tmp_path, progress=progress).views
    assert "background" in progress.text
    rotation = views[0].camera.pose[:3, :3] @ views[4].camera.pose[:3, :3].T
    assert np.degrees(cv2.Rodrigues(rotation)[0][:, 0]) == pytest.approx([0, 0, 40], abs=2)
    is_subject = (images[2] != room_scene.render_photo(camera, boxes=())).any(2)
    mask = load_image(views[2], 1000).mask
    assert mask[is_subject].mean() > 0.98
    assert mask[~is_subject].mean() < 0.1


def test_watermark_does_not_mask_a_blank_sky(tmp_path):
    images = np.array([room_scene.render_photo(room_scene.create_orbit_camera(8 * index)) for index in range(3)])
    images[:, :30], images[:, -70:, -90:] = 255, images[0, :70, :90]
    room_scene.save_photos(tmp_path, images)
    masked_images = mask_static_background(extract_features(read_infos(tmp_path), NULL_PROGRESS), NULL_PROGRESS)
    assert [image.info.view.mask for image in masked_images] == [None] * 3


def test_distant_background_of_a_translating_camera_is_not_masked(tmp_path):
    cameras = [room_scene.create_camera((x, -4, 2), (x, 0, 0.4)) for x in (0, 0.3)]
    images = [room_scene.render_photo(camera) for camera in cameras]
    images[1][:70] = images[0][:70]  # at infinity
    room_scene.save_photos(tmp_path, images)
    assert not has_static_background(extract_features(read_infos(tmp_path), NULL_PROGRESS))
