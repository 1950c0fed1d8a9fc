"""Training scenes: the stereo geometry of some input views, and held-out target views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from snapsplat.capture.preprocess import load_image
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import Capture, LoadedImage
from snapsplat.ops.posed_image import PosedImage, to_uint8_image
from snapsplat.procedural.scenes import generate_scene
from snapsplat.stereo.solve import Geometry, estimate_geometry

# Target size over input size, sampled uniformly per scene. Factors above 1 train SubSplat's super-resolution.
INPUT_DOWNSCALE_FACTORS = (1, 1, 1, 1, 1, 1, 2, 4)
MAX_POOL_SIZE = 200  # each step samples from this many most recent scenes
INITIAL_POOL_SIZE = 80
STEPS_PER_NEW_SCENE = 24
MAX_ATTEMPT_COUNT = 20  # scenes sampled per seed until stereo succeeds on one


@dataclass(frozen=True, eq=False)
class TrainingScene:
    geometry: Geometry
    targets: list[PosedImage]  # with cameras in the geometry's local frame
    depths: list[NDArray[np.float32]] | None  # ground truth per view, at the targets' size and in the capture's unit


def create_training_scene(
    captures: Sequence[Capture], seed: int, resolution: int, device: torch.device, realistic: bool = False
) -> TrainingScene:
    """Sample views from one of `captures`, or generate a procedural scene if there are none, and run stereo.

    `realistic` is passed to `generate_scene`.
    """
    rng, target_size = np.random.default_rng(seed), 2 * resolution
    for attempt in count(1):
        downscale_factor = int(rng.choice(INPUT_DOWNSCALE_FACTORS))
        working_resolution = resolution // 2 if downscale_factor == 4 else resolution
        if captures:
            capture = captures[int(rng.integers(len(captures)))]
            source, (inputs, targets), depths = capture.source, _sample_view_split(capture, target_size, rng), None
        else:
            scene = generate_scene(int(rng.integers(1 << 31)), target_size, realistic=realistic)
            source, inputs, targets, depths = Path("procedural scenes"), scene.inputs, scene.targets, scene.depths
        try:
            inputs = [_downscale_image(image, target_size // downscale_factor) for image in inputs]
            geometry = estimate_geometry(source, inputs, working_resolution, device, NULL_PROGRESS)
        except InputError:
            if attempt == MAX_ATTEMPT_COUNT:
                raise
            continue
        posed_targets = [
            PosedImage.from_loaded_image(image, image.camera.width, image.camera.height, device) for image in targets
        ]
        local_targets = [replace(target, camera=geometry.to_local_camera(target.camera)) for target in posed_targets]
        used_indices = [i for i, image in enumerate(inputs) if image.name not in geometry.left_out]
        return TrainingScene(geometry, local_targets, depths and [depths[i] for i in used_indices])
    raise AssertionError


def _sample_view_split(
    capture: Capture, long_side: int, rng: np.random.Generator
) -> tuple[list[LoadedImage], list[LoadedImage]]:
    """Load 3 to 7 adjacent views as (inputs, targets). The one or two views nearest their centroid are the targets."""
    if len(capture.views) < 3:
        raise InputError(f"{capture.source}: training needs 3 or more views to hold one out, not {len(capture.views)}")
    positions = np.array([view.camera.position for view in capture.views])
    indices = np.argsort(np.linalg.norm(positions - rng.choice(positions), axis=1))[: rng.integers(3, 8)]
    indices = indices[np.argsort(np.linalg.norm(positions[indices] - positions[indices].mean(0), axis=1))]
    images, target_count = [load_image(capture.views[i], long_side) for i in indices], 1 + (len(indices) > 4)
    return images[target_count:], images[:target_count]


def _downscale_image(image: LoadedImage, long_side: int) -> LoadedImage:
    camera = image.camera.limit_size(long_side)
    resized = PosedImage.from_loaded_image(image, camera.width, camera.height, torch.device("cpu"))
    mask = None if image.mask is None else resized.mask.numpy()
    return LoadedImage(image.name, camera, to_uint8_image(resized.image), mask)


def create_scene_sampler[SceneT](
    prepare_scene: Callable[[int], SceneT],
) -> Callable[[int, np.random.Generator], SceneT]:
    """Return a function of (step, rng) that samples a sliding window of scene indices, and caches `prepare_scene`.

    The window depends only on the step, so a resumed run samples the same scenes.
    """
    get_cached_scene = lru_cache(MAX_POOL_SIZE + MAX_POOL_SIZE // 4)(prepare_scene)

    def sample_scene(step: int, rng: np.random.Generator) -> SceneT:
        scene_count = INITIAL_POOL_SIZE + step // STEPS_PER_NEW_SCENE
        return get_cached_scene(int(rng.integers(max(0, scene_count - MAX_POOL_SIZE), scene_count)))

    return sample_scene
