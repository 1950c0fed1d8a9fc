"""Add splats to a bpy scene, export them and render them."""

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.common.attributes import HAS_NATIVE_SPLATS
from bl_ext.user_default.snapsplat.addon.splats import point_cloud
from mathutils import Euler, Matrix

from blender_session import select_objects
from snapsplat.formats.dispatch import read_splats

requires_native_splats = pytest.mark.skipif(not HAS_NATIVE_SPLATS, reason="Blender 5.2 has no splat type")
MIRRORED_MATRIX = Matrix.LocRotScale((0.2, -0.1, 0.1), Euler((0.4, 1.0, 2.0)), (-1.3, 1.3, 1.3))
STRETCHED_MATRIX = Matrix.LocRotScale((0.2, -0.1, 0.1), Euler((0.4, 1.0, 2.0)), (1.4, -1.0, 0.8))


def add_cloud(splats, matrix=None, name="Cloud"):
    obj = point_cloud.create_cloud_object(name, bpy.context.scene.collection)
    point_cloud.write_cloud(obj, splats)
    obj.matrix_world = matrix or Matrix()
    select_objects(obj)
    return obj


def export_and_read(directory, name="out.ply", axes="z-up"):
    assert bpy.ops.snapsplat.export_splats(filepath=str(directory / name), axes=axes) == {"FINISHED"}
    return read_splats(directory / name)


def get_splats_and_matrix(obj):
    """Return the object's local splats and its world matrix, for `assert_splats_close`."""
    bpy.context.view_layer.update()
    return point_cloud.read_cloud(obj), np.array(obj.matrix_world)


def render_scene(directory, size=40, samples=64, engine="CYCLES"):
    """Return an sRGB render over black, top row first, from (0, -5, 0) with a focal length of 1.5 image widths."""
    scene = bpy.context.scene
    if not scene.camera:
        scene.camera = bpy.data.objects.new("Camera", bpy.data.cameras.new("Camera"))
        scene.collection.objects.link(scene.camera)
        scene.camera.location, scene.camera.rotation_euler = (0, -5, 0), (np.pi / 2, 0, 0)
        scene.camera.data.lens = 54
    scene.render.engine, scene.render.filepath = engine, str(directory / "render.png")
    scene.render.resolution_x = scene.render.resolution_y = size
    scene.render.dither_intensity = 0
    scene.cycles.samples, scene.cycles.use_denoising, scene.cycles.use_adaptive_sampling = samples, False, False
    scene.eevee.taa_render_samples = samples
    bpy.ops.snapsplat.match_photos()
    bpy.ops.render.render(write_still=True)
    image = bpy.data.images.load(scene.render.filepath)
    return np.array(image.pixels).reshape(size, size, 4)[::-1, :, :3]


def compute_psnr(actual, expected):
    return -10 * np.log10(np.mean((actual - expected) ** 2) + 1e-12)
