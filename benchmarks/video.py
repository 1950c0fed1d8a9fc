"""New views and sequences, on a rendered figure that moves in front of a static background: speed, flicker and quality.

python benchmarks/video.py speed
python benchmarks/video.py flicker
"""

import tuned  # noqa: F401

# isort: split
import argparse
import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat import Film
from snapsplat.capture.sequences import KEYFRAME_INTERVAL
from snapsplat.core.cameras import FLIP_YZ, Camera
from snapsplat.procedural.scenes import generate_scene

FPS = 30
NOISE_STD = 2.0  # gray levels, sampled per frame
MAX_STATIC_RANGE = 1  # gray levels by which a static pixel's true color may vary over the sequence


def write_sequence(directory: Path, seed: int, frames: range, size: int) -> tuple[Camera, list[NDArray[np.uint8]]]:
    """Write a two-camera sequence, one directory per frame. Return a held-out camera and its ground-truth images."""
    ground_truth = []
    for frame in frames:
        scene, entries = generate_scene(seed, size, kind="figure", time=frame / FPS), []
        (frame_directory := directory / f"{frame:03}").mkdir()
        for i, image in enumerate(scene.inputs[:2]):
            noisy = image.pixels + np.random.default_rng([frame, i]).normal(0, NOISE_STD, image.pixels.shape)
            cv2.imwrite(str(frame_directory / f"{i}.jpg"), noisy.clip(0, 255).round().astype(np.uint8)[..., ::-1])
            camera = image.camera
            intrinsics = {
                "w": camera.width,
                "h": camera.height,
                "fl_x": camera.fx,
                "fl_y": camera.fy,
                "cx": camera.cx,
                "cy": camera.cy,
            }
            entries.append(
                {"file_path": f"{i}.jpg", "transform_matrix": (camera.pose @ FLIP_YZ).tolist(), **intrinsics}
            )
        (frame_directory / "transforms.json").write_text(json.dumps({"frames": entries}))
        midpoint = (scene.inputs[0].camera.position + scene.inputs[1].camera.position) / 2
        target = min(scene.targets, key=lambda image: float(np.linalg.norm(image.camera.position - midpoint)))
        ground_truth.append(target.pixels)
    return target.camera, ground_truth


def measure_speed(directory: Path, seed: int, size: int) -> None:
    camera, _ = write_sequence(directory, seed, range(KEYFRAME_INTERVAL - 1, 2 * KEYFRAME_INTERVAL), size)
    focal = camera.fx * 1280 / max(camera.width, camera.height)
    film = Film(directory, [Camera(1280, 720, focal, focal, 640, 360, camera.pose)])
    film.picture(film.numbers[0])  # loads the libraries

    def time_frame(number: int) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        film.picture(number)
        return time.perf_counter() - wall, time.process_time() - cpu

    first, *further = map(time_frame, film.numbers[1:])
    views = [time_frame(film.numbers[-1]) for _ in range(5)]
    for name, times in ("keyframe", [first]), ("further frame", further), ("further view", views):
        print("{}, at 1280 x 720: {:.2f} s ({:.2f} s of CPU)".format(name, *np.median(times, 0)))


def measure_flicker(directory: Path, seed: int, size: int) -> None:
    """Measure flicker over two keyframe intervals, so that keyframe changes are weighted by their true frequency."""
    camera, ground_truth = write_sequence(directory, seed, range(2 * KEYFRAME_INTERVAL + 1), size)
    motion_mask = (
        cv2.dilate((np.ptp(ground_truth, axis=0).max(2) > MAX_STATIC_RANGE).astype(np.uint8), np.ones((5, 5), np.uint8))
        > 0
    )
    independent_images = [Film(frame, [camera]).picture(0) for frame in sorted(directory.iterdir())]
    for name, images in (
        ("independent", np.array(independent_images, float)),
        ("sequence", np.array([*Film(directory, [camera])], float)),
    ):
        psnr = 10 * np.log10(255**2 / np.square(images - ground_truth)[:, motion_mask].mean((1, 2))).mean()
        change = np.abs(np.diff(images, axis=0))[:, ~motion_mask].mean()
        print(f"scene {seed}, {name}: static pixels change by {change:.3f} levels a frame; moving ones, {psnr:.2f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["speed", "flicker"])
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--size", type=int, help="the images' long side")
    options = parser.parse_args()
    measure, seeds, size = {"speed": (measure_speed, [0], 1280), "flicker": (measure_flicker, [0, 1, 2], 320)}[
        options.measure
    ]
    for seed in options.seeds or seeds:
        with tempfile.TemporaryDirectory() as temp_directory:
            measure(Path(temp_directory), seed, options.size or size)
