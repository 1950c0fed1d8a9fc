from dataclasses import replace

import numpy as np
import torch

from snapsplat.ops.surfels import create_surface_gaussians
from synthetic import create_camera


def test_a_surfel_projects_to_a_circle_and_lies_in_its_plane():
    camera = replace(create_camera(30, roll=25), fy=150.0)
    center, plane, sigma, epsilon = np.array([130.0, 20.0]), np.array([0.25, 0.001, -0.002]), 2, 1e-2
    arguments = center, plane, sigma, 1, np.ones(3)
    surfel = create_surface_gaussians(
        camera, *(torch.tensor(np.array(argument), dtype=torch.float32)[..., None] for argument in arguments)
    )
    w, x, y, z = surfel.rotations[0].tolist()
    cross_matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    axes = (np.eye(3) + 2 * w * cross_matrix + 2 * cross_matrix @ cross_matrix) * surfel.scales[0].numpy()
    points = surfel.means[0].numpy() + epsilon * np.vstack([np.zeros(3), axes.T[:2]])
    projected = points @ camera.projection[:, :3].T + camera.projection[:, 3]
    coords, inverse_depths = projected[:, :2] / projected[:, 2:], 1 / projected[:, 2]
    projected_axes = (coords[1:] - coords[0]) / epsilon
    np.testing.assert_allclose(coords[0], center, atol=1e-3)
    np.testing.assert_allclose(projected_axes.T @ projected_axes, sigma**2 * np.eye(2), atol=0.01)
    np.testing.assert_allclose(inverse_depths, plane[0] + (coords - center) @ plane[1:], atol=1e-6)
