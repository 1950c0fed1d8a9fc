"""Convert between `Splats` and the attributes of a Blender point cloud."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError

from ..common.attributes import (
    ATTRIBUTE_TYPES,
    BACKGROUND_ATTRIBUTE,
    CONFIDENCE_ATTRIBUTE,
    CONTRIBUTION_ATTRIBUTE,
    LEVEL_ATTRIBUTE,
    RADIANCE_BASE,
    RANK_ATTRIBUTE,
    REQUIRED_ATTRIBUTES,
    SH_ATTRIBUTES,
    get_sh_degree,
)
from ..common.scheduler import Steps, compute_in_thread, run_to_completion
from . import quad_display

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

# Each attribute type's field for foreach_get and foreach_set, the shape of one value, and its dtype.
FOREACH_FIELDS = {
    "BOOLEAN": ("value", (), "bool"),
    "INT": ("value", (), "int32"),
    "FLOAT": ("value", (), "float32"),
    "FLOAT_VECTOR": ("vector", (3,), "float32"),
    "FLOAT4": ("vector", (4,), "float32"),
    "FLOAT_COLOR": ("color", (4,), "float32"),  # Geometry Nodes convert FLOAT4 to this
    "QUATERNION": ("value", (4,), "float32"),
}
OPTIONAL_ATTRIBUTES = {  # by field of `Splats`
    "levels": LEVEL_ATTRIBUTE,
    "confidence": CONFIDENCE_ATTRIBUTE,
    "contributions": CONTRIBUTION_ATTRIBUTE,
    "background": BACKGROUND_ATTRIBUTE,
}
FINGERPRINT_ATTRIBUTES = (*REQUIRED_ATTRIBUTES, *SH_ATTRIBUTES)


def create_cloud_object(name: str, collection: bpy.types.Collection) -> bpy.types.Object:
    obj = bpy.data.objects.new(name, bpy.data.pointclouds.new(name))
    collection.objects.link(obj)
    return obj


@contextmanager
def remove_if_unused(points: bpy.types.PointCloud) -> Iterator[bpy.types.PointCloud]:
    """Yield `points`, and remove the data-block afterward unless it has a user by then."""
    try:
        yield points
    finally:
        with suppress(ReferenceError):  # the user has purged unused data-blocks
            if not points.users:
                bpy.data.pointclouds.remove(points)


def swap_points(points: bpy.types.PointCloud, replacement: bpy.types.PointCloud) -> None:
    """Give `replacement` the users and the name of `points`."""
    replacement.use_fake_user, points.use_fake_user = points.use_fake_user, False
    points.user_remap(replacement)
    replacement.rename(points.name, mode="ALWAYS")


def write_cloud(obj: bpy.types.Object, splats: "Splats") -> None:
    """Replace the object's points. `splats.means` become its local coordinates."""
    run_to_completion(write_attributes(obj.data, to_attribute_arrays(splats)))
    quad_display.enable_splat_display(obj)


def to_attribute_arrays(splats: "Splats") -> dict[str, Any]:
    """Return contiguous arrays of each attribute's dtype, by attribute name. This does not access Blender's data."""
    import numpy as np

    from snapsplat.core.thinning import compute_contribution_ranks

    arrays: dict[str, Any] = {
        "position": splats.means,
        "scale": splats.scales,
        "rotation": splats.rotations,
        RADIANCE_BASE: np.stack([*splats.sh[0].T, splats.opacities], 1),
        **{name: getattr(splats, field) for field, name in OPTIONAL_ATTRIBUTES.items()},
        RANK_ATTRIBUTE: None if splats.contributions is None else compute_contribution_ranks(splats.contributions),
        **dict(zip(SH_ATTRIBUTES, splats.sh[1:], strict=False)),
    }
    return {
        name: np.ascontiguousarray(values, FOREACH_FIELDS[ATTRIBUTE_TYPES[name]][2])
        for name, values in arrays.items()
        if values is not None
    }


def write_attributes(points: bpy.types.PointCloud, arrays: Mapping[str, Any]) -> Steps[None]:
    """Replace the splat attributes of `points` by `arrays`, one per step. Other attributes are kept."""
    # Removing the attributes first saves `resize` from copying them.
    for name in ATTRIBUTE_TYPES:
        if name != "position" and (attribute := points.attributes.get(name)):
            points.attributes.remove(attribute)
    points.resize(len(arrays["position"]))
    for name, values in arrays.items():
        yield
        attribute = points.attributes.get(name) or points.attributes.new(name, ATTRIBUTE_TYPES[name], "POINT")
        attribute.data.foreach_set(FOREACH_FIELDS[ATTRIBUTE_TYPES[name]][0], values.ravel())
    points.update_tag()


