"""Select the input views of a reconstruction from the scene's cameras, and store them on the reconstruction."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.settings import MAX_VIEWS

from ..common import status
from ..common.properties import FORMAT_VERSION, NEWER_FORMAT_MESSAGE, is_reconstruction
from ..common.scheduler import Steps
from . import captures, conversion
from .animation import restore_frame
from .image_source import FRAME_NUMBERING_KEY, ImageSource, is_animated
from .optics import parse_optics

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundView

MAX_VALIDATED_VIEW_COUNT = 64  # on each redraw; validating a view accesses the file system


@dataclass(frozen=True)
class ViewCandidate:
    """A camera, or one scene frame of an animated camera, that may become an input view."""

    camera: bpy.types.Object
    scene: bpy.types.Scene
    frame: int | None = None

    @cached_property
    def source(self) -> ImageSource | None:
        scene_frame = self.scene.frame_current if self.frame is None else self.frame
        return conversion.get_image_source(self.camera, self.scene, scene_frame)

    @property
    def name(self) -> str:
        return self.camera.name if self.frame is None else f"{self.camera.name} frame {self.frame}"

    @property
    def is_enabled(self) -> bool:
        properties = self.camera.snapsplat
        return properties.use if self.frame is None else str(self.frame) not in properties.skipped_frames.split()

    @cached_property
    def error_message(self) -> str:
        """Why the candidate cannot be used, or an empty string."""
        if self.camera.data.snapsplat.format > FORMAT_VERSION:
            return f"it {NEWER_FORMAT_MESSAGE}"
        if self.camera.data.type != "PERSP":
            return "it is not a perspective camera"
        return self.source.error_message if self.source else "it has no background image"


@dataclass(frozen=True)
class ViewRecord:
    """A snapshot of one input view. `store_record` and `load_records` map it to the stored `SnapSplatView`."""

    name: str
    camera_name: str
    image: Any  # an image or a movie clip; None if the user has deleted it
    frame_number: int
    mask: Any
    optics_json: str
    is_enabled: bool


def store_record(cloud: bpy.types.Object, record: ViewRecord) -> None:
    """Append `record` to the stored views of `cloud`."""
    view = cloud.snapsplat.views.add()
    view.name = record.name
    view.camera = record.camera_name
    view.photo = record.image
    view.number = record.frame_number
    view.mask = record.mask
    view.optics = record.optics_json
    view.use = record.is_enabled


def load_records(cloud: bpy.types.Object) -> list[ViewRecord]:
    """Return the stored views of `cloud`, including disabled ones."""
    return [
        ViewRecord(
            name=view.name,
            camera_name=view.camera,
            image=view.photo,
            frame_number=view.number,
            mask=view.mask,
            optics_json=view.optics,
            is_enabled=view.use,
        )
        for view in cloud.snapsplat.views
    ]


def get_selected_cameras(context: bpy.types.Context) -> list[bpy.types.Object]:
    """Return the selected cameras, sorted by name. If there are none, return those of selected captures and clouds."""
    selected = list(context.view_layer.objects.selected)
    cameras = [obj for obj in selected if obj.type == "CAMERA"]
    for obj in () if cameras else selected:
        if captures.find_root(obj) == obj:
            cameras += captures.get_cameras(obj)
        elif is_reconstruction(obj):
            cameras += get_used_cameras(obj, context.scene)
    return sorted(set(cameras), key=lambda camera: camera.name)


def get_used_cameras(cloud: bpy.types.Object, scene: bpy.types.Scene) -> list[bpy.types.Object]:
    """Return the cameras of `scene` that the stored views of `cloud` name."""
    names = {view.camera for view in cloud.snapsplat.views}
    return [obj for obj in scene.objects if obj.type == "CAMERA" and obj.name in names]


def is_matchmove(cameras: Sequence[bpy.types.Object], scene: bpy.types.Scene) -> bool:
    """Return whether `cameras` is a single camera with a video or an image sequence, whose frames are the views."""
    if len(cameras) != 1 or conversion.is_calibrated(cameras[0], scene):
        return False
    _, datablock = conversion.find_background(cameras[0], scene)
    return datablock is not None and is_animated(datablock)


def list_candidates(cameras: Sequence[bpy.types.Object], scene: bpy.types.Scene) -> list[ViewCandidate]:
    """Return one candidate per camera or, for a matchmove, one per Frame Step within the scene's frame range."""
    if not is_matchmove(cameras, scene):
        return [ViewCandidate(camera, scene) for camera in cameras]
    (camera,) = cameras
    frames = range(scene.frame_start, scene.frame_end + 1, scene.snapsplat.frame_step)
    candidates = (ViewCandidate(camera, scene, frame) for frame in frames)
    return [candidate for candidate in candidates if candidate.source]


