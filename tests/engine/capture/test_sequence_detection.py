"""Sequence detection distinguishes an absent camera file from an invalid one."""

import shutil

import pytest

from progress_recorder import ProgressRecorder
from snapsplat.capture.sequences import find_sequence, find_sequence_for_outputs
from snapsplat.core.errors import InputError
from synthetic_sequence import write_sequence


@pytest.fixture
def rig_directory(tmp_path):
    """Two cameras with the frames 0 and 1 each, in the numbered directories cam0 and cam1."""
    frame_directory = write_sequence(tmp_path / "source", [0]) / "frame_0"
    directory = tmp_path / "rig"
    for camera_index in range(2):
        (directory / f"cam{camera_index}").mkdir(parents=True)
        for frame in range(2):
            shutil.copy(frame_directory / f"images/0{camera_index}.png", directory / f"cam{camera_index}/{frame}.png")
    text = (frame_directory / "transforms.json").read_text()
    (directory / "transforms.json").write_text(text.replace("images/00.png", "cam0").replace("images/01.png", "cam1"))
    return directory


def test_invalid_rig_camera_file_is_reported(rig_directory):
    assert len(find_sequence(rig_directory).streams) == 2
    path = rig_directory / "transforms.json"
    path.write_bytes(path.read_bytes()[:100])
    for source in (rig_directory, path):
        with pytest.raises(InputError, match=r"transforms\.json: cannot be read"):
            find_sequence(source)
        with pytest.raises(InputError, match=r"transforms\.json: cannot be read"):
            find_sequence_for_outputs(source, ["####.ply"])


def test_rig_with_several_camera_files_is_reported(rig_directory):
    shutil.copy(rig_directory / "transforms.json", rig_directory / "a.json")
    (rig_directory / "transforms.json").rename(rig_directory / "b.json")
    with pytest.raises(InputError, match=r"several camera files \(a\.json, b\.json\)"):
        find_sequence(rig_directory)


def test_input_without_a_camera_file_is_not_a_sequence(rig_directory):
    (rig_directory / "transforms.json").unlink()
    (rig_directory / "clip.mp4").touch()
    for name in ("", "cam0", "cam0/0.png", "clip.mp4", "absent.json"):
        assert find_sequence(rig_directory / name) is None


def test_camera_paths_beside_frame_directories_are_ignored(tmp_path):
    write_sequence(tmp_path, [0, 1])
    for name in ("orbit.json", "dolly.json"):
        shutil.copy(tmp_path / "frame_0/transforms.json", tmp_path / name)
    assert find_sequence(tmp_path).select_frames() == [0, 1]


def test_invalid_camera_file_of_the_first_frame_fails_only_that_frame(tmp_path):
    write_sequence(tmp_path, [0, 1])
    (tmp_path / "frame_0/transforms.json").write_text("{")
    sequence = find_sequence(tmp_path)
    with pytest.raises(InputError, match=r"frame_0.transforms\.json: cannot be read"):
        sequence[0].read_capture()
    assert len(sequence[1].read_capture().views) == 2
    progress = ProgressRecorder()
    assert sequence[1].read_keyframe_capture(progress=progress) is None
    assert "frame 1 is solved without its keyframe 0" in progress.text
    assert "transforms.json: cannot be read" in progress.text
