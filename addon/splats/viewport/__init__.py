"""Draw splats in Blender 5.2's viewport with the `gpu` module. Delete this package when 5.2 is no longer supported."""

REGISTERED_MODULES = ("draw_handler",)
