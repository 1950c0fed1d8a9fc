"""The proxy mesh in each role, and light from the capture, checked in Cycles renders."""

from dataclasses import replace

import bpy
import numpy as np
from bl_ext.user_default.snapsplat.addon.postprocess.compositing import add_compositor_tree, get_compositor_trees
from bpy_extras.object_utils import world_to_camera_view
from mathutils import Matrix, Vector

import surface_splats as surfaces
from blender_session import select_objects
from snapsplat.core.transform import select_splats
from splat_scenes import add_cloud, render_scene

SPLATS, LABELS = surfaces.create_surface_splats()
IMAGE_SIZE = 64


def add_camera(position, target):
    scene = bpy.context.scene
    scene.camera = bpy.data.objects.new("Camera", bpy.data.cameras.new("Camera"))
    scene.collection.objects.link(scene.camera)
    rotation = (Vector(position) - Vector(target)).to_track_quat("Z", "Y")
    scene.camera.matrix_world = Matrix.LocRotScale(position, rotation, None)


def get_color(image, point):
    u, v, _ = world_to_camera_view(bpy.context.scene, bpy.context.scene.camera, Vector(point))
    return image[int((1 - v) * len(image)), int(u * len(image))]


def test_a_cube_casts_a_shadow_on_the_splats_and_goes_behind_them(tmp_path):
    # Blender 5.2 draws splats as quads, and Cycles intersects only one of several that are exactly coplanar.
    noise = np.random.default_rng(0).normal(0, 0.002, SPLATS.means.shape)
    cloud = add_cloud(replace(SPLATS, means=SPLATS.means + noise))
    add_camera((0, -4, 1.5), (0, 0, 0.4))
    bpy.ops.snapsplat.make_proxy_mesh(role="SHADOW_CATCHER", max_faces=5000)
    bpy.ops.mesh.primitive_cube_add(size=0.4, location=(-0.5, -1, 0.2))
    bpy.ops.mesh.primitive_cube_add(size=0.3, location=(0, 0.9, 0.3))
    bpy.ops.object.light_add(type="SUN", rotation=(0, -1, 0))  # shadows fall toward +X
    image = render_scene(tmp_path, IMAGE_SIZE, samples=8)
    np.testing.assert_allclose(get_color(image, (0.6, -1.4, 0)), surfaces.FLOOR_COLOR, atol=0.05)
    np.testing.assert_allclose(get_color(image, (0, 0.9, 0.3)), surfaces.BALL_COLOR, atol=0.05)
    assert get_color(image, (0.05, -1, 0)).max() < 0.3

    (proxy,) = cloud.children
    vertices = np.array([proxy.matrix_world @ vertex.co for vertex in proxy.data.vertices])
    assert len(proxy.data.polygons) <= 5000
    assert np.median(surfaces.compute_surface_distances(vertices)) < 0.01 * surfaces.CAMERA_DISTANCE
    proxy.is_shadow_catcher, proxy.is_holdout = False, True
    image = render_scene(tmp_path, IMAGE_SIZE, samples=8)
    np.testing.assert_allclose(get_color(image, (0.05, -1, 0)), surfaces.FLOOR_COLOR, atol=0.05)


def test_the_plate_is_the_footage_of_the_scene_camera(tmp_path):
    image = bpy.data.images.new("Frame", 8, 8)
    image.generated_color, image.filepath_raw = (0, 1, 0, 1), str(tmp_path / "frame.png")
    image.save()
    add_cloud(select_splats(SPLATS, LABELS == surfaces.BALL))
    add_camera((0, -3, 0.5), surfaces.BALL_CENTER)
    background = bpy.context.scene.camera.data.background_images.new()
    background.source, background.clip_user.use_render_undistorted = "MOVIE_CLIP", True
    background.clip = bpy.context.scene.active_clip = bpy.data.movieclips.load(image.filepath_raw)
    bpy.ops.snapsplat.make_proxy_mesh(role="HOLDOUT", max_faces=500)
    render = render_scene(tmp_path, 16, samples=2)
    np.testing.assert_allclose(render[2:-2, 2:-2] - (0, 1, 0), 0, atol=0.02)


def test_a_holdout_keeps_existing_compositor_nodes():
    cloud = add_cloud(select_splats(SPLATS, LABELS == surfaces.BALL))
    add_compositor_tree(bpy.context.scene, tree := bpy.data.node_groups.new("Grade", "CompositorNodeTree"))
    bpy.ops.snapsplat.make_proxy_mesh(role="HOLDOUT", max_faces=500)
    assert cloud.children[0].is_holdout and get_compositor_trees(bpy.context.scene) == [tree] and not tree.nodes


def test_a_rigid_body_comes_to_rest_on_the_collider():
    add_cloud(select_splats(SPLATS, LABELS == surfaces.FLOOR), Matrix.Translation((0, 0, -1)))
    bpy.ops.snapsplat.make_proxy_mesh(role="COLLIDER", max_faces=1000)
    bpy.ops.mesh.primitive_cube_add(size=0.4, location=(0, 0, -0.5))
    bpy.ops.rigidbody.object_add()
    for frame in range(1, 40):
        bpy.context.scene.frame_set(frame)
    assert abs(bpy.context.object.matrix_world.translation.z + 0.8) < 0.03


def test_the_world_shows_the_splats_in_their_directions_after_reopening(tmp_path):
    cloud = add_cloud(select_splats(SPLATS, LABELS == surfaces.SKY), Matrix.Rotation(np.pi / 2, 4, "Z"))
    cloud.snapsplat_display.show_background = False
    select_objects(cloud)
    bpy.ops.snapsplat.light_from_capture(width=128)
    bpy.data.objects.remove(cloud)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    x, y, z = direction = np.array([2, 1, 2]) / 3
    add_camera((0, 0, 0), direction)
    np.testing.assert_allclose(render_scene(tmp_path, 9, samples=4)[4, 4], 0.5 + 0.4 * np.array([y, -x, z]), atol=0.04)
