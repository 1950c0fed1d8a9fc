"""Black, blue and white regions, as surfaces and as background, in ray-traced scenes with exact depth. Z is up."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import LoadedImage
from snapsplat.ops.devices import CPU
from snapsplat.ops.posed_image import PosedImage
from snapsplat.stereo.background_mask import compute_background_mask, propagate_background_regions
from snapsplat.stereo.solve import estimate_geometry
from synthetic import create_camera

BLACK, BLUE, WHITE, OVERCAST = (3, 3, 3), (110, 160, 235), (252, 252, 252), (222, 224, 228)
TEXTURED = None
SIZE = 160, 120


def intersect_box(low, high, origin, rays):
    bounds = (np.array([low, high])[:, None, None] - origin) / rays
    entry, exit_depth = bounds.min(0).max(-1), bounds.max(0).min(-1)
    return np.where((entry <= exit_depth) & (entry > 0), entry, np.inf)


def intersect_sphere(center, radius, origin, rays):
    offset = origin - center
    a, b, c = (rays**2).sum(-1), rays @ offset, offset @ offset - radius**2
    return np.nan_to_num((-b - np.sqrt(b * b - a * c)) / a, nan=np.inf)


def create_box(low, high, color=TEXTURED):
    return partial(intersect_box, low, high), color


def create_trees():
    """Return trunks and crowns at several heights and depths."""
    rng, shapes = np.random.default_rng(0), []
    for x in np.linspace(-2.6, 2.6, 8):
        y, height = rng.uniform(0.2, 2), rng.uniform(1.2, 2.1)
        shapes.append(create_box((x - 0.08, y, 0), (x + 0.08, y + 0.1, height)))
        centers = np.array([x, y, height]) + rng.uniform(-0.25, 0.25, (4, 3))
        shapes += [(partial(intersect_sphere, center, 0.25), TEXTURED) for center in centers]
    return [*shapes, create_box((-9, 2.2, 0), (9, 2.4, 1.5))]


FLOOR, WALL = create_box((-9, -9, -1), (9, 3, 0)), create_box((-9, 1.6, 0), (9, 2, 9))
BALL = partial(intersect_sphere, (0.9, 0, 0.4), 0.4), TEXTURED


def trace_shapes(shapes, background_color, camera):
    """Return the image, the depth, and the mask of the textureless pixels, which include the background."""
    u, v = np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)
    rays = np.stack([u, v, np.ones_like(u)], -1) @ (camera.pose[:3, :3] @ np.linalg.inv(camera.intrinsics)).T
    with np.errstate(all="ignore"):
        depths = np.stack([np.full_like(u, 1e3), *(intersect(camera.position, rays) for intersect, _ in shapes)])
    colors = np.array([background_color, *(color or (-1, -1, -1) for _, color in shapes)])[depths.argmin(0)]
    points, rng, texture = camera.position + rays * depths.min(0)[..., None], np.random.default_rng(0), 110.0
    for frequency in np.geomspace(4, 30, 40):
        direction = rng.normal(size=3)
        wave = np.sin(points @ (frequency * direction / np.linalg.norm(direction)) + rng.uniform(0, 7))
        texture = texture + 7 * wave[..., None] * rng.uniform(0.4, 1.2, 3)
    return np.where(colors < 0, texture, colors).clip(0, 255).astype(np.uint8), depths.min(0), colors[..., 0] >= 0


def create_level_camera(degrees):
    """Return a camera at a height of 1.3 that looks horizontally."""
    azimuth, camera = np.radians(degrees), create_camera(degrees, SIZE)
    right, forward = (np.cos(azimuth), np.sin(azimuth), 0), np.array([-np.sin(azimuth), np.cos(azimuth), 0])
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, (0, 0, -1), forward, (0, 0, 1.3) - 4 * forward])
    return replace(camera, pose=pose)


def solve_scene(shapes, background_color):
    cameras = [create_level_camera(degrees) for degrees in (-6, 6)]
    images = [LoadedImage(str(i), c, trace_shapes(shapes, background_color, c)[0]) for i, c in enumerate(cameras)]
    return estimate_geometry(Path("scene"), images, max(SIZE), CPU, NULL_PROGRESS), cameras


def measure_textureless_region(shapes, background_color=BLACK):
    """Return, for the interior of the textureless pixels of both views: the mask, the depth and the true depth."""
    (geometry, cameras), columns = solve_scene(shapes, background_color), []
    for view, camera in zip(geometry.views, cameras, strict=True):
        _, true_depth, is_textureless = trace_shapes(shapes, background_color, camera)
        interior = cv2.erode(is_textureless.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
        mask, depth = compute_background_mask(view.posed_image).numpy(), geometry.unit / view.inverse_depth.numpy()
        columns.append([mask[interior], depth[interior], true_depth[interior]])
    return map(np.concatenate, zip(*columns, strict=True))


SURFACE_SCENES = {
    "television": [FLOOR, WALL, BALL, create_box((-1.2, 1.55, 0.9), (0.8, 1.6, 2.2), BLACK)],
    "cropped television": [FLOOR, WALL, BALL, create_box((-4, 1.55, 1.2), (-0.6, 1.6, 2.4), BLACK)],
    "black car": [FLOOR, WALL, create_box((-1, -0.2, 0), (1, 0.2, 1.2), BLACK)],
    "black jacket across two borders": [FLOOR, WALL, create_box((-4, -0.4, 0), (0.5, -0.3, 1.8), BLACK)],
    "blue object": [FLOOR, WALL, create_box((-0.7, 0, 0.8), (0.7, 0.1, 5), BLUE)],
    "blue wall with a poster": [
        create_box((-9, 1.6, 0), (9, 2, 9), BLUE),
        create_box((-9, 1.55, -1), (9, 1.6, 1.2)),
        create_box((-0.7, 1.55, 1.8), (0.7, 1.6, 2.6)),
    ],
}
# One edge does not determine the slope of these surfaces.
ROOM_SCENES = {
    "blue wall": [FLOOR, BALL, create_box((-9, 1.6, 0), (9, 2, 9), BLUE)],
    "white wall": [FLOOR, BALL, create_box((-9, 1.6, 0), (9, 2, 9), WHITE)],
    "white ceiling": [
        FLOOR,
        WALL,
        BALL,
        create_box((-3, -9, 0), (-1.9, 2, 9)),
        create_box((-9, -9, 2.4), (9, 9, 3), WHITE),
    ],
}


@pytest.mark.parametrize("name", SURFACE_SCENES)
def test_a_textureless_surface_keeps_its_depth(name):
    is_background, depth, true_depth = measure_textureless_region(SURFACE_SCENES[name])
    assert not is_background.any()
    assert np.median(np.abs(depth / true_depth - 1)) < 0.04


@pytest.mark.parametrize("name", ROOM_SCENES)
def test_a_blank_wall_or_ceiling_is_not_sky(name):
    is_background, _, _ = measure_textureless_region(ROOM_SCENES[name])
    assert not is_background.any()


@pytest.mark.parametrize("color", [BLACK, BLUE, WHITE, OVERCAST])
def test_a_sky_of_any_color_is_placed_behind_the_trees(color):
    is_background, depth, _ = measure_textureless_region([FLOOR, *create_trees()], color)
    assert is_background.mean() > 0.9
    assert np.mean(depth > 9) > 0.9  # the scene ends at a depth of 6.5


def test_a_black_backdrop_is_also_background_in_an_opening_of_the_subject():
    columns = [create_box((x, 0, 0.4), (x + 0.4, 0.4, 2)) for x in (-0.9, 0.5)]
    beams = [create_box((-0.9, 0, z), (0.9, 0.4, z + 0.4)) for z in (0.4, 1.8)]
    is_background, depth, _ = measure_textureless_region(columns + beams)
    assert is_background.all()
    assert np.mean(depth > 6) > 0.98


@pytest.mark.parametrize(("background_color", "expected"), [(BLACK, True), (BLUE, False)])
def test_black_in_a_moving_region_is_background_only_in_front_of_a_black_backdrop(background_color, expected):
    def create_frame(left, subject_color):
        pixels = np.full((120, 160, 3), background_color, np.uint8)
        pixels[40:, left : left + 40] = subject_color
        return PosedImage.from_loaded_image(LoadedImage("frame", create_camera(0), pixels), *SIZE, CPU)

    regions, motion_mask = torch.zeros(2, 120, 160, dtype=torch.bool), torch.zeros(120, 160, dtype=torch.bool)
    regions[int(background_color == BLUE)], motion_mask[36:, 16:124] = True, True
    regions[:, 40:, 20:60] = False
    key_image = replace(create_frame(20, (150, 90, 60)), background_regions=regions)
    mask = compute_background_mask(propagate_background_regions(key_image, create_frame(80, BLACK), motion_mask))
    assert mask[45:, 25:55].all()  # disoccluded
    assert (mask[45:, 85:115] == expected).all()
