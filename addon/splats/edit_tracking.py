"""Detect manual edits to a reconstructed point cloud, so that a new result does not overwrite them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import bpy

from ..common.attributes import ATTRIBUTE_TYPES, DERIVED_ATTRIBUTES
from ..common.scheduler import Steps, compute_in_thread, run_to_completion
from . import point_cloud, quad_display

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


@dataclass(frozen=True)
class PointUpdate:
    """A result in the form in which it is stored."""

    arrays: dict[str, Any]  # by attribute name
    fingerprint: str


def _list_extra_attributes(points: bpy.types.PointCloud) -> list[str]:
    """Return the names of the user's and the derived attributes. Replacing the points invalidates them."""
    names = (attribute.name for attribute in points.attributes)
    return [name for name in names if name not in ATTRIBUTE_TYPES and not name.startswith(".")]


def compute_edit_signature(points: bpy.types.PointCloud) -> Steps[str]:
    """Return a string that identifies the manual edits to `points`, or an empty one if there are none."""
    if not points.snapsplat.fingerprint and not points.points:
        return ""
    fingerprint = yield from point_cloud.compute_fingerprint_in_steps(points)
    user_attributes = [name for name in _list_extra_attributes(points) if name not in DERIVED_ATTRIBUTES]
    return f"{fingerprint} {user_attributes}" if user_attributes or fingerprint != points.snapsplat.fingerprint else ""


def is_edited(obj: bpy.types.Object) -> bool:
    return bool(run_to_completion(compute_edit_signature(obj.data)))


def prepare_update(splats: "Splats", baked: Sequence[float]) -> PointUpdate:
    """Transform `splats` from the views' world frame by the row-major matrix `baked`. This may run in any thread."""
    import numpy as np

    from snapsplat.core import transform

    splats = transform.transform_splats(transform.rebase_splats(splats, np.zeros(3)), np.reshape(baked, (4, 4)))
    arrays = point_cloud.to_attribute_arrays(splats)
    return PointUpdate(arrays, point_cloud.compute_array_fingerprint(arrays))


def replace_points(points: bpy.types.PointCloud, update: PointUpdate) -> Steps[None]:
    """Replace all attributes of `points`, including the user's, and mark the points as unedited."""
    for name in _list_extra_attributes(points):
        points.attributes.remove(points.attributes[name])
    yield from point_cloud.write_attributes(points, update.arrays)
    points.snapsplat.fingerprint = update.fingerprint


def write_reconstruction(obj: bpy.types.Object, splats: "Splats") -> None:
    """Replace the points with `splats`, given in the views' world frame, and apply the baked transform."""
    run_to_completion(replace_points(obj.data, prepare_update(splats, list(obj.data.snapsplat.baked))))
    quad_display.enable_splat_display(obj)


def read_reconstruction(points: bpy.types.PointCloud) -> "Steps[Splats]":
    """Return the splats of `points` in the views' world frame, by inverting the baked transform."""
    import numpy as np

    from snapsplat.core.transform import transform_splats

    inverse_baked = np.linalg.inv(np.reshape(points.snapsplat.baked, (4, 4)))
    splats = yield from point_cloud.read_points_in_steps(points)
    return (yield from compute_in_thread(transform_splats, splats, inverse_baked))
