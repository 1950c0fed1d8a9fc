"""Time the readers, and measure the accuracy of solved cameras and the effect of the input format on PSNR.

python benchmarks/inputs.py speed
python benchmarks/inputs.py solve SCENE...                 directories whose transforms.json is the ground truth
python benchmarks/inputs.py formats SCENE --scorer FILE    one image pair, stored in several formats
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import pillow_heif
from PIL import Image

from snapsplat import Capture, View, reconstruct
from snapsplat.capture.loader import read_cameras, read_capture, solve_image_poses
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.views import Distortion

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import camera_files
import synthetic

PHONE_SIZE = (4032, 3024)
LOADED_SIDE_PX = 2048  # the long side that the default settings load
BARREL_COEFFICIENTS = (-0.12, 0.04, 0.001, -0.002)


def print_timing(label: str, function: Callable[[], object]) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    print(f"{label:56} {time.perf_counter() - wall:7.3f} s {time.process_time() - cpu:7.3f} CPU s", flush=True)


def load_images(views: Sequence[View]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(load_image, max_size=LOADED_SIDE_PX), views))


def decode_with_opencv(paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: cv2.resize(cv2.imread(path), (2016, 1512), interpolation=cv2.INTER_AREA), paths))


def measure_speed(directory: Path) -> None:
    for camera_count in (10, 2000):
        cameras = [synthetic.create_camera(degrees) for degrees in np.linspace(0, 360, camera_count)]
        (model := directory / str(camera_count)).mkdir()
        camera_files.create_colmap_model(cameras, [f"{i}.jpg" for i in range(camera_count)]).write_binary(model)
        print_timing(f"COLMAP, {camera_count} cameras", partial(read_capture, model))
        write_transforms(read_cameras(model), model / "transforms.json")
        print_timing(f"transforms.json, {camera_count} cameras", partial(read_capture, model))

    camera = synthetic.create_camera(0, PHONE_SIZE)
    smooth = cv2.resize(synthetic.trace_scene(camera.limit_size(1008))[0], PHONE_SIZE)
    noisy = Image.fromarray(cv2.add(smooth, np.random.default_rng(0).integers(0, 8, smooth.shape, np.uint8)))
    noisy.save(directory / "photo.jpg", quality=92)
    view = View("photo", camera, directory / "photo.jpg")
    print_timing("30 JPEGs of 12 MP to half size", partial(load_images, [view] * 30))
    print_timing(
        "  with undistortion",
        partial(load_images, [replace(view, lens=Distortion("opencv", BARREL_COEFFICIENTS))] * 30),
    )
    print_timing("  OpenCV's imread and resize, for comparison", partial(decode_with_opencv, [view.photo] * 30))
    pillow_heif.from_pillow(noisy).save(directory / "photo.heic", enc_params={"preset": "ultrafast"})
    print_timing(
        "5 HEICs of 12 MP to half size", partial(load_images, [replace(view, photo=directory / "photo.heic")] * 5)
    )

    with av.open(directory / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=640, height=360, options={"g": "30", "preset": "veryfast"})
        for degrees in np.linspace(-40, 40, 90):
            pixels = synthetic.trace_scene(synthetic.create_camera(degrees, (640, 360), 4 + np.sin(degrees / 15) / 2))[
                0
            ]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    print_timing("Cameras from 90 frames of 640 x 360 video", partial(read_capture, directory / "clip.mp4"))


def measure_pose_error(scene: Path) -> None:
    expected_views = {view.name: view for view in read_cameras(scene).views}
    start = time.perf_counter()
    solved = solve_image_poses([view.photo for view in expected_views.values()]).views
    seconds = time.perf_counter() - start
    error = camera_files.compute_max_rotation_error_degrees(
        [view.camera for view in solved], [expected_views[view.name].camera for view in solved]
    )
    summary = f"{len(solved)} of {len(expected_views)} registered"
    print(f"{scene.name:14} {summary}, max error {error:.2f} degrees, {seconds:.1f} s")


def write_distorted_view(view: View, path: Path) -> View:
    """Write the view's image with barrel distortion applied to `path`, and return the distorted view."""
    camera = view.camera
    grid = np.indices((camera.height, camera.width))[::-1].reshape(2, -1).T[:, None] + 0.5
    coords = cv2.undistortPoints(grid, camera.intrinsics, np.array(BARREL_COEFFICIENTS), P=camera.intrinsics) - 0.5
    coords = coords.reshape(camera.height, camera.width, 2).astype(np.float32)
    pixels = cv2.remap(np.array(Image.open(view.photo)), coords, None, cv2.INTER_LANCZOS4, None, cv2.BORDER_REPLICATE)
    Image.fromarray(pixels).save(path, quality=98, subsampling=0)
    return replace(view, photo=path, lens=Distortion("opencv", BARREL_COEFFICIENTS))


def write_rotated_view(view: View, path: Path) -> View:
    """Write the view's image to `path`, rotated by 90 degrees with EXIF orientation 6, and return the new view."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(view.photo).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98, subsampling=0)
    return replace(view, photo=path)


def compare_formats(scene: Path, scorer: Path, directory: Path) -> None:
    views = read_capture(scene, views=json.loads((scene / "cases.json").read_text())["pair"]["inputs"]).views
    variants = {variant: directory / variant for variant in ("transforms.json", "COLMAP", "distorted", "EXIF-rotated")}
    for path in variants.values():
        path.mkdir()
    write_transforms(Capture(scene, views), variants["transforms.json"] / "transforms.json")
    model = camera_files.create_colmap_model([view.camera for view in views], [view.name for view in views])
    model.write_binary(variants["COLMAP"])
    for view in views:
        (variants["COLMAP"] / view.name).write_bytes(view.photo.read_bytes())
    for variant, write_view in (("distorted", write_distorted_view), ("EXIF-rotated", write_rotated_view)):
        converted_views = tuple(write_view(view, variants[variant] / view.name) for view in views)
        write_transforms(Capture(scene, converted_views), variants[variant] / "transforms.json")
    for variant, path in variants.items():
        reconstruct(path, path / "out.ply")
        command = [sys.executable, scorer, "score", scene, "pair", path / "out.ply"]
        print(f"{variant:16} {json.loads(subprocess.check_output(command))['psnr']:.2f} dB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("speed", "solve", "formats"))
    parser.add_argument("scenes", nargs="*", type=Path)
    parser.add_argument("--scorer", type=Path, help="a script that takes `score SCENE CASE PLY` and prints JSON")
    arguments = parser.parse_args()
    if arguments.job != "speed" and not (arguments.scenes and (arguments.job == "solve" or arguments.scorer)):
        parser.error("solve needs scenes, and formats needs a scene and --scorer")
    with tempfile.TemporaryDirectory() as directory:
        if arguments.job == "speed":
            measure_speed(Path(directory))
        elif arguments.job == "formats":
            compare_formats(arguments.scenes[0], arguments.scorer, Path(directory))
        else:
            for scene in arguments.scenes:
                measure_pose_error(scene)


if __name__ == "__main__":
    main()
