"""Names and types of the point attributes that store splats. Blender 5.3 renders them natively."""

import bpy

HAS_NATIVE_SPLATS = "type" in bpy.types.PointCloud.bl_rna.properties
RADIANCE_BASE = "radiance:base"  # the RGB SH DC term, then opacity
SH_ATTRIBUTES = tuple(f"radiance:sh_{index}" for index in range(15))
LEVEL_ATTRIBUTE = "snapsplat_level"
CONFIDENCE_ATTRIBUTE = "snapsplat_confidence"
CONTRIBUTION_ATTRIBUTE = "snapsplat_contribution"  # only on optimized clouds
RANK_ATTRIBUTE = "snapsplat_rank"  # the index in the order of descending contribution
BACKGROUND_ATTRIBUTE = "snapsplat_background"  # true for the sky and the distance
GAP_ATTRIBUTE = "snapsplat_gap"  # the distance from the nearest surface, over the viewing distance
SEGMENT_ATTRIBUTE = "snapsplat_segment"  # the subject, its ground or the rest
DERIVED_ATTRIBUTES = (GAP_ATTRIBUTE, SEGMENT_ATTRIBUTE)  # computed from the points, and removed when those are replaced
REQUIRED_ATTRIBUTES = {
    "position": "FLOAT_VECTOR",
    "scale": "FLOAT_VECTOR",
    "rotation": "QUATERNION",
    RADIANCE_BASE: "FLOAT4",
}
ATTRIBUTE_TYPES = {
    **REQUIRED_ATTRIBUTES,
    LEVEL_ATTRIBUTE: "FLOAT",
    CONFIDENCE_ATTRIBUTE: "FLOAT",
    CONTRIBUTION_ATTRIBUTE: "FLOAT",
    RANK_ATTRIBUTE: "INT",
    BACKGROUND_ATTRIBUTE: "BOOLEAN",
    **dict.fromkeys(SH_ATTRIBUTES, "FLOAT_VECTOR"),
}


def is_splat_cloud(obj: bpy.types.Object | None) -> bool:
    """Return whether `obj` is a point cloud with splat attributes, from SnapSplat or any other source."""
    return obj is not None and obj.type == "POINTCLOUD" and RADIANCE_BASE in obj.data.attributes


def get_sh_degree(points: bpy.types.PointCloud) -> int:
    """Return the highest SH degree (0 to 3) for which `points` has every coefficient attribute."""
    return max(
        degree
        for degree in range(4)
        if all(name in points.attributes for name in SH_ATTRIBUTES[: (degree + 1) ** 2 - 1])
    )