def read_cloud(obj: bpy.types.Object) -> "Splats":
    """Return the object's stored splats in its local coordinates, before any modifier."""
    return read_points(obj.data)


def read_points(points: bpy.types.PointCloud, max_sh_degree: int = 3) -> "Splats":
    return run_to_completion(read_points_in_steps(points, max_sh_degree))


def read_snapshot(points: bpy.types.PointCloud, max_sh_degree: int = 3) -> "Steps[Splats]":
    """Return the splats that `points` has in the first step, whatever happens to it later.

    A copy of a data-block shares its arrays until either one is written.
    """
    _check_attributes(points, max_sh_degree)
    with remove_if_unused(points.copy()) as snapshot:
        snapshot.use_fake_user = False
        return (yield from read_points_in_steps(snapshot, max_sh_degree))


def _check_attributes(points: bpy.types.PointCloud, max_sh_degree: int) -> tuple[str, ...]:
    """Raise InputError if a required attribute is unreadable. Return the names of the SH attributes to read."""
    sh_names = SH_ATTRIBUTES[: (min(get_sh_degree(points), max_sh_degree) + 1) ** 2 - 1]
    if missing := [name for name in (*REQUIRED_ATTRIBUTES, *sh_names) if not _has_attribute(points, name)]:
        raise InputError(f"{points.name}: the splats' attribute {missing[0]!r} is missing or has another type")
    return sh_names


def read_points_in_steps(points: bpy.types.PointCloud, max_sh_degree: int = 3) -> "Steps[Splats]":
    """Return the splats of `points`, reading one attribute per step."""
    import numpy as np

    from snapsplat.core.splats import Splats
    from snapsplat.formats.quantization import to_unit_quaternions

    sh_names = _check_attributes(points, max_sh_degree)
    arrays, sh = {}, np.empty((1 + len(sh_names), len(points.points), 3), np.float32)
    for name in (*REQUIRED_ATTRIBUTES, *OPTIONAL_ATTRIBUTES.values()):
        if _has_attribute(points, name):
            arrays[name] = read_attribute(points, name)
            yield
    for name, coefficients in zip(sh_names, sh[1:], strict=True):
        points.attributes[name].data.foreach_get("vector", coefficients.ravel())
        yield

    def create_splats() -> Splats:
        means, scales, rotations, base = (arrays[name] for name in REQUIRED_ATTRIBUTES)
        sh[0] = base[:, :3]
        optional_arrays: dict[str, Any] = {field: arrays.get(name) for field, name in OPTIONAL_ATTRIBUTES.items()}
        return Splats(means, abs(scales), to_unit_quaternions(rotations), base[:, 3].clip(0, 1), sh, **optional_arrays)

    return (yield from compute_in_thread(create_splats))


def read_positions(obj: bpy.types.Object) -> Any:
    return read_attribute(obj.data, "position")


def compute_fingerprint(obj: bpy.types.Object) -> str:
    return run_to_completion(compute_fingerprint_in_steps(obj.data))


def compute_fingerprint_in_steps(points: bpy.types.PointCloud) -> Steps[str]:
    """Return the point count and a CRC-32 of the position, scale, rotation, opacity and SH attributes."""
    checksum = 0
    for name in FINGERPRINT_ATTRIBUTES:
        if _has_attribute(points, name):
            values = read_attribute(points, name)
            yield
            checksum = zlib.crc32(values, checksum)
            yield
    return _format_fingerprint(len(points.points), checksum)


def compute_array_fingerprint(arrays: Mapping[str, Any]) -> str:
    """Return the fingerprint that a point cloud has after `write_attributes` with `arrays`."""
    checksum = 0
    for name in (name for name in FINGERPRINT_ATTRIBUTES if name in arrays):
        checksum = zlib.crc32(arrays[name], checksum)
    return _format_fingerprint(len(arrays["position"]), checksum)


def _format_fingerprint(point_count: int, checksum: int) -> str:
    return f"{point_count}:{checksum:08x}"


def _has_attribute(points: bpy.types.PointCloud, name: str) -> bool:
    attribute = points.attributes.get(name)
    return (
        attribute is not None
        and attribute.data_type in FOREACH_FIELDS
        and FOREACH_FIELDS[attribute.data_type][1:] == FOREACH_FIELDS[ATTRIBUTE_TYPES[name]][1:]
    )


def read_attribute(points: bpy.types.PointCloud, name: str) -> Any:
    import numpy as np

    attribute = points.attributes[name]
    field, shape, dtype = FOREACH_FIELDS[attribute.data_type]
    values = np.empty((len(attribute.data), *shape), dtype)
    attribute.data.foreach_get(field, values.ravel())
    return values
