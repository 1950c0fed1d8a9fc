"""Convert Blender cameras and their background images to and from the engine's pinhole cameras and views."""

import math
from typing import TYPE_CHECKING, Any

import bpy
from mathutils import Matrix

from snapsplat.core.errors import InputError

from ..common.properties import FORMAT_VERSION, NO_FRAME
from .distortion import get_clip_distortion
from .image_source import ImageSource, create_packed_image, get_clip_frame, get_image_frame, load_image, load_video
from .optics import Optics, parse_distortion, serialize_distortion, serialize_optics

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundPlacement
    from snapsplat.core.cameras import Camera
    from snapsplat.core.views import View
    from snapsplat.interface.protocol import ViewPreview

MAX_SHEAR_COSINE = 1e-3  # between two camera axes; about one pixel across an image


def to_pinhole_camera(
    data: bpy.types.Camera, width: int, height: int, pixel_aspect: float, pose: Any = None
) -> "Camera":
    """Return the intrinsics with which `data` renders `width` x `height` pixels of height / width `pixel_aspect`."""
    from snapsplat.core.cameras import Camera

    is_horizontal = data.sensor_fit == "HORIZONTAL" or (data.sensor_fit == "AUTO" and width >= height * pixel_aspect)
    sensor_size_px = width if is_horizontal else height * pixel_aspect
    fx = get_normalized_focal_length(data) * sensor_size_px
    cx, cy = width / 2 - data.shift_x * sensor_size_px, height / 2 + data.shift_y * sensor_size_px / pixel_aspect
    return Camera(width, height, fx, fx / pixel_aspect, cx, cy, pose)


def get_normalized_focal_length(data: bpy.types.Camera) -> float:
    """Return the focal length divided by the sensor size."""
    return data.lens / (data.sensor_height if data.sensor_fit == "VERTICAL" else data.sensor_width)


def get_render_size(scene: bpy.types.Scene) -> tuple[int, int, float]:
    """Return the render width and height in pixels at 100%, and the pixel aspect ratio (height / width)."""
    render = scene.render
    return render.resolution_x, render.resolution_y, render.pixel_aspect_y / render.pixel_aspect_x


def get_camera_pose(camera: bpy.types.Object, root: bpy.types.Object | None) -> Any:
    """Return the rigid 4 x 4 camera-to-`root` matrix (camera-to-world if `root` is None), with OpenCV's axes."""
    import numpy as np

    from snapsplat.core.cameras import FLIP_YZ

    pose = np.array(camera.matrix_world, float)
    if root:
        pose = np.linalg.pinv(np.array(root.matrix_world, float)) @ pose
    if not np.linalg.det(pose[:3, :3]) > 0:
        raise InputError(f"{camera.name}: the camera is mirrored or has a scale of zero; give it a positive scale")
    axes = pose[:3, :3] / np.linalg.norm(pose[:3, :3], axis=0)
    if np.abs(axes.T @ axes - np.eye(3)).max() > MAX_SHEAR_COSINE:
        raise InputError(f"{camera.name}: its parent's non-uniform scale shears the camera; scale the parent uniformly")
    u, _, vt = np.linalg.svd(axes)
    pose[:3, :3], pose[3] = u @ vt, (0, 0, 0, 1)
    return pose @ FLIP_YZ


def find_background(camera: bpy.types.Object, scene: bpy.types.Scene) -> tuple[Any, Any]:
    """Return the camera's first background that has an image or a clip, visible ones first, and that data-block.

    If there is none, return None and, for a tracked or animated camera, the tracked clip.
    """
    solvers = [constraint for constraint in camera.constraints if constraint.type == "CAMERA_SOLVER"]
    tracked_clip = next((solver.clip for solver in solvers if not solver.use_active_clip), scene.active_clip)
    for background in sorted(camera.data.background_images, key=lambda item: not item.show_background_image):
        if background.source == "IMAGE":
            datablock = background.image
        else:
            datablock = tracked_clip if background.use_camera_clip else background.clip
        if datablock:
            return background, datablock
    return None, tracked_clip if solvers or camera.animation_data else None


def is_calibrated(camera: bpy.types.Object, scene: bpy.types.Scene) -> bool:
    """Return whether `camera` was imported or paired with an image, and has been given no other background since."""
    calibration = camera.data.snapsplat
    background, datablock = find_background(camera, scene)
    return calibration.photo is not None and (background is None or datablock == calibration.backdrop)


def has_image(camera: bpy.types.Object, scene: bpy.types.Scene) -> bool:
    return is_calibrated(camera, scene) or find_background(camera, scene)[1] is not None


def get_image_source(camera: bpy.types.Object, scene: bpy.types.Scene, scene_frame: int) -> ImageSource | None:
    """Return the input image of `camera` at `scene_frame`, or None if it has none."""
    if is_calibrated(camera, scene):
        return ImageSource(camera.data.snapsplat.photo, camera.data.snapsplat.number)
    background, datablock = find_background(camera, scene)
    if isinstance(datablock, bpy.types.MovieClip):
        return get_clip_frame(datablock, scene_frame)
    return datablock and get_image_frame(datablock, background.image_user, scene_frame)


def to_calibrated_view(camera: bpy.types.Object) -> "View":
    """Return the image, intrinsics and distortion of a calibrated `camera`, with an identity pose."""
    import numpy as np

    from snapsplat.core.views import View

    calibration = camera.data.snapsplat
    source, (width, height) = ImageSource(calibration.photo, calibration.number), calibration.size
    return View(
        name=camera.name,
        camera=to_pinhole_camera(camera.data, width, height, calibration.pixel_aspect, np.eye(4)),
        photo=source.get_readable_path(),
        lens=parse_distortion(calibration.lens),
        frame=source.video_frame,
        upright=calibration.upright,
    )


