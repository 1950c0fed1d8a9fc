"""The camera track task."""

import numpy as np
import pytest

import room_scene
from snapsplat.core.background_image import BackgroundView
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import View
from snapsplat.interface.protocol import TrackCameraRequest
from snapsplat.server.capture_tasks import track_camera
from video_files import save_video


def test_stored_frame_indices_of_version_0_1_are_converted(tmp_path):
    cameras = [room_scene.create_orbit_camera(1.5 * index) for index in range(7)]
    images = [room_scene.render_photo(camera) for camera in cameras]
    path = save_video(tmp_path / "clip.mp4", images, timestamps=[0, 1, 2, 5, 6, 7, 8], bf="0")
    views = [BackgroundView(View(str(i), cameras[i], path, frame=i), has_stored_frame_index=True) for i in (0, 6)]
    result = track_camera(TrackCameraRequest(views), NULL_PROGRESS)
    assert (result.frames, result.frame_count, result.fps) == (list(range(9)), 9, 30)
    assert result.poses == pytest.approx(np.array([cameras[i].pose for i in (0, 1, 2, 2, 2, 3, 4, 5, 6)]), abs=0.03)
