"""The `gpu` drawing of Blender 5.2, into an offscreen frame buffer. tests/gui/viewport.py checks it in a window."""

import math
import pickle
import subprocess
from dataclasses import replace

import bpy
import gpu
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.common.attributes import HAS_NATIVE_SPLATS
from bl_ext.user_default.snapsplat.addon.splats import filters, point_cloud, quad_display
from bl_ext.user_default.snapsplat.addon.splats.viewport import (
    cloud_cache,
    draw_handler,
    modifiers,
    shaders,
    sorting,
    textures,
)
from bl_ext.user_default.snapsplat.addon.splats.viewport.region_painter import RegionPainter
from bl_ext.user_default.snapsplat.addon.splats.viewport.renderer import View
from bl_ext.user_default.snapsplat.addon.splats.viewport.session import DrawSession
from mathutils import Matrix

from snapsplat.core.cameras import FLIP_YZ, Camera
from snapsplat.core.transform import merge_splats, select_splats, transform_splats
from splat_factories import assert_splats_close, create_random_splats
from splat_scenes import MIRRORED_MATRIX, add_cloud, compute_psnr, export_and_read, render_scene

pytestmark = pytest.mark.skipif(HAS_NATIVE_SPLATS, reason="Blender 5.3 draws splats itself")

WIDTH, HEIGHT, FOCAL_PX, DISTANCE, NEAR, FAR = 96, 64, 110, 4, 0.1, 100
VIEW_MATRIX = Matrix.Translation((0, 0, -DISTANCE))  # looks down the z axis
PERSPECTIVE = Matrix(
    [
        (2 * FOCAL_PX / WIDTH, 0, 0, 0),
        (0, 2 * FOCAL_PX / HEIGHT, 0, 0),
        (0, 0, (NEAR + FAR) / (NEAR - FAR), 2 * NEAR * FAR / (NEAR - FAR)),
        (0, 0, -1, 0),
    ]
)
ORTHOGRAPHIC = Matrix.Diagonal((PERSPECTIVE[0][0] / DISTANCE, PERSPECTIVE[1][1] / DISTANCE, -1 / FAR, 1))


class OffscreenViewport:
    def __init__(self):
        self.session, self.painter = DrawSession(), RegionPainter()
        self.color = gpu.types.GPUTexture((WIDTH, HEIGHT), format="RGBA32F")
        self.depth = gpu.types.GPUTexture((WIDTH, HEIGHT), format="DEPTH_COMPONENT32F")

    def load_instances(self, timeout_seconds=math.inf):
        depsgraph = bpy.context.evaluated_depsgraph_get()
        return self.session.cache.load_instances(bpy.context.view_layer.objects, depsgraph, timeout_seconds)

    def draw_image(self, projection=PERSPECTIVE, view_matrix=VIEW_MATRIX, scene_depth=1.0):
        """Return the splats' sRGB blend over black, top row first."""
        view = View(view_matrix, projection, (WIDTH, HEIGHT), vertex_radius_px=2, vertex_depth_offset=0)
        framebuffer = gpu.types.GPUFrameBuffer(depth_slot=self.depth, color_slots=self.color)
        with framebuffer.bind():
            framebuffer.clear(color=(0, 0, 0, 0), depth=scene_depth)
            assert self.painter.paint_splats(self.session.renderer, view, self.load_instances()[0], 1.0, 60)
            pixels = framebuffer.read_color(0, 0, WIDTH, HEIGHT, 4, 0, "FLOAT")
        pixels = np.array(pixels.to_list())[::-1]
        linear = pixels[..., :3] / pixels[..., 3:].clip(1e-6)
        return pixels[..., 3:] * linear ** (1 / 2.2)


@pytest.fixture
def viewport(monkeypatch):
    gpu.init()
    viewport = OffscreenViewport()
    monkeypatch.setattr(draw_handler, "has_window", True)
    monkeypatch.setattr(draw_handler, "session", viewport.session)
    monkeypatch.setattr(cloud_cache, "RECHECK_DEBOUNCE_SECONDS", 0)
    monkeypatch.setattr(textures, "CHUNK_SPLAT_COUNT", 2 * textures.TEXTURE_WIDTH)
    yield viewport
    monkeypatch.undo()
    draw_handler.session = None


def render_with_engine(engine_python, scenes):
    """Return the engine's image for each pair of splats and camera distance, at a constant size in the image."""
    tasks = []
    for splats, distance in scenes:
        pose, focal = np.array(Matrix.Translation((0, 0, distance))) @ FLIP_YZ, FOCAL_PX * distance / DISTANCE
        camera = Camera(fx=focal, fy=focal, cx=WIDTH / 2, cy=HEIGHT / 2, width=WIDTH, height=HEIGHT, pose=pose)
        tasks.append((splats, camera))
    script = """if True:
        import pickle, sys, snapsplat
        images = [snapsplat.render(*task, device="cpu").tolist() for task in pickle.load(sys.stdin.buffer)]
        pickle.dump(images, sys.stdout.buffer)
    """
    result = subprocess.run(
        [engine_python, "-c", script], input=pickle.dumps(tasks), stdout=subprocess.PIPE, check=True
    )
    return np.array(pickle.loads(result.stdout)) / 255


