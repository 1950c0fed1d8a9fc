"""A two-camera sequence in which the ball of the synthetic scene moves along x. Needs only numpy."""

from unittest.mock import patch

import numpy as np

import synthetic

IMAGE_SIZE = (96, 72)
RIG_CAMERAS = [synthetic.create_camera(degrees, IMAGE_SIZE) for degrees in (-6, 6)]
CENTER_CAMERA = synthetic.create_camera(0, IMAGE_SIZE)


def get_ball_center(frame):
    return np.array([0.25 * (frame - 8), -0.3, 0.45])


def trace_frame(camera, frame):
    """Return the image and the depth map of frame number `frame`."""
    with patch.multiple(synthetic, BALL_CENTER=get_ball_center(frame), BALL_RADIUS=0.45):
        return synthetic.trace_scene(camera)


def render_frame(camera, frame):
    return trace_frame(camera, frame)[0]


def render_noisy_frame(view_index, frame):
    """Render rig camera `view_index` with Gaussian sensor noise, which is seeded by the view and the frame."""
    noise = np.random.default_rng([view_index, frame]).normal(0, 1.5, (*IMAGE_SIZE[::-1], 3))
    return (render_frame(RIG_CAMERAS[view_index], frame) + noise).clip(0, 255).round().astype(np.uint8)


def write_sequence(directory, frames):
    """Write a capture to `frame_<number>` for each of `frames`, and return `directory`."""
    for frame in frames:
        images = [render_noisy_frame(view_index, frame) for view_index in range(len(RIG_CAMERAS))]
        synthetic.write_views(directory / f"frame_{frame}", RIG_CAMERAS, images)
    return directory


def compute_cropped_psnr(actual, expected):
    """Return the PSNR of two 8-bit images without their borders, which only one rig camera sees."""
    squared_errors = np.square(np.subtract(actual, expected, dtype=float))[6:-6, 10:-10]
    return 10 * np.log10(255**2 / squared_errors.mean().clip(1e-6))
