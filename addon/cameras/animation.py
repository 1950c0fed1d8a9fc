"""Write keyframes in bulk, and set the scene's frame rate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import bpy

LINEAR_INTERPOLATION = bpy.types.Keyframe.bl_rna.properties["interpolation"].enum_items["LINEAR"].value


def insert_keyframes(datablock: bpy.types.ID, data_path: str, frames: Sequence[int], values: Any) -> None:
    """Animate the property `data_path` with linear interpolation. `values` has a scalar or a vector per frame."""
    import numpy as np

    animation = datablock.animation_data or datablock.animation_data_create()
    if animation.action is None:
        animation.action = bpy.data.actions.new(f"{datablock.name} Action")
    for index, channel in enumerate(np.reshape(values, (len(frames), -1)).T):
        curve = animation.action.fcurve_ensure_for_datablock(datablock, data_path, index=index)
        curve.keyframe_points.add(len(frames))
        curve.keyframe_points.foreach_set("co", np.column_stack([frames, channel]).astype(np.float32).ravel())
        curve.keyframe_points.foreach_set("interpolation", [LINEAR_INTERPOLATION] * len(frames))
        curve.update()


def set_frame_rate(scene: bpy.types.Scene, fps: float) -> None:
    scene.render.fps = max(1, round(fps))
    scene.render.fps_base = scene.render.fps / fps


@contextmanager
def restore_frame(scene: bpy.types.Scene) -> Iterator[None]:
    """Return `scene` to its current frame after the block."""
    frame, subframe = scene.frame_current, scene.frame_subframe
    try:
        yield
    finally:
        scene.frame_set(frame, subframe=subframe)
