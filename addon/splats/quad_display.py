"""Draw splats in Blender 5.2, which has no splat type. Delete this module when 5.2 is no longer supported.

Each splat becomes three orthogonal quads, one per principal plane. For each ray, the material keeps the quad that faces
it most directly, with the Gaussian's peak density along the ray as alpha. The quads pass through the mean, so splats
blend approximately in depth order; ellipsoid proxies would put large splats in front of small ones.
The point attributes are those of Blender 5.3, so opening the file there only removes this modifier.
"""

import math
from functools import partial
from typing import Any

import bpy
from bpy.app.handlers import persistent

from ..common.attributes import HAS_NATIVE_SPLATS, RADIANCE_BASE, SH_ATTRIBUTES, get_sh_degree, is_splat_cloud
from . import nodes
from .nodes import Graph, Socket

ROLE = "Soft Splats"
QUAD_ROLE = f"{ROLE} SH"  # followed by the degree. The viewport package has the other roles that start with ROLE
VIEWPORT_LIMIT_SOCKET = "Viewport Splats"
DEFAULT_VIEWPORT_SPLAT_COUNT = 100_000
TRANSPARENT_BOUNCES = 256  # with Cycles' default of 8, rays terminate inside the cloud and render black
QUAD_RADIUS_SIGMAS = 4.0  # from a splat's center to its quads' corners
MIN_SCALE_RATIO = 1e-3  # relative to a splat's largest scale, so that the material can divide by its scales
PLANE_TOLERANCE_SIGMAS = 1e-5
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence
INDEX_PERIOD = 46368  # a Fibonacci number, at which that sequence nearly repeats
SRGB_LINEAR_THRESHOLD = 0.04045
# The material's input attributes. Saved files contain these names.
LOCAL_POSITION_ATTRIBUTE, ROTATION_ATTRIBUTE, COLOR_ATTRIBUTE = "splat_local", "splat_turn", "splat_colour"


def enable_splat_display(obj: bpy.types.Object) -> None:
    """Draw the object's points as splats: natively in Blender 5.3, and with the quad modifier in 5.2."""
    if HAS_NATIVE_SPLATS:
        obj.data.type = "GAUSSIAN_SPLAT"
        nodes.remove_modifiers(obj, ROLE)
        return
    degree = get_sh_degree(obj.data)
    tree = nodes.ensure_node_group(f"{QUAD_ROLE}{degree}", partial(_build_quad_tree, degree=degree))
    if not (modifier := get_quad_modifier(obj)):
        nodes.add_modifier(obj, ROLE, tree).use_pin_to_last = True
        for scene in obj.users_scene:
            if has_too_few_bounces(scene):
                scene.cycles.transparent_max_bounces = TRANSPARENT_BOUNCES
    elif modifier.node_group != tree:
        limit = nodes.get_modifier_input(modifier, VIEWPORT_LIMIT_SOCKET).value
        modifier.node_group = tree
        nodes.set_modifier_input(modifier, VIEWPORT_LIMIT_SOCKET, limit)


def get_quad_modifier(obj: bpy.types.Object) -> Any:
    return next(iter(nodes.get_modifiers(obj, QUAD_ROLE)), None)


def shows_quads(obj: bpy.types.Object) -> bool:
    """Return whether the viewport draws `obj` as quads."""
    return bool((modifier := get_quad_modifier(obj)) and modifier.show_viewport)


def has_too_few_bounces(scene: bpy.types.Scene) -> bool:
    return hasattr(scene, "cycles") and scene.cycles.transparent_max_bounces < TRANSPARENT_BOUNCES


def get_viewport_fraction(obj: bpy.types.Object) -> float:
    modifier = get_quad_modifier(obj)
    if modifier is None:
        return 1
    return min(1, nodes.get_modifier_input(modifier, VIEWPORT_LIMIT_SOCKET).value / max(1, len(obj.data.points)))


def set_viewport_fraction(obj: bpy.types.Object, fraction: float) -> None:
    """Store `fraction` (0 to 1) as a splat count, so that a larger reconstruction does not slow the viewport."""
    if modifier := get_quad_modifier(obj):
        nodes.set_modifier_input(modifier, VIEWPORT_LIMIT_SOCKET, math.ceil(fraction * len(obj.data.points)))


