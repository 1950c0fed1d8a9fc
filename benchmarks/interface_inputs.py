"""The inputs of interfaces.py: procedural scenes, from a seed that was used neither for training nor for tuning."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat import Camera, Capture, Splats, View, write_splats, write_transforms
from snapsplat.core.splats import SH_DC
from snapsplat.procedural.cameras import look_at
from snapsplat.procedural.layouts import LAYOUTS
from snapsplat.procedural.scene_builder import SceneBuilder
from snapsplat.procedural.sensor import SensorModel
from snapsplat.procedural.tracer import RayTracer

Pixels = NDArray[np.uint8]

SEED = 771_000_003
FOV_RADIANS = math.radians(60)  # horizontal
MAX_TRACED_SIDE_PX = 2016  # long side; larger images are upsampled from this
NOISE_STD = 2.0  # gray levels, added to upsampled images and video frames
FPS, VIDEO_FRAME_COUNT = 30, 1800
HANDHELD_SIZE, HANDHELD_TRACED_SIZE, HANDHELD_WAYPOINT_COUNT = (1920, 1080), (1280, 720), 120
HANDHELD_FOV_SCALE = 1.06  # the traced field of view is wider by this factor, to cover the camera shake
RIG_SIZE, RIG_LOOP_FRAME_COUNT = (320, 180), 60
BITS_PER_PIXEL = 0.25  # a phone's 16 Mbit/s at 1080p
CLOUD_VIEW_COUNT, CLOUD_SIZE = 5, (1250, 800)  # a splat per pixel


def create_arc_cameras(
    kind: str, camera_count: int, degrees: float, size: tuple[int, int], fov_scale: float = 1.0
) -> list[Camera]:
    """Return `camera_count` cameras that span an arc of `degrees` and look at the subject of layout `kind`."""
    framing, focal = LAYOUTS[kind].framing, size[0] / 2 / math.tan(FOV_RADIANS / 2) / fov_scale
    subject, elevation = np.array([0, 0, framing.height]), math.radians(sum(framing.elevation_range) / 2)
    azimuths = np.radians(np.linspace(-degrees / 2, degrees / 2, camera_count))
    directions = (
        np.array([np.sin(b) * np.cos(elevation), -np.cos(b) * np.cos(elevation), np.sin(elevation)]) for b in azimuths
    )
    poses = (
        look_at(subject + framing.half_width / math.tan(FOV_RADIANS / 2) * direction, subject)
        for direction in directions
    )
    return [Camera(*size, focal, focal, size[0] / 2, size[1] / 2, pose) for pose in poses]


def build_scene(kind: str, cameras: Sequence[Camera], time: float = 0.0) -> tuple[RayTracer, SensorModel]:
    scene_rng, sensor_rng = np.random.default_rng([SEED, len(cameras)]).spawn(2)
    builder = SceneBuilder(scene_rng, np.array([camera.position for camera in cameras]), time)
    LAYOUTS[kind].build(builder)
    return RayTracer(builder), SensorModel(sensor_rng, len(cameras))


def create_noise_function(size: tuple[int, int]) -> Callable[[Pixels], Pixels]:
    """Return a function that adds a random crop of one noise field, which is much faster than sampling per image."""
    rng, (width, height), padding = np.random.default_rng(SEED), size, 256
    noise = (
        (NOISE_STD * rng.standard_normal((height + padding, width + padding, 1), np.float32)).round().astype(np.int8)
    )
    noise = noise.repeat(3, 2)

    def add_noise(pixels: Pixels) -> Pixels:
        top, left = rng.integers(padding, size=2)
        return cv2.add(pixels, noise[top : top + height, left : left + width], dtype=cv2.CV_8U)

    return add_noise


def write_cameras(directory: Path, cameras: Sequence[Camera], names: Sequence[str]) -> None:
    views = (View(name, camera, directory / name) for name, camera in zip(names, cameras, strict=True))
    write_transforms(Capture(directory, tuple(views)), directory / "transforms.json")


def write_video(path: Path, size: tuple[int, int], frames: Iterable[Pixels]) -> None:
    import av  # late: gpu.py generates images on machines without PyAV

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": str(FPS), "preset": "superfast"})
        stream.width, stream.height, stream.bit_rate = *size, round(BITS_PER_PIXEL * FPS * math.prod(size))
        for pixels in map(create_noise_function(size), frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_image_capture(directory: Path, kind: str, camera_count: int, degrees: float, size: tuple[int, int]) -> None:
    cameras, names = (
        create_arc_cameras(kind, camera_count, degrees, size),
        [f"photos/{i:02}.jpg" for i in range(camera_count)],
    )
    (tracer, sensor), add_noise = build_scene(kind, cameras), create_noise_function(size)
    (directory / "photos").mkdir()
    for i, (camera, name) in enumerate(zip(cameras, names, strict=True)):
        pixels = sensor.render_noisy_image(tracer.render_radiance(camera.limit_size(MAX_TRACED_SIDE_PX)), i)
        if max(size) > MAX_TRACED_SIDE_PX:
            pixels = add_noise(cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC))
        cv2.imwrite(str(directory / name), pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])
    write_cameras(directory, cameras, names)


def write_handheld_video(directory: Path) -> None:
    """Write a handheld video. The camera translates twice per second, and shakes by pure rotation (a homography)."""
    waypoints, intrinsics = (
        create_arc_cameras("table", HANDHELD_WAYPOINT_COUNT, 90, HANDHELD_TRACED_SIZE, HANDHELD_FOV_SCALE),
        create_arc_cameras("table", 1, 0, HANDHELD_SIZE)[0].intrinsics,
    )
    tracer, sensor = build_scene("table", waypoints)

    def generate_frames() -> Iterable[Pixels]:
        for waypoint, numbers in zip(
            waypoints, np.array_split(np.arange(VIDEO_FRAME_COUNT), len(waypoints)), strict=True
        ):
            traced = sensor.render_clean_image(tracer.render_radiance(waypoint))
            for number in numbers:
                rotation = cv2.Rodrigues(0.006 * np.sin(np.array([2.3, 1.7, 1.1]) * number / FPS))[0]
                yield cv2.warpPerspective(
                    traced, intrinsics @ rotation @ np.linalg.inv(waypoint.intrinsics), HANDHELD_SIZE
                )

    write_video(directory / "clip.mp4", HANDHELD_SIZE, generate_frames())


def write_rig_videos(directory: Path) -> None:
    """Write the videos of a two-camera rig: two seconds of a moving figure, looped forward and backward."""
    cameras, names = create_arc_cameras("figure", 2, 12, RIG_SIZE), ["cam0.mp4", "cam1.mp4"]
    scenes = (build_scene("figure", cameras, frame / FPS) for frame in range(RIG_LOOP_FRAME_COUNT))
    loop = [
        [sensor.render_clean_image(tracer.render_radiance(camera)) for camera in cameras] for tracer, sensor in scenes
    ]
    loop += loop[-2:0:-1]
    for i, name in enumerate(names):
        write_video(directory / name, RIG_SIZE, (loop[frame % len(loop)][i] for frame in range(VIDEO_FRAME_COUNT)))
    write_cameras(directory, cameras, names)


def write_large_cloud(directory: Path) -> None:
    """Write isotropic splats of SH degree 3 on the visible surfaces, in the PLY layout of 3DGS trainers."""
    cameras = create_arc_cameras("room", CLOUD_VIEW_COUNT, 60, CLOUD_SIZE)
    tracer, sensor = build_scene("room", cameras)
    u, v = np.meshgrid(*(np.arange(side) + 0.5 for side in CLOUD_SIZE))
    parts = []
    for camera in cameras:
        depth = tracer.render_depth(camera).reshape(-1, 1)
        rays = np.column_stack([u.flat, v.flat, np.ones(u.size)]) @ np.linalg.inv(camera.projection[:, :3]).T
        colors = sensor.render_clean_image(tracer.render_radiance(camera)).reshape(-1, 3) / 255
        parts.append([camera.position + rays * depth, depth.repeat(3, 1) / camera.fx, (colors - 0.5) / SH_DC])
    means, scales, sh0 = np.concatenate(parts, 1, dtype=np.float32)
    sh = np.random.default_rng(SEED).standard_normal((16, *sh0.shape), np.float32)
    sh *= 0.01
    sh[0] = sh0
    rotations = np.tile(np.array([1, 0, 0, 0], np.float32), (len(means), 1))
    write_splats(Splats(means, scales, rotations, np.full(len(means), 0.9, np.float32), sh), directory / "splats.ply")
    write_cameras(directory, cameras, [f"{i}.jpg" for i in range(len(cameras))])


INPUT_WRITERS: dict[str, Callable[[Path], None]] = {
    "small": lambda directory: write_image_capture(directory, "table", 2, 12, (256, 192)),
    "medium": lambda directory: write_image_capture(directory, "room", 5, 36, (1024, 768)),
    "large": lambda directory: write_image_capture(directory, "table", 30, 120, (4032, 3024)),
    "huge": lambda directory: write_image_capture(directory, "table", 50, 200, (4032, 3024)),
    "video": write_handheld_video,
    "rig": write_rig_videos,
    "cloud": write_large_cloud,
}


def ensure_input(input_directory: Path, name: str) -> Path:
    """Return the directory of the input `name`, generating it atomically if it does not exist."""
    if not (directory := input_directory / name).exists():
        print(f"Generating {directory}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=input_directory) as temp_directory:
            (partial_directory := Path(temp_directory, name)).mkdir()
            INPUT_WRITERS[name](partial_directory)
            partial_directory.rename(directory)
    return directory
