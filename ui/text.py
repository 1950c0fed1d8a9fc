"""Word-wrapped labels and number formats for the sidebar."""

import textwrap

import bpy

CHARACTER_WIDTH_PX = 6.3  # average, at a UI scale of 1
MARGIN_WIDTH_PX = 85  # the tabs, the padding and an icon


def format_duration(seconds: float) -> str:
    """Return an estimated duration in one unit: rounded to 5 s below a minute, and to minutes below two hours."""
    if (rounded_seconds := max(5, 5 * round(seconds / 5))) < 60:
        return f"{rounded_seconds} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def draw_paragraph(layout: bpy.types.UILayout, context: bpy.types.Context, text: str, icon: str = "NONE") -> None:
    """Draw `text` wrapped to the region's width, with `icon` on the first line."""
    width = context.region.width / (context.preferences.system.ui_scale or 1)
    column = layout.column(align=True)
    column.scale_y = 0.8
    for line in textwrap.wrap(text, max(12, int((width - MARGIN_WIDTH_PX) / CHARACTER_WIDTH_PX))):
        column.label(text=line, icon=icon, translate=False)
        icon = "NONE" if icon == "NONE" else "BLANK1"