def count_views(cameras: Sequence[bpy.types.Object], scene: bpy.types.Scene) -> int:
    """Return the number of enabled candidates, for display. Unusable ones are excluded only in a small selection."""
    enabled = [candidate for candidate in list_candidates(cameras, scene) if candidate.is_enabled]
    if len(enabled) > MAX_VALIDATED_VIEW_COUNT:
        return len(enabled)
    return sum(not candidate.error_message for candidate in enabled)


def toggle_frame(camera: bpy.types.Object, frame: int) -> None:
    """Enable or disable one scene frame of an animated camera as an input view."""
    camera.snapsplat.skipped_frames = " ".join(sorted(set(camera.snapsplat.skipped_frames.split()) ^ {str(frame)}))


def record_views(cameras: Sequence[bpy.types.Object]) -> Steps[list[ViewRecord]]:
    """Take a snapshot of each candidate view of `cameras`. Skip unusable ones with a warning.

    Raise InputError unless 2 to MAX_VIEWS views are enabled and usable.
    """
    scene, root = bpy.context.scene, captures.find_common_root(cameras)
    candidates = list_candidates(cameras, scene)
    view_count = 0
    for candidate in candidates:
        view_count += candidate.is_enabled and not candidate.error_message
        yield
    if view_count > MAX_VIEWS:
        raise InputError(
            f"{view_count} views are selected, above the limit of {MAX_VIEWS}: select fewer, or raise Frame Step"
        )
    records, error_messages = [], []
    bpy.context.view_layer.update()
    with restore_frame(scene) if is_matchmove(cameras, scene) else nullcontext():
        for candidate in candidates:
            try:
                records.append(_record_view(candidate, scene, root))
            except InputError as error:
                if candidate.is_enabled:
                    error_messages.append(str(error))
            yield
    if sum(record.is_enabled for record in records) < 2:
        if error_messages:
            raise InputError(f"Two or more views are needed ({error_messages[0]})")
        raise InputError("Two or more views are needed: select cameras with images, or one animated camera with a clip")
    if len(error_messages) > status.MAX_MESSAGE_COUNT:
        error_messages[status.MAX_MESSAGE_COUNT - 1 :] = [f"{len(error_messages)} views in all"]
    for error_message in error_messages:
        status.add_message(f"Left out {error_message}", "WARNING")
    return records


def _record_view(candidate: ViewCandidate, scene: bpy.types.Scene, root: bpy.types.Object | None) -> ViewRecord:
    if candidate.error_message or candidate.source is None:
        raise InputError(f"{candidate.name}: {candidate.error_message}")
    if candidate.frame is not None:
        scene.frame_set(candidate.frame)
    camera = candidate.camera
    return ViewRecord(
        name=candidate.name,
        camera_name=camera.name,
        image=candidate.source.datablock,
        frame_number=candidate.source.frame_number,
        mask=camera.data.snapsplat.mask if conversion.is_calibrated(camera, scene) else None,
        optics_json=conversion.serialize_camera(camera, scene, root),
        is_enabled=candidate.is_enabled,
    )


def record_background_views(cameras: Sequence[bpy.types.Object]) -> "Steps[list[BackgroundView]]":
    """Return the engine's input views for the enabled and usable candidates of `cameras`."""
    return (yield from to_background_views((yield from record_views(cameras))))


def to_background_views(records: Iterable[ViewRecord]) -> "Steps[list[BackgroundView]]":
    """Convert the enabled `records` to the engine's input views."""
    from snapsplat.core.background_image import BackgroundView
    from snapsplat.core.views import View

    background_views = []
    for record in (record for record in records if record.is_enabled):
        if record.image is None:
            raise InputError(f"{record.name}: its image was deleted from this file; disable the view")
        optics, source = parse_optics(record.optics_json), ImageSource(record.image, record.frame_number)
        view = View(
            name=record.name,
            camera=optics.camera,
            photo=source.get_readable_path(),
            lens=optics.distortion,
            mask=ImageSource(record.mask).get_readable_path() if record.mask else None,
            frame=source.video_frame,
            upright=optics.upright,
        )
        has_stored_frame_index = optics.placement is None and FRAME_NUMBERING_KEY not in record.image
        background_views.append(BackgroundView(view, optics.placement, has_stored_frame_index))
        yield
    return background_views
