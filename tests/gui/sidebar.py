"""Install the extension, and locate the buttons of its sidebar tab."""

from importlib import import_module

import bpy
from driver import (
    RUN_DIRECTORY,
    click_at,
    get_region,
    get_viewport,
    override_viewport_context,
    press_key,
    save_screenshot,
    wait_until,
)

# Blender's API does not expose button positions. These are offsets in pixels below the top of the sidebar.
INSTALL_Y, SAMPLE_Y, ACTION_Y, SUBPIXEL_Y, SPARSITY_Y = 150, 65, 122, 183, 210
VIEWS_Y = 182  # while no cloud is active
FLOATERS_Y, SUBJECT_Y, CROP_Y = 353, 374, 394  # while there is no message
SHADOW_CATCHER_Y, LIGHT_Y, ORBIT_Y, EXPORT_Y = 537, 605, 646, 716  # likewise, with one crop box
TAB_WIDTH_PX = 30


def import_addon(name):
    return import_module(f"bl_ext.user_default.snapsplat.addon.{name}")


def get_button_position(y_offset, x_fraction=0.5):
    """Return the window position `y_offset` pixels below the sidebar's top, at `x_fraction` of its width."""
    sidebar = get_region("UI")
    return sidebar.x + x_fraction * (sidebar.width - TAB_WIDTH_PX), sidebar.y + sidebar.height - y_offset


def wait_until_idle():
    yield 0.5
    yield from wait_until(lambda: not import_addon("client.jobs").has_pending_work())


def click_button(y_offset, x_fraction=0.5):
    """Click a button, and wait until its work has finished and the viewport shows the result."""
    if import_addon("common.status").messages:
        import_addon("common.status").clear_messages()
        yield 0.5
    yield from click_at(get_button_position(y_offset, x_fraction))
    yield from wait_until_drawn()


def wait_until_drawn():
    yield from wait_until_idle()
    draw_handler = import_addon("splats.viewport.draw_handler")
    for _ in range(2):  # an upload is followed by a sort
        yield 0.5
        yield from wait_until(lambda: not (draw_handler.session and draw_handler.session.redraw_times))


def install_zip():
    (zip_path,) = (RUN_DIRECTORY / "zip").glob("*.zip")
    with override_viewport_context():
        bpy.ops.extensions.package_install_files(filepath=str(zip_path), repo="user_default", enable_on_install=True)


def install_extension():
    install_zip()
    get_viewport().spaces.active.show_region_ui = True
    yield 2
    get_region("UI").active_panel_category = "SnapSplat"
    preferences = import_addon("common.preferences").get_preferences()
    preferences.folder, preferences.wheels = (
        str(RUN_DIRECTORY),
        str(RUN_DIRECTORY / "wheels") * (RUN_DIRECTORY / "wheels").exists(),
    )
    bpy.context.preferences.system.use_online_access = not preferences.wheels
    get_viewport().tag_redraw()
    yield from save_screenshot("01-installed-zip")
    if not import_addon("common.preferences").get_engine_python():
        yield from click_at(get_button_position(INSTALL_Y))
        yield from save_screenshot("02-install-dialog")
        yield from press_key("RET", get_button_position(INSTALL_Y))
        yield from wait_until(lambda: import_addon("client.install_job").active_thread, 20)
        yield from save_screenshot("03-installing")
        yield from wait_until(lambda: not import_addon("client.install_job").active_thread, 3600)
        assert import_addon("common.preferences").get_engine_python(), import_addon("client.install_job").last_error
        yield from save_screenshot("04-engine-ready")
