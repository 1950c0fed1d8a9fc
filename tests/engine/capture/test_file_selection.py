"""Which files of a project are used: each image, mask and camera file is either used or named."""

import json
import shutil

import pytest

import camera_files
import synthetic
from camera_files import IMAGE_NAMES, assert_cameras_equal, create_cameras, create_colmap_model, write_images
from progress_recorder import ProgressRecorder
from snapsplat.capture import loader
from snapsplat.capture.sequences import find_sequence
from snapsplat.core.errors import InputError
from snapsplat.core.system import file_index
from snapsplat.core.system.file_index import FileIndex


def read_with_notes(path, **options):
    progress = ProgressRecorder()
    return loader.read_capture(path, progress=progress, **options), progress.text


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.fixture
def list_unposed_images(tmp_path, monkeypatch):
    """Return a function that gives the images that `read_capture` passes to the solver, and its notes."""
    monkeypatch.setattr(loader, "_solve_images", lambda source, paths, *_: paths)

    def list_images(directory=tmp_path):
        paths, notes = read_with_notes(directory)
        return [path.relative_to(directory).as_posix() for path in paths], notes

    return list_images


@pytest.mark.parametrize("write_cameras", [w for w in camera_files.WRITERS if w is not camera_files.write_llff])
def test_added_and_deleted_images_are_named(tmp_path, write_cameras):
    write_cameras(tmp_path)
    capture, notes = read_with_notes(tmp_path)
    assert notes == "" or "blurred" in notes
    capture.views[1].photo.rename(capture.views[1].photo.with_name("added.png"))
    remaining, notes = read_with_notes(tmp_path)
    assert_cameras_equal([view.camera for view in remaining.views], create_cameras()[::2])
    assert f"missing: {capture.views[1].photo.stem}" in notes
    assert "added.png" in notes and notes.count("added.png") == 1


def test_view_indices_do_not_shift_when_an_image_is_deleted(tmp_path):
    camera_files.write_transforms_json(tmp_path)
    (tmp_path / "images" / IMAGE_NAMES[0]).unlink()
    assert [view.name for view in loader.read_capture(tmp_path, views=[1, 2]).views] == list(IMAGE_NAMES[1:])


def test_images_without_cameras_are_named_in_subdirectories(tmp_path):
    camera_files.write_transforms_json(tmp_path)
    create_files(tmp_path / "images", "day2/a.jpg", "café 1_depth.png", "café 1.jpg", "thumbnails/b.jpg")
    assert "transforms.json: day2/a.jpg." in read_with_notes(tmp_path)[1]


def test_every_suffix_and_subdirectory_of_images_is_used(tmp_path, list_unposed_images):
    names = ["images/a.jfif", "images/b.AVIF", "images/c.HIF", "images/left/1.jpg", "images/right/day/1.bmp"]
    create_files(tmp_path, *names, "images/masks/a.png", "images/depth/a.png", "images/.cache/a.png", "images_2/a.png")
    (tmp_path / "images/left/cycle").symlink_to("cycle")
    assert list_unposed_images() == (names, "")
    assert len(list_unposed_images(tmp_path / "images")[0]) == len(names)


def test_largest_image_set_is_used_and_the_others_are_named(tmp_path, list_unposed_images):
    create_files(tmp_path, "a.jpg", "a.dng", "b.jpg", "c.jpg", "d.CR3", "images/logo.png", "extra/e.jpg")
    names, notes = list_unposed_images()
    assert names == ["a.jpg", "b.jpg", "c.jpg"]
    assert "not extra/e.jpg, images/logo.png." in notes and "format: d.CR3." in notes


@pytest.mark.parametrize(("name", "cause"), [("a.NEF", r"a\.NEF is unsupported"), ("day1/a.jpg", r"\(day1\)")])
def test_directory_without_usable_images_names_the_cause(tmp_path, name, cause):
    create_files(tmp_path, name)
    with pytest.raises(InputError, match=cause):
        loader.read_capture(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        *("{}_mask.jpg", "{}.jpg_mask.png", "{}.jpg.mask.png", "{}.mask.png", "{}-Mask.TIF", "{} mask.png"),
        *("mask_{}.png", "dynamic_mask_{}.png", "{}.jpg.png", "{}_matte.exr", "{}.jpg.alpha.jpg"),
        *("masks/{}.png", "../masks/{}_mask.png", "../../masks/left/{}.jpg.png", "../../.mask/left/{}.png"),
        *("../../images_masks/left/{}.png", "../../masks/images/left/{}.png", "../masks/left/{}.png"),
    ],
)
def test_masks_are_matched_and_never_taken_for_images(tmp_path, pattern, list_unposed_images):
    directory = tmp_path / "images/left"
    create_files(directory, "a.jpg", "b.jpg", pattern.format("a"), pattern.format("deleted"))
    assert list_unposed_images() == (["images/left/a.jpg", "images/left/b.jpg"], "")
    assert FileIndex().find_mask(directory / "a.jpg").samefile(directory / pattern.format("a"))
    assert FileIndex().find_mask(directory / "b.jpg") is None


