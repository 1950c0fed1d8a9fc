"""Registration rate, rotation error, time and memory of `snapsplat cameras` on the images of a scene alone.

python benchmarks/cameras.py SCENE... [--shuffle]    directories whose transforms.json is the ground truth
python benchmarks/cameras.py --track                 the camera track of a procedural clip
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scenes import measure_process

from snapsplat import read_capture
from snapsplat.capture.sfm.tracking import track_camera
from snapsplat.core.progress import NULL_PROGRESS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import room_scene
from video_files import save_video

CLIP_SIZE = (1280, 720)
CLIP_FRAME_COUNT = 24
COLUMNS = ("scene", "registered", "median error", "max error", "focal error", "seconds", "CPU s", "peak MB")


def read_frames(path: Path) -> dict[Path, dict]:
    """Return the entries of the transforms.json `path` by image path."""
    return {(path.parent / frame["file_path"]).resolve(): frame for frame in json.loads(path.read_text())["frames"]}


def compute_rotation_errors(solved_poses: NDArray, expected_poses: NDArray) -> NDArray:
    """Return each camera's rotation error in degrees, after the best rotation between the two worlds."""
    alignments = expected_poses[:, :3, :3] @ solved_poses[:, :3, :3].mT
    left, _, right = np.linalg.svd(alignments.sum(0))
    return np.degrees(np.arccos(np.clip((np.einsum("nij,ij->n", alignments, left @ right) - 1) / 2, -1, 1)))


def measure_scene(scene: Path, directory: Path, *, shuffle: bool) -> None:
    source_frames, expected_frames = read_frames(scene / "transforms.json"), {}
    numbers = np.random.default_rng(0).permutation(len(source_frames)) if shuffle else range(len(source_frames))
    (directory / "images").mkdir()
    for number, (path, frame) in zip(numbers, source_frames.items(), strict=True):
        expected_frames[shutil.copyfile(path, directory / "images" / f"{number:04d}{path.suffix}")] = frame
    output_path = directory / "solved.json"
    cost = measure_process("-m", "snapsplat", "cameras", directory / "images", "-o", output_path)
    pairs = [(frame, expected_frames[path]) for path, frame in read_frames(output_path).items()]
    poses = np.array([[frame["transform_matrix"] for frame in pair] for pair in pairs])
    errors = compute_rotation_errors(poses[:, 0], poses[:, 1])
    focal_error = np.median([abs(solved["fl_x"] / expected["fl_x"] - 1) for solved, expected in pairs])
    accuracy = f"{len(pairs)} of {len(expected_frames)} | {np.median(errors):.3f} | {errors.max():.2f}"
    print(f"| {scene.name} | {accuracy} | {focal_error:.1%} |", *(f"{value:.0f} |" for value in cost), flush=True)


def project_points(projections: NDArray, points: NDArray) -> NDArray:
    """Return the pixels, camera x point x 2, of the homogeneous `points`."""
    pixels = points @ projections.mT
    return pixels[..., :2] / pixels[..., 2:]


def measure_track(directory: Path) -> None:
    """Solve and track a clip, then triangulate the boxes' corners from their true pixels in the tracked cameras."""
    cameras = [room_scene.create_orbit_camera(index, 1000, CLIP_SIZE) for index in range(CLIP_FRAME_COUNT)]
    path = save_video(directory / "clip.mp4", [room_scene.render_photo(camera) for camera in cameras])
    keyframes = read_capture(path).views
    start = time.process_time()
    views = track_camera(keyframes, NULL_PROGRESS)
    seconds = (time.process_time() - start) / CLIP_FRAME_COUNT
    corners = np.insert(np.reshape(room_scene.BOXES, (-1, 3)), 3, 1, axis=1)
    expected_pixels = project_points(np.array([cameras[view.frame or 0].projection for view in views]), corners)
    projections = np.array([view.camera.projection for view in views])
    rows = expected_pixels[..., None] * projections[:, None, 2:] - projections[:, None, :2]
    points = np.linalg.svd(rows.swapaxes(0, 1).reshape(len(corners), -1, 4))[2][:, -1]
    errors = np.linalg.norm(project_points(projections, points) - expected_pixels, axis=-1)
    print(f"{len(views)} of {CLIP_FRAME_COUNT} frames from {len(keyframes)} keyframes, {seconds:.3f} CPU s a frame")
    print(f"reprojection error: median {np.median(errors):.2f} px, max {errors.max():.2f} px")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", type=Path)
    parser.add_argument("--shuffle", action="store_true", help="give the images file names in a random order")
    parser.add_argument("--track", action="store_true", help="measure the camera track instead")
    arguments = parser.parse_args()
    if arguments.track:
        with tempfile.TemporaryDirectory() as directory:
            measure_track(Path(directory))
        return
    print("|", *(f"{column} |" for column in COLUMNS), "\n" + "|---" * len(COLUMNS) + "|")
    for scene in arguments.scenes:
        with tempfile.TemporaryDirectory() as directory:
            measure_scene(scene, Path(directory).resolve(), shuffle=arguments.shuffle)


if __name__ == "__main__":
    main()
