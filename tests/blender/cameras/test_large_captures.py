"""Captures with many cameras are imported whole, without decoding their images."""

import json

import bpy
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import view_selection
from bl_ext.user_default.snapsplat.addon.common.scheduler import run_to_completion

import synthetic
from blender_session import import_cameras, nonblocking_jobs, wait_for_jobs
from snapsplat.core.settings import MAX_VIEWS


def write_repeated_views(directory, view_count):
    """Write a capture of `view_count` distorted views whose images are hard links to one file."""
    path = synthetic.write_capture(directory, 2, (32, 24))
    frame = json.loads(path.read_text())["frames"][0]
    frames = [frame | {"file_path": f"images/view{index:04}.png", "k1": 0.05} for index in range(view_count)]
    for item in frames:
        (directory / item["file_path"]).hardlink_to(directory / frame["file_path"])
    path.write_text(json.dumps({"frames": frames}))
    return path


def test_every_camera_is_selected_and_previews_are_created_on_demand(tmp_path):
    with nonblocking_jobs():
        import_cameras(write_repeated_views(tmp_path, 200))
        wait_for_jobs()
    scene, cameras = bpy.context.scene, view_selection.get_selected_cameras(bpy.context)
    assert (
        len(run_to_completion(view_selection.record_views(cameras)))
        == view_selection.count_views(cameras, scene)
        == 200
    )
    assert [camera for camera in cameras if camera.data.background_images] == [scene.camera]
    assert not any(image.has_data for image in bpy.data.images)

    bpy.ops.snapsplat.look_through(camera="view0007")
    assert tuple(scene.objects["view0007"].data.background_images[0].image.size) == (32, 24)
    assert sum(image.packed_file is not None for image in bpy.data.images) == 2


def test_more_than_the_view_limit_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=f"{MAX_VIEWS}|{MAX_VIEWS:,}"):
        import_cameras(write_repeated_views(tmp_path, MAX_VIEWS + 1))
    assert not bpy.data.cameras
