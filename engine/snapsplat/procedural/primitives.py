"""Five unit primitives under affine transforms, and a ray caster that finds the nearest one in each pixel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.threads import jit_inline, jit_kernel, parallel_for

# Each primitive fits in [-1, 1]^3. A cylinder's axis is z. A leaf and a triangle, (0, 0) (1, 0) (0, 1), lie in z = 0.
BOX, SPHERE, CYLINDER, LEAF, TRIANGLE = range(5)
MISS_DEPTH = 1e30  # replaces infinity, which numba's fastmath assumes never occurs

Float64Array = NDArray[np.float64]
Vector = tuple[float, float, float]

PRIMITIVE_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("material", np.int64),
        ("casts_shadow", np.int64),
        ("center", np.float64, 3),
        ("axes", np.float64, (3, 3)),  # local-to-world; the columns are the half-axes
        ("inverse_axes", np.float64, (3, 3)),
        ("world_to_texture", np.float64, (3, 4)),  # rigid transform, in meters
        ("normals", np.float64, (3, 3)),  # columns: a triangle's vertex normals, or another primitive's unit axes
    ]
)
_CUBE_CORNERS = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], float)


def compute_ray_matrix(camera: Camera) -> Float64Array:
    """Return the matrix that maps pixel coordinates (u, v, 1) to a world-space ray direction of unit z-depth."""
    return camera.pose[:3, :3] @ np.linalg.inv(camera.intrinsics)


def cast_rays(primitives: NDArray[np.void], camera: Camera) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Return the z-depth and the index of the nearest primitive per pixel; MISS_DEPTH and -1 where the ray misses."""
    shape = camera.height, camera.width
    depth, hit_indices = np.full(shape, MISS_DEPTH, np.float32), np.full(shape, -1, np.int32)
    bounds = _compute_screen_bounds(primitives, camera.projection, camera.width, camera.height)
    position, ray_matrix = camera.position.copy(), compute_ray_matrix(camera)
    parallel_for(_cast_rows, camera.height, primitives, bounds, position, ray_matrix, depth, hit_indices)
    return depth, hit_indices


@jit_inline
def transform_vector(m: Float64Array, v: Sequence[float]) -> Vector:
    """Return m[:3, :3] @ v."""
    return (
        m[0, 0] * v[0] + m[0, 1] * v[1] + m[0, 2] * v[2],
        m[1, 0] * v[0] + m[1, 1] * v[1] + m[1, 2] * v[2],
        m[2, 0] * v[0] + m[2, 1] * v[1] + m[2, 2] * v[2],
    )


