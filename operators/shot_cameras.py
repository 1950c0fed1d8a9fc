"""Operators that add an animated camera: the track of a capture's video, or an orbit."""

import bpy

from snapsplat.core.errors import InputError

from ..addon.cameras import captures
from ..addon.common.scheduler import Steps
from ..addon.splats import crop, point_cloud
from .reporting import ErrorReporting

ORBIT_SAMPLE_COUNT = 20_000  # of the points, for their median


class SNAPSPLAT_OT_track_camera(ErrorReporting, bpy.types.Operator):
    """Track every frame of the capture's video, and add an animated scene camera with the clip as its background"""

    bl_idname = "snapsplat.track_camera"
    bl_label = "Track Camera"

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        from ..addon.import_export import camera_track

        cls.poll_message_set("Select the splats or a camera of a capture that was made from a video")
        return bool(camera_track.get_video_cameras(captures.find_root(context.object)))

    def run_operation(self, context: bpy.types.Context) -> Steps[None]:
        from ..addon.import_export import camera_track

        return camera_track.track_camera(captures.find_root(context.object))


class SNAPSPLAT_OT_add_orbit_camera(ErrorReporting, bpy.types.Operator):
    """Add a scene camera that circles the splats once in the scene's frame range, for a turntable render"""

    bl_idname = "snapsplat.add_orbit_camera"
    bl_label = "Add Orbit Camera"
    bl_options = {"UNDO"}

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        cls.poll_message_set("Select splats first")
        return crop.find_cloud_object(context.object) is not None

    def run_operation(self, context: bpy.types.Context) -> None:
        from ..addon.cameras import orbit

        cloud = crop.find_cloud_object(context.object)
        if not len(positions := point_cloud.read_positions(cloud)):
            raise InputError(f"{cloud.name} has no splats to orbit")
        context.view_layer.update()
        orbit.add_orbit_camera(context.scene, cloud, positions[:: 1 + len(positions) // ORBIT_SAMPLE_COUNT])
        captures.look_through_camera(context.scene)


classes = (SNAPSPLAT_OT_track_camera, SNAPSPLAT_OT_add_orbit_camera)
