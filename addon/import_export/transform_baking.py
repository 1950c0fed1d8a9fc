"""Apply Transform: bake an object's location, rotation and scale into its splats."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import bpy
from mathutils import Matrix

from snapsplat.core.errors import InputError

from ..client import operations
from ..common.scheduler import Steps, compute_in_thread
from ..splats import point_cloud, quad_display
from .splat_export import check_invertible

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


def apply_transform(objects: Sequence[bpy.types.Object]) -> Steps[None]:
    """Bake the transform of each cloud, leaving its children and the other users of its points in place."""
    import numpy as np

    for obj in objects:
        if not (obj.is_editable and obj.data.is_editable):
            raise InputError(f"{obj.name} is linked from another file: make it local first")
        check_invertible(obj, np.array(obj.matrix_basis))
    for obj in objects:
        yield from _bake_transform(obj)


def _bake_transform(obj: bpy.types.Object) -> Steps[None]:
    """Write the points to a copy of their data-block, which is swapped in. For a script, write them in place."""
    import numpy as np

    points, basis = obj.data, obj.matrix_basis.copy()
    attribute_names = set(points.attributes.keys())
    with ExitStack() as stack:
        target = points
        if operations.is_stepping() or points.users > 1:
            target = stack.enter_context(point_cloud.remove_if_unused(points.copy()))
        fingerprint = yield from point_cloud.compute_fingerprint_in_steps(target)
        splats = yield from point_cloud.read_points_in_steps(target)
        arrays, new_fingerprint = yield from compute_in_thread(_transform_to_arrays, splats, np.array(basis))
        yield from point_cloud.write_attributes(target, arrays)
        if operations.is_stepping() and (
            obj.data != points
            or (yield from point_cloud.compute_fingerprint_in_steps(points)) != fingerprint
            or (obj.data, obj.matrix_basis, obj.mode) != (points, basis, "OBJECT")
            or set(points.attributes.keys()) != attribute_names
        ):
            raise InputError(f"{obj.name} changed while its transform was being applied: apply it again")
        state = target.snapsplat  # later results get the same transform, and it does not count as a manual edit
        state.baked = (np.array(basis) @ np.reshape(state.baked, (4, 4))).ravel()
        if state.fingerprint == fingerprint:
            state.fingerprint = new_fingerprint
        if points.users > 1:
            obj.data = target
        elif target != points:
            point_cloud.swap_points(stack.enter_context(point_cloud.remove_if_unused(points)), target)
    quad_display.enable_splat_display(obj)
    obj.delta_location, obj.delta_rotation_euler, obj.delta_scale = (0, 0, 0), (0, 0, 0), (1, 1, 1)
    obj.delta_rotation_quaternion, obj.matrix_basis = (1, 0, 0, 0), Matrix()
    for child in obj.children:
        child.matrix_parent_inverse = basis @ child.matrix_parent_inverse


def _transform_to_arrays(splats: "Splats", matrix: Any) -> tuple[dict[str, Any], str]:
    """Return the attribute arrays of the transformed `splats`, and their fingerprint."""
    from snapsplat.core.transform import transform_splats

    arrays = point_cloud.to_attribute_arrays(transform_splats(splats, matrix))
    return arrays, point_cloud.compute_array_fingerprint(arrays)
