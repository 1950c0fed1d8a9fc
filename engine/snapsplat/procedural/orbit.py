"""A dense capture: a handheld walk around a still life."""

import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.core.views import LoadedImage
from snapsplat.procedural.cameras import look_at
from snapsplat.procedural.layouts import LAYOUTS
from snapsplat.procedural.scene_builder import SceneBuilder
from snapsplat.procedural.sensor import SensorModel
from snapsplat.procedural.tracer import RayTracer

LAYOUT = LAYOUTS["table"]
DISTANCE_METERS = 0.8
FOCAL_LENGTH_RATIO = 1.0  # to the image width
MEAN_ELEVATION_DEGREES, ELEVATION_AMPLITUDE_DEGREES = 28.0, 8.0


def generate_orbit(seed: int, view_count: int, width: int) -> list[LoadedImage]:
    """Render `view_count` 4:3 images at equal angles around the scene of `seed`, with noise and exposure drift."""
    content_rng, sensor_rng = np.random.default_rng(seed).spawn(2)
    cameras = [_create_camera(2 * np.pi * index / view_count, width) for index in range(view_count)]
    builder = SceneBuilder(content_rng, np.array([camera.position for camera in cameras]), 0.0)
    LAYOUT.build(builder)
    tracer, sensor = RayTracer(builder), SensorModel(sensor_rng, view_count)
    return [
        LoadedImage(f"{index:03}.png", camera, sensor.render_noisy_image(tracer.render_radiance(camera), index))
        for index, camera in enumerate(cameras)
    ]


def _create_camera(azimuth: float, width: int) -> Camera:
    """Return the camera at `azimuth` radians. Its elevation rises and falls three times per orbit."""
    elevation = np.radians(MEAN_ELEVATION_DEGREES + ELEVATION_AMPLITUDE_DEGREES * np.sin(3 * azimuth))
    direction = np.array([np.sin(azimuth), -np.cos(azimuth), np.tan(elevation)]) * np.cos(elevation)
    subject, height, focal_length = np.array([0, 0, LAYOUT.framing.height]), width * 3 // 4, FOCAL_LENGTH_RATIO * width
    pose = look_at(subject + DISTANCE_METERS * direction, subject)
    return Camera(width, height, focal_length, focal_length, width / 2, height / 2, pose)
