"""A camera for every frame of a video."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import room_scene
from progress_recorder import ProgressRecorder
from snapsplat.capture import loader
from snapsplat.capture.sfm.tracking import track_camera
from snapsplat.cli.entry_point import run_command
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import Capture, View
from video_files import save_video

BOX_CORNERS = np.insert(np.reshape(room_scene.BOXES, (-1, 3)), 3, 1, axis=1)


def project_box_corners(camera):
    pixels = BOX_CORNERS @ camera.projection.T
    return pixels[:, :2] / pixels[:, 2:]


@pytest.mark.parametrize("last_focal", [207, 240])
def test_every_frame_is_tracked_within_one_pixel(tmp_path, last_focal):
    focals = np.geomspace(207, last_focal, 16)
    cameras = [room_scene.create_orbit_camera(1.2 * index, focal) for index, focal in enumerate(focals)]
    images = [room_scene.render_photo(camera) for camera in cameras]
    path = save_video(tmp_path / "clip.mp4", [*images, images[0] * 0, images[0] * 0])
    keyframes = [View(str(index), cameras[index], path, frame=index) for index in (2, 8, 13)]
    progress = ProgressRecorder()
    views = track_camera(keyframes, progress)
    assert [view.frame for view in views] == list(range(16))
    assert "16-17" in progress.text
    for view, camera in zip(views, cameras, strict=True):
        assert np.linalg.norm(project_box_corners(view.camera) - project_box_corners(camera), axis=1).max() < 1


def test_cameras_command_tracks_a_frame_range(tmp_path, monkeypatch):
    cameras = [room_scene.create_orbit_camera(1.5 * index) for index in range(9)]
    path = save_video(tmp_path / "clip.mp4", [room_scene.render_photo(camera) for camera in cameras])
    keyframes = tuple(View(str(index), cameras[index], path, frame=index) for index in (2, 7))
    monkeypatch.setattr(loader, "read_capture", lambda *_, **__: Capture(path, keyframes))  # in place of the solver
    assert run_command(["cameras", str(path), "-o", str(tmp_path / "track.json"), "--track", "--frames", "2-7"]) == 0
    views = loader.read_cameras(tmp_path / "track.json").views
    assert [view.photo for view in views] == [tmp_path / f"track_frames/clip_{index:06}.jpg" for index in range(2, 8)]
    for view, camera in zip(views, cameras[2:8], strict=True):
        assert np.linalg.norm(project_box_corners(view.camera) - project_box_corners(camera), axis=1).max() < 1
        assert np.abs(np.asarray(Image.open(view.photo), float) - room_scene.render_photo(camera)).mean() < 8


def test_cameras_command_tracks_only_videos(tmp_path, capsys):
    assert run_command(["cameras", str(tmp_path), "-o", str(tmp_path / "track.json"), "--track"]) == 2
    assert "--track needs a video" in capsys.readouterr().err


def test_keyframes_must_be_of_one_video(tmp_path):
    view = View("a", room_scene.create_orbit_camera(0), tmp_path / "a.mp4", frame=0)
    for other in (replace(view, frame=None), replace(view, frame=1, photo=tmp_path / "b.mp4")):
        with pytest.raises(InputError, match="two solved frames, all of one video"):
            track_camera([view, other], NULL_PROGRESS)
