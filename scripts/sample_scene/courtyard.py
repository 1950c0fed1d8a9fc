"""A sunny courtyard. The back wall stands at y = 0 and faces -Y; Z is up; lengths are in meters."""

import math
import random
from collections.abc import Iterator
from itertools import product

from mathutils import Matrix, Vector
from mesh_builder import MeshBuilder, Vector3, compose_transform, sample_jitter

DOOR_RADIUS = 0.56
DOOR_SILL_HEIGHT = 0.36
ARCH_SPRING_HEIGHT = 1.72  # the height at which the arch begins
ARCH_WIDTH = 0.26


def split_interval(start: float, end: float, min_length: float, max_length: float) -> Iterator[tuple[float, float]]:
    """Split the interval from `start` to `end` into segments of random length, and yield each (center, length)."""
    while start < end:
        length = random.uniform(min_length, max_length)
        if end - start - length < min_length:
            length = end - start
        yield start + length / 2, length
        start += length + 1e-6


class Courtyard:
    """Constructing it builds the geometry from a fixed seed, and links it to the current scene."""

    def __init__(self) -> None:
        random.seed(7)
        self.stone = MeshBuilder("b98a55 e0bd86 c9a273 efd9ae a98c6e d9a868", "9b7d5a", 0.3, bump_distance=0.035)
        self.cut_stone = MeshBuilder("e6d3b0 f3e6cb d6bd96", "b9a07c", 0.3, bump_distance=0.02)
        self.mortar = MeshBuilder("8d7c62", "5d6236", 0.4, (14, 14, 14))
        self.cobble = MeshBuilder("77726f a39683 bfae94 8a8b90 b08c70", "6c6a4c", 0.2, (14, 14, 14), 0.02)
        self.paint = MeshBuilder("157f93 2a9fac 1b8aa6", "a9b5a0", 0.2, (26, 26, 3), 0.004)
        self.wood = MeshBuilder("8a5a32 b98650 9c7048", "54371f", 0.35, (22, 22, 3), 0.004)
        self.slats = MeshBuilder("c79a5f dfba80 b88a55", "7d5732", 0.3, (4, 10, 40), 0.003)
        self.iron = MeshBuilder("2c2a2b", "70401f", 0.35, (30, 30, 30), 0.002)
        self.clay = MeshBuilder("c25f33 d97c48", "dcb08c", 0.25, (12, 12, 20), 0.004)
        self.blue = MeshBuilder("173f9c 2a62c4", "6f9bd8", 0.2, (18, 18, 18), 0.002)
        self.white = MeshBuilder("f1ead8 fdf9ee", "cfc3a4", 0.2, bump_distance=0.002)
        self.foliage = MeshBuilder("2d5a1c 4c8527 86ad35", "3b6b22")
        self.inner_foliage = MeshBuilder("1c3512", "10200c")
        self.pink = MeshBuilder("c2156f ee3f9a ff7fbf", "d92a86")
        self.red = MeshBuilder("d81f1a ff5233", "e8321f")
        self.orange = MeshBuilder("f57a0a ffa018", "f28c12", bump_distance=0.001)
        self.lemon = MeshBuilder("f7cf1c ffe648", "ead028", bump_distance=0.001)

        self.build_ground()
        self.build_wall(Matrix(), -3.0, 5.0, has_door=True)
        self.build_wall(compose_transform((-2.35, 0, 0), (0, 0, math.pi / 2)), -4.0, 0.0, has_door=False)
        self.build_doorway()
        self.build_window(compose_transform((1.85, -0.06, 1.62)))
        self.build_vine()
        self.build_lemon_tree(Vector((-1.5, -0.7, 0)))
        self.build_flower_pot((-0.95, -1.2, 0), 0.17, self.blue, self.white)
        self.build_flower_pot((-1.55, -1.55, 0), 0.21, self.clay, self.red)
        self.build_flower_pot((0.68, -0.52, DOOR_SILL_HEIGHT / 2), 0.12, self.clay, self.pink)
        self.build_barrel(Vector((1.4, -0.48, 0)))
        self.build_crate(compose_transform((1.2, -1.3, 0.02), (0, 0, 0.35)), self.orange)
        self.build_crate(compose_transform((1.92, -0.98, 0.13), (0.45, 0, -0.3)), self.lemon)
        for x, y in ((0.72, -1.52), (0.55, -1.36), (0.9, -1.78)):
            self.orange.add_sphere((x, y, 0.06), 0.046)
        for builder in vars(self).values():
            builder.link_to_scene()

    def build_ground(self) -> None:
        self.mortar.add_box(compose_transform((1, -3, -0.107)), (9, 8, 0.2))
        for y, depth in split_interval(-4.2, 0, 0.14, 0.2):
            for x, width in split_interval(-2.4, 5, 0.15, 0.3):
                transform = compose_transform(Vector((x, y, -0.04)) + sample_jitter(0.006), sample_jitter(0.04))
                self.cobble.add_box(transform, (width - 0.012, depth - 0.012, 0.12), 0.035, 0.012)

    def build_wall(self, base_transform: Matrix, left: float, right: float, *, has_door: bool) -> None:
        for z, height in split_interval(0, 3.9, 0.14, 0.25):
            height_above_spring = max(0.0, z - ARCH_SPRING_HEIGHT)
            opening_half_width = (
                math.sqrt(max(0.0, (DOOR_RADIUS + ARCH_WIDTH / 2) ** 2 - height_above_spring**2)) if has_door else 0.0
            )
            for start, end in (
                ((left, -opening_half_width), (opening_half_width, right)) if opening_half_width else ((left, right),)
            ):
                self.mortar.add_box(
                    base_transform @ compose_transform(((start + end) / 2, 0.1, z)), (end - start, 0.2, height + 0.02)
                )
                for x, width in split_interval(start, end, 0.2, 0.5):
                    transform = base_transform @ compose_transform(
                        (x, random.uniform(0.05, 0.075), z), sample_jitter(0.02)
                    )
                    self.stone.add_box(transform, (width - 0.012, 0.2, height - 0.012), 0.022, 0.012)

    def build_doorway(self) -> None:
        arch_radius = DOOR_RADIUS + ARCH_WIDTH / 2
        for side, (z, height) in product(
            (-1, 1), list(split_interval(DOOR_SILL_HEIGHT, ARCH_SPRING_HEIGHT, 0.22, 0.3))
        ):
            width = ARCH_WIDTH + random.uniform(0, 0.1)
            transform = compose_transform((side * (DOOR_RADIUS + width / 2), 0.08, z))
            self.cut_stone.add_box(transform, (width, 0.34, height - 0.008), 0.015, 0.004)
        inner, outer, wedge_angle = DOOR_RADIUS, DOOR_RADIUS + ARCH_WIDTH, math.pi / 9
        section = [(inner, -0.25), (outer, -0.25), (outer, 0.07), (outer - 0.02, 0.09), (inner + 0.02, 0.09)]
        for index in range(9):
            transform = compose_transform(
                (0, random.uniform(-0.01, 0), ARCH_SPRING_HEIGHT), (math.pi / 2, -index * wedge_angle - 0.008, 0)
            )
            self.cut_stone.add_revolved_surface(
                transform, [*section, (inner, 0.07), section[0]], wedge_angle - 0.016, 3
            )
        self.iron.add_box(compose_transform((0, 0.24, 1.4)), (2 * arch_radius + 0.3, 0.06, 2.8))
        for x, width in split_interval(-arch_radius, arch_radius, 0.13, 0.15):
            self.paint.add_box(compose_transform((x, 0.18, 1.4)), (width - 0.01, 0.05, 2.2), 0.008)
        for z in (0.7, 1.7):
            self.iron.add_box(compose_transform((0, 0.15, z)), (2 * arch_radius, 0.02, 0.055))
            for x in range(-4, 5):
                self.iron.add_sphere((x * 0.125, 0.14, z), 0.017)
        ring = [(0.06 + 0.011 * math.cos(a * math.tau / 8), 0.011 * math.sin(a * math.tau / 8)) for a in range(9)]
        self.iron.add_revolved_surface(compose_transform((0.3, 0.135, 1.18), (math.pi / 2, 0, 0)), ring)
        self.iron.add_sphere((0.3, 0.145, 1.25), 0.03)
        self.build_step(DOOR_SILL_HEIGHT / 2, 0.7, 12)
        self.build_step(DOOR_SILL_HEIGHT, 0.36, 10)

    def build_step(self, top: float, step_depth: float, tile_count: int) -> None:
        """Build a step whose riser is faced with painted tiles."""
        tile_size, half_width = 0.145, tile_count * 0.145 / 2
        self.cut_stone.add_box(
            compose_transform((0, 0.1 - step_depth / 2, top - 0.12)), (2 * half_width, step_depth + 0.19, 0.2)
        )
        for x, width in split_interval(-half_width - 0.02, half_width + 0.02, 0.26, 0.3):
            self.clay.add_box(
                compose_transform((x, 0.08 - step_depth / 2, top - 0.015)),
                (width - 0.008, step_depth + 0.2, 0.035),
                0.012,
            )
        for index in range(tile_count):
            tile = compose_transform(((index + 0.5) * tile_size - half_width, -step_depth, top - 0.105))
            self.white.add_box(tile, (tile_size - 0.004, 0.012, tile_size - 0.004), 0.003)
            for depth, (glaze_builder, size) in enumerate(
                ((self.blue, 0.092), (self.white, 0.062), (self.orange, 0.04))
            ):
                glaze_builder.add_box(
                    tile @ compose_transform((0, -0.004 - depth / 1e3, 0), (0, math.pi / 4, 0)),
                    (size, 0.008, size),
                    0.001,
                )
            for x, z in product((-0.054, 0.054), repeat=2):
                self.blue.add_box(tile @ compose_transform((x, -0.004, z)), (0.028, 0.008, 0.028), 0.001)

    def build_window(self, base_transform: Matrix) -> None:
        """Build closed shutters above a box of geraniums."""
        self.iron.add_box(base_transform @ compose_transform((0, 0.02, 0.35)), (0.74, 0.06, 0.8))
        for z in (-0.1, 0.82):
            self.cut_stone.add_box(base_transform @ compose_transform((0, 0, z)), (1.0, 0.14, 0.14), 0.015, 0.006)
        for x in (-0.34, -0.032, 0.032, 0.34):
            self.paint.add_box(base_transform @ compose_transform((x, -0.03, 0.36)), (0.058, 0.05, 0.78))
        for index in range(12):
            self.paint.add_box(
                base_transform @ compose_transform((0, -0.02, index * 0.065), (-0.5, 0, 0)), (0.7, 0.012, 0.062), 0.004
            )
        self.clay.add_box(base_transform @ compose_transform((0, -0.16, -0.13)), (0.8, 0.2, 0.17), 0.015)
        for x in (-0.3, -0.1, 0.1, 0.3):
            self.build_bush(base_transform @ Vector((x, -0.17, 0.02)), 0.13, self.red)

    def build_vine(self) -> None:
        """Build a bougainvillea that climbs from the corner over the arch."""
        for index in range(60):
            fraction = index / 60
            x, z = -2.1 + 2.9 * fraction**1.4, 1.75 + 0.95 * math.sin(fraction * 2.0)
            position = Vector((x + random.gauss(0, 0.1), -0.09, z + random.gauss(0, 0.2 * (1.3 - fraction))))
            self.foliage.add_leaves(position, (0.22, 0.07, 0.2), 130, 0.07)
            self.pink.add_leaves(position + Vector((0, -0.06, 0)) + sample_jitter(0.05), (0.14, 0.07, 0.11), 150, 0.042)

    def build_bush(self, position: Vector, radius: float, blossom_builder: MeshBuilder | None = None) -> None:
        self.inner_foliage.add_sphere(position, 0.8 * radius)
        self.foliage.add_leaves(position, [radius] * 3, round(14000 * radius**2), 0.07)
        for _ in range(round(110 * radius)):
            direction = (sample_jitter(1) + Vector((0, -0.3, 0.6))).normalized()
            if blossom_builder:
                blossom_builder.add_leaves(position + direction * radius, [0.028] * 3, 30, 0.028)

    def build_pot(self, position: Vector3, radius: float, builder: MeshBuilder) -> Vector:
        """Build a pot, and return the center of its rim."""
        body_profile = [(0.6 + 0.38 * math.sin(i / 8 * 1.9), 1.4 * i / 8) for i in range(9)]
        rim = [(1.04, 1.42), (1.07, 1.5), (1.04, 1.6), (0.92, 1.6), (0.88, 1.4), (0, 1.4)]
        builder.add_revolved_surface(compose_transform(position, scale=[radius] * 3), body_profile + rim)
        return Vector(position) + Vector((0, 0, 1.6 * radius))

    def build_flower_pot(
        self, position: Vector3, radius: float, pot_builder: MeshBuilder, blossom_builder: MeshBuilder
    ) -> None:
        self.build_bush(
            self.build_pot(position, radius, pot_builder) + Vector((0, 0, 0.6 * radius)), 1.15 * radius, blossom_builder
        )

    def build_lemon_tree(self, position: Vector) -> None:
        rim = self.build_pot(position, 0.32, self.clay)
        self.foliage.add_leaves(rim, (0.26, 0.26, 0.04), 350, 0.06)
        self.wood.add_revolved_surface(compose_transform(rim), [(0.05, -0.1), (0.036, 0.1), (0.032, 0.6)])
        for offset, radius in (((0, 0, 0.8), 0.33), ((-0.23, -0.08, 0.62), 0.23), ((0.24, -0.06, 0.64), 0.24)):
            self.build_bush(rim + Vector(offset), radius)
            for _ in range(11):
                self.lemon.add_sphere(
                    rim + Vector(offset) + (sample_jitter(1) - Vector((0, 0.6, 0))).normalized() * radius, 0.038
                )

    def build_barrel(self, position: Vector) -> None:
        def compute_radius(z: float) -> float:
            return 0.27 + 0.065 * math.sin(math.pi * z / 0.84)

        stave = [(compute_radius(0.07 * i), 0.07 * i) for i in range(13)] + [(0.245, 0.84), (0.245, 0.8)]
        for index in range(20):
            self.wood.add_revolved_surface(
                compose_transform(position, (0, 0, index * math.tau / 20)), stave, math.tau / 20 - 0.02, 2
            )
        self.slats.add_revolved_surface(compose_transform(position), [(0.26, 0), (0.26, 0.81), (0, 0.81)])
        for z in (0.05, 0.24, 0.56, 0.75):
            self.iron.add_revolved_surface(
                compose_transform(position),
                [(compute_radius(z) + 0.006, z), (compute_radius(z + 0.05) + 0.006, z + 0.05)],
            )

    def build_crate(self, base_transform: Matrix, fruit_builder: MeshBuilder) -> None:
        self.slats.add_box(base_transform @ compose_transform((0, 0, 0.12)), (0.54, 0.36, 0.02))
        for side, z in product((-1, 1), (0.045, 0.125, 0.205)):
            self.slats.add_box(base_transform @ compose_transform((0, side * 0.19, z)), (0.58, 0.016, 0.068), 0.004)
            self.slats.add_box(base_transform @ compose_transform((side * 0.28, 0, z)), (0.016, 0.37, 0.068), 0.004)
        for x, y in product((-0.26, 0.26), (-0.2, 0.2)):
            self.wood.add_box(base_transform @ compose_transform((x, y, 0.125)), (0.04, 0.03, 0.26), 0.004)
        for layer, (columns, rows) in enumerate(((6, 4), (5, 3), (3, 2))):
            for x, y in product(range(columns), range(rows)):
                position = Vector(((x - (columns - 1) / 2) * 0.089, (y - (rows - 1) / 2) * 0.089, 0.2 + 0.06 * layer))
                fruit_builder.add_sphere(base_transform @ (position + sample_jitter(0.008)), 0.046)
