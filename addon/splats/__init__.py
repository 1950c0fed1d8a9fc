"""Store, edit and display splats as Blender point clouds."""

REGISTERED_MODULES = ("display", "quad_display", "crop")
