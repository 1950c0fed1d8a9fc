"""Operators and file handlers that import cameras, images and videos, and select views."""

import bpy
from bpy.props import BoolProperty, IntProperty, StringProperty

from ..addon.cameras import captures
from ..addon.common import status
from .files import FileSelection, SceneCameraOption, create_glob_filter
from .reporting import ErrorReporting

# Copies of the engine's suffix lists, whose import would load numpy when the add-on is enabled. A test compares them.
IMAGE_EXTENSIONS = ".png;.jpg;.jpeg;.tif;.tiff;.webp;.heic;.heif;.exr;.jfif;.jpe;.avif;.hif;.bmp"
VIDEO_EXTENSIONS = ".mp4;.mov;.m4v;.mkv;.webm;.avi"
CAMERA_EXTENSIONS = ".json;.bin;.txt;.npy;.xml;.xmp;.sfm;.csv"


class SNAPSPLAT_OT_import_cameras(FileSelection, SceneCameraOption, bpy.types.Operator):
    """Add cameras with their photos from transforms.json, COLMAP, Metashape, RealityCapture, Meshroom or LLFF"""

    bl_idname = "snapsplat.import_cameras"
    bl_label = "Import Cameras"
    filter_glob: create_glob_filter(CAMERA_EXTENSIONS)

    def run_operation(self, context: bpy.types.Context) -> None:
        from ..addon.import_export import capture_import

        first_path, *other_paths = self.get_selected_paths()
        # Multiple selected files belong to one project, such as a COLMAP model, so import their directory.
        capture_import.import_capture([first_path.parent if other_paths else first_path], match_scene=self.match_scene)


class SNAPSPLAT_OT_import_photos(FileSelection, SceneCameraOption, bpy.types.Operator):
    """Solve the cameras of photos, a directory of photos or a video, and reconstruct splats"""

    bl_idname = "snapsplat.import_photos"
    bl_label = "Splats from Photos or Video"
    filter_glob: create_glob_filter(IMAGE_EXTENSIONS, VIDEO_EXTENSIONS)
    reconstruct: BoolProperty(name="Reconstruct", description="Make the splats too, not only the cameras", default=True)
    frame_start: IntProperty(
        name="First Frame", description="The first video frame to use", default=1, min=1, options={"SKIP_SAVE"}
    )
    frame_end: IntProperty(
        name="Last Frame", description="The last video frame to use. 0 for the end", min=0, options={"SKIP_SAVE"}
    )

    def run_operation(self, context: bpy.types.Context) -> None:
        from ..addon.import_export import capture_import

        capture_import.import_capture(
            self.get_selected_paths(),
            match_scene=self.match_scene,
            reconstruct=self.reconstruct,
            first_frame=self.frame_start - 1,
            last_frame=self.frame_end - 1 if self.frame_end else None,
        )


class SNAPSPLAT_OT_load_sample(ErrorReporting, bpy.types.Operator):
    """Add a scene with the sample's cameras and photos, ready to reconstruct"""

    bl_idname = "snapsplat.load_sample"
    bl_label = "Load Sample"

    def run_operation(self, context: bpy.types.Context) -> None:
        from ..addon.import_export import capture_import

        capture_import.load_sample(context.window)


class SNAPSPLAT_OT_pair_photos(FileSelection, bpy.types.Operator):
    """Assign to each selected camera the selected photo with the same name"""

    bl_idname = "snapsplat.pair_photos"
    bl_label = "Pair Photos"
    filter_glob: create_glob_filter(IMAGE_EXTENSIONS)

    @classmethod
    def poll(cls, context: bpy.types.Context) -> bool:
        from ..addon.cameras import view_selection

        cls.poll_message_set("Select cameras first")
        return bool(view_selection.get_selected_cameras(context))

    def run_operation(self, context: bpy.types.Context) -> None:
        from snapsplat.core.system.file_index import FileIndex

        from ..addon.cameras import view_selection
        from ..addon.import_export import capture_import

        paths = self.get_selected_paths()
        image_paths = FileIndex().list_images(paths[0]) if paths[0].is_dir() else paths
        if unpaired_paths := capture_import.pair_images(view_selection.get_selected_cameras(context), image_paths):
            status.add_message(
                f"Photos without a selected camera: {len(unpaired_paths)}, such as {unpaired_paths[0].name}", "WARNING"
            )


class SNAPSPLAT_OT_toggle_frame(bpy.types.Operator):
    """Use this frame"""

    bl_idname = "snapsplat.toggle_frame"
    bl_label = "Use Frame"
    bl_options = {"UNDO", "INTERNAL"}
    frame: IntProperty()

    def execute(self, context: bpy.types.Context) -> set[str]:
        from ..addon.cameras import view_selection

        for camera in view_selection.get_selected_cameras(context):
            view_selection.toggle_frame(camera, self.frame)
        return {"FINISHED"}


class SNAPSPLAT_OT_look_through(bpy.types.Operator):
    """Make this the scene camera, and set the render resolution to its image's size"""

    bl_idname = "snapsplat.look_through"
    bl_label = "Look Through Camera"
    bl_options = {"UNDO", "INTERNAL"}
    camera: StringProperty()
    reason: StringProperty(options={"SKIP_SAVE"})  # why the view cannot be used

    @classmethod
    def description(cls, context: bpy.types.Context, properties: bpy.types.OperatorProperties) -> str:
        return f"Left out: {properties.reason}" if properties.reason else ""

    def execute(self, context: bpy.types.Context) -> set[str]:
        camera = context.scene.objects.get(self.camera)
        if camera is None or camera.type != "CAMERA":
            self.report({"WARNING"}, f"The scene has no camera named {self.camera!r}")
            return {"CANCELLED"}
        captures.set_scene_camera(context.scene, camera)
        captures.look_through_camera(context.scene)
        return {"FINISHED"}


class ViewportDropHandler:
    @classmethod
    def poll_drop(cls, context: bpy.types.Context) -> bool:
        return context.area is not None and context.area.type == "VIEW_3D"


class SNAPSPLAT_FH_photos(ViewportDropHandler, bpy.types.FileHandler):
    bl_label = "SnapSplat Photos"
    bl_import_operator = SNAPSPLAT_OT_import_photos.bl_idname
    bl_file_extensions = f"{IMAGE_EXTENSIONS};{VIDEO_EXTENSIONS}"


class SNAPSPLAT_FH_cameras(ViewportDropHandler, bpy.types.FileHandler):
    bl_label = "SnapSplat Cameras"
    bl_import_operator = SNAPSPLAT_OT_import_cameras.bl_idname
    bl_file_extensions = CAMERA_EXTENSIONS


classes = (
    SNAPSPLAT_OT_import_cameras,
    SNAPSPLAT_OT_import_photos,
    SNAPSPLAT_OT_load_sample,
    SNAPSPLAT_OT_pair_photos,
    SNAPSPLAT_OT_toggle_frame,
    SNAPSPLAT_OT_look_through,
    SNAPSPLAT_FH_photos,
    SNAPSPLAT_FH_cameras,
)
