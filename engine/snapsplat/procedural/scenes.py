"""Generate the images, cameras and depth maps of a scene from a seed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.views import LoadedImage
from snapsplat.procedural.cameras import perturb_principal_points, sample_cameras
from snapsplat.procedural.capture_errors import add_capture_errors
from snapsplat.procedural.layouts import LAYOUTS
from snapsplat.procedural.sampling import sample_log_uniform
from snapsplat.procedural.scene_builder import SceneBuilder
from snapsplat.procedural.sensor import SensorModel
from snapsplat.procedural.tracer import RayTracer

SCENE_KINDS = tuple(LAYOUTS)
# A whole scene in a small image has three times as many depth edges per pixel as a photo at the working resolution.
ZOOM_RANGE = (1.2, 2.6)


@dataclass(frozen=True, eq=False)
class ProceduralScene:
    inputs: list[LoadedImage]
    targets: list[LoadedImage]  # without noise or JPEG compression, at the mean exposure of the inputs
    depths: list[NDArray[np.float32]]  # per input, the z-depth at each pixel center; inf where the ray misses


def generate_scene(
    seed: int, long_side: int = 384, *, kind: str | None = None, time: float = 0.0, realistic: bool = False
) -> ProceduralScene:
    """Render the scene of `seed` with `long_side` pixels on the long side. The scene does not depend on `long_side`.

    `kind` is one of SCENE_KINDS, or None to sample one. `time` (seconds) animates the person of a "figure" scene only.
    A `realistic` scene is also zoomed in, and has photographs as textures and capture errors in all images.
    """
    if kind is not None and kind not in SCENE_KINDS:
        raise InputError(f"kind must be one of {', '.join(SCENE_KINDS)}, not {kind!r}")
    layout_rng, camera_rng, content_rng, sensor_rng = np.random.default_rng(seed).spawn(4)
    layout_weights = np.array([layout.sampling_weight for layout in LAYOUTS.values()])
    layout = LAYOUTS[kind or layout_rng.choice(SCENE_KINDS, p=layout_weights / layout_weights.sum())]
    zoom = sample_log_uniform(camera_rng, *ZOOM_RANGE) if realistic else 1.0
    input_cameras, target_cameras = sample_cameras(camera_rng, layout.framing, long_side, zoom)
    camera_positions = np.array([camera.position for camera in input_cameras + target_cameras])
    builder = SceneBuilder(content_rng, camera_positions, time, use_photographs=realistic)
    layout.build(builder)
    tracer, sensor = RayTracer(builder), SensorModel(sensor_rng, len(input_cameras))
    perturbed_cameras = perturb_principal_points(camera_rng, input_cameras)
    inputs = [
        LoadedImage(f"input{i}", perturbed_cameras[i], sensor.render_noisy_image(tracer.render_radiance(camera), i))
        for i, camera in enumerate(input_cameras)
    ]
    targets = [
        LoadedImage(f"target{i}", camera, sensor.render_clean_image(tracer.render_radiance(camera)))
        for i, camera in enumerate(target_cameras)
    ]
    if realistic:
        images = add_capture_errors(sensor_rng, inputs + targets)
        inputs, targets = images[: len(inputs)], images[len(inputs) :]
    return ProceduralScene(inputs, targets, [tracer.render_depth(camera) for camera in input_cameras])