def get_kept_indices(viewport):
    ((instance,), is_current) = viewport.load_instances()
    assert is_current
    return instance.splats.indices


def list_modifier_states(obj):
    bpy.context.view_layer.update()
    return [(modifier.name, modifier.show_viewport) for modifier in obj.modifiers]


def test_interleaved_clouds_match_the_engine_in_perspective_orthographic_and_occluded_views(viewport, engine_python):
    first, second = create_random_splats(2500), create_random_splats(700, degree=1, seed=1, size=0.1)
    add_cloud(first, MIRRORED_MATRIX)
    add_cloud(second, name="Second")
    merged = merge_splats([transform_splats(first, np.array(MIRRORED_MATRIX)), second])
    occluder = PERSPECTIVE @ VIEW_MATRIX.col[3]  # the plane z = 0
    actual_images = [
        viewport.draw_image(),
        viewport.draw_image(ORTHOGRAPHIC),
        viewport.draw_image(scene_depth=0.5 + 0.5 * occluder.z / occluder.w),
    ]
    scenes = [(merged, DISTANCE), (merged, 3000), (select_splats(merged, merged.means[:, 2] > 0), DISTANCE)]
    expected_images = render_with_engine(engine_python, scenes)
    scores = [compute_psnr(*pair) for pair in zip(actual_images, expected_images, strict=True)]
    assert min(scores) > 45
    assert compute_psnr(actual_images[0], expected_images[2]) < 35


def test_sorting_orders_the_kept_splats_of_all_clouds_from_back_to_front():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(2, 500, 3)).astype(np.float32)
    kept_indices, rows = np.arange(0, 500, 3, dtype=np.int32), [(0, 0, 1, 0), (-2, 0, 0, 0.5)]
    order = sorting.sort_back_to_front([sorting.SortInput(means[i], kept_indices, rows[i], 500 * i) for i in (0, 1)])
    view_z = np.concatenate([means[0, :, 2], 0.5 - 2 * means[1, :, 0]])
    assert sorted(order) == [*kept_indices, *kept_indices + 500]
    assert (np.diff(view_z[order]) >= 0).all()


def test_only_a_rotation_of_the_view_sorts_again(viewport):
    add_cloud(splats := create_random_splats(size=0.2))
    viewport.draw_image()
    order = viewport.painter.sorter.order
    viewport.draw_image(view_matrix=Matrix.Translation((1, 0, -7)))
    assert viewport.painter.sorter.order is order
    half_turn = Matrix.Rotation(math.pi, 4, "Y")
    actual = viewport.draw_image(view_matrix=VIEW_MATRIX @ half_turn)
    point_cloud.write_cloud(bpy.context.object, transform_splats(splats, np.array(half_turn)))
    assert compute_psnr(actual, viewport.draw_image()) > 50


def test_filters_and_transforms_change_the_kept_indices_without_an_upload(viewport, tmp_path):
    obj = add_cloud(splats := create_random_splats())
    uploaded = viewport.load_instances()[0][0].splats.textures
    np.testing.assert_array_equal(get_kept_indices(viewport), range(len(splats)))
    obj.snapsplat_display.min_opacity = 0.4
    bpy.ops.snapsplat.add_crop_box()
    bpy.context.object.matrix_world = Matrix.Scale(0.7, 4)
    bpy.context.view_layer.update()
    obj.location.x = 5
    mask = (splats.opacities >= 0.4) & (abs(splats.means) < 0.7).all(1)
    np.testing.assert_array_equal(get_kept_indices(viewport), np.flatnonzero(mask))
    assert filters.count_kept_splats(obj, bpy.context.evaluated_depsgraph_get()) == mask.sum()
    assert_splats_close(export_and_read(tmp_path), select_splats(splats, mask), Matrix.Translation((5, 0, 0)))
    assert viewport.load_instances()[0][0].splats.textures is uploaded
    obj.snapsplat_display.min_opacity = 1
    assert not viewport.draw_image().any()


def test_edited_points_are_uploaded_while_the_previous_ones_stay_visible(viewport):
    obj = add_cloud(splats := create_random_splats())
    previous = viewport.load_instances()[0][0].splats
    obj.data.attributes["position"].data[0].vector = 1, 2, 3
    obj.data.update_tag()
    ((instance,), is_current) = viewport.load_instances(timeout_seconds=0)
    assert instance.splats is previous and not is_current
    np.testing.assert_array_equal(viewport.load_instances()[0][0].splats.textures.means, [(1, 2, 3), *splats.means[1:]])
    obj.data.resize(0)
    obj.data.update_tag()
    assert not viewport.draw_image().any()


