"""A final bundle adjustment with Gaussian priors on the intrinsics, which COLMAP's lacks.

Optical image stabilization shifts a phone's lens between exposures, so each image gets its own principal point; that
halves the reprojection error. The priors regularize intrinsics that the observations constrain poorly, as with only
two images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.sfm.schur_solver import NormalEquations, scatter_add, solve_normal_equations
from snapsplat.core.progress import Progress

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

# Standard deviations of log focal length, cx and cy (as fractions of the long side), k1 and k2. They are about half
# of those of real cameras, because feature errors are correlated and the data term is therefore overconfident.
CAMERA_SIGMAS = np.array([0.015, 0.0005, 0.0005, 0.015, 0.01])  # of a camera around its initial intrinsics
IMAGE_SIGMAS = np.array([0.001, 0.002, 0.002, 1e-4, 1e-4])  # of an image around its camera's intrinsics
UNKNOWN_FOCAL_SIGMA = 0.1  # of log focal length, without an EXIF focal length
ZOOM_FOCAL_SIGMA = 0.3  # of an image's log focal length around its camera's, if the camera zooms
LOSS_SCALE_RANGE_PX = (0.1, 0.7)  # of the Cauchy loss
MAX_POINTS = 5000
MIN_POINTS_PER_IMAGE = 40  # raises MAX_POINTS for many images
MAX_ITERATIONS = 25
MAX_TWO_VIEW_ITERATIONS = 200  # two images constrain the focal length weakly, so it converges slowly
RELATIVE_COST_TOLERANCE = 1e-6
MANY_IMAGES_COST_TOLERANCE = 1e-3  # above MANY_IMAGES_COUNT, where the solution is well constrained
MANY_IMAGES_COUNT = 64
PROGRESS_STAGE = "Refining cameras"


@dataclass(frozen=True)
class Bundle:
    """Cameras, 3D points and their 2D observations."""

    rotations: FloatArray  # image x 3 x 3, world to camera
    positions: FloatArray  # image x 3
    intrinsics: FloatArray  # image x 5: log focal length, cx, cy (all in pixels), k1, k2
    points: FloatArray  # point x 3
    is_fisheye: NDArray[np.bool_]  # per image: k1 and k2 distort the equidistant projection, not the pinhole one
    image_indices: IndexArray  # per observation, ascending
    point_indices: IndexArray  # per observation
    observations: FloatArray  # observation x 2, in pixels


@dataclass(frozen=True)
class IntrinsicsPrior:
    """A joint Gaussian distribution of the intrinsics of all images."""

    mean: FloatArray  # image x 5
    camera_indices: IndexArray  # per image
    camera_variances: FloatArray  # image x 5: of the term that a camera's images share
    image_variances: FloatArray  # image x 5: of each image's independent term

    @classmethod
    def from_cameras(
        cls,
        mean: FloatArray,
        long_sides: Sequence[int],
        camera_ids: Sequence[str],
        has_exif_focal: Sequence[bool],
        *,
        may_zoom: bool = False,
    ) -> Self:
        """Build the prior from per-image values. Images with equal `camera_ids` share the CAMERA_SIGMAS term.

        With `may_zoom`, each image without an EXIF focal length has its own.
        """
        units = np.array([[1, long_side, long_side, 1, 1] for long_side in long_sides])
        camera_sigmas, image_sigmas = CAMERA_SIGMAS * units, IMAGE_SIGMAS * units
        camera_sigmas[~np.array(has_exif_focal), 0] = UNKNOWN_FOCAL_SIGMA
        image_sigmas[~np.array(has_exif_focal) & may_zoom, 0] = ZOOM_FOCAL_SIGMA
        return cls(mean, np.unique(camera_ids, return_inverse=True)[1], camera_sigmas**2, image_sigmas**2)

    def multiply_precision(self, vectors: FloatArray) -> FloatArray:
        """Multiply `vectors` (image x 5) by the inverse covariance, with the Sherman-Morrison formula per camera."""
        image_counts = np.bincount(self.camera_indices)
        sums = scatter_add(vectors, self.camera_indices, len(image_counts))[self.camera_indices]
        total_variances = self.image_variances + image_counts[self.camera_indices, None] * self.camera_variances
        return (vectors - sums * self.camera_variances / total_variances) / self.image_variances


def adjust_bundle(bundle: Bundle, prior: IntrinsicsPrior, progress: Progress) -> Bundle:
    """Minimize the Cauchy reprojection loss plus `prior` with Levenberg-Marquardt. The points stay the same."""
    loss_scale = float(np.clip(2 * np.median(compute_reprojection_errors(bundle)), *LOSS_SCALE_RANGE_PX))
    cost_tolerance = (
        MANY_IMAGES_COST_TOLERANCE if len(bundle.positions) > MANY_IMAGES_COUNT else RELATIVE_COST_TOLERANCE
    )
    cost, damping = _compute_cost(bundle, prior, loss_scale), 1e-6
    max_iterations = MAX_TWO_VIEW_ITERATIONS if len(bundle.positions) == 2 else MAX_ITERATIONS
    for iteration in range(max_iterations):
        progress.step(PROGRESS_STAGE, iteration, max_iterations)
        candidate = _apply_damped_step(bundle, prior, loss_scale, damping)
        cost_decrease = cost - _compute_cost(candidate, prior, loss_scale)
        if not cost_decrease > 0:  # also rejects NaN
            damping *= 10
            continue
        bundle, cost, damping = candidate, cost - cost_decrease, max(damping / 10, 1e-9)
        if cost_decrease < cost_tolerance * cost:
            break
    progress.step(PROGRESS_STAGE, max_iterations, max_iterations)
    return bundle


def compute_reprojection_errors(bundle: Bundle) -> FloatArray:
    """Return the distance in pixels between each observation and its projected point."""
    return np.linalg.norm(_compute_residuals(bundle), axis=1)


def subsample_points(bundle: Bundle) -> Bundle:
    """Keep each image's longest tracks: MAX_POINTS in total, or MIN_POINTS_PER_IMAGE per image if that is more."""
    track_lengths = np.bincount(bundle.point_indices)
    keep_point = np.zeros(len(track_lengths), bool)
    points_per_image = max(MAX_POINTS // len(bundle.positions), MIN_POINTS_PER_IMAGE)
    for visible in np.split(bundle.point_indices, np.flatnonzero(np.diff(bundle.image_indices)) + 1):
        sorted_points = visible[np.argsort(-track_lengths[visible], kind="stable")]
        keep_point[sorted_points[~keep_point[sorted_points]][:points_per_image]] = True
    keep_observation = keep_point[bundle.point_indices]
    return replace(
        bundle,
        points=bundle.points[keep_point],
        image_indices=bundle.image_indices[keep_observation],
        point_indices=(np.cumsum(keep_point) - 1)[bundle.point_indices[keep_observation]],
        observations=bundle.observations[keep_observation],
    )


def _compute_camera_points(bundle: Bundle) -> FloatArray:
    """Return the 3D point of each observation in its camera's coordinates."""
    offsets = bundle.points[bundle.point_indices] - bundle.positions[bundle.image_indices]
    return np.einsum("nij,nj->ni", bundle.rotations[bundle.image_indices], offsets)


def _project_ideally(bundle: Bundle, camera_points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each observation's point on the plane z = 1, and its scale factor in the pinhole or fisheye projection."""
    normalized = camera_points[:, :2] / camera_points[:, 2:]
    radii = np.maximum(np.linalg.norm(normalized, axis=1, keepdims=True), 1e-9)
    return normalized, np.where(bundle.is_fisheye[bundle.image_indices, None], np.arctan(radii) / radii, 1)


def _compute_residuals(bundle: Bundle) -> FloatArray:
    """Return the projected minus the observed pixel coordinates, observation x 2."""
    camera_points, intrinsics = _compute_camera_points(bundle), bundle.intrinsics[bundle.image_indices]
    normalized = np.multiply(*_project_ideally(bundle, camera_points))
    r2 = (normalized**2).sum(1, keepdims=True)
    radial_factor = 1 + r2 * (intrinsics[:, 3:4] + r2 * intrinsics[:, 4:])
    return np.exp(intrinsics[:, :1]) * normalized * radial_factor + intrinsics[:, 1:3] - bundle.observations


def _compute_cost(bundle: Bundle, prior: IntrinsicsPrior, loss_scale: float) -> float:
    """Return the Cauchy loss of the residuals plus the squared Mahalanobis distance of the intrinsics from `prior`."""
    deviation = bundle.intrinsics - prior.mean
    data_cost = np.log1p((_compute_residuals(bundle) ** 2).sum(1) / loss_scale**2).sum()
    return float(data_cost + np.vdot(deviation, prior.multiply_precision(deviation)))


def _compute_jacobians(bundle: Bundle) -> tuple[FloatArray, FloatArray]:
    """Return each residual's Jacobians with respect to its image's parameters (2 x 11) and its point (2 x 3)."""
    camera_points, intrinsics = _compute_camera_points(bundle), bundle.intrinsics[bundle.image_indices]
    focal, k1, k2 = np.exp(intrinsics[:, 0, None, None]), intrinsics[:, 3, None, None], intrinsics[:, 4, None, None]
    planar, scale = (array[..., None] for array in _project_ideally(bundle, camera_points))
    normalized = planar * scale
    r2 = (normalized**2).sum(1, keepdims=True)
    radial_factor, identity = 1 + r2 * (k1 + r2 * k2), np.broadcast_to(np.eye(2), (len(normalized), 2, 2))
    # d_x is the derivative of the residual with respect to x.
    d_normalized = focal * (
        radial_factor * identity + (2 * k1 + 4 * k2 * r2) * normalized * normalized.transpose(0, 2, 1)
    )
    if bundle.is_fisheye.any():
        planar_r2 = np.maximum((planar**2).sum(1, keepdims=True), 1e-12)
        radial_slope = np.where(bundle.is_fisheye[bundle.image_indices, None, None], 1 / (1 + planar_r2), 1)
        d_normalized = d_normalized @ (scale * identity + (radial_slope - scale) / planar_r2 * planar * planar.mT)
    d_camera_point = d_normalized @ np.concatenate([identity, -planar], 2) / camera_points[:, 2, None, None]
    d_point = d_camera_point @ bundle.rotations[bundle.image_indices]
    d_rotation = np.cross(camera_points[:, None], d_camera_point)
    pinhole_offset = focal * normalized
    d_intrinsics = [pinhole_offset * radial_factor, identity, pinhole_offset * r2, pinhole_offset * r2 * r2]
    return np.concatenate([d_rotation, -d_point, *d_intrinsics], 2), d_point


def _apply_damped_step(bundle: Bundle, prior: IntrinsicsPrior, loss_scale: float, damping: float) -> Bundle:
    """Return `bundle` after one reweighted Levenberg-Marquardt step."""
    residuals = _compute_residuals(bundle)[..., None]
    weights = (loss_scale**2 + (residuals**2).sum(1, keepdims=True)) ** -0.5
    image_jacobians, point_jacobians = (jacobian * weights for jacobian in _compute_jacobians(bundle))
    equations = NormalEquations(
        residuals * weights,
        image_jacobians,
        point_jacobians,
        bundle.image_indices,
        bundle.point_indices,
        prior_gradient=prior.multiply_precision(bundle.intrinsics - prior.mean),
        prior_diagonal=1 / prior.image_variances,
        multiply_prior_precision=prior.multiply_precision,
    )
    image_steps, point_steps = solve_normal_equations(equations, damping)
    rotation_steps, position_steps, intrinsics_steps = np.split(image_steps, [3, 6], axis=1)
    return replace(
        bundle,
        rotations=np.array([cv2.Rodrigues(step)[0] for step in rotation_steps]) @ bundle.rotations,
        positions=bundle.positions + position_steps,
        intrinsics=bundle.intrinsics + intrinsics_steps,
        points=bundle.points + point_steps,
    )
