"""The cache key of a reconstruction.

It is computed from an object's settings and views. The points store the key that produced them, as `recipe`.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import bpy

from snapsplat.core.settings import Settings

from ..common import preferences
from ..common.properties import AUTOMATIC

type TaskName = Literal["draft", "refine"]


@dataclass(frozen=True)
class PendingRequest:
    """What a job computes, and for which object. It references no Blender data, which may be freed during the job."""

    uid: int  # the object's session_uid
    task: TaskName
    cache_key: str
    image_ids: tuple[Any, ...]
    overwritten_edits: str | None = None  # the signature of the manual edits that the user has agreed to discard

    @classmethod
    def from_object(cls, obj: bpy.types.Object, task: TaskName) -> "PendingRequest":
        return cls(obj.session_uid, task, compute_cache_key(obj), _get_image_ids(obj))

    def matches_object(self, obj: bpy.types.Object) -> bool:
        """Return whether `obj` has the same cache key and images. Two shots of one rig differ only in their images."""
        return self.cache_key == compute_cache_key(obj) and self.image_ids == _get_image_ids(obj)

    def is_useful_for(self, cache_key: str) -> bool:
        """Return whether the request has `cache_key`, or is a draft that solves the geometry that `cache_key` needs."""
        has_same_geometry = self.cache_key.split()[0] == cache_key.split()[0]
        return self.cache_key == cache_key or (self.task == "draft" and has_same_geometry)


def get_settings(owner: Any) -> Settings:
    """Return the engine settings of `owner`: a reconstruction object, or a scene for its next reconstruction."""
    properties = owner.snapsplat
    settings = Settings(
        resolution=properties.resolution,
        refine=None if properties.refine == AUTOMATIC else properties.refine,
        sh_degree=None if properties.sh_degree == AUTOMATIC else properties.sh_degree,
        quality=properties.quality,
        device=preferences.get_device(),
        rasterizer=preferences.get_preferences().rasterizer,
    )
    if isinstance(owner, bpy.types.Scene):
        return settings
    sparsity = 0.0 if properties.budget else round(properties.sparsity, 6)
    return replace(settings, subpixel=int(properties.subpixel), sparsity=sparsity, max_splats=properties.budget or None)


def is_dense(obj: bpy.types.Object) -> bool:
    """Return whether the settings and views of `obj` select the dense optimizer."""
    return get_settings(obj).is_dense(sum(view.use for view in obj.snapsplat.views))


def compute_cache_key(obj: bpy.types.Object) -> str:
    """Return a hash of the inputs to the geometry, a space, and the decoding and optimization settings.

    The key is stored in .blend files, so its text is part of the file format.
    """
    return _compute_cache_keys(obj)[0]


def is_up_to_date(obj: bpy.types.Object) -> bool:
    """Return whether the points of `obj`, draft or refined, were computed from its current settings."""
    return obj.data.snapsplat.recipe in _compute_cache_keys(obj)


def _compute_cache_keys(obj: bpy.types.Object) -> list[str]:
    """Return the key of new points, followed by the few-view key, which format 1 stored for any view count."""
    properties, settings = obj.snapsplat, get_settings(obj)
    optics = [view.optics for view in properties.views if view.use]
    geometry_hash = hashlib.sha256(repr([properties.resolution, *optics]).encode()).hexdigest()[:16]
    resolved = settings.resolve_few_view_defaults()
    few_view_values = resolved.subpixel, resolved.sparsity, resolved.max_splats, resolved.refine, resolved.sh_degree
    dense_values = settings.quality, settings.subpixel, settings.refine, settings.sh_degree  # thinning needs no job
    keys = [f"{geometry_hash} {dense_values}", f"{geometry_hash} {few_view_values}"]
    return keys if settings.is_dense(len(optics)) else keys[1:]


def _get_image_ids(obj: bpy.types.Object) -> tuple[Any, ...]:
    """Identify the image and mask of each enabled view. The ids change on reload, so they are not in the cache key."""
    return tuple(
        (view.photo and view.photo.session_uid, view.number, view.mask and view.mask.session_uid)
        for view in obj.snapsplat.views
        if view.use
    )
