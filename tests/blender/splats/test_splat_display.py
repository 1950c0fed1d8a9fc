"""Cropping, overlays, color management, and splat rendering in each Blender version."""

import os
import subprocess
from pathlib import Path

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.common.attributes import HAS_NATIVE_SPLATS
from bl_ext.user_default.snapsplat.addon.splats import crop, point_cloud, quad_display, view_setup

from blender_session import reconstruct_capture, select_objects
from snapsplat.core.splats import SH_DC
from snapsplat.core.transform import select_splats
from snapsplat.formats.dispatch import write_splats
from splat_factories import assert_splats_close, compute_colors, compute_covariances, create_random_splats
from splat_scenes import MIRRORED_MATRIX, add_cloud, compute_psnr, export_and_read, render_scene

OTHER_PYTHON = Path(__file__).parents[3] / ".venv" / ("bpy-5.2" if HAS_NATIVE_SPLATS else "bpy-5.3") / "bin" / "python"
requires_eevee = pytest.mark.skipif("SNAPSPLAT_TEST_EEVEE" not in os.environ, reason="slow: set SNAPSPLAT_TEST_EEVEE")
requires_quad_display = pytest.mark.skipif(HAS_NATIVE_SPLATS, reason="Blender 5.3 draws splats itself")


def to_world_positions(splats, matrix):
    return splats.means @ np.array(matrix)[:3, :3].T + np.array(matrix)[:3, 3]


def evaluate_viewport_geometry(obj):
    return obj.evaluated_get(bpy.context.evaluated_depsgraph_get()).evaluated_geometry()


def test_crop_erase_and_opacity_filters_combine_without_modifying_the_points(tmp_path):
    obj = add_cloud(splats := create_random_splats(2000), MIRRORED_MATRIX)
    original_fingerprint, points = point_cloud.compute_fingerprint(obj), to_world_positions(splats, MIRRORED_MATRIX)
    bpy.ops.snapsplat.add_crop_box()
    assert len(export_and_read(tmp_path)) > 0.95 * len(splats)
    box = bpy.context.object
    box.location, box.scale, box.rotation_euler = (0, 0, 0), (1, 0.5, 2), (0, 0, np.pi / 2)
    bpy.context.scene.cursor.location = 0, 0.5, 0
    bpy.ops.snapsplat.add_erase_volume()
    bpy.context.object.scale, bpy.context.object.empty_display_size = (1.2, 1.2, 1.2), 0.5
    obj.snapsplat_display.min_opacity = 0.3
    crop_mask = (np.abs(points) < (0.5, 1, 2)).all(1)
    keep_mask = (np.linalg.norm(points - (0, 0.5, 0), axis=1) > 0.6) & (splats.opacities >= 0.3)
    assert_splats_close(export_and_read(tmp_path), select_splats(splats, crop_mask & keep_mask), MIRRORED_MATRIX)
    assert point_cloud.compute_fingerprint(obj) == original_fingerprint

    erase_volume = bpy.context.object
    select_objects(box)
    bpy.ops.object.delete()
    select_objects(erase_volume)
    assert_splats_close(export_and_read(tmp_path), select_splats(splats, keep_mask), MIRRORED_MATRIX)
    bpy.ops.snapsplat.remove_volume(modifier=crop.get_volume_modifiers(obj)[-1].name)
    obj.snapsplat_display.min_opacity = 0
    assert len(export_and_read(tmp_path)) == len(splats) and list(bpy.data.objects) == [obj]


def test_an_erase_volume_persists_after_a_sparsity_change_and_a_reload(tmp_path):
    obj = reconstruct_capture()
    bpy.ops.snapsplat.add_erase_volume(shape="BOX")
    bpy.context.object.location, bpy.context.object.scale = (100, 0, 0), (100, 100, 100)
    obj.snapsplat.sparsity = 0.2
    count = len(obj.data.points)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    actual = export_and_read(tmp_path)
    assert 0.2 * count < len(actual) < 0.8 * count and actual.means[:, 0].max() <= 1e-4


def test_overlays_color_the_viewport_but_neither_renders_nor_exports(tmp_path):
    splats = create_random_splats(2, size=0.3, levels=np.float32([0, 6]), confidence=np.float32([0, 1]))
    obj, reference_image = add_cloud(splats), render_scene(tmp_path, samples=4)
    for kind, red_index in (("LEVEL", 1), ("CONFIDENCE", 0)):
        obj.snapsplat_display.overlay = kind
        geometry = evaluate_viewport_geometry(obj)
        if HAS_NATIVE_SPLATS:
            rgb = 0.5 + SH_DC * point_cloud.read_points(geometry.pointcloud).sh[0]
        else:
            rgb = np.array(
                [item.color_srgb[:3] for item in geometry.mesh.attributes[quad_display.COLOR_ATTRIBUTE].data]
            )[[0, -1]]
        np.testing.assert_allclose(rgb[red_index], (0.9, 0.1, 0.1), atol=0.01)
        assert rgb[1 - red_index].argmax() == 2
        assert obj.snapsplat_display.overlay == kind
    assert_splats_close(export_and_read(tmp_path), splats)
    np.testing.assert_array_equal(render_scene(tmp_path, samples=4), reference_image)