def _build_quad_tree(graph: Graph, points: Socket, degree: int) -> Socket:
    kept_points, points = points, _subsample_viewport_points(graph, points)
    points = graph.store_attribute(points, COLOR_ATTRIBUTE, _compute_color(graph, degree), "FLOAT_COLOR")
    scale, rotation = graph.read_attribute("scale"), graph.read_attribute("rotation", "QUATERNION")
    points = graph.store_attribute(points, ROTATION_ATTRIBUTE, graph.add_node("FunctionNodeRotationToEuler", rotation))
    points = graph.remove_attributes(graph.remove_attributes(points, "radiance:*"), "snapsplat_*")

    quad = graph.add_node("GeometryNodeMeshCircle", 4, QUAD_RADIUS_SIGMAS, fill_type="NGON")
    rotations = (0, 0, 0), (math.pi / 2, 0, 0), (0, math.pi / 2, 0)
    planes = [graph.add_node("GeometryNodeTransform", quad, Rotation=rotation) for rotation in rotations]
    cross = graph.add_node("GeometryNodeMergeByDistance", graph.add_node("GeometryNodeJoinGeometry", planes))
    unit_position = graph.add_math("ROUND", graph.add_node("GeometryNodeInputPosition") / QUAD_RADIUS_SIGMAS)
    cross = graph.store_attribute(cross, LOCAL_POSITION_ATTRIBUTE, unit_position * QUAD_RADIUS_SIGMAS)
    cross = graph.add_node("GeometryNodeSetMaterial", cross, Material=_ensure_material())
    crosses = graph.add_node("GeometryNodeInstanceOnPoints", points, Instance=cross, Rotation=rotation, Scale=scale)
    mesh = graph.add_node("GeometryNodeRealizeInstances", graph.remove_attributes(crosses, "rotation"))
    return store_splat_count(graph, mesh, kept_points)


def store_splat_count(graph: Graph, geometry: Socket, points: Socket) -> Socket:
    """Name `geometry`, which holds only a sample, by the number of `points`. The panel reads that count."""
    splat_count = graph.add_node("GeometryNodeAttributeDomainSize", points, component="POINTCLOUD")
    count_text = graph.add_node("FunctionNodeValueToString", splat_count, data_type="INT")
    return graph.add_node("GeometryNodeSetGeometryName", geometry, count_text)


def create_index_sequence(graph: Graph) -> Socket:
    """Return a field that maps the point index to 0..1, evenly distributed over any range of indices."""
    # Indices are wrapped, since float32 would keep too few digits of a large one's fraction.
    index = graph.add_node("GeometryNodeInputIndex")
    index = graph.add_node("FunctionNodeIntegerMath", index, INDEX_PERIOD, operation="MODULO")
    return graph.add_math("FRACT", index * GOLDEN_RATIO_CONJUGATE)


def _subsample_viewport_points(graph: Graph, points: Socket) -> Socket:
    """In the viewport, sample splats in proportion to their size, and enlarge them to conserve the covered area."""
    limit = graph.add_input(
        VIEWPORT_LIMIT_SOCKET,
        "Int",
        default_value=DEFAULT_VIEWPORT_SPLAT_COUNT,
        min_value=1,
        description="Renders use them all",
    )
    scale = graph.read_attribute("scale")
    size = scale.compute_max_abs()
    count = graph.add_node("GeometryNodeAttributeDomainSize", points, component="POINTCLOUD")
    size_sum = graph.add_node("GeometryNodeAttributeStatistic", points, Attribute=size)["Sum"]
    is_over_limit = graph.add_node("GeometryNodeIsViewport") * (count > limit)
    keep_probability = graph.add_switch(is_over_limit, 1, graph.add_math("MINIMUM", limit * size / size_sum, 1))
    points = graph.delete_points(points, create_index_sequence(graph) > keep_probability)
    return graph.store_attribute(
        points, "scale", graph.add_math("MAXIMUM", scale, MIN_SCALE_RATIO * size) / keep_probability**0.5
    )


