"""Mesh primitives and a procedural material for the sample scene. Lengths are in meters."""

import math
import random
from collections.abc import Sequence

import bmesh
import bpy
from mathutils import Color, Euler, Matrix, Vector

Vector3 = Sequence[float]


def compose_transform(position: Vector3, euler_angles: Vector3 = (0, 0, 0), scale: Vector3 = (1, 1, 1)) -> Matrix:
    return Matrix.LocRotScale(Vector(position), Euler(euler_angles), Vector(scale))


def sample_jitter(max_offset: float) -> Vector:
    return Vector([random.uniform(-max_offset, max_offset) for _ in range(3)])


def parse_srgb_hex(hex_color: str) -> tuple[float, ...]:
    """Return the scene-linear RGBA of an sRGB color such as "b98a55"."""
    return (*Color([byte / 255 for byte in bytes.fromhex(hex_color)]).from_srgb_to_scene_linear(), 1.0)


class MeshBuilder:
    """Accumulates one mesh with one material. Each mesh island gets a random color from the hex colors in `palette`.

    Noise patches of `wear_color` cover about `wear_fraction` (0 to 1) of the surface. `noise_frequency` is per meter
    along each axis.
    """

    def __init__(
        self,
        palette: str,
        wear_color: str,
        wear_fraction: float = 0.4,
        noise_frequency: Vector3 = (9, 9, 9),
        bump_distance: float = 0.01,
    ) -> None:
        self.points: list[Vector] = []
        self.faces: list[list[int]] = []
        self.material = bpy.data.materials.new(palette)
        tree = self.material.node_tree

        def add_node(node_type: str, *inputs: object, **settings: object) -> bpy.types.Node:
            node = tree.nodes.new(f"ShaderNode{node_type}")
            for name, value in settings.items():
                setattr(node, name, value)
            for socket, value in zip([s for s in node.inputs if s.enabled], inputs, strict=False):
                if isinstance(value, bpy.types.NodeSocket):
                    tree.links.new(value, socket)
                else:
                    socket.default_value = value
            return node

        geometry = add_node("NewGeometry").outputs
        color_ramp = add_node("ValToRGB", geometry["Random Per Island"])
        colors, stops = palette.split(), color_ramp.color_ramp.elements
        stops[0].color, stops[1].color = parse_srgb_hex(colors[0]), parse_srgb_hex(colors[-1])
        for index, hex_color in enumerate(colors[1:-1], 1):
            stops.new(index / (len(colors) - 1)).color = parse_srgb_hex(hex_color)

        offset = add_node("Math", geometry["Random Per Island"], 100, operation="MULTIPLY").outputs[0]
        noise_coords = add_node(
            "VectorMath", geometry["Position"], noise_frequency, offset, operation="MULTIPLY_ADD"
        ).outputs[0]
        wear_noise = add_node("TexNoise", noise_coords, 0.7, 5, 0.7).outputs[0]
        detail_noise = add_node("TexNoise", noise_coords, 4.5, 3, 0.7).outputs[0]
        wear_threshold = 0.7 - 0.4 * wear_fraction
        mask = add_node("MapRange", wear_noise, wear_threshold - 0.05, wear_threshold + 0.05).outputs[0]
        color = add_node("MixRGB", mask, color_ramp.outputs[0], parse_srgb_hex(wear_color)).outputs[0]
        brightness = add_node("MapRange", detail_noise, 0.3, 0.7, 0.62, 1.25).outputs[0]
        color = add_node("MixRGB", 1, color, brightness, blend_type="MULTIPLY").outputs[0]
        bump = add_node("Bump", 0.7, bump_distance)
        tree.links.new(wear_noise, bump.inputs["Height"])
        bsdf = add_node("BsdfDiffuse", color)
        tree.links.new(bump.outputs[0], bsdf.inputs["Normal"])
        tree.links.new(bsdf.outputs[0], tree.nodes["Material Output"].inputs[0])

    def add_mesh(self, points: Sequence[Vector3], faces: Sequence[Sequence[int]], matrix: Matrix) -> None:
        self.faces += [[len(self.points) + index for index in face] for face in faces]
        self.points += [matrix @ Vector(point) for point in points]

    def add_box(self, matrix: Matrix, size: Vector3, bevel: float = 0.006, corner_jitter: float = 0.0) -> None:
        """Add a beveled box whose corners are displaced by up to `corner_jitter` along each axis."""
        mesh = bmesh.new()
        for corner in bmesh.ops.create_cube(mesh, size=1, matrix=compose_transform((0, 0, 0), scale=size))["verts"]:
            corner.co += sample_jitter(corner_jitter)
        bmesh.ops.bevel(mesh, geom=mesh.edges, offset=bevel, segments=3, profile=0.5, affect="EDGES")
        self.add_mesh([v.co for v in mesh.verts], [[v.index for v in face.verts] for face in mesh.faces], matrix)
        mesh.free()

    def add_revolved_surface(
        self, matrix: Matrix, profile: Sequence[tuple[float, float]], arc: float = math.tau, segment_count: int = 32
    ) -> None:
        """Revolve the (radius, height) points of `profile` about Z by `arc` radians."""
        angles, point_count = [arc * step / segment_count for step in range(segment_count + 1)], len(profile)
        points = [(r * math.cos(a), r * math.sin(a), z) for a in angles for r, z in profile]
        corners = [step * point_count + index for step in range(segment_count) for index in range(point_count - 1)]
        self.add_mesh(points, [(i, i + point_count, i + point_count + 1, i + 1) for i in corners], matrix)

    def add_sphere(self, position: Vector3, radius: float) -> None:
        profile = [(radius * math.sin(math.pi * i / 8), -radius * math.cos(math.pi * i / 8)) for i in range(9)]
        self.add_revolved_surface(compose_transform(position), profile, segment_count=12)

    def add_leaves(self, position: Vector3, radii: Vector3, count: int, length: float) -> None:
        """Scatter `count` leaves of about `length` over an ellipsoid with `radii`, facing roughly outward."""
        outline = [(0, -0.5, 0), (0.3, -0.2, 0.1), (0.26, 0.2, 0.1), (0, 0.55, 0), (-0.26, 0.2, 0.1), (-0.3, -0.2, 0.1)]
        for _ in range(count):
            direction = Vector([random.gauss(0, 1) for _ in range(3)]).normalized()
            orientation = (direction + sample_jitter(0.6) + Vector((0, -0.2, 0.3))).to_track_quat("Z", "Y").to_euler()
            placement = compose_transform(
                Vector(position) + direction * Vector(radii) * random.uniform(0.85, 1.05), orientation
            )
            leaf_transform = compose_transform(
                (0, 0, 0), (0, 0, random.uniform(0, math.tau)), [length * random.uniform(0.7, 1.2)] * 3
            )
            self.add_mesh(outline, [(0, 1, 2, 3), (0, 3, 4, 5)], placement @ leaf_transform)

    def link_to_scene(self) -> None:
        """Create the mesh object in the current scene."""
        mesh = bpy.data.meshes.new(self.material.name)
        mesh.from_pydata(self.points, [], self.faces, shade_flat=False)
        mesh.set_sharp_from_angle(angle=math.radians(40))
        mesh.materials.append(self.material)
        bpy.context.scene.collection.objects.link(bpy.data.objects.new(mesh.name, mesh))
