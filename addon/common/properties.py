"""The properties that SnapSplat stores in a .blend. Their names are part of the file format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import bpy
from bpy.props import (
    BoolProperty,
    CollectionProperty,
    EnumProperty,
    FloatProperty,
    FloatVectorProperty,
    IntProperty,
    IntVectorProperty,
    PointerProperty,
    StringProperty,
)

from snapsplat.core.settings import QUALITIES, RESOLUTIONS, SUBPIXEL_FACTORS, Settings

from .paths import BLEND_RELATIVE_OPTION

FORMAT_VERSION = 2  # written to each reconstruction and each imported camera
NEWER_FORMAT_MESSAGE = "was made by a newer SnapSplat: update the add-on"
NO_FRAME = -1  # the frame number of a still image
AUTOMATIC = -1  # the stored value of `refine` or `sh_degree` that follows the quality and the capture
DEFAULT_SETTINGS = Settings()
SETTING_NAMES = ("quality", "subpixel", "sparsity", "budget", "resolution", "refine", "sh_degree")
QUALITY_DESCRIPTIONS = {
    "draft": "A feed-forward result in seconds, without optimization",
    "standard": "Optimize the splats against every image",
    "high": "Optimize several times as long, for more detail",
}
IDENTITY_MATRIX = [float(row == column) for row in range(4) for column in range(4)]


@dataclass
class UpdateHooks:
    """Callbacks for property changes. Higher layers set them in `register`, so this module imports none of them."""

    setting_changed: Callable[[bpy.types.Object], None] | None = None
    sparsity_changed: Callable[[bpy.types.Object], None] | None = None
    budget_changed: Callable[[bpy.types.Object], None] | None = None
    sequence_changed: Callable[[bpy.types.Scene], None] | None = None
    is_suppressed: bool = False  # for the callbacks that take an object


update_hooks = UpdateHooks()


@contextmanager
def suppress_updates() -> Iterator[None]:
    """Let an object's settings be assigned without requesting new points."""
    previous, update_hooks.is_suppressed = update_hooks.is_suppressed, True
    try:
        yield
    finally:
        update_hooks.is_suppressed = previous


def is_reconstruction(obj: bpy.types.Object | None) -> bool:
    return obj is not None and obj.type == "POINTCLOUD" and obj.snapsplat.format > 0


def get_reconstructions() -> list[bpy.types.Object]:
    """Return the reconstruction objects of all scenes, without deleted ones."""
    return [obj for obj in bpy.data.objects if is_reconstruction(obj) and obj.users]


def is_draft(obj: bpy.types.Object | None) -> bool:
    """Return whether the points of `obj` are decoded but not yet refined."""
    return obj is not None and obj.type == "POINTCLOUD" and obj.data.snapsplat.draft


def is_optimized(obj: bpy.types.Object | None) -> bool:
    """Return whether the points of `obj` come from the dense optimizer, which takes minutes."""
    return obj is not None and obj.type == "POINTCLOUD" and obj.data.snapsplat.optimized


def is_unfinished(obj: bpy.types.Object | None) -> bool:
    """Return whether the points of `obj` are an intermediate result of the dense optimizer."""
    return obj is not None and obj.type == "POINTCLOUD" and obj.data.snapsplat.completion < 1


def _call_hook(hook: Callable[[bpy.types.Object], None] | None, group: Any) -> None:
    if hook and not update_hooks.is_suppressed and isinstance(group.id_data, bpy.types.Object):
        hook(group.id_data)


def _notify_setting_changed(self: Any, context: bpy.types.Context) -> None:
    _call_hook(update_hooks.setting_changed, self)


def _notify_sparsity_changed(self: Any, context: bpy.types.Context) -> None:
    _call_hook(update_hooks.sparsity_changed, self)


def _notify_budget_changed(self: Any, context: bpy.types.Context) -> None:
    _call_hook(update_hooks.budget_changed, self)


