"""Affine transforms of splats, including their covariances and SH coefficients; selection and merging."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snapsplat.core.cameras import Camera
from snapsplat.core.spherical_harmonics import evaluate_sh_basis
from snapsplat.core.splats import SH_DC, Splats

MAX_ORIGIN_DISTANCE_RATIO = 500  # in scene extents; beyond it the float32 spacing exceeds 1/16,000 of the extent
SH_FIT_DIRECTION_COUNT = 512  # sample directions of the least-squares SH transform
SIMILARITY_TOLERANCE = 1e-5  # a matrix is a similarity if its singular values differ by less than this fraction
CHUNK_SPLAT_COUNT = 1 << 16  # bounds the float64 temporaries
MIN_UP_VECTOR_COSINE = 0.8  # two up vectors with a lower cosine belong to different coordinate frames
ANCHOR_TOLERANCE = 1e-4  # of the cloud's size; it allows for the rounding in a camera file
UP_PRIOR_WEIGHT = 0.02  # of the cameras' mean up axis against their level x axes; both balance at a pan of 8 degrees


def estimate_up_vector(cameras: Sequence[Camera]) -> NDArray[np.float64]:
    """Return the unit vector opposite to gravity. Cameras seldom roll, so it is orthogonal to their x axes."""
    x_axes = np.array([camera.pose[:3, 0] for camera in cameras])
    mean_up = -np.mean([camera.pose[:3, 1] for camera in cameras], axis=0)
    up = np.linalg.solve(x_axes.T @ x_axes / len(x_axes) + UP_PRIOR_WEIGHT * np.eye(3), mean_up)
    return up / np.linalg.norm(up) if np.linalg.norm(mean_up) > 1e-6 else -cameras[0].pose[:3, 1]


def has_different_up_vector(splats: Splats, cameras: Sequence[Camera], up: NDArray[np.float64] | None = None) -> bool:
    """Return whether the up vector of a splat file contradicts that of `cameras`, which is `up` if they state it.

    A y-down file never does, since y-down is also the default for a file without an up vector.
    """
    if splats.anchor is not None or splats.capture_anchor is not None or splats.up[1] == -1:
        return False
    return max(_compute_up_cosines(splats, estimate_up_vector(cameras) if up is None else up)) < MIN_UP_VECTOR_COSINE


def _compute_up_cosines(splats: Splats, up: NDArray[np.float64]) -> list[float]:
    """Return the cosine between `splats.up` and `up`, before and after `splats.capture_transform` rotates `up`."""
    moved_up = up if splats.capture_transform is None else splats.capture_transform[:3, :3] @ up
    return [float(splats.up @ up), float(splats.up @ moved_up / np.linalg.norm(moved_up))]


def match_cameras_to_splats(
    splats: Splats, cameras: Sequence[Camera], up: NDArray[np.float64] | None = None
) -> list[Camera]:
    """Return `cameras` in the coordinates of `splats`. They may be in those already, or in the capture's frame.

    A camera at the anchor decides which. Otherwise the cameras' up vector does, which is `up` if they state it.
    """
    if (matrix := splats.capture_transform) is None:
        return list(cameras)
    scale = np.linalg.norm(matrix[:3, 0])
    poses = matrix @ np.array([camera.pose for camera in cameras])
    poses[:, :3, :3] /= scale
    candidates = list(cameras), [replace(camera, pose=pose) for camera, pose in zip(cameras, poses, strict=True)]
    up_cosines = _compute_up_cosines(splats, estimate_up_vector(cameras) if up is None else up)
    if splats.capture_anchor is None:
        return candidates[up_cosines[1] > max(up_cosines[0], MIN_UP_VECTOR_COSINE)]
    anchor = matrix[:3, :3] @ splats.capture_anchor + matrix[:3, 3]
    cloud_size = np.median(np.abs(splats.means[:: 1 + len(splats) // 1000] + (splats.origin - anchor)))
    has_anchor = [
        any(np.linalg.norm(camera.position - anchor) <= ANCHOR_TOLERANCE * cloud_size for camera in candidate)
        for candidate in candidates
    ]
    if has_anchor[0] != has_anchor[1]:
        return candidates[has_anchor[1]]
    return candidates[up_cosines[0] <= max(up_cosines[1], MIN_UP_VECTOR_COSINE)]


def is_similarity(linear: NDArray[np.float64]) -> bool:
    """Return whether the 3 x 3 matrix `linear` is orthogonal up to a nonzero scale."""
    singular_values = np.linalg.svd(linear, compute_uv=False)
    return bool(singular_values[0] - singular_values[2] < SIMILARITY_TOLERANCE * singular_values[0])


def compute_rotation_to_z_up(up: ArrayLike) -> NDArray[np.float64]:
    """Return the 3 x 3 rotation of the smallest angle that maps the direction `up` to +Z."""
    x, y, z = np.divide(up, np.linalg.norm(np.asarray(up)))
    if z < -1 + 1e-9:
        return np.diag([1.0, -1.0, -1.0])
    skew = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])
    return np.eye(3) + skew + skew @ skew / (1 + z)


def choose_origin(points: ArrayLike) -> NDArray[np.float64]:
    """Return zero, or a rounded point near `points` if they lie beyond MAX_ORIGIN_DISTANCE_RATIO times their extent."""
    points = np.asarray(points, np.float64).reshape(-1, 3)
    if not len(points):
        return np.zeros(3)
    center, extent = np.median(points, axis=0), np.ptp(points, axis=0).max()
    if not 0 < extent * MAX_ORIGIN_DISTANCE_RATIO < np.abs(center).max():
        return np.zeros(3)
    return center.round(-int(np.floor(np.log10(extent))))


def rebase_splats(splats: Splats, origin: ArrayLike) -> Splats:
    """Return `splats` with their means relative to `origin`. World positions do not change."""
    origin = np.asarray(origin, np.float64)
    if np.array_equal(origin, splats.origin):
        return splats
    return replace(splats, means=(splats.means + (splats.origin - origin)).astype(np.float32), origin=origin)


def transform_splats(splats: Splats, matrix: ArrayLike) -> Splats:
    """Apply the invertible affine `matrix` (3 x 3 or 4 x 4). A similarity is added to `capture_transform`."""
    matrix = np.asarray(matrix, np.float64)
    linear = matrix[:3, :3]
    translation = matrix[:3, 3] if len(matrix) == 4 else np.zeros(3)
    if np.array_equal(linear, np.eye(3)) and not translation.any():
        return splats
    capture_fields = compose_capture_transform(
        splats, np.vstack([np.column_stack([linear, translation]), [0, 0, 0, 1]])
    )
    origin = linear @ splats.origin
    if origin.any():
        origin, translation = origin + translation, np.zeros(3)
    scales, rotations = _transform_covariances(splats, linear)
    sh = splats.sh
    if len(sh) > 1:
        sh = (compute_sh_transform(linear, len(sh)) @ sh.reshape(len(sh), -1)).reshape(sh.shape)
    means = np.empty(splats.means.shape, np.float32)
    for chunk in _list_chunks(len(splats)):
        means[chunk] = splats.means[chunk] @ linear.T + translation
    up = np.linalg.inv(linear).T @ splats.up
    up = up / np.linalg.norm(up)
    return replace(
        splats, means=means, scales=scales, rotations=rotations, sh=sh, origin=origin, up=up, **capture_fields
    )


def compose_capture_transform(splats: Splats, matrix: NDArray[np.float64]) -> dict[str, Any]:
    """Return `anchor`, `capture_anchor` and `capture_transform` for `splats` after the 4 x 4 transform `matrix`."""
    if splats.capture_transform is not None:
        matrix = matrix @ splats.capture_transform
    if not is_similarity(matrix[:3, :3]):
        return {"anchor": None, "capture_anchor": None, "capture_transform": None}
    return {
        "anchor": None,
        "capture_anchor": splats.capture_anchor if splats.anchor is None else splats.anchor,
        "capture_transform": None if np.allclose(matrix, np.eye(4), rtol=0, atol=1e-12) else matrix,
    }


def align_up_vector(splats: Splats, up: ArrayLike) -> Splats:
    """Rotate `splats` about the world origin so that their up vector becomes `up`."""
    up = np.asarray(up, np.float64)
    if not np.allclose(splats.up, up, atol=1e-9):
        splats = transform_splats(splats, compute_rotation_to_z_up(up).T @ compute_rotation_to_z_up(splats.up))
    return replace(splats, up=up, **compose_capture_transform(splats, np.eye(4)))


def select_splats(splats: Splats, selection: NDArray) -> Splats:
    """Return the splats of `selection`, a boolean mask or an index array."""
    names = ("means", "scales", "rotations", "opacities", "levels", "confidence", "contributions", "background")
    arrays = {name: values[selection] for name in names if (values := getattr(splats, name)) is not None}
    return replace(splats, sh=splats.sh[:, selection], **arrays)


def merge_splats(clouds: Sequence[Splats]) -> Splats:
    """Concatenate `clouds`, with the origin and up vector of the first and the highest SH degree among them."""
    first = clouds[0]
    if len(clouds) == 1:
        return first
    clouds = [rebase_splats(cloud, first.origin) for cloud in clouds]
    ends = np.cumsum([len(cloud) for cloud in clouds])
    sh = np.zeros((max(len(cloud.sh) for cloud in clouds), ends[-1], 3), np.float32)
    for cloud, end in zip(clouds, ends, strict=True):
        sh[: len(cloud.sh), end - len(cloud) : end] = cloud.sh
    names = ("means", "scales", "rotations", "opacities")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(cloud, name) for cloud in clouds]) for name in names}
    return replace(first, sh=sh, levels=None, confidence=None, contributions=None, background=None, **arrays)


def _list_chunks(count: int) -> list[slice]:
    return [slice(start, start + CHUNK_SPLAT_COUNT) for start in range(0, count, CHUNK_SPLAT_COUNT)]


def _transform_covariances(
    splats: Splats, linear: NDArray[np.float64]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the scales and rotations of the covariances `linear @ covariance @ linear.T`."""
    if is_similarity(linear):
        # A Gaussian is point-symmetric, so a reflection M acts on its covariance as the rotation -M does.
        w, x, y, z = matrices_to_quaternions((linear / np.cbrt(np.linalg.det(linear)))[None])[0]
        product_matrix = np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]], np.float32)
        return splats.scales * np.float32(np.linalg.svd(linear, compute_uv=False)[1]), splats.rotations @ product_matrix
    scales, rotations = np.empty_like(splats.scales), np.empty_like(splats.rotations)
    for chunk in _list_chunks(len(splats)):
        axes = linear @ (quaternions_to_matrices(splats.rotations[chunk]) * splats.scales[chunk, None])
        variances, eigenvectors = np.linalg.eigh(axes @ axes.mT)
        eigenvectors[..., 2] = np.cross(eigenvectors[..., 0], eigenvectors[..., 1])
        scales[chunk], rotations[chunk] = np.sqrt(variances.clip(0)), matrices_to_quaternions(eigenvectors)
    return scales, rotations