def test_a_frame_change_updates_replaced_points_and_an_animated_crop_box(viewport):
    obj, scene = add_cloud(create_random_splats()), bpy.context.scene
    frames = {frame: create_random_splats(seed=frame) for frame in (2, 3)}
    bpy.ops.snapsplat.add_crop_box()
    box = bpy.context.object
    for frame in (1, 2, 3, 4):
        box.matrix_world = Matrix.Scale(0.2 * frame, 4)
        box.keyframe_insert("scale", frame=frame)
    viewport.load_instances()

    def replace_points(scene, _):
        if scene.frame_current in frames:
            point_cloud.write_cloud(obj, frames[scene.frame_current])

    bpy.app.handlers.frame_change_pre.append(replace_points)  # loading a file removes it
    for frame in (2, 3, 4):
        scene.frame_set(frame)
        means = frames[min(frame, 3)].means
        np.testing.assert_array_equal(get_kept_indices(viewport), np.flatnonzero((abs(means) < 0.2 * frame).all(1)))
        np.testing.assert_array_equal(viewport.load_instances()[0][0].splats.textures.means, means)


def test_an_overlay_recolors_the_splats(viewport):
    splats = create_random_splats(1, size=3, confidence=np.float32([0]))
    add_cloud(
        replace(splats, means=0 * splats.means, opacities=np.float32([1]))
    ).snapsplat_display.overlay = "CONFIDENCE"
    np.testing.assert_allclose(viewport.draw_image()[HEIGHT // 2, WIDTH // 2], (0.9, 0.1, 0.1), atol=0.01)


def test_a_collection_instance_draws_its_cloud(viewport):
    obj = add_cloud(create_random_splats(), Matrix.Translation((0.5, 0, 0)))
    expected = viewport.draw_image()
    instancer = bpy.data.objects.new("Instancer", None)
    instancer.instance_type, instancer.instance_collection = "COLLECTION", bpy.data.collections.new("Source")
    instancer.instance_collection.objects.link(obj)
    bpy.context.collection.objects.unlink(obj)
    bpy.context.collection.objects.link(instancer)
    obj.location.x, instancer.instance_collection.instance_offset.x, instancer.location.x = 3, 1, -1.5
    assert compute_psnr(viewport.draw_image(), expected) > 50


def test_saved_files_and_renders_have_only_the_quads(viewport, tmp_path):
    obj = add_cloud(create_random_splats(size=0.2))
    expected_image, expected_states = viewport.draw_image(), list_modifier_states(obj)
    assert not quad_display.shows_quads(obj)
    actual_render = render_scene(tmp_path, samples=2)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    assert list_modifier_states(obj) == expected_states

    bpy.ops.wm.read_homefile(use_empty=True)
    with bpy.data.libraries.load(str(tmp_path / "a.blend")) as (source, _):
        assert source.node_groups == ["SnapSplat Soft Splats SH3"]
    bpy.ops.wm.link(directory=f"{tmp_path}/a.blend/Object", filename="Cloud")
    assert list_modifier_states(bpy.data.objects["Cloud"]) == [("Soft Splats", True)]
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    draw_handler.session = viewport.session
    np.testing.assert_array_equal(viewport.draw_image(), expected_image)

    draw_handler.has_window = False
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    assert list_modifier_states(bpy.data.objects["Cloud"]) == [("Soft Splats", True)]
    np.testing.assert_array_equal(render_scene(tmp_path, samples=2), actual_render)


def test_the_quads_return_for_the_switch_a_foreign_modifier_or_instancing_nodes(viewport):
    obj = add_cloud(create_random_splats())

    def is_drawn():
        bpy.context.view_layer.update()
        assert modifiers.has_active_modifiers(obj) != quad_display.shows_quads(obj)
        return bool(viewport.load_instances()[0])

    obj.snapsplat_display.draw_all_splats = False
    assert not is_drawn()
    obj.snapsplat_display.draw_all_splats = True
    assert is_drawn()
    modifier = obj.modifiers.new("Foreign", "NODES")
    modifier.node_group = tree = bpy.data.node_groups.new("Foreign", "GeometryNodeTree")
    assert not is_drawn()
    obj.modifiers.remove(modifier)
    assert is_drawn()
    tree.nodes.new("GeometryNodeObjectInfo").inputs["Object"].default_value = obj
    obj.update_tag()
    assert not is_drawn()


def test_a_shader_error_is_reported_and_restores_the_quads(viewport, monkeypatch):
    obj = add_cloud(create_random_splats())
    assert ("Soft Splats", False) in list_modifier_states(obj)
    monkeypatch.setattr(shaders, "BLEND_FRAGMENT", "void main() { syntax error }")
    monkeypatch.setattr(draw_handler, "failure_message", "")
    draw_handler.session = None
    draw_handler.draw_splats()
    for timer in (draw_handler.poll_session, draw_handler.report_failure):  # the bpy module runs no timers
        bpy.app.timers.unregister(timer)
        timer()
    text, level = status.messages.pop()
    assert level == "WARNING" and "Shader Compile Error" in text
    assert list_modifier_states(obj) == [("Soft Splats", True)]