def _notify_sequence_changed(self: Any, context: bpy.types.Context) -> None:
    if update_hooks.sequence_changed:
        update_hooks.sequence_changed(context.scene)


def _create_override_toggle(name: str, description: str) -> Any:
    """Create a property, not stored, that switches the setting `name` between AUTOMATIC and its few-view default."""
    initial_value = getattr(DEFAULT_SETTINGS.resolve_few_view_defaults(), name)
    return BoolProperty(
        name="Override",
        description=description,
        options=set(),
        get=lambda self: getattr(self, name) != AUTOMATIC,
        set=lambda self, is_overridden: setattr(self, name, initial_value if is_overridden else AUTOMATIC),
    )


class QualitySettings:
    """Settings that each reconstruction stores for itself, and a scene stores for its next reconstruction."""

    quality: EnumProperty(
        name="Quality",
        description="How long the splats are optimized",
        items=[(quality, quality.title(), QUALITY_DESCRIPTIONS[quality]) for quality in QUALITIES],
        default=DEFAULT_SETTINGS.quality,
        options=set(),
        update=_notify_setting_changed,
    )
    resolution: IntProperty(
        name="Resolution",
        description="Pixels on the long side at which depth is estimated. Color comes from the full-size images",
        default=DEFAULT_SETTINGS.resolution,
        min=RESOLUTIONS[0],
        max=RESOLUTIONS[-1],
        options=set(),
        update=_notify_setting_changed,
    )
    refine: IntProperty(
        name="Refine Steps",
        description="Optimization steps against the input images. With 0, the first result is final",
        default=AUTOMATIC,
        min=AUTOMATIC,
        soft_min=0,
        soft_max=30_000,
        options=set(),
        update=_notify_setting_changed,
    )
    sh_degree: IntProperty(
        name="SH Degree",
        description="Degree of the spherical harmonics with which refinement models view-dependent color",
        default=AUTOMATIC,
        min=AUTOMATIC,
        soft_min=0,
        max=3,
        options=set(),
        update=_notify_setting_changed,
    )
    use_refine: _create_override_toggle("refine", "Set the step count manually, instead of by the quality")
    use_sh_degree: _create_override_toggle("sh_degree", "Set the SH degree manually, instead of by the view count")


class ImageReference:
    """An input image and its mask, as data-blocks, so that Blender updates their paths when saving or packing."""

    photo: PointerProperty(type=bpy.types.ID)  # an image or a movie clip
    mask: PointerProperty(type=bpy.types.Image)
    number: IntProperty(default=NO_FRAME)  # the file number in an image sequence, or the 0-based frame of a video


class SnapSplatView(ImageReference, bpy.types.PropertyGroup):
    """A snapshot of one input view, taken when the reconstruction was started."""

    use: BoolProperty(
        name="Use", description="Use this view", default=True, options=set(), update=_notify_setting_changed
    )
    camera: StringProperty()  # the name of the camera object at that time
    optics: StringProperty()  # JSON; see cameras/optics.py
    reason: StringProperty()  # why the engine excluded the view


class SnapSplatObject(QualitySettings, bpy.types.PropertyGroup):
    format: IntProperty()  # 0 unless the object is a reconstruction

    subpixel: EnumProperty(
        name="Sub-pixel Factor",
        description="The finest detail, as a multiple of the resolution. An optimized cloud goes on optimizing with it",
        items=[(str(k), f"{k}\N{MULTIPLICATION SIGN}", f"Up to {k * k} per pixel", k) for k in SUBPIXEL_FACTORS],
        default=str(DEFAULT_SETTINGS.subpixel),
        options=set(),
        update=_notify_setting_changed,
    )
    sparsity: FloatProperty(
        name="Sparsity",
        description="Higher gives fewer splats: a draft merges similar colors, an optimized cloud hides minor splats",
        default=DEFAULT_SETTINGS.sparsity,
        min=0,
        max=1,
        soft_max=0.5,
        precision=3,
        subtype="FACTOR",
        options=set(),
        update=_notify_sparsity_changed,
    )
    budget: IntProperty(
        name="Budget",
        description="Maximum splat count: the sparsity is raised to fit it. 0 for no limit",
        min=0,
        step=10_000,
        options=set(),
        update=_notify_budget_changed,
    )
    views: CollectionProperty(type=SnapSplatView)

    # On camera objects.
    use: BoolProperty(name="Use", description="Use this camera", default=True, options=set())
    skipped_frames: StringProperty()  # disabled scene frames of an animated camera, separated by spaces

    # On the root of a capture.
    source: StringProperty()


