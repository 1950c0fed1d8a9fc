"""Render the sample: images of a courtyard, and their transforms.json. The scene and its images are CC0.

Run it with a Python that has bpy 5.2 or later: python render.py OUTPUT_DIRECTORY
"""

import argparse
import json
import math
from pathlib import Path

import bpy
from courtyard import Courtyard
from mathutils import Vector

LOOK_AT_POINT = Vector((0, -0.4, 1.05))  # meters
CAMERA_DISTANCE_METERS = 4.85
AZIMUTH_RANGE_DEGREES = (-6.0, 21.0)  # of the first and the last camera, around LOOK_AT_POINT
FOCAL_LENGTH_MM, SENSOR_WIDTH_MM = 32.0, 36.0


def add_lighting(scene: bpy.types.Scene) -> None:
    sun = bpy.data.objects.new("Sun", bpy.data.lights.new("Sun", "SUN"))
    sun.data.energy, sun.data.color, sun.data.angle = 4.4, (1.0, 0.88, 0.72), math.radians(3)
    sun.rotation_euler = (math.radians(48), 0, math.radians(58))
    scene.collection.objects.link(sun)
    scene.world = bpy.data.worlds.new("Sky")
    scene.world.node_tree.nodes["Background"].inputs["Color"].default_value = (0.5, 0.62, 0.85, 1)


def position_camera(camera: bpy.types.Object, index: int, count: int) -> None:
    """Place `camera` at position `index` of `count` on an arc, at alternating heights like a handheld capture."""
    azimuth = math.radians(
        AZIMUTH_RANGE_DEGREES[0] + (AZIMUTH_RANGE_DEGREES[1] - AZIMUTH_RANGE_DEGREES[0]) * index / max(1, count - 1)
    )
    offset = Vector(
        (
            CAMERA_DISTANCE_METERS * math.sin(azimuth),
            -CAMERA_DISTANCE_METERS * math.cos(azimuth),
            0.5 + 0.2 * (index % 2),
        )
    )
    camera.matrix_world = offset.to_track_quat("Z", "Y").to_matrix().to_4x4()
    camera.matrix_world.translation = LOOK_AT_POINT + offset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--views", type=int, default=4)
    parser.add_argument("--size", type=int, default=768, help="width in pixels; the height is two thirds of it")
    parser.add_argument("--samples", type=int, default=32)
    options = parser.parse_args()
    width, height = options.size, round(options.size * 2 / 3)

    bpy.ops.wm.read_homefile(use_empty=True)
    scene = bpy.context.scene
    Courtyard()
    add_lighting(scene)
    scene.camera = bpy.data.objects.new("Camera", bpy.data.cameras.new("Camera"))
    scene.camera.data.lens, scene.camera.data.sensor_width = FOCAL_LENGTH_MM, SENSOR_WIDTH_MM
    scene.collection.objects.link(scene.camera)
    scene.render.engine, scene.render.use_persistent_data = "CYCLES", True
    scene.cycles.samples, scene.cycles.max_bounces, scene.cycles.filter_width = options.samples, 3, 1.2
    scene.render.resolution_x, scene.render.resolution_y = width, height
    scene.render.image_settings.file_format, scene.render.image_settings.quality = "JPEG", 92
    scene.view_settings.view_transform = "Standard"

    frames = []
    for index in range(options.views):
        position_camera(scene.camera, index, options.views)
        name = f"courtyard_{index + 1:02}.jpg"
        scene.render.filepath = str(options.output_directory.resolve() / name)
        bpy.ops.render.render(write_still=True)
        frames.append({"file_path": name, "transform_matrix": [list(row) for row in scene.camera.matrix_world]})
    focal_length_px = width * FOCAL_LENGTH_MM / SENSOR_WIDTH_MM
    intrinsics = {
        "w": width,
        "h": height,
        "fl_x": focal_length_px,
        "fl_y": focal_length_px,
        "cx": width / 2,
        "cy": height / 2,
    }
    (options.output_directory / "transforms.json").write_text(
        json.dumps({**intrinsics, "frames": frames}, indent=1) + "\n"
    )


if __name__ == "__main__":
    main()