def quaternions_to_matrices(quaternions: NDArray[np.floating]) -> NDArray[np.float64]:
    """Convert N x 4 wxyz quaternions to N x 3 x 3 rotation matrices, each scaled by its quaternion's squared norm."""
    w, x, y, z = quaternions.T.astype(np.float64)
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return np.array(rows).transpose(2, 0, 1)


def matrices_to_quaternions(matrices: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert N x 3 x 3 rotation matrices to N x 4 unit wxyz quaternions."""
    (a, b, c), (d, e, f), (g, h, i) = matrices.transpose(1, 2, 0)
    # Each candidate is the quaternion times one of its own components. The largest one is the best conditioned.
    candidates = np.array(
        [
            [1 + a + e + i, h - f, c - g, d - b],
            [h - f, 1 + a - e - i, b + d, c + g],
            [c - g, b + d, 1 - a + e - i, f + h],
            [d - b, c + g, f + h, 1 - a - e + i],
        ]
    )
    quaternions = candidates[candidates.diagonal().argmax(1), :, np.arange(len(matrices))]
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)


def compute_sh_transform(linear: NDArray[np.float64], coefficient_count: int) -> NDArray[np.float32]:
    """Return the square matrix on SH coefficients that preserves colors when `linear` maps the view directions.

    It is exact for rotations, reflections and uniform scaling, and a least-squares fit for nonuniform scaling.
    """
    indices = np.arange(SH_FIT_DIRECTION_COUNT // 2) + 0.5  # of a Fibonacci lattice on the hemisphere
    height, azimuth = indices / len(indices), indices * np.pi * (3 - 5**0.5)
    radius = np.sqrt(1 - height**2)
    hemisphere = np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height])
    target_directions = np.concatenate([hemisphere, -hemisphere])
    source_directions = target_directions @ np.linalg.inv(linear).T
    source_directions /= np.linalg.norm(source_directions, axis=1, keepdims=True)
    target_basis = _build_sh_basis_matrix(target_directions)[:, :coefficient_count]
    source_basis = _build_sh_basis_matrix(source_directions)[:, :coefficient_count]
    return np.linalg.lstsq(target_basis, source_basis)[0].round(9).astype(np.float32)


def _build_sh_basis_matrix(directions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the 16 basis functions of degrees 0 to 3 for each of the N unit `directions`, as N x 16."""
    x, y, z = directions.T
    return np.column_stack([np.full_like(x, SH_DC), *evaluate_sh_basis(x, y, z, 3)])