class SnapSplatPoints(bpy.types.PropertyGroup):
    """The actual state of the points. The object stores the requested state; undo can restore the two out of sync."""

    recipe: StringProperty()  # the cache key of the settings that produced the points
    draft: BoolProperty()
    optimized: BoolProperty()  # the points come from the dense optimizer, and have contributions
    completion: FloatProperty(default=1)  # the finished fraction of that optimization
    input_psnr: FloatProperty()  # in dB, against the input images; 0 if not measured
    fingerprint: StringProperty()  # a checksum of the points as written, to detect manual edits
    baked: FloatVectorProperty(size=16, default=IDENTITY_MATRIX)  # the product of applied transforms, row-major


class SnapSplatCalibration(ImageReference, bpy.types.PropertyGroup):
    """Calibration that a Blender camera cannot store: its own image size, pixel aspect ratio and distortion."""

    format: IntProperty()
    backdrop: PointerProperty(type=bpy.types.Image)  # the calibration applies only while this is the background image
    is_preview_deferred: BoolProperty()  # `backdrop` is created when the camera becomes the scene camera
    size: IntVectorProperty(size=2)
    pixel_aspect: FloatProperty(default=1)  # pixel height / pixel width
    lens: StringProperty()  # the distortion, as JSON
    upright: BoolProperty()  # whether the camera describes the image after its EXIF rotation


class SnapSplatScene(QualitySettings, bpy.types.PropertyGroup):
    frame_step: IntProperty(
        name="Frame Step", description="Scene frames from one view to the next", default=10, min=1, options=set()
    )
    auto_refine: BoolProperty(
        name="Refine Automatically",
        description="Optimize as soon as a setting stops changing. Otherwise, press Refine or Update",
        default=True,
        options=set(),
    )


class SnapSplatSequence(bpy.types.PropertyGroup):
    """On the root of a sequence, its footage. On a cloud that plays a sequence, its splat files."""

    format: IntProperty()  # 0 on any other object
    path: StringProperty(
        name="Path",
        description="The sequence's files or directory",
        subtype="FILE_PATH",
        options={BLEND_RELATIVE_OPTION},
        update=_notify_sequence_changed,
    )
    frames: StringProperty()  # frame ranges, such as 1001-1100
    offset: IntProperty(
        name="Offset",
        description="Added to the scene frame to give the sequence frame",
        options=set(),
        update=_notify_sequence_changed,
    )
    views: IntProperty()  # the camera count of the rig
    shown: StringProperty()  # the path of the loaded splat file


GROUP_BY_OWNER = {
    bpy.types.Object: SnapSplatObject,
    bpy.types.PointCloud: SnapSplatPoints,
    bpy.types.Camera: SnapSplatCalibration,
    bpy.types.Scene: SnapSplatScene,
}
classes = (SnapSplatView, SnapSplatSequence, *GROUP_BY_OWNER.values())


def register() -> None:
    for owner, group in GROUP_BY_OWNER.items():
        owner.snapsplat = PointerProperty(type=group)
    bpy.types.Object.snapsplat_take = PointerProperty(type=SnapSplatSequence)


def unregister() -> None:
    del bpy.types.Object.snapsplat_take
    for owner in GROUP_BY_OWNER:
        del owner.snapsplat
