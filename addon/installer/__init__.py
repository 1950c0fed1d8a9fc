"""Build the engine's virtual environment with uv. No module here uses bpy, so the work can run on a thread."""