def _compute_color(graph: Graph, degree: int) -> Socket:
    """Return linear RGB and opacity. SH are evaluated for the scene camera: nodes cannot access the viewport's."""
    from snapsplat.core.spherical_harmonics import evaluate_sh_basis
    from snapsplat.core.splats import SH_DC

    base = graph.read_attribute(RADIANCE_BASE, "FLOAT_COLOR")
    srgb = SH_DC * base + 0.5
    if degree:
        camera = graph.add_node("GeometryNodeInputActiveCamera")
        camera_position = graph.add_node("GeometryNodeObjectInfo", camera, transform_space="RELATIVE")["Location"]
        direction = graph.add_math("NORMALIZE", graph.add_node("GeometryNodeInputPosition") - camera_position)
        view_dependent_srgb, (x, y, z) = srgb, direction.separate_xyz()
        for name, basis in zip(SH_ATTRIBUTES, evaluate_sh_basis(x, y, z, degree), strict=False):
            view_dependent_srgb += graph.read_attribute(name) * basis
        srgb = graph.add_switch(graph.has_object(camera), srgb, view_dependent_srgb, "VECTOR")
    power_segment = ((graph.add_math("MAXIMUM", srgb, SRGB_LINEAR_THRESHOLD) + 0.055) / 1.055) ** 2.4
    linear_segment = (graph.add_math("MINIMUM", srgb, SRGB_LINEAR_THRESHOLD) - SRGB_LINEAR_THRESHOLD) / 12.92
    return graph.combine_rgba(graph.add_math("MAXIMUM", power_segment + linear_segment, 0), graph.get_alpha(base))


def _ensure_material() -> bpy.types.Material:
    if material := nodes.find_data_block(bpy.data.materials, ROLE):
        return material
    material = bpy.data.materials.new(f"SnapSplat {ROLE}")
    material.node_tree.nodes.clear()
    graph = Graph(material.node_tree)
    local_position, rotation, scale, color = (
        graph.add_node("ShaderNodeAttribute", attribute_name=name)
        for name in (LOCAL_POSITION_ATTRIBUTE, ROTATION_ATTRIBUTE, "scale", COLOR_ATTRIBUTE)
    )
    ray = graph.add_node("ShaderNodeNewGeometry")["Incoming"]
    ray = graph.add_node("ShaderNodeVectorTransform", ray, convert_from="WORLD", convert_to="OBJECT")
    ray = graph.add_node("ShaderNodeVectorRotate", ray, Rotation=rotation, rotation_type="EULER_XYZ", invert=True)
    ray = graph.add_math("NORMALIZE", ray / scale)  # in the frame where the covariance is the identity

    axis_scores = graph.add_math("ABSOLUTE", ray) - ray.compute_max_abs() + 1
    main_axis = graph.add_math("FLOOR", axis_scores + PLANE_TOLERANCE_SIGMAS)
    is_facing = (
        graph.add_math("ABSOLUTE", graph.add_math("DOT_PRODUCT", local_position, main_axis)) < PLANE_TOLERANCE_SIGMAS
    )
    ray_offset = graph.add_math("CROSS_PRODUCT", local_position, ray)
    opacity = is_facing * color["Alpha"]
    alpha = opacity * graph.add_math("EXPONENT", -0.5 * graph.add_math("DOT_PRODUCT", ray_offset, ray_offset))
    transparent, emission = graph.add_node("ShaderNodeBsdfTransparent"), graph.add_node("ShaderNodeEmission", color)
    graph.add_node("ShaderNodeOutputMaterial", graph.add_node("ShaderNodeMixShader", alpha, transparent, emission))
    graph.arrange_nodes()
    material.surface_render_method = "DITHERED"
    if hasattr(material, "cycles"):
        material.cycles.emission_sampling = "NONE"  # otherwise Cycles samples every quad as a light
    material[nodes.ROLE_KEY], material[nodes.FORMAT_KEY] = ROLE, nodes.FORMAT_VERSION
    return material


@persistent
def _adapt_clouds_to_version(*_: object) -> None:
    """Convert the clouds of a file that was saved by the other Blender version."""
    for obj in bpy.data.objects:
        is_editable_cloud = is_splat_cloud(obj) and obj.is_editable and obj.data.is_editable
        if is_editable_cloud and bool(get_quad_modifier(obj)) == HAS_NATIVE_SPLATS:
            enable_splat_display(obj)


handlers = {"load_post": _adapt_clouds_to_version, "blend_import_post": _adapt_clouds_to_version}
