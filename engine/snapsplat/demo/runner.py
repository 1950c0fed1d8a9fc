"""`snapsplat demo`: reconstruct the sample or a procedural orbit, and render it from a novel viewpoint."""

from dataclasses import asdict
from pathlib import Path

from snapsplat.core.camera_path import interpolate_camera
from snapsplat.core.cameras import Camera
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import Settings
from snapsplat.core.views import Capture, View
from snapsplat.demo import SAMPLE
from snapsplat.export.image_sequence import write_png

FORWARD_OFFSET_METERS = 0.3
ORBIT_SEED, ORBIT_VIEW_COUNT, ORBIT_WIDTH_PX = 5, 36, 384


def create_novel_camera(left: Camera, right: Camera) -> Camera:
    """Return the camera halfway between `left` and `right`, moved forward by FORWARD_OFFSET_METERS."""
    midpoint_camera = interpolate_camera([left, right], 0.5)
    return midpoint_camera.with_origin(-FORWARD_OFFSET_METERS * midpoint_camera.pose[:3, 2])


def write_orbit_capture(directory: Path, progress: Progress) -> Path:
    """Render the procedural orbit into `directory`, and return the path of its camera file."""
    from snapsplat.capture.transforms_writer import write_transforms
    from snapsplat.procedural.orbit import generate_orbit

    progress.step("Rendering the orbit", 0, 0)
    views = []
    for image in generate_orbit(ORBIT_SEED, ORBIT_VIEW_COUNT, ORBIT_WIDTH_PX):
        views.append(View(image.name, image.camera, directory / "images" / image.name))
        write_png(views[-1].photo, image.pixels)
    camera_path = directory / "transforms.json"
    write_transforms(Capture(camera_path, tuple(views)), camera_path)
    return camera_path


def run_demo(
    output_directory: Path, settings: Settings, progress: Progress = NULL_PROGRESS, use_orbit: bool = False
) -> tuple[Path, Path]:
    """Reconstruct the sample or the orbit into `output_directory`. Return the paths of the splats and the render."""
    # Imported late, so that the self test can report a broken torch or OpenCV installation.
    from snapsplat.capture.loader import read_capture
    from snapsplat.pipeline import api

    splats_path, image_path = output_directory / "splats.ply", output_directory / "new-view.png"
    capture = read_capture(write_orbit_capture(output_directory / "orbit", progress) if use_orbit else SAMPLE)
    splats = api.reconstruct(capture, splats_path, progress=progress, **asdict(settings))
    left, right = capture.views[1].camera, capture.views[2].camera
    camera = interpolate_camera([left, right], 0.5) if use_orbit else create_novel_camera(left, right)
    write_png(image_path, api.render(splats, camera, device=settings.device, rasterizer=settings.rasterizer))
    return splats_path, image_path
