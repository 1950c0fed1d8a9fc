"""The first-run workflow, driven by simulated input in a real window. Inspect the screenshots that it writes to RUN.

    RUN=$(mktemp -d); mkdir $RUN/user
    python build.py --platform host --out $RUN/zip
    BLENDER_USER_RESOURCES=$RUN/user xvfb-run -a -s "-screen 0 1400x1000x24 -fbdir $RUN" \\
        blender --enable-event-simulate -p 0 0 1400 1000 --python tests/gui/first_run.py
    test -e $RUN/passed

The engine is installed into RUN: from RUN/wheels if that directory exists, and otherwise by download. With
SNAPSPLAT_PYTHON set, that step is skipped.
"""

import sys
from pathlib import Path

import bpy

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
from driver import (  # noqa: E402
    RUN_DIRECTORY,
    click_at,
    drag_mouse,
    get_viewport,
    press_key,
    run_steps,
    save_screenshot,
    wait_until,
)
from sidebar import (  # noqa: E402
    ACTION_Y,
    CROP_Y,
    EXPORT_Y,
    FLOATERS_Y,
    LIGHT_Y,
    ORBIT_Y,
    SAMPLE_Y,
    SHADOW_CATCHER_Y,
    SPARSITY_Y,
    SUBJECT_Y,
    SUBPIXEL_Y,
    click_button,
    get_button_position,
    import_addon,
    install_extension,
    wait_until_drawn,
    wait_until_idle,
)


def get_cloud():
    return import_addon("common.properties").get_reconstructions()[0]


def count_kept_splats():
    return import_addon("splats.filters").count_kept_splats(get_cloud(), bpy.context.evaluated_depsgraph_get())


def reconstruct_sample():
    jobs, is_draft = import_addon("client.jobs"), import_addon("common.properties").is_draft
    yield from click_at(get_button_position(SAMPLE_Y, 0.75))
    yield from wait_until(lambda: len(bpy.context.view_layer.objects.selected) > 1, 120)
    yield from wait_until_idle()
    yield from save_screenshot("05-sample")

    yield from click_at(get_button_position(ACTION_Y))
    yield from wait_until(jobs.get_visible_jobs, 20)
    yield from save_screenshot("06-reconstructing")
    yield from wait_until(lambda: get_cloud().data.points)
    assert is_draft(get_cloud())
    yield from save_screenshot("07-draft")
    yield from wait_until_drawn()
    assert not is_draft(get_cloud())
    yield from save_screenshot("08-refined")


def drag_sliders_and_stop():
    jobs, obj = import_addon("client.jobs"), get_cloud()

    def wait_for_fewer_splats(splat_count):
        is_up_to_date = import_addon("reconstruction.cache_key").is_up_to_date
        yield from wait_until(lambda: len(obj.data.points) < splat_count and is_up_to_date(obj))

    obj.display_type = "BOUNDS"  # a software renderer takes seconds to draw the splats
    obj.snapsplat.refine = 100_000  # keeps each job running until it is stopped
    splat_count = len(obj.data.points)
    yield from click_at(get_button_position(SUBPIXEL_Y, 0.5))
    yield from wait_for_fewer_splats(splat_count)
    assert obj.snapsplat.subpixel == "1"
    splat_count = len(obj.data.points)
    yield from drag_mouse(get_button_position(SPARSITY_Y, 0.3), get_button_position(SPARSITY_Y, 0.6))
    yield from wait_for_fewer_splats(splat_count)
    yield from wait_until(lambda: any(job.title == "Refining" for job in jobs.get_visible_jobs()))
    yield from save_screenshot("09-sliders-dragged")
    yield from press_key("ESC", get_button_position(SPARSITY_Y, -1))
    yield from wait_until(lambda: not jobs.get_visible_jobs(), 20)
    yield from click_at(get_button_position(ACTION_Y, 0.75))  # Refine
    yield from wait_until(jobs.get_visible_jobs, 20)
    yield from click_at(get_button_position(ACTION_Y, 0.9))  # Stop
    yield from wait_until(lambda: not jobs.get_visible_jobs(), 20)
    assert import_addon("common.properties").is_draft(obj)
    obj.snapsplat.refine, obj.display_type = 0, "TEXTURED"
    yield from wait_until_drawn()
    yield from save_screenshot("10-stopped")


def clean_up_and_use():
    filters, scene = import_addon("splats.filters"), bpy.context.scene
    yield from click_button(FLOATERS_Y)
    assert filters.FLOATERS.get_modifier(get_cloud())
    kept_count = count_kept_splats()
    yield from click_button(SUBJECT_Y)
    assert count_kept_splats() < kept_count
    yield from save_screenshot("11-subject")
    yield from click_button(SUBJECT_Y, 0.93)  # removes the filter
    assert count_kept_splats() == kept_count
    yield from click_button(CROP_Y, 0.3)
    assert bpy.context.view_layer.objects.active.name == "Crop Box"
    yield from save_screenshot("12-crop-box")
    yield from click_button(SHADOW_CATCHER_Y)
    assert any(obj.is_shadow_catcher for obj in scene.objects)
    yield from click_button(LIGHT_Y)
    assert scene.world.name.endswith("Environment")
    yield from save_screenshot("13-shadow-catcher-and-light")
    yield from click_button(ORBIT_Y)
    assert scene.camera.name == "Orbit Camera" and get_viewport().spaces.active.region_3d.view_perspective == "CAMERA"


def export_splats():
    yield from click_button(EXPORT_Y)
    yield from wait_until(lambda: len(bpy.context.window_manager.windows) > 1, 60)
    browser = bpy.context.window_manager.windows[-1]
    area = browser.screen.areas[0]
    area.spaces.active.params.directory, area.spaces.active.params.filename = bytes(RUN_DIRECTORY), "sample.ply"
    yield from save_screenshot("14-export")
    with bpy.context.temp_override(window=browser, area=area):
        bpy.ops.file.execute()
    yield from wait_until((RUN_DIRECTORY / "sample.ply").exists, 120)
    yield from save_screenshot("15-exported")
    assert all(level == "INFO" for _, level in import_addon("common.status").messages)


def generate_steps():
    yield from install_extension()
    yield from reconstruct_sample()
    yield from drag_sliders_and_stop()
    yield from clean_up_and_use()
    yield from export_splats()


run_steps(generate_steps())
