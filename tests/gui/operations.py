"""Invoked operators in a real window: they return at once, report in the panel, and take one undo step each.

Run it like first_run.py, but it needs no engine. bpy cannot invoke an operator, so the other tests simulate that.
"""

import sys
from pathlib import Path

import bpy

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]
from driver import RUN_DIRECTORY, override_viewport_context, run_steps, wait_until  # noqa: E402
from sidebar import import_addon, install_zip, wait_until_idle  # noqa: E402


def invoke_operator(operator, **properties):
    """Invoke `operator`, check that it has left its work for later, and wait for that."""
    with override_viewport_context():
        operator("INVOKE_DEFAULT", True, **properties)
    assert import_addon("client.operations").pending_operations
    yield from wait_until_idle()


def undo():
    with override_viewport_context():
        bpy.ops.ed.undo()


def generate_steps():
    install_zip()
    from snapsplat.formats.dispatch import read_splats, write_splats
    from surface_splats import create_surface_splats

    splats, _ = create_surface_splats()
    write_splats(splats, RUN_DIRECTORY / "scene.ply")
    yield from invoke_operator(bpy.ops.snapsplat.import_splats, filepath=str(RUN_DIRECTORY / "scene.ply"))
    assert len(bpy.data.objects["scene"].data.points) == len(splats)
    yield from invoke_operator(bpy.ops.snapsplat.isolate_subject)
    yield from invoke_operator(bpy.ops.snapsplat.add_crop_box)
    assert bpy.context.view_layer.objects.active.name == "Crop Box"

    with override_viewport_context():
        bpy.ops.snapsplat.export_splats("INVOKE_DEFAULT")
    yield from wait_until(lambda: len(bpy.context.window_manager.windows) > 1, 60)
    browser = bpy.context.window_manager.windows[-1]
    params = browser.screen.areas[0].spaces.active.params
    params.directory, params.filename = bytes(RUN_DIRECTORY), "subject.ply"
    yield 1
    with bpy.context.temp_override(window=browser, area=browser.screen.areas[0]):
        bpy.ops.file.execute()
    # Only an export that has run in steps reports in the panel.
    yield from wait_until(lambda: "Exported" in str(import_addon("common.status").messages), 60)
    assert 0 < len(read_splats(RUN_DIRECTORY / "subject.ply")) < len(splats) / 2

    undo()
    assert "Crop Box" not in bpy.data.objects and "Isolate Subject" in bpy.data.objects["scene"].modifiers
    undo()
    assert "Isolate Subject" not in bpy.data.objects["scene"].modifiers
    with override_viewport_context():
        bpy.ops.snapsplat.isolate_subject()
    assert "Isolate Subject" in bpy.data.objects["scene"].modifiers  # a script gets a finished result
    undo()
    assert "scene" not in bpy.data.objects


run_steps(generate_steps())
