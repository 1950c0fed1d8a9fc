"""Sample the cameras of a handheld capture with 2 to 5 input views. World z is up."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.procedural.sampling import sample_log_uniform, sample_rotation

VIEW_SPACING_RANGE_DEGREES = (3.0, 35.0)  # angle at the subject between adjacent input cameras
MAX_ORBIT_ARC_DEGREES = 70.0  # angle at the subject between the first and the last input camera
ASPECT_RATIOS = (1.0, 4 / 3, 4 / 3, 3 / 2, 3 / 2, 16 / 9)
MAX_PRINCIPAL_POINT_STD_PX = 0.4


@dataclass(frozen=True)
class Framing:
    """The distribution of the cameras around a scene's subject."""

    height: float  # meters; the cameras look at (0, 0, height)
    half_width: float  # meters from that point to the image border, along the long side
    elevation_range: tuple[float, float]  # degrees
    fov_range: tuple[float, float]  # degrees, along the long side


def look_at(position: NDArray[np.float64], target: NDArray[np.float64], roll: float = 0.0) -> NDArray[np.float64]:
    """Return the camera-to-world matrix of a camera at `position` that faces `target`, rolled by `roll` radians."""
    forward = (target - position) / np.linalg.norm(target - position)
    horizontal = np.cross(forward, [0, 0, 1])
    horizontal /= np.linalg.norm(horizontal)
    right = np.cos(roll) * horizontal + np.sin(roll) * np.cross(forward, horizontal)
    return np.vstack([np.column_stack([right, np.cross(forward, right), forward, position]), [0, 0, 0, 1]])


def sample_cameras(
    rng: Generator, framing: Framing, long_side: int, zoom: float = 1.0
) -> tuple[list[Camera], list[Camera]]:
    """Return input cameras and target cameras along one path on the -y side of the subject.

    One or two targets lie between the inputs, and the last one extrapolates beyond an end of the path. `zoom`
    multiplies the focal length, as a central crop of a larger image would.
    """
    view_count = 2 if rng.random() < 0.5 else int(rng.integers(3, 6))
    motion = rng.choice(["orbit", "sideways", "forward"], p=[0.55, 0.3, 0.15])
    fov = np.radians(rng.uniform(*framing.fov_range))
    distance = framing.half_width * sample_log_uniform(rng, 0.75, 1.3) / np.tan(fov / 2)
    # A camera that only translates needs a shorter path to keep the subject in view.
    max_arc = MAX_ORBIT_ARC_DEGREES if motion == "orbit" else min(0.5 * np.degrees(fov), 28) / zoom**0.5
    max_spacing = np.clip(max_arc / (view_count - 1), *VIEW_SPACING_RANGE_DEGREES)
    spacing = np.radians(sample_log_uniform(rng, min(zoom * VIEW_SPACING_RANGE_DEGREES[0], max_spacing), max_spacing))
    landscape_size = long_side, round(long_side / rng.choice(ASPECT_RATIOS))
    width, height = landscape_size[::-1] if rng.random() < 0.2 else landscape_size
    focal_length = zoom * long_side / 2 / np.tan(fov / 2)
    cx, cy = np.array([width, height]) / 2 + rng.normal(0, 0.005, 2) * long_side
    subject, mean_elevation = np.array([0, 0, framing.height]), np.radians(rng.uniform(*framing.elevation_range))
    roll, jitter, slope = rng.normal(0, rng.choice([0.02, 0.25], p=[0.8, 0.2])), rng.random(), rng.normal(0, 0.15)
    heading = np.array([rng.uniform(-0.6, 0.6), 1, 0]) if motion == "forward" else np.array([1, 0, slope / 2])

    def sample_camera(view_index: float) -> Camera:
        """Return a jittered camera on the path. A fractional `view_index` lies between two inputs."""
        angle = (view_index - (view_count - 1) / 2) * spacing
        azimuth, elevation = (angle, mean_elevation + slope * angle) if motion == "orbit" else (0, mean_elevation)
        offset = distance * np.array(
            [np.sin(azimuth) * np.cos(elevation), -np.cos(azimuth) * np.cos(elevation), np.sin(elevation)]
        )
        target = subject if motion == "orbit" else subject + heading * angle * distance
        position = target + offset + rng.normal(0, 0.12 * jitter * spacing * distance, 3)
        position[2] = max(position[2], 0.4 * framing.height)
        pose = look_at(position, target, roll)
        pose[:3, :3] = pose[:3, :3] @ sample_rotation(rng, 0.035 * jitter * fov / zoom)
        return Camera(width, height, focal_length, focal_length, float(cx), float(cy), pose)

    interpolated_indices = rng.integers(0, view_count - 1, 2) + rng.uniform(0.2, 0.8, 2)
    extrapolation = rng.uniform(0.05, 0.3)
    target_indices = [
        *interpolated_indices[: rng.integers(1, 3)],
        rng.choice([-extrapolation, view_count - 1 + extrapolation]),
    ]
    input_cameras = [sample_camera(index) for index in range(view_count)]
    return input_cameras, [sample_camera(float(index)) for index in target_indices]


def perturb_principal_points(rng: Generator, cameras: list[Camera]) -> list[Camera]:
    """Simulate calibration error: in 35% of the scenes, add sub-pixel noise to each principal point."""
    error_std = MAX_PRINCIPAL_POINT_STD_PX * rng.random() * (rng.random() < 0.35)
    return [
        replace(camera, cx=camera.cx + rng.normal(0, error_std), cy=camera.cy + rng.normal(0, error_std))
        for camera in cameras
    ]