def test_photos_of_masks_are_images_and_unmatched_masks_are_named(tmp_path, list_unposed_images):
    create_files(tmp_path, "front_mask.jpg", "mask_001.jpg", "masks/00001.png")
    names, notes = list_unposed_images()
    assert names == ["front_mask.jpg", "mask_001.jpg"]
    assert "match no image: 00001.png" in notes


def test_named_colmap_file_selects_its_own_encoding(tmp_path):
    text_path = camera_files.write_colmap_text(tmp_path)
    create_colmap_model(create_cameras()[::-1], IMAGE_NAMES).write_binary(text_path.parent)
    for name, step in (("images.txt", 1), ("cameras.txt", 1), ("images.bin", -1), ("", -1)):
        capture, notes = read_with_notes(text_path.parent / name)
        assert_cameras_equal([view.camera for view in capture.views], create_cameras()[::step])
        assert ("Using images.bin (3 images), and not cameras.txt" in notes) == (name == "")


def test_most_complete_camera_file_is_used_and_named(tmp_path):
    path = camera_files.write_transforms_json(tmp_path)
    shutil.copy(path, tmp_path / "transforms_test.json")
    document = json.loads(path.read_bytes())
    path.write_text(json.dumps(document | {"frames": document["frames"][:2]}))
    camera_path = [{"transform_matrix": document["frames"][0]["transform_matrix"]}] * 9
    (tmp_path / "orbit.json").write_text(json.dumps(document | {"frames": camera_path}))
    (tmp_path / "cameraInit.sfm").write_text("{}")
    assert read_with_notes(tmp_path)[0].source == path
    for number, count in enumerate((2, 3)):
        (tmp_path / f"sparse/{number}").mkdir(parents=True)
        create_colmap_model(create_cameras()[:count], IMAGE_NAMES[:count]).write_binary(tmp_path / f"sparse/{number}")
    for directory in (tmp_path / "sparse", tmp_path):
        capture, notes = read_with_notes(directory)
        assert (capture.source, len(capture.views)) == (tmp_path / "sparse/1", 3)
    assert "Using sparse/1 (3 images), and not transforms.json (2 images), sparse/0 (2 images)" in notes
    path.write_text("{")
    with pytest.raises(InputError, match=r"transforms\.json: cannot be read"):
        loader.read_capture(tmp_path)


@pytest.mark.parametrize("write_cameras", [camera_files.write_metashape, camera_files.write_realitycapture_csv])
def test_label_finds_its_image_in_a_subdirectory_unless_it_is_ambiguous(tmp_path, write_cameras):
    path = write_cameras(tmp_path)
    loader.read_capture(path).views[0].photo.unlink()
    write_images(tmp_path, ["images/flight1/café 1.jpg"])
    assert loader.read_capture(path).views[0].photo == tmp_path / "images/flight1/café 1.jpg"
    write_images(tmp_path, ["images/flight2/café 1.jpg"])
    with pytest.raises(InputError, match=r"flight1/café 1\.jpg, images/flight2"):
        loader.read_capture(path)


def test_rig_frame_with_a_gap_uses_the_other_cameras(tmp_path):
    path = camera_files.write_transforms_json(tmp_path, up=[0, 2, 0])
    document = json.loads(path.read_bytes())
    for index, (entry, numbers) in enumerate(zip(document["frames"], ("0123", "02", "012"), strict=True)):
        entry["file_path"] = f"cam{index}"
        write_images(tmp_path / f"cam{index}", [f"{number}.png" for number in numbers])
    write_images(tmp_path, ["cam1/slate.png"])
    path.write_text(json.dumps(document))
    sequence, progress = find_sequence(tmp_path), ProgressRecorder()
    assert sequence.select_frames(progress=progress) == [0, 1, 2]
    capture = sequence[1].read_capture(progress=progress)
    assert [view.name for view in capture.views] == ["cam0", "cam2"] and capture.up.tolist() == [0, 1, 0]
    for expected in ("cam1/slate.png", "frames 3, which only cam0 has", "frame 1 has no image from cam1"):
        assert expected in progress.text
    with pytest.raises(InputError, match="no image from cam1"):
        sequence[1].read_capture(views=[0, 1])


def test_file_lookups_are_linear_in_the_image_count(tmp_path, monkeypatch):
    calls, normalize_name = [], file_index.normalize_name
    monkeypatch.setattr(file_index, "normalize_name", lambda name: calls.append(name) or normalize_name(name))

    def count_lookups(image_count):
        camera, directory = synthetic.create_camera(0, (16, 16)), tmp_path / str(image_count)
        synthetic.write_views(directory, [camera] * image_count, [synthetic.trace_scene(camera)[0]] * image_count)
        shutil.copytree(directory / "images", directory / "masks")
        calls.clear()
        assert all(view.mask for view in loader.read_capture(directory).views)
        return len(calls)

    assert count_lookups(60) <= 3 * count_lookups(20)
