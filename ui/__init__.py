"""Panels and menus. They only draw, and change no data."""

REGISTERED_MODULES = (
    "main_panel",  # a parent panel must be registered before its children
    "batch_panel",
    "engine_panel",
    "input_menus",
    "settings_panels",
    "splat_menus",
    "splat_panels",
    "video_panel",
    "view_list",
)
