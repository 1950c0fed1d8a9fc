"""Multi-camera sequences on the timeline."""

REGISTERED_MODULES = ("playback", "path_remapping")
