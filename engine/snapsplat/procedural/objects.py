"""Random objects for a scene. Each rests on `position`, has a radius of about `size` meters, and uses `palette`."""

import cv2
import numpy as np

from snapsplat.procedural import textures
from snapsplat.procedural.primitives import BOX, CYLINDER, LEAF, SPHERE, Float64Array
from snapsplat.procedural.sampling import sample_element, sample_log_uniform, sample_rotation
from snapsplat.procedural.scene_builder import NATURAL_TEXTURES, SceneBuilder

UP = np.array([0.0, 0.0, 1.0])


def create_yaw_rotation(radians: float) -> Float64Array:
    """Return the rotation matrix about the z axis."""
    return cv2.Rodrigues(UP * radians)[0]


def add_stack(builder: SceneBuilder, position: Float64Array, size: float, palette: list[int]) -> None:
    """Add 1 to 3 stacked boxes or cylinders of decreasing size."""
    rng = builder.rng
    for _ in range(rng.integers(1, 4)):
        half_extents = size * rng.uniform([0.5, 0.4, 0.1], [1, 1, 0.8])
        kind, material = int(rng.choice([BOX, BOX, CYLINDER])), int(rng.choice(palette))
        rotation = create_yaw_rotation(rng.uniform(0, 7))
        builder.add_primitives(kind, position + UP * half_extents[2], half_extents, material, rotation)
        position, size = position + UP * 2 * half_extents[2], size * 0.75


def add_vase(builder: SceneBuilder, position: Float64Array, size: float, palette: list[int]) -> None:
    """Add a surface of revolution with a sinusoidal profile."""
    rng, t = builder.rng, np.linspace(0, 1, 12)
    radii = size * (0.55 + 0.25 * np.sin(t * rng.uniform(2, 8) + rng.uniform(-1, 2)))
    builder.add_grid_mesh(
        position + _revolve_profile(radii, t * size * rng.uniform(0.7, 2.6)), int(rng.choice(palette))
    )


def add_blob(builder: SceneBuilder, position: Float64Array, size: float, palette: list[int]) -> None:
    """Add an ellipsoid with random radial displacement, such as a rock or a cushion."""
    rng, polar_angles = builder.rng, np.linspace(0.02, np.pi - 0.02, 13)
    sphere = _revolve_profile(np.sin(polar_angles), -np.cos(polar_angles))
    displacement = np.sin(sphere @ rng.normal(0, 2.5, (3, 8)) + rng.uniform(0, 7, 8)).sum(2, keepdims=True)
    vertices = position + size * rng.uniform(0.6, 1, 3) * (
        sphere * (1 + displacement * rng.uniform(0, 0.08)) + 0.7 * UP
    )
    builder.add_grid_mesh(vertices, int(rng.choice(palette)))


def add_furniture(builder: SceneBuilder, position: Float64Array, size: float, palette: list[int]) -> None:
    """Add a table, a chair or shelves, with up to three small objects on top."""
    rng = builder.rng
    half_extents = size * rng.uniform(0.55, 1, 3)
    rotation, material = create_yaw_rotation(rng.uniform(0, 7)), int(rng.choice(palette))
    corners = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]]) * 0.9 * half_extents @ rotation.T
    leg_radius, height = size * sample_log_uniform(rng, 0.02, 0.09), 1.6 * half_extents[2]
    leg_kind, leg_centers = int(rng.choice([BOX, CYLINDER])), position + corners + UP * height / 2
    builder.add_primitives(leg_kind, leg_centers, (leg_radius, leg_radius, height / 2), material, rotation)
    for shelf_height in np.linspace(height, 0, rng.choice([1, 1, 3]), endpoint=False):
        builder.add_primitives(BOX, position + UP * shelf_height, (*half_extents[:2], size * 0.04), material, rotation)
    if rng.random() < 0.4:
        slat_offsets = np.linspace(corners[0], corners[1], rng.integers(3, 9))
        slat_centers = position + slat_offsets + UP * 1.5 * height
        builder.add_primitives(BOX, slat_centers, (leg_radius, leg_radius / 2, height / 2), material, rotation)
        rail_center = position + slat_offsets.mean(0) + UP * 2 * height
        builder.add_primitives(BOX, rail_center, (half_extents[0], leg_radius, size * 0.1), material, rotation)
    for corner in corners[: rng.integers(0, 4)]:
        add_object = sample_element(rng, [add_stack, add_vase])
        add_object(builder, position + 0.55 * corner + UP * height, size * rng.uniform(0.12, 0.3), palette)


def add_plant(
    builder: SceneBuilder, position: Float64Array, size: float, palette: list[int], leaf_count: int = 250
) -> None:
    """Add a trunk with eight branches and `leaf_count` leaves. A plant has its own materials and ignores `palette`."""
    rng = builder.rng
    green = np.array([0.11, 0.19, 0.045]) * np.exp(rng.normal(0, 0.25, 3))
    leaf_palette = [
        builder.add_material(size, NATURAL_TEXTURES, color=green * sample_log_uniform(rng, 0.5, 2), contrast=0.25)
        for _ in range(3)
    ]
    leaf_palette.append(builder.add_plain_material() if rng.random() < 0.4 else leaf_palette[0])
    bark_material = builder.add_material(size, [textures.generate_stone], color=(0.12, 0.08, 0.05))
    trunk_top = position + UP * size * rng.uniform(0.1, 0.8)
    branch_tips = trunk_top + size * (rng.normal(0, 0.42, (8, 3)) + 0.7 * UP)
    builder.add_rod(position, trunk_top, size * 0.035, bark_material)
    for tip in branch_tips:
        builder.add_rod(trunk_top, tip, size * sample_log_uniform(rng, 0.005, 0.02), bark_material)
    centers = trunk_top + (rng.choice(branch_tips, leaf_count) - trunk_top) * rng.uniform(0.5, 1.1, (leaf_count, 1))
    leaf_size = size * sample_log_uniform(rng, 1, 2.8) / leaf_count**0.5
    half_extents = leaf_size * np.array([1, sample_log_uniform(rng, 0.12, 0.7), 1])
    rotations = np.linalg.qr(rng.normal(0, 1, (leaf_count, 3, 3)))[0]
    materials = rng.choice(leaf_palette, leaf_count, p=[0.3, 0.3, 0.3, 0.1])
    builder.add_primitives(
        LEAF,
        centers + rng.normal(0, 0.13 * size, (leaf_count, 3)),
        half_extents * rng.uniform(0.5, 1.2, (leaf_count, 1)),
        materials,
        rotations,
    )