@jit_inline
def dot_product(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def add_scaled(a: Sequence[float], b: Sequence[float], scale: float) -> Vector:
    """Return a + scale * b."""
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@jit_inline
def normalize_vector(v: Vector) -> Vector:
    return add_scaled((0.0, 0.0, 0.0), v, 1 / np.sqrt(dot_product(v, v) + 1e-30))


@jit_inline
def compute_normal(primitive: np.void, point: Vector) -> Vector:
    """Return the unit shading normal of `primitive` at the world-space surface `point`."""
    x, y, z = transform_vector(primitive["inverse_axes"], add_scaled(point, primitive["center"], -1.0))
    if primitive["kind"] == TRIANGLE:
        return normalize_vector(transform_vector(primitive["normals"], (1 - x - y, x, y)))
    if primitive["kind"] == SPHERE:
        return normalize_vector(transform_vector(primitive["inverse_axes"].T, (x, y, z)))
    if primitive["kind"] == BOX:
        x, y, z = x**63, y**63, z**63  # a superellipsoid's normal, which bevels the edges
    elif primitive["kind"] == CYLINDER:
        x, y, z = (0.0, 0.0, z) if z * z > x * x + y * y else (x, y, 0.0)
    else:
        x, y, z = 0.3 * x, 0.25 * np.sign(y), 1.0  # a leaf is curved along x and creased at y = 0
    return normalize_vector(transform_vector(primitive["normals"], (x, y, z)))


@jit_kernel
def _compute_screen_bounds(
    primitives: NDArray[np.void], projection: Float64Array, width: int, height: int
) -> NDArray[np.int64]:
    """Return a conservative pixel rectangle (left, right, top, bottom) for each primitive."""
    bounds = np.zeros((len(primitives), 4), np.int64)
    for i in range(len(primitives)):
        primitive = primitives[i]
        left, right, top, bottom, is_in_front = MISS_DEPTH, -MISS_DEPTH, MISS_DEPTH, -MISS_DEPTH, False
        for corner in _CUBE_CORNERS:
            x, y, z = corner[0], corner[1], corner[2] * (primitive["kind"] < LEAF)
            if primitive["kind"] == TRIANGLE:
                x, y = max(x, 0.0), max(min(y, -x), 0.0)
            point = add_scaled(primitive["center"], transform_vector(primitive["axes"], (x, y, z)), 1.0)
            u, v, w = add_scaled(transform_vector(projection, point), projection[:, 3], 1.0)
            if w > 0:
                is_in_front = True
                left, right, top, bottom = min(left, u / w), max(right, u / w), min(top, v / w), max(bottom, v / w)
        if not is_in_front:
            continue
        # An edge that crosses the camera plane projects to infinity. Extend the bounds on each side where one may.
        center = add_scaled(transform_vector(projection, primitive["center"]), projection[:, 3], 1.0)
        x_axis = transform_vector(projection, primitive["axes"][:, 0])
        y_axis = transform_vector(projection, primitive["axes"][:, 1])
        z_axis = transform_vector(projection, primitive["axes"][:, 2])
        if center[2] <= abs(x_axis[2]) + abs(y_axis[2]) + abs(z_axis[2]):
            u_extent = abs(x_axis[0]) + abs(y_axis[0]) + abs(z_axis[0])
            v_extent = abs(x_axis[1]) + abs(y_axis[1]) + abs(z_axis[1])
            left, right = left if center[0] > u_extent else 0.0, right if center[0] < -u_extent else MISS_DEPTH
            top, bottom = top if center[1] > v_extent else 0.0, bottom if center[1] < -v_extent else MISS_DEPTH
        bounds[i, 0], bounds[i, 1] = min(max(left, 0), width), min(max(right + 1, 0), width)
        bounds[i, 2], bounds[i, 3] = min(max(top, 0), height), min(max(bottom + 1, 0), height)
    return bounds


@jit_inline
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the ray parameters at which one coordinate enters and leaves [-1, 1]."""
    inverse = 1 / (direction + 1e-20)
    return -origin * inverse - abs(inverse), -origin * inverse + abs(inverse)


@jit_inline
def _intersect_sphere(origin: Vector, direction: Vector) -> tuple[float, float]:
    """Return the ray parameters of entry into and exit from the unit sphere. The entry is MISS_DEPTH on a miss."""
    a, b = dot_product(direction, direction) + 1e-30, dot_product(origin, direction)
    discriminant = b * b - a * (dot_product(origin, origin) - 1)
    root = np.sqrt(max(discriminant, 0.0))
    return (-b - root) / a if discriminant > 0 else MISS_DEPTH, (root - b) / a


@jit_inline
def _intersect_primitive(kind: int, origin: Vector, direction: Vector) -> float:
    """Return the parameter at which a ray in local coordinates first hits the unit primitive, or MISS_DEPTH."""
    if kind >= LEAF:
        t = -origin[2] / (direction[2] + 1e-20)
        x, y, _ = add_scaled(origin, direction, t)
        is_inside = abs(y) < 1 - x * x if kind == LEAF else min(x, y, 1 - x - y) > -1e-9
        return t if is_inside else MISS_DEPTH
    if kind == SPHERE:
        return _intersect_sphere(origin, direction)[0]
    near, far = _intersect_slab(origin[2], direction[2])
    if kind == BOX:
        x_near, x_far = _intersect_slab(origin[0], direction[0])
        y_near, y_far = _intersect_slab(origin[1], direction[1])
        near, far = max(near, x_near, y_near), min(far, x_far, y_far)
    else:
        side_near, side_far = _intersect_sphere((origin[0], origin[1], 0.0), (direction[0], direction[1], 0.0))
        near, far = max(near, side_near), min(far, side_far)
    return near if near <= far else MISS_DEPTH


@jit_kernel
def _cast_rows(
    start_row: int,
    stop_row: int,
    primitives: NDArray[np.void],
    bounds: NDArray[np.int64],
    camera_position: Float64Array,
    ray_matrix: Float64Array,
    depth: NDArray[np.float32],
    hit_indices: NDArray[np.int32],
) -> None:
    """Update the z-buffer `depth` and `hit_indices` in a range of rows, within each primitive's `bounds`."""
    for i in range(len(primitives)):
        for y in range(max(start_row, bounds[i, 2]), min(stop_row, bounds[i, 3])):
            kind, to_local, left = primitives[i]["kind"], primitives[i]["inverse_axes"], bounds[i, 0]
            origin = transform_vector(to_local, add_scaled(camera_position, primitives[i]["center"], -1.0))
            first_direction = transform_vector(to_local, transform_vector(ray_matrix, (left + 0.5, y + 0.5, 1.0)))
            direction_step = transform_vector(to_local, transform_vector(ray_matrix, (1.0, 0.0, 0.0)))
            row_depths, row_indices = depth[y, left : bounds[i, 1]], hit_indices[y, left : bounds[i, 1]]
            for x in range(len(row_depths)):
                t = _intersect_primitive(kind, origin, add_scaled(first_direction, direction_step, x))
                is_nearer = (t > 0) & (t < row_depths[x]) & (t < MISS_DEPTH / 2)
                row_depths[x], row_indices[x] = t if is_nearer else row_depths[x], i if is_nearer else row_indices[x]
