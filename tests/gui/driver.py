"""Simulated input events and screenshots for Blender under Xvfb. Steps are generators that yield seconds to wait."""

import os
import struct
import time
import traceback
from pathlib import Path

import bpy
import numpy as np

RUN_DIRECTORY = Path(os.environ["BLENDER_USER_RESOURCES"]).parent


def get_window():
    return bpy.context.window_manager.windows[0]


def get_viewport():
    return next(area for area in get_window().screen.areas if area.type == "VIEW_3D")


def get_region(region_type):
    return next(region for region in get_viewport().regions if region.type == region_type)


def override_viewport_context():
    return bpy.context.temp_override(window=get_window(), area=get_viewport(), region=get_region("WINDOW"))


def read_screen():
    """Return height x width x RGB, top row first. Blender's own screenshots are black under Xvfb."""
    data = (RUN_DIRECTORY / "Xvfb_screen0").read_bytes()
    header = struct.unpack(">25I", data[:100])
    width, height, stride, start = header[4], header[5], header[12], header[0] + 12 * header[19]
    pixels = np.frombuffer(data, np.uint8, height * stride, start).reshape(height, -1, 4)
    return pixels[:, :width, 2::-1]


def save_screenshot(name):
    from synthetic import write_png  # needs the add-on's wheels

    for _ in range(4):
        yield 0.3
    write_png(RUN_DIRECTORY / f"{name}.png", read_screen())
    print(f"Wrote {name}.png", flush=True)


def send_event(event_type, value, position):
    get_window().event_simulate(event_type, value, x=round(position[0]), y=round(position[1]))
    yield 0.1


def move_mouse(position):
    for _ in range(2):  # a button that was just redrawn needs two mouse moves to become active
        yield from send_event("MOUSEMOVE", "NOTHING", position)


def press_key(key, position):
    yield from move_mouse(position)
    for value in ("PRESS", "RELEASE"):
        yield from send_event(key, value, position)


def click_at(position):
    yield from press_key("LEFTMOUSE", position)


def drag_mouse(start, end, move_count=6):
    yield from move_mouse(start)
    yield from send_event("LEFTMOUSE", "PRESS", start)
    for position in np.linspace(start, end, move_count + 1)[1:]:
        yield from send_event("MOUSEMOVE", "NOTHING", position)
    yield from send_event("LEFTMOUSE", "RELEASE", end)


def wait_until(predicate, timeout_seconds=900):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        yield 0.2


def run_steps(steps):
    """Run the steps, then quit. If all steps succeed, create the file `passed` in RUN_DIRECTORY."""

    def run_and_quit():
        try:
            yield from steps
            (RUN_DIRECTORY / "passed").touch()
        except Exception:
            traceback.print_exc()
            yield from save_screenshot("failed")
        with bpy.context.temp_override(window=get_window()):
            bpy.ops.wm.quit_blender()

    (RUN_DIRECTORY / "passed").unlink(missing_ok=True)
    bpy.context.preferences.view.show_splash = False
    generator = run_and_quit()
    bpy.app.timers.register(lambda: next(generator, None), first_interval=1, persistent=True)