def add_assembly(
    builder: SceneBuilder, position: Float64Array, size: float, palette: list[int], part_count: int = 14
) -> None:
    """Add a random tree of `part_count` rods, each of which ends in a torus, a grille or a solid primitive."""
    rng, joints = builder.rng, [position + UP * size * 0.5]
    base_rotation = create_yaw_rotation(rng.uniform(0, 7))
    base_kind = int(rng.choice([BOX, CYLINDER, SPHERE]))
    builder.add_primitives(base_kind, joints[0], size * rng.uniform(0.25, 0.55, 3), palette[0], base_rotation)
    for _ in range(part_count):
        start, material = joints[rng.integers(len(joints))], int(rng.choice(palette))
        end = (start + position + size * rng.uniform([-1.3, -1.3, 0], [1.3, 1.3, 2.4])) / 2
        builder.add_rod(start, end, size * sample_log_uniform(rng, 0.008, 0.07), material)
        joints.append(end)
        rotation = base_rotation if rng.random() < 0.6 else sample_rotation(rng)
        radius, shape_sample = size * sample_log_uniform(rng, 0.1, 0.35), rng.random()
        if shape_sample < 0.2:
            angles = np.linspace(0, 2 * np.pi, 7)
            minor_radius = rng.uniform(0.06, 0.3)
            torus = _revolve_profile(1 + minor_radius * np.cos(angles), minor_radius * np.sin(angles))
            builder.add_grid_mesh(end + radius * torus @ sample_rotation(rng), material)
        elif shape_sample < 0.35:
            bar_centers = end + np.linspace(-radius, radius, rng.integers(4, 9))[:, None] * rotation[:, 0]
            builder.add_primitives(BOX, bar_centers, radius * np.array([0.06, 0.1, 1]), material, rotation)
        else:
            kind = int(rng.choice([BOX, CYLINDER, SPHERE]))
            builder.add_primitives(kind, end, radius * rng.uniform(0.25, 1, 3), material, rotation)


def add_person(builder: SceneBuilder) -> None:
    """Add an articulated figure near the origin. Its body and limbs oscillate with `builder.time`."""
    rng = builder.rng
    skin = builder.add_plain_material(np.array([0.6, 0.36, 0.26]) * sample_log_uniform(rng, 0.2, 1.1))
    hair = builder.add_material(0.3, [textures.generate_wood], color=(0.06, 0.04, 0.03))
    shirt, trousers = builder.add_material(0.5, contrast=rng.uniform(0.3, 0.8)), builder.add_material(0.5)
    oscillations = iter(np.sin(builder.time * rng.uniform(1.5, 4, 16) + rng.uniform(0, 7, 16)))
    rotation = create_yaw_rotation(rng.normal(0, 0.5) + 0.3 * next(oscillations))
    hips = np.array([0.15 * next(oscillations), 0.1 * next(oscillations), 0.92])
    right, back = rotation[:, 0], rotation[:, 1]
    builder.add_primitives(SPHERE, hips + UP * 0.3, (0.2, 0.13, 0.34), shirt, rotation)
    builder.add_primitives(SPHERE, hips + UP * 0.45, (0.23, 0.11, 0.12), shirt, rotation)
    builder.add_primitives(SPHERE, hips, (0.18, 0.13, 0.16), trousers, rotation)
    head = hips + UP * 0.74
    nose = head - 0.095 * back
    builder.add_primitives(SPHERE, [head, nose], [(0.08, 0.095, 0.12), (0.015, 0.02, 0.025)], skin, rotation)
    builder.add_primitives(SPHERE, head + 0.025 * back + 0.03 * UP, (0.09, 0.1, 0.11), hair, rotation)
    for side in -right, right:
        builder.add_primitives(SPHERE, head - 0.082 * back + 0.032 * side + 0.02 * UP, 0.012, hair, rotation)
        # A limb is its root joint, bone length, swing amplitude, and the radius and material of each bone.
        arm = hips + 0.22 * side + 0.48 * UP, 0.29, 0.8, [(0.052, shirt), (0.038, skin)]
        leg = hips + 0.09 * side, 0.43, 0.2, [(0.082, trousers), (0.06, trousers)]
        for joint, bone_length, amplitude, bones in arm, leg:
            for radius, material in bones:
                direction = amplitude * (0.5 * side + back * next(oscillations)) - UP
                end = joint + bone_length * direction / np.linalg.norm(direction)
                builder.add_rod(joint, end, radius, material, rounded=True)
                joint = end


def _revolve_profile(radii: Float64Array, heights: Float64Array) -> Float64Array:
    """Return the vertex grid (21 angles x profile points x 3) of a surface of revolution about the z axis."""
    angles = np.linspace(0, 2 * np.pi, 21)[:, None]
    return np.dstack(np.broadcast_arrays(np.cos(angles) * radii, np.sin(angles) * radii, heights))
