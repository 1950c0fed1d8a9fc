"""Status messages for the sidebar panel."""

import bpy

MAX_MESSAGE_COUNT = 4
LEVEL_ICONS = {"INFO": "INFO", "WARNING": "ERROR", "ERROR": "CANCEL"}
messages: list[tuple[str, str]] = []  # (text, level), oldest first


def add_message(text: str, level: str = "INFO") -> None:
    """Show `text` in the panel and print it, unless it is already shown. `level` is a key of LEVEL_ICONS."""
    if (text, level) not in messages:
        messages[:] = [*messages, (text, level)][-MAX_MESSAGE_COUNT:]
        print(f"SnapSplat: {text}")
    redraw_panels()


def show_popup(text: str, level: str = "ERROR") -> None:
    """Add a message and also show it in a popup, which is visible while the sidebar is closed."""
    add_message(text, level)
    window_manager = bpy.context.window_manager
    if not bpy.app.background:
        with bpy.context.temp_override(window=window_manager.windows[-1]):
            window_manager.popup_menu(
                lambda menu, _: menu.layout.label(text=text), title="SnapSplat", icon=LEVEL_ICONS[level]
            )


def clear_messages() -> None:
    messages.clear()
    redraw_panels()


def redraw_panels() -> None:
    """Redraw the sidebars and headers only: redrawing a viewport would restart its sample accumulation."""
    for window in bpy.context.window_manager.windows:
        for area in window.screen.areas:
            for region in area.regions if area.type == "VIEW_3D" else ():
                if region.type in {"UI", "HEADER"}:
                    region.tag_redraw()
