import numpy as np

import synthetic
from snapsplat.core.camera_path import interpolate_camera, select_waypoint_indices


def test_camera_path_runs_smoothly_left_to_right_for_any_input_order():
    angles = [10, -30, 35, -10, 0, 20]
    cameras = [synthetic.create_camera(degrees, (96, 72)) for degrees in angles]
    waypoint_indices = select_waypoint_indices(cameras)
    assert [angles[i] for i in waypoint_indices] == sorted(angles)
    path = [interpolate_camera([cameras[i] for i in waypoint_indices], phase) for phase in np.linspace(0, 1, 60)]
    np.testing.assert_allclose([path[0].pose, path[-1].pose], [cameras[1].pose, cameras[2].pose], atol=1e-6)
    velocities = np.diff([camera.position for camera in path], axis=0)
    assert (velocities[:, 0] > 0).all()
    assert np.abs(np.diff(velocities, axis=0)).max() < 0.1 * np.abs(velocities).max()