def serialize_camera(camera: bpy.types.Object, scene: bpy.types.Scene, root: bpy.types.Object | None) -> str:
    """Return the current `Optics` of `camera` as JSON, with the pose relative to `root`."""
    data, calibration, pose = camera.data, camera.data.snapsplat, get_camera_pose(camera, root)
    if is_calibrated(camera, scene):
        image_camera = to_pinhole_camera(data, calibration.size[0], calibration.size[1], calibration.pixel_aspect, pose)
        return serialize_optics(Optics(image_camera, parse_distortion(calibration.lens), upright=calibration.upright))
    background, datablock = find_background(camera, scene)
    distortion = None
    if isinstance(datablock, bpy.types.MovieClip):
        clip_camera = datablock.tracking.camera
        focal_ratio = get_normalized_focal_length(data) / (clip_camera.focal_length / clip_camera.sensor_width)
        distortion = get_clip_distortion(datablock, focal_ratio)
    render_camera = to_pinhole_camera(data, *get_render_size(scene), pose)
    return serialize_optics(Optics(render_camera, distortion, _get_background_placement(background, camera)))


def _get_background_placement(background: Any, camera: bpy.types.Object) -> "BackgroundPlacement":
    from snapsplat.core.background_image import BackgroundPlacement

    if background is None:
        return BackgroundPlacement()
    if background.use_flip_x != background.use_flip_y or not background.scale:
        raise InputError(
            f"{camera.name}: its background image is mirrored or has a scale of zero; reset its Flip and Scale"
        )
    offset_x, offset_y = (value / get_normalized_focal_length(camera.data) for value in background.offset)
    rotation = background.rotation + math.pi * background.use_flip_x  # flipping both axes is a half turn
    return BackgroundPlacement(background.frame_method, background.scale, (offset_x, offset_y), rotation)


def apply_pinhole_camera(camera: bpy.types.Object, pinhole: "Camera") -> None:
    """Give `camera` the focal length, principal point and pose (relative to its parent) of `pinhole`."""
    from snapsplat.core.cameras import FLIP_YZ

    data = camera.data
    camera.rotation_mode = "QUATERNION"  # Euler angles lose precision near 90 degrees
    camera.matrix_basis = Matrix((pinhole.pose @ FLIP_YZ).tolist())
    data.sensor_fit = "HORIZONTAL"
    data.lens = pinhole.fx / pinhole.width * data.sensor_width
    data.shift_x = (pinhole.width / 2 - pinhole.cx) / pinhole.width
    data.shift_y = (pinhole.cy - pinhole.height / 2) * pinhole.fx / pinhole.fy / pinhole.width


def attach_image(camera: bpy.types.Object, preview: "ViewPreview", pixel_aspect: float, scene: bpy.types.Scene) -> None:
    """Calibrate `camera` with the image of `preview`, which then fills the sensor at any scene resolution."""
    view, calibration = preview.view, camera.data.snapsplat
    calibration.format = FORMAT_VERSION
    calibration.photo = load_image(view.photo) if view.frame is None else load_video(view.photo)
    calibration.mask = load_image(view.mask) if view.mask else None
    calibration.number = NO_FRAME if view.frame is None else view.frame
    calibration.size, calibration.pixel_aspect = (view.camera.width, view.camera.height), pixel_aspect
    calibration.lens, calibration.upright = serialize_distortion(view.lens), view.upright
    if preview.is_deferred and not camera.data.background_images:
        calibration.is_preview_deferred = True
    else:
        attach_background(camera, preview, scene)


def attach_background(camera: bpy.types.Object, preview: "ViewPreview", scene: bpy.types.Scene) -> None:
    """Show the corrected image of `preview` in the calibrated `camera`, or else its original image."""
    calibration = camera.data.snapsplat
    calibration.is_preview_deferred = False
    if preview.preview_jpeg:
        calibration.backdrop = create_packed_image(f"{camera.name} preview.jpg", preview.preview_jpeg)
    else:
        calibration.backdrop = calibration.photo
    for background in camera.data.background_images:
        background.show_background_image = False
    camera.data.background_images.new().image = calibration.backdrop
    camera.data.show_background_images = True
    fit_background(camera, scene)


def fit_background(camera: bpy.types.Object, scene: bpy.types.Scene) -> None:
    """Scale a calibrated camera's background to its sensor, also if the render has another aspect ratio."""
    from snapsplat.core.background_image import compute_image_extent

    background, _ = find_background(camera, scene)
    if background and is_calibrated(camera, scene):
        (width, height), data = camera.data.snapsplat.size, camera.data
        image_camera = to_pinhole_camera(data, width, height, data.snapsplat.pixel_aspect)
        render_camera = to_pinhole_camera(data, *get_render_size(scene))
        background.frame_method = "FIT"
        background.scale = width / image_camera.fx / compute_image_extent(render_camera, "FIT", width / height)[0]


def apply_background_rotation(
    camera: bpy.types.Object, scene: bpy.types.Scene, placement: "BackgroundPlacement"
) -> None:
    """Apply `placement`, which includes an EXIF rotation, to the camera's background unless it is already rotated."""
    background, _ = find_background(camera, scene)
    if background and not background.rotation:
        background.frame_method, background.scale = placement.method, placement.scale
        background.rotation = placement.rotation