def render_reference_image(splats, size):
    """Blend each splat's peak density along each ray front to back in linear light, as Blender does."""
    camera_position, steps = np.array([0, -5, 0]), (np.arange(size) + 0.5 - size / 2) / (1.5 * size)
    rays = np.stack(np.broadcast_arrays(steps, 1, -steps[:, None]), -1)
    image, transmittance = np.zeros((size, size, 3)), np.ones((size, size, 1))
    for index in splats.means[:, 1].argsort():
        offset, inverse = splats.means[index] - camera_position, np.linalg.inv(compute_covariances(splats)[index])
        squared_distance = offset @ inverse @ offset - (rays @ inverse @ offset) ** 2 / (rays @ inverse * rays).sum(-1)
        alpha = splats.opacities[index] * np.exp(-0.5 * squared_distance)[..., None]
        image += transmittance * alpha * ((compute_colors(splats, offset)[index].clip(0) + 0.055) / 1.055) ** 2.4
        transmittance *= 1 - alpha
    return (1.055 * image ** (1 / 2.4) - 0.055).clip(0, 1)


@pytest.mark.parametrize("engine", ["CYCLES", pytest.param("BLENDER_EEVEE", marks=requires_eevee)])
def test_splats_render_as_gaussians_with_view_dependent_color(tmp_path, engine):
    add_cloud(splats := create_random_splats(25, size=0.2))
    actual = render_scene(tmp_path, engine=engine, samples=256 if engine == "CYCLES" else 32)
    assert compute_psnr(actual, render_reference_image(splats, 40)) > 30


def test_match_photos_resets_color_management():
    scene = bpy.context.scene
    scene.view_settings.view_transform, scene.view_settings.exposure = "AgX", 1
    scene.view_settings.look = "AgX - Punchy"
    assert "view transform" in view_setup.find_color_mismatches(bpy.context)
    bpy.ops.snapsplat.match_photos()
    assert not view_setup.find_color_mismatches(bpy.context)
    assert (scene.view_settings.view_transform, scene.view_settings.exposure) == ("Standard", 0)


@requires_quad_display
def test_the_viewport_fraction_affects_neither_renders_nor_exports(tmp_path):
    obj = add_cloud(create_random_splats(2000))
    reference_image = render_scene(tmp_path, samples=2)
    assert len(evaluate_viewport_geometry(obj).mesh.polygons) == 3 * 2000
    obj.snapsplat_display.viewport_share = 0.25
    assert len(evaluate_viewport_geometry(obj).mesh.polygons) == pytest.approx(3 * 500, rel=0.1)
    np.testing.assert_array_equal(render_scene(tmp_path, samples=2), reference_image)
    assert len(export_and_read(tmp_path)) == 2000
    point_cloud.write_cloud(obj, create_random_splats(4000, 0))
    assert obj.snapsplat_display.viewport_share == pytest.approx(0.125)


@pytest.mark.skipif(not OTHER_PYTHON.exists(), reason="the other Blender's environment is not installed")
def test_a_file_from_the_other_blender_version_is_converted_on_load(tmp_path, extension_zip):
    write_splats(splats := create_random_splats(), tmp_path / "a.ply", axes="y-down")
    script = f"""if True:
        import bpy
        bpy.ops.wm.read_homefile(use_empty=True)
        bpy.ops.extensions.package_install_files(filepath={str(extension_zip)!r}, repo="user_default")
        bpy.ops.snapsplat.import_splats(filepath={str(tmp_path / "a.ply")!r})
        bpy.context.object.snapsplat_display.min_opacity = 0.5
        bpy.ops.wm.save_as_mainfile(filepath={str(tmp_path / "a.blend")!r})
    """
    subprocess.run([OTHER_PYTHON, "-c", script], check=True, env=os.environ | {"BLENDER_USER_RESOURCES": str(tmp_path)})
    bpy.ops.wm.append(directory=f"{tmp_path}/a.blend/Object", filename="a")
    assert bool(quad_display.get_quad_modifier(bpy.data.objects["a"])) != HAS_NATIVE_SPLATS
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    select_objects(obj := bpy.data.objects["a"])
    geometry, expected = evaluate_viewport_geometry(obj), select_splats(splats, splats.opacities >= 0.5)
    assert (
        geometry.pointcloud.type == "GAUSSIAN_SPLAT"
        if HAS_NATIVE_SPLATS
        else len(geometry.mesh.polygons) == 3 * len(expected)
    )
    assert_splats_close(export_and_read(tmp_path, axes="y-down"), expected)


def test_an_appended_cloud_keeps_its_crop_box(tmp_path):
    add_cloud(create_random_splats())
    bpy.ops.snapsplat.add_crop_box()
    bpy.context.object.scale *= 0.7
    cropped = export_and_read(tmp_path)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    bpy.ops.wm.read_homefile(use_empty=True)
    bpy.ops.wm.append(directory=f"{tmp_path}/a.blend/Object", filename="Cloud")
    assert len(cropped) < 300
    assert_splats_close(export_and_read(tmp_path), cropped)
