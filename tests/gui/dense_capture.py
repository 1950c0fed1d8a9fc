"""A dense capture in a real window: previews, Stop, thinning, undo and Continue. Run it like first_run.py."""

import sys
from pathlib import Path

import bpy
from mathutils import Vector

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
from driver import (  # noqa: E402
    RUN_DIRECTORY,
    click_at,
    drag_mouse,
    get_viewport,
    override_viewport_context,
    run_steps,
    save_screenshot,
    wait_until,
)
from sidebar import (  # noqa: E402
    ACTION_Y,
    SPARSITY_Y,
    VIEWS_Y,
    get_button_position,
    import_addon,
    install_extension,
    wait_until_idle,
)

VIEW_COUNT = 14
ENDLESS_STEP_COUNT = 20_000


def get_cloud():
    return import_addon("common.properties").get_reconstructions()[0]


def optimize_and_stop():
    import synthetic

    properties, scene = import_addon("common.properties"), bpy.context.scene
    path = synthetic.write_capture(RUN_DIRECTORY / "capture", VIEW_COUNT, (96, 72))
    with override_viewport_context():
        bpy.ops.snapsplat.import_cameras(filepath=str(path), match_scene=False)
    yield from wait_until_idle()
    yield from click_at(get_button_position(VIEWS_Y))
    yield from wait_until_idle()
    yield from save_screenshot("05-cameras")

    scene.snapsplat.refine = ENDLESS_STEP_COUNT
    import_addon("reconstruction.results").MAX_SINGLE_STEP_POINT_COUNT = 0  # swaps the data-block, as for a large cloud
    yield from click_at(get_button_position(ACTION_Y))
    yield from wait_until(properties.get_reconstructions, 20)
    yield from wait_until(lambda: properties.is_optimized(get_cloud()))
    assert scene.objects["Cube"].hide_get()
    assert (get_viewport().spaces.active.region_3d.view_location - Vector(synthetic.BALL_CENTER)).length < 3
    yield from save_screenshot("06-optimizing")
    yield from click_at(get_button_position(ACTION_Y, 0.9))
    yield from wait_until_idle()
    assert properties.is_unfinished(get_cloud())
    yield from save_screenshot("07-stopped")


def thin_undo_and_continue():
    get_kept_count = import_addon("reconstruction.thinning").get_kept_count
    fingerprint, splat_count = get_cloud().data.snapsplat.fingerprint, len(get_cloud().data.points)
    yield from drag_mouse(get_button_position(SPARSITY_Y, 0.3), get_button_position(SPARSITY_Y, 0.6), move_count=2)
    assert get_kept_count(get_cloud()) < splat_count and not import_addon("client.jobs").get_visible_jobs()
    with override_viewport_context():
        bpy.ops.snapsplat.add_crop_box("EXEC_DEFAULT", True)
    yield from save_screenshot("08-thinned-with-crop-box")
    for _ in range(4):  # the crop box, the slider, the result and Stop
        with override_viewport_context():
            bpy.ops.ed.undo()
        yield from wait_until_idle()
        assert get_cloud().data.snapsplat.fingerprint == fingerprint
    assert get_kept_count(get_cloud()) == splat_count
    yield from click_at(get_button_position(ACTION_Y, 0.75))
    yield from wait_until(lambda: get_cloud().data.snapsplat.fingerprint != fingerprint, 120)
    yield from save_screenshot("09-continued")


def generate_steps():
    yield from install_extension()
    yield from optimize_and_stop()
    yield from thin_undo_and_continue()


run_steps(generate_steps())
