"""Collect the primitives, materials and textures of a scene. The unit is the meter, and z is up."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from snapsplat.procedural import textures
from snapsplat.procedural.photographs import generate_photograph
from snapsplat.procedural.primitives import CYLINDER, PRIMITIVE_DTYPE, SPHERE, TRIANGLE, Float64Array
from snapsplat.procedural.sampling import sample_element, sample_log_uniform

TextureGenerator = Callable[[Generator], textures.Texture]

# A generator that is listed twice is sampled twice as often.
NATURAL_TEXTURES = (textures.generate_dead_leaves, textures.generate_dead_leaves, textures.generate_stone)
BUILDING_TEXTURES = (
    textures.generate_wood,
    textures.generate_bricks,
    textures.generate_bricks,
    textures.generate_stone,
    textures.generate_fabric,
)
PRINTED_TEXTURES = (textures.generate_dead_leaves, textures.generate_text, textures.generate_stripes)
ALL_TEXTURES = NATURAL_TEXTURES + BUILDING_TEXTURES + PRINTED_TEXTURES
PHOTOGRAPH_FRACTION, PHOTOGRAPHS_PER_SCENE = 0.35, 6
MIN_CLEARANCE_RATIO = 0.3  # distance from a scattered object to a camera, over the camera's distance from the origin

MATERIAL_DTYPE = np.dtype(
    [
        ("color", np.float64, 3),  # linear RGB
        ("textures", np.int64, 2),  # a base texture, and one at another scale that hides its tiling
        ("density", np.float64, 2),  # texels per meter
        ("contrast", np.float64, 2),
        ("chroma", np.float64),
        ("specular", np.float64),
        ("shininess", np.float64),
        ("emission", np.float64),
        ("reflectance", np.float64),  # mirror reflection; valid only for surfaces in the plane z = 0
    ]
)


class SceneBuilder:
    """A scene under construction. `camera_positions` is n x 3; `time` is the animation time in seconds.

    With `use_photographs`, PHOTOGRAPH_FRACTION of the textures are cut from photographs.
    """

    def __init__(
        self, rng: Generator, camera_positions: Float64Array, time: float, use_photographs: bool = False
    ) -> None:
        self.rng, self.camera_positions, self.time = rng, camera_positions, time
        self.use_photographs = use_photographs
        self.shadow_radius = 4.0  # meters around the origin that the shadow maps cover
        self.lamp_position: Float64Array | None = None  # indoors, diffuse light falls off with the distance from here
        self.textures: list[textures.Texture] = []
        self.materials: list[tuple[object, ...]] = []
        self.primitives: list[NDArray[np.void]] = []
        self._texture_indices: dict[tuple[TextureGenerator, int], int] = {}
        self.sky_material = self.add_material(1, [textures.generate_clouds], color=(0, 0, 0))

    def sample_color(self) -> Float64Array:
        """Return a linear RGB albedo: mostly gray or brown, and saturated with probability 0.18."""
        warmth, green = self.rng.normal([0.2, 0], [0.3, 0.1]) + self.rng.normal(0, 0.8, 2) * (self.rng.random() < 0.18)
        hue = np.exp([warmth, max(green, -0.5 * abs(warmth)) * 0.6, -warmth])  # the lower bound makes purple rare
        return hue / hue.max() * self.rng.uniform(0.17, 0.95) ** 2

    def add_material(
        self,
        tile_size: float,
        generators: Sequence[TextureGenerator] = ALL_TEXTURES,
        *,
        color: ArrayLike | None = None,
        contrast: float | None = None,
        chroma: float | None = None,
        emission: float = 0.0,
        reflectance: float = 0.0,
    ) -> int:
        """Add a material whose texture repeats about every `tile_size` meters, and return its index.

        Properties that are None are sampled.
        """
        rng = self.rng
        contrast = sample_log_uniform(rng, 0.12, 0.8) if contrast is None else contrast
        density = textures.TEXTURE_SIZE / tile_size * sample_log_uniform(rng, 0.6, 1.7)
        detail_generators = [textures.generate_clouds] if textures.generate_clouds in generators else NATURAL_TEXTURES
        self.materials.append(
            (
                self.sample_color() if color is None else color,
                (self._sample_texture_index(generators), self._sample_texture_index(detail_generators)),
                (density, density * rng.choice([0.23, 0.37, 2.7])),
                (contrast, contrast * rng.uniform(0.15, 0.7)),
                sample_log_uniform(rng, 0.08, 0.6) if chroma is None else chroma,
                sample_log_uniform(rng, 0.05, 1.5) * (rng.random() < 0.45),
                sample_log_uniform(rng, 8, 200),
                emission,
                reflectance,
            )
        )
        return len(self.materials) - 1

    def add_plain_material(self, color: ArrayLike | None = None) -> int:
        """Add a nearly textureless material, and return its index."""
        return self.add_material(1.5, NATURAL_TEXTURES, color=color, contrast=sample_log_uniform(self.rng, 0.003, 0.05))

    def add_palette(self, tile_size: float, count: int) -> list[int]:
        """Add `count` random materials, about a quarter of them plain, and return their indices."""
        return [
            self.add_plain_material() if self.rng.random() < 0.25 else self.add_material(tile_size)
            for _ in range(count)
        ]

    def has_camera_clearance(self, center: ArrayLike, radius: float) -> bool:
        """Return whether a sphere keeps MIN_CLEARANCE_RATIO from every camera."""
        distances = np.linalg.norm(self.camera_positions - np.asarray(center), axis=1) - radius
        return bool((distances > MIN_CLEARANCE_RATIO * np.linalg.norm(self.camera_positions, axis=1)).all())

    def add_primitives(
        self,
        kind: int,
        center: ArrayLike,
        half_extents: ArrayLike,
        material: ArrayLike,
        rotation: ArrayLike | None = None,
        casts_shadow: bool = True,
    ) -> None:
        """Add one primitive per row of `center`. The other array arguments broadcast against those rows."""
        centers = np.atleast_2d(np.asarray(center, float))
        primitives = np.zeros(len(centers), PRIMITIVE_DTYPE)
        primitives["kind"], primitives["material"] = kind, material
        primitives["casts_shadow"], primitives["center"] = casts_shadow, centers
        primitives["normals"] = np.eye(3) if rotation is None else rotation
        primitives["axes"] = primitives["normals"] * np.atleast_1d(half_extents)[..., None, :]
        inverse_rotation = primitives["normals"].transpose(0, 2, 1)
        texture_offsets = self.rng.uniform(0, 9, (len(centers), 3, 1)) - inverse_rotation @ centers[..., None]
        primitives["world_to_texture"] = np.dstack([inverse_rotation, texture_offsets])
        self.primitives.append(primitives)

    def add_rod(
        self, start: Float64Array, end: Float64Array, radius: float, material: int, rounded: bool = False
    ) -> None:
        """Add a cylinder from `start` to `end`, with spherical caps if `rounded`."""
        length = float(np.linalg.norm(end - start))
        # A Householder reflection that aligns z with the rod varies smoothly, so textures stay fixed on moving limbs.
        normal = (end - start) / length - [1e-6, 0, 1] if end[2] < start[2] else (end - start) / length + [0, 0, 1]
        reflection = np.eye(3) - 2 * np.outer(normal, normal) / (normal @ normal)
        self.add_primitives(CYLINDER, (start + end) / 2, (radius, radius, length / 2), material, reflection)
        if rounded:
            self.add_primitives(SPHERE, [start, end], radius, material, reflection)

    def add_grid_mesh(self, vertices: Float64Array, material: int) -> None:
        """Add a smooth-shaded triangle mesh through `vertices` (rows x columns x 3)."""
        normals = np.cross(np.gradient(vertices, axis=0), np.gradient(vertices, axis=1))
        attributes = np.dstack([vertices, normals / np.linalg.norm(normals, axis=2, keepdims=True)])
        for first_corner in attributes[:-1, :-1], attributes[1:, 1:]:
            corners = np.stack([first_corner, attributes[1:, :-1], attributes[:-1, 1:]], -1).reshape(-1, 6, 3)
            edges = corners[:, :3, 1:] - corners[:, :3, :1]
            triangles = np.zeros(len(corners), PRIMITIVE_DTYPE)
            triangles["kind"], triangles["material"] = TRIANGLE, material
            triangles["casts_shadow"], triangles["world_to_texture"] = 1, np.eye(3, 4)
            triangles["center"], triangles["normals"] = corners[:, :3, 0], corners[:, 3:]
            triangles["axes"] = np.dstack([edges, 1e-3 * np.cross(edges[..., 0], edges[..., 1])])
            self.primitives.append(triangles)

    def _sample_texture_index(self, generators: Sequence[TextureGenerator]) -> int:
        """Return the index of a texture from one of `generators`, and generate the texture on first use."""
        # Generation is slow, so a scene reuses at most two textures per generator in many colors and scales.
        key = sample_element(self.rng, generators), int(self.rng.integers(2))
        if self.use_photographs and key[0] is not textures.generate_clouds and self.rng.random() < PHOTOGRAPH_FRACTION:
            key = generate_photograph, int(self.rng.integers(PHOTOGRAPHS_PER_SCENE))
        if key not in self._texture_indices:
            self._texture_indices[key] = len(self.textures)
            self.textures.append(textures.build_mipmaps(key[0](self.rng)))
        return self._texture_indices[key]
