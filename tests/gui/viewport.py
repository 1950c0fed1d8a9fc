"""Blender 5.2's viewport in a real window: shading modes, occlusion, visibility and selection.

Run it like first_run.py, but it needs no engine. tests/blender/splats/test_viewport.py compares with the engine.
"""

import sys
from pathlib import Path

import bpy
import numpy as np
from bpy_extras.view3d_utils import location_3d_to_region_2d
from mathutils import Quaternion, Vector

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
from driver import (  # noqa: E402
    RUN_DIRECTORY,
    click_at,
    get_region,
    get_viewport,
    override_viewport_context,
    read_screen,
    run_steps,
    save_screenshot,
    wait_until,
)
from sidebar import import_addon, install_zip  # noqa: E402

WALL_SRGB = np.array([0.2, 0.6, 0.9])
WALL_SIDE_COUNT = 60
# The wall is the square of x and y in -2..2, seen from above. One cube is in front of it, and one behind.
FRONT_CUBE, BACK_CUBE, EMPTY_WALL = Vector((-1, 0, 0.5)), Vector((1, 0, -0.5)), Vector((0.2, 1.2, 0))
PATCH_RADIUS_PX = 12


def get_window_position(point):
    region = get_region("WINDOW")
    return location_3d_to_region_2d(region, region.data, point) + Vector((region.x, region.y))


def compute_wall_fraction(point):
    """Return the fraction of the pixels around `point` that have the wall's color."""
    x, y = map(round, get_window_position(point))
    patch = read_screen()[::-1][y - PATCH_RADIUS_PX : y + PATCH_RADIUS_PX, x - PATCH_RADIUS_PX : x + PATCH_RADIUS_PX]
    return (abs(patch - 255 * WALL_SRGB).max(2) <= 2).mean()


def check_view(name, expected_fractions=(0, 1, 1)):
    def get_fractions():
        return tuple(compute_wall_fraction(point) for point in (FRONT_CUBE, BACK_CUBE, EMPTY_WALL))

    yield from save_screenshot(name)
    yield from wait_until(lambda: get_fractions() == expected_fractions, 300)  # EEVEE compiles its shaders


def create_scene():
    from snapsplat.core.splats import SH_DC, Splats

    steps = np.linspace(-2, 2, WALL_SIDE_COUNT)
    means = np.float32([(x, y, 0.02 * x) for x in steps for y in steps])
    scales, rotations, sh = (
        np.float32([value] * len(means)) for value in ((0.07, 0.07, 0.01), (1, 0, 0, 0), WALL_SRGB)
    )
    splats = Splats(means, scales, rotations, np.ones(len(means), np.float32), (sh[None] - 0.5) / np.float32(SH_DC))
    point_cloud = import_addon("splats.point_cloud")
    point_cloud.write_cloud(point_cloud.create_cloud_object("Wall", bpy.context.scene.collection), splats)
    bpy.data.objects.remove(bpy.data.objects["Cube"])
    with override_viewport_context():
        for location in (BACK_CUBE, FRONT_CUBE):
            bpy.ops.mesh.primitive_cube_add(size=0.7, location=location)
    view = get_region("WINDOW").data
    view.view_rotation, view.view_location, view.view_distance = Quaternion(), (0, 0, 0), 9
    bpy.context.scene.eevee.taa_samples = bpy.context.scene.cycles.preview_samples = 1
    bpy.context.preferences.view.smooth_view = 0


def check_shading_modes():
    space, scene = get_viewport().spaces.active, bpy.context.scene
    yield from check_view("solid")
    space.region_3d.view_perspective = "ORTHO"
    yield from check_view("orthographic")
    space.region_3d.view_perspective = "PERSP"
    for engine, mode in (("BLENDER_EEVEE", "MATERIAL"), ("BLENDER_EEVEE", "RENDERED"), ("CYCLES", "RENDERED")):
        scene.render.engine, space.shading.type = engine, mode
        yield from check_view(f"{engine}-{mode}".lower())
    shows_quads, wall = import_addon("splats.quad_display").shows_quads, bpy.data.objects["Wall"]
    for space.overlay.show_overlays in (False, True):  # without overlays, Cycles has no depth buffer
        yield from wait_until(lambda: shows_quads(wall) != space.overlay.show_overlays, 60)
    space.shading.type = "SOLID"


def check_selection_and_visibility():
    for name, point in (("Wall", EMPTY_WALL), ("Cube.001", FRONT_CUBE)):
        yield from click_at(get_window_position(point))
        yield from wait_until(lambda name=name: bpy.context.view_layer.objects.active.name == name, 20)
    for expected_fractions in ((0, 0, 0), (0, 1, 1)):
        with override_viewport_context():
            bpy.ops.view3d.localview(frame_selected=False)
        yield from check_view(f"local-view-{expected_fractions[1]}", expected_fractions)
    yield from click_at(get_window_position(BACK_CUBE))
    yield from wait_until(bpy.data.objects["Wall"].select_get, 20)
    yield from check_view("selected")
    with override_viewport_context():
        bpy.ops.object.hide_view_set("EXEC_DEFAULT", True)
    yield from check_view("hidden", (0, 0, 0))
    with override_viewport_context():
        bpy.ops.ed.undo()
    yield from check_view("undone")


def check_erasing_and_reloading():
    with override_viewport_context():
        bpy.ops.snapsplat.add_erase_volume(shape="BOX")
        volume = bpy.context.view_layer.objects.active
        volume.location, volume.scale = EMPTY_WALL, (0.6, 0.6, 0.6)
    yield from check_view("erased", (0, 1, 0))
    with override_viewport_context():
        bpy.ops.wm.save_as_mainfile(filepath=str(RUN_DIRECTORY / "wall.blend"))
    yield from check_view("saved", (0, 1, 0))
    with override_viewport_context():
        bpy.ops.wm.revert_mainfile()
    yield 1
    yield from check_view("reloaded", (0, 1, 0))
    with override_viewport_context():
        bpy.ops.screen.region_quadview()
    yield from save_screenshot("quad-view")
    assert len(import_addon("splats.viewport.draw_handler").session.painters) == 4


def generate_steps():
    install_zip()
    create_scene()
    yield from check_shading_modes()
    yield from check_selection_and_visibility()
    yield from check_erasing_and_reloading()
    assert not import_addon("common.status").messages


run_steps(generate_steps())
