"""The linear solver of bundle adjustment. The Schur complement eliminates the points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

PARAMETERS_PER_IMAGE = 11  # rotation (3), position (3), intrinsics (5)
INTRINSICS = slice(6, None)
MAX_DIRECT_IMAGE_COUNT = 64  # the direct solver costs O(points * images^2), and an iteration O(observations)
MAX_CG_ITERATIONS = 60
CG_TOLERANCE = 0.02  # of the preconditioned residual norm, relative to its initial value


class NormalEquations(NamedTuple):
    """A linearized least-squares problem, with a Gaussian prior on the intrinsics."""

    residuals: FloatArray  # observation x 2 x 1
    image_jacobians: FloatArray  # observation x 2 x PARAMETERS_PER_IMAGE
    point_jacobians: FloatArray  # observation x 2 x 3
    image_indices: IndexArray  # per observation, ascending
    point_indices: IndexArray  # per observation
    prior_gradient: FloatArray  # image x 5
    prior_diagonal: FloatArray  # image x 5: approximates the precision, for preconditioning
    multiply_prior_precision: Callable[[FloatArray], FloatArray]


def scatter_add(values: FloatArray, indices: IndexArray, count: int) -> NDArray:
    """Sum the rows of `values` into `count` rows by `indices`. `np.add.at` is several times slower."""
    row_size = values[0].size
    flat_indices = indices[:, None] * row_size + np.arange(row_size)
    return np.bincount(flat_indices.ravel(), values.ravel(), count * row_size).reshape(count, *values.shape[1:])


def solve_normal_equations(equations: NormalEquations, damping: float) -> tuple[FloatArray, FloatArray]:
    """Return the Levenberg-Marquardt steps of the images (image x PARAMETERS_PER_IMAGE) and the points (point x 3)."""
    image_count, point_indices = len(equations.prior_gradient), equations.point_indices
    point_count = int(point_indices.max()) + 1
    boundaries = np.searchsorted(equations.image_indices, np.arange(1, image_count))

    def split_by_image(blocks: FloatArray) -> list[FloatArray]:
        return [block.reshape(-1, blocks.shape[-1]) for block in np.split(blocks, boundaries)]

    jacobians, residuals = split_by_image(equations.image_jacobians), split_by_image(equations.residuals)
    hessians = np.array([jacobian.T @ jacobian for jacobian in jacobians])
    hessians += damping * (hessians + 1) * np.eye(PARAMETERS_PER_IMAGE)
    gradient = np.array([residual[:, 0] @ jacobian for jacobian, residual in zip(jacobians, residuals, strict=True)])
    gradient[:, INTRINSICS] += equations.prior_gradient

    # Multiplying by the inverse Cholesky factors turns the 3 x 3 point blocks of the Hessian into identities.
    point_jacobians_t = np.ascontiguousarray(equations.point_jacobians.mT)
    point_hessians = scatter_add(point_jacobians_t @ equations.point_jacobians, point_indices, point_count)
    point_gradients = scatter_add(point_jacobians_t @ equations.residuals, point_indices, point_count)
    point_hessians += damping * (np.trace(point_hessians, axis1=1, axis2=2)[:, None, None] + 1e-6) * np.eye(3)
    whitening = np.linalg.inv(np.linalg.cholesky(point_hessians))
    whitened_gradient = (whitening @ point_gradients).ravel()

    # Per image: its nonzero rows of the point-image block of the Hessian, and their row indices.
    couplings = split_by_image(whitening[point_indices] @ point_jacobians_t @ equations.image_jacobians)
    row_indices = (3 * point_indices[:, None] + np.arange(3)).ravel()
    image_rows = np.split(row_indices, 3 * boundaries)

    def multiply_coupling(image_vectors: FloatArray) -> FloatArray:
        products = np.concatenate([block @ vector for block, vector in zip(couplings, image_vectors, strict=True)])
        return np.asarray(np.bincount(row_indices, products, 3 * point_count), np.float64)

    def multiply_coupling_transpose(point_vector: FloatArray) -> FloatArray:
        return np.array([point_vector[rows] @ block for block, rows in zip(couplings, image_rows, strict=True)])

    def multiply_schur_complement(vectors: FloatArray) -> FloatArray:
        product = (hessians @ vectors[..., None])[..., 0] - multiply_coupling_transpose(multiply_coupling(vectors))
        product[:, INTRINSICS] += equations.multiply_prior_precision(vectors[:, INTRINSICS])
        return product

    right_side = multiply_coupling_transpose(whitened_gradient) - gradient
    if image_count <= MAX_DIRECT_IMAGE_COUNT:
        coupling = np.zeros((3 * point_count, image_count, PARAMETERS_PER_IMAGE))
        for image_index, (block, rows) in enumerate(zip(couplings, image_rows, strict=True)):
            np.add.at(coupling[:, image_index], rows, block)
        image_steps = _solve_directly(hessians, coupling, equations.multiply_prior_precision, right_side)
    else:
        diagonal_blocks = hessians - [block.T @ block for block in couplings]
        diagonal_blocks[:, INTRINSICS, INTRINSICS] += equations.prior_diagonal[..., None] * np.eye(5)
        image_steps = _solve_iteratively(multiply_schur_complement, np.linalg.inv(diagonal_blocks), right_side)
    point_steps = whitening.mT @ (whitened_gradient + multiply_coupling(image_steps)).reshape(-1, 3, 1)
    return image_steps, -point_steps[..., 0]


def _solve_directly(
    hessians: FloatArray,
    coupling: FloatArray,
    multiply_prior_precision: Callable[[FloatArray], FloatArray],
    right_side: FloatArray,
) -> FloatArray:
    """Form the dense Schur complement from the images' `hessians` and the `coupling` block, and solve it."""
    image_count, coupling = len(hessians), coupling.reshape(len(coupling), -1)
    matrix = -(coupling.T @ coupling).reshape(right_side.shape * 2)
    for image_index, unit_vector in enumerate(np.eye(image_count)):
        matrix[image_index, :, image_index] += hessians[image_index]
        precision = multiply_prior_precision(np.outer(unit_vector, np.ones(5)))  # the five parameters are independent
        matrix[:, INTRINSICS, image_index, INTRINSICS] += precision[..., None] * np.eye(5)
    return np.linalg.solve(matrix.reshape(right_side.size, -1), right_side.ravel()).reshape(right_side.shape)


def _solve_iteratively(
    multiply_matrix: Callable[[FloatArray], FloatArray], preconditioner: FloatArray, right_side: FloatArray
) -> FloatArray:
    """Run conjugate gradients with the block-diagonal `preconditioner`."""
    solution, residual = np.zeros_like(right_side), right_side.copy()
    direction = (preconditioner @ residual[..., None])[..., 0]
    squared_norm = initial_squared_norm = np.vdot(residual, direction)
    for _ in range(MAX_CG_ITERATIONS):
        if squared_norm <= CG_TOLERANCE**2 * initial_squared_norm:
            break
        product = multiply_matrix(direction)
        step_length = squared_norm / np.vdot(direction, product)
        solution += step_length * direction
        residual -= step_length * product
        preconditioned = (preconditioner @ residual[..., None])[..., 0]
        previous_squared_norm, squared_norm = squared_norm, np.vdot(residual, preconditioned)
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return solution
