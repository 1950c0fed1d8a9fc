"""The kinds of scene. The cameras are placed first, on the -y side, and the set is built around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from snapsplat.procedural import textures
from snapsplat.procedural.cameras import Framing
from snapsplat.procedural.chance import pick, spread
from snapsplat.procedural.props import UP, contraption, furniture, lump, person, pile, plant, vase, yaw
from snapsplat.procedural.shapes import BOX, CYLINDER, Floats
from snapsplat.procedural.stage import BUILT, NATURAL, PRINTED, Stage

Prop = Callable[[Stage, Floats, float, list[int]], None]


@dataclass(frozen=True)
class Layout:
    build: Callable[[Stage], None]
    framing: Framing
    share: float  # of scenes, when no kind is asked for


def _room(stage: Stage) -> None:
    _walls(stage, 0.0)
    _scatter(stage, [furniture, furniture, furniture, pile, pile, lump, vase, plant], 12, 2.2, (0.25, 0.65))


def _figure(stage: Stage) -> None:
    _walls(stage, 0.0)
    _scatter(stage, [furniture, pile, plant], 7, 2.4, (0.25, 0.55), keep_out=1.4)
    person(stage)


def _table(stage: Stage) -> None:
    rng = stage.rng
    if rng.random() < 0.5:
        _walls(stage, -0.75)
    else:
        _outdoors(stage, -0.75)
    _scatter(stage, [furniture, plant, pile], 12, 3.2, (0.3, 0.7), keep_out=1.6, floor=-0.75)
    top = stage.material(0.6, BUILT + PRINTED, contrast=spread(rng, 0.2, 0.6), mirror=_polish(stage))
    half = (*rng.uniform(0.45, 1.0, 2), 0.02)
    stage.add(int(rng.choice([BOX, CYLINDER])), -0.02 * UP, half, top, yaw(rng.uniform(0, 7)))
    stage.add(CYLINDER, -0.39 * UP, (0.08, 0.08, 0.36), top)
    subject: Prop = pick(rng, [contraption, contraption, plant, vase, lump])
    subject(stage, 0 * UP, 0.16, stage.palette(0.25, 4))
    _scatter(stage, [pile, pile, vase, lump, contraption], int(rng.integers(4, 14)), 0.35, (0.025, 0.09), keep_out=0.15)
    stage.extent = 1.2


def _terrain(stage: Stage) -> None:
    rng = stage.rng
    _sky(stage)
    # The mesh is finest near the cameras; the hills grow with distance, and stay below the cameras near by.
    ticks = np.sinh(np.linspace(-4, 4, 64, dtype=np.float32)) * 4
    x, y = np.meshgrid(ticks, ticks, indexing="ij")
    relief = textures.noise(rng, rng.uniform(1.9, 2.4))
    near, far = (cv2.remap(relief, y * k, x * k, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP) for k in (5, 1))
    z = near * rng.uniform(0.2, 1.2) + far * rng.uniform(0.04, 0.14) * np.hypot(x, y)
    z -= z[32, 32]
    for eye in stage.eyes:
        z = np.minimum(z, eye[2] - 1.8 + 0.02 * ((x - eye[0]) ** 2 + (y - eye[1]) ** 2))
    grid = np.dstack([x, y, z]).astype(float)
    stage.sheet(grid, _soil(stage, 7))
    rocks, built = [_soil(stage, 3) for _ in range(3)], stage.palette(3, 4)
    for at in grid[rng.integers(16, 48, 28), rng.integers(24, 54, 28)][: rng.integers(8, 29)]:
        size = spread(rng, 0.3, 2.0)
        prop, palette = [(lump, rocks), (plant, rocks), (lump, rocks), (pile, built)][rng.integers(4)]
        if stage.is_clear(at + size * UP, size):
            prop(stage, at - 0.2 * size * UP, size, palette)
    stage.extent = 18


def _foliage(stage: Stage) -> None:
    rng = stage.rng
    _outdoors(stage, 0.0)
    plant(stage, 0 * UP, 0.7, [], int(spread(rng, 300, 2500)))
    _scatter(stage, [plant], 16, 2.6, (0.25, 1.0))
    _scatter(stage, [lump, vase], 5, 2.0, (0.08, 0.3))
    if rng.random() < 0.5:
        rails = np.arange(-4, 4, spread(rng, 0.08, 0.3))[:, None] * [1, 0, 0] + [0, rng.uniform(0.4, 2), 0.6]
        stage.add(BOX, rails, (spread(rng, 0.006, 0.04), 0.01, 0.6), stage.material(1))
    palette = stage.palette(0.3, 4)
    for at in rng.uniform([-1.2, -0.8, 0.3], [1.2, 1.5, 1.5], (rng.integers(0, 6), 3)):
        if stage.is_clear(at, 0.2):
            contraption(stage, at, spread(rng, 0.06, 0.2), palette, 4)


def _object(stage: Stage) -> None:
    palette = [
        stage.material(0.35, contrast=stage.rng.uniform(0.3, 0.8)),
        *stage.palette(0.35, int(stage.rng.integers(1, 5))),
    ]
    contraption(stage, 0 * UP, 0.3, palette, int(stage.rng.integers(30, 80)))
    stage.extent = 0.6


def _scatter(
    stage: Stage,
    props: Sequence[Prop],
    count: int,
    reach: float,
    sizes: tuple[float, float],
    keep_out: float = 0.0,
    floor: float = 0.0,
) -> None:
    rng, palette = stage.rng, stage.palette(2 * sizes[1], 7)
    for _ in range(count):
        at, size = np.array([*rng.uniform([-reach, -0.5 * reach], reach), floor]), spread(rng, *sizes)
        if np.hypot(*at[:2]) >= keep_out and stage.is_clear(at + size * UP, size):
            pick(rng, props)(stage, at, size, palette)


def _walls(stage: Stage, floor: float) -> None:
    rng, facing = stage.rng, yaw(stage.rng.uniform(0, 7))
    height = max(rng.uniform(2.4, 3.2), stage.eyes[:, 2].max() - floor + 0.3)
    paint = stage.plain(np.exp(rng.normal(0.05, 0.1) * np.array([1, 0, -1])) * rng.uniform(0.4, 0.8))
    boards = stage.material(1.8, BUILT, contrast=spread(rng, 0.15, 0.5), mirror=_polish(stage) * (floor == 0))
    stage.add(BOX, (floor - 0.1) * UP, (30, 30, 0.1), boards, facing, casts=False)
    stage.add(BOX, (floor + height + 0.1) * UP, (30, 30, 0.1), paint, facing, casts=False)
    if rng.random() < 0.6:
        rug = stage.material(1.2, (*PRINTED[::2], textures.weave), contrast=rng.uniform(0.3, 0.7))
        stage.add(BOX, (*rng.normal(0, 0.5, 2), floor), (*rng.uniform(0.7, 1.6, 2), 0.012), rug, facing)
    trim, daylight = stage.plain(), stage.material(2, NATURAL, colour=(0.9, 1, 1), glow=spread(rng, 1.5, 8))
    for side in range(4):
        axes = facing @ yaw(side * np.pi / 2)
        distance = max(rng.uniform(1.8, 3), (stage.eyes @ axes[:, 1]).max() + 0.4)

        def hang(
            x: float,
            z: float,
            half: tuple[float, float, float],
            material: int,
            axes: Floats = axes,
            distance: float = distance,
        ) -> None:
            stage.add(BOX, axes @ [x, distance, floor + z], half, material, axes, casts=0.03 < half[1] < 1)

        hang(0, height / 2, (30, 0.001, height / 2), paint if rng.random() < 0.75 else stage.material(1.6))
        hang(0, 0.05, (30, 0.015, 0.05), trim)
        for x in np.arange(-3.3, 3.4, 1.1) + rng.normal(0, 0.15, 7):
            sort, (wide, tall), z = rng.random(), rng.uniform(0.2, 0.5, 2), rng.uniform(1.1, 1.7)
            if sort < 0.35:
                hang(x, z, (wide + 0.03, 0.02, tall + 0.03), trim)
                hang(x, z, (wide, 0.022, tall), stage.material(1.0, PRINTED, contrast=0.8))
            elif sort < 0.5:
                hang(x, 1.5, (wide, 0.01, 0.6), daylight)
                for offset in -1, 0, 1:
                    hang(x + offset * wide, 1.5, (0.02, 0.03, 0.62), trim)
                    hang(x, 1.5 + offset * 0.6, (wide, 0.028, 0.02), trim)
            elif sort < 0.7 and stage.is_clear(axes @ [x, distance, floor + 1], 0.6):
                hang(x, 2 * tall, (wide + 0.1, rng.uniform(0.2, 0.45), 2 * tall), stage.material(1.2))
    stage.lamp = np.array([*rng.normal(0, 1.2, 2), floor + 2])


def _outdoors(stage: Stage, floor: float) -> None:
    rng = stage.rng
    _sky(stage)
    stage.add(BOX, (floor - 0.1) * UP, (40, 40, 0.1), _soil(stage, 2), casts=False)
    for azimuth in np.linspace(-1.7, 1.7, 9):
        facing, half = yaw(azimuth), rng.uniform([1.5, 1, 0.5], [3, 2, 3.5])
        at = facing[:, 1] * rng.uniform(8, 16) + floor * UP
        if rng.random() < 0.35:
            stage.add(BOX, at + half[2] * UP, half, stage.material(3, BUILT), facing, casts=False)
        else:
            plant(stage, at - UP, half[0], [])


def _sky(stage: Stage) -> None:
    blue = np.array([0.3, 0.55, 1.0]) ** stage.rng.uniform(0, 1.3) * spread(stage.rng, 0.7, 1.8)
    stage.sky = stage.material(5, [textures.clouds], colour=blue, contrast=spread(stage.rng, 0.02, 0.35))


def _soil(stage: Stage, tile: float) -> int:
    colour = stage.rng.choice([[0.14, 0.19, 0.06], [0.27, 0.2, 0.12], [0.24, 0.23, 0.21]]) * spread(stage.rng, 0.6, 1.6)
    return stage.material(tile, NATURAL, colour=colour, contrast=stage.rng.uniform(0.3, 0.7), chroma=0.2)


def _polish(stage: Stage) -> float:
    return stage.rng.uniform(0.2, 1) * (stage.rng.random() < 0.4)


LAYOUTS = {
    "room": Layout(_room, Framing(0.9, 1.7, (2, 22), (45, 85)), 3),
    "table": Layout(_table, Framing(0.12, 0.4, (10, 50), (20, 75)), 3),
    "terrain": Layout(_terrain, Framing(1.5, 6.0, (4, 28), (30, 85)), 1.2),
    "foliage": Layout(_foliage, Framing(0.7, 1.2, (3, 35), (30, 80)), 1.6),
    "object": Layout(_object, Framing(0.3, 0.42, (0, 45), (20, 55)), 1.2),
    "figure": Layout(_figure, Framing(1.05, 1.25, (0, 15), (35, 75)), 0.8),
}
