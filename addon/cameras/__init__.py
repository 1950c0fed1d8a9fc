"""Convert Blender cameras to and from the engine's views."""

REGISTERED_MODULES = (
    "previews",
    "thumbnails",
)
