"""Splats on known z-up surfaces: a ball on a floor, a post beside it, and a sky whose color encodes the direction."""

import numpy as np

from snapsplat.core.splats import SH_DC, Splats

BALL, FLOOR, POST, SKY, FLOATER = range(5)
BALL_CENTER, BALL_RADIUS = np.array([0.0, 0.0, 0.5]), 0.5
POST_CENTER, POST_RADIUS, POST_HEIGHT = np.array([1.6, 0.0]), 0.1, 1.0
FLOOR_HALF_SIZE, SKY_RADIUS, CAMERA_DISTANCE = 2.0, 30.0, 2.5
BALL_COLOR, FLOOR_COLOR = (0.8, 0.2, 0.2), (0.6, 0.6, 0.6)


def create_sphere_directions(count):
    indices = np.arange(count) + 0.5
    z, azimuth = 1 - 2 * indices / count, indices * np.pi * (3 - 5**0.5)
    return np.column_stack([np.sqrt(1 - z * z) * np.cos(azimuth), np.sqrt(1 - z * z) * np.sin(azimuth), z])


def compute_surface_distances(points):
    """Return the distance of each point from the ball, the floor or the post, whichever is nearest."""
    ball = np.linalg.norm(points - BALL_CENTER, axis=1) - BALL_RADIUS
    post = np.linalg.norm(points[:, :2] - POST_CENTER, axis=1) - POST_RADIUS
    return np.abs([ball, points[:, 2], post]).min(0)


def create_orbit_poses(count=12):
    """Return the camera-to-world matrices of cameras around the ball that look at it."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    for pose, angle in zip(poses, np.linspace(0, 2 * np.pi, count, endpoint=False), strict=True):
        forward, right = -np.array([0.8 * np.cos(angle), 0.8 * np.sin(angle), 0.6]), [-np.sin(angle), np.cos(angle), 0]
        pose[:3] = np.column_stack([right, np.cross(forward, right), forward, BALL_CENTER - CAMERA_DISTANCE * forward])
    return poses


def create_surface_splats(floater_count=0, seed=0):
    """Return the splats and the label of each. Floaters come in clusters of 1 to 5, at least 0.25 from any surface."""
    rng, parts = np.random.default_rng(seed), []

    def add_part(label, means, normals, sigma, colors):
        x, y, z = np.broadcast_to(normals, means.shape).T
        rotations = np.column_stack([1 + z, -y, x, np.zeros(len(x))])
        rotations /= np.linalg.norm(rotations, axis=1, keepdims=True)
        scales, colors = (np.broadcast_to(array, means.shape) for array in (np.multiply(sigma, (1, 1, 0.1)), colors))
        parts.append((np.full(len(means), label), means, scales, rotations, (colors - 0.5) / SH_DC))

    directions = create_sphere_directions(8000)
    add_part(BALL, BALL_CENTER + BALL_RADIUS * directions, directions, 0.014, BALL_COLOR)
    steps = np.linspace(-FLOOR_HALF_SIZE, FLOOR_HALF_SIZE, 90)
    add_part(FLOOR, np.stack(np.meshgrid(steps, steps, [0.0]), -1).reshape(-1, 3), (0, 0, 1), 0.032, FLOOR_COLOR)
    angles = np.arange(1000) * np.pi * (3 - 5**0.5)
    normals = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(1000)])
    axis_points = np.linspace([*POST_CENTER, 0], [*POST_CENTER, POST_HEIGHT], 1000)
    add_part(POST, axis_points + POST_RADIUS * normals, normals, 0.018, (0.2, 0.2, 0.8))
    directions = create_sphere_directions(1500)
    add_part(SKY, SKY_RADIUS * directions, directions, 2.4, 0.5 + 0.4 * directions)
    centers = rng.uniform((-2, -2, 0), (2, 2, 2), (10 * floater_count, 3))
    centers = centers[compute_surface_distances(centers) > 0.25][:floater_count]
    means = np.repeat(centers, rng.integers(1, 6, floater_count), axis=0)
    add_part(FLOATER, means + rng.normal(0, 0.01, means.shape), (0, 1, 0), rng.uniform(0.005, 0.04, (len(means), 1)), 1)

    labels, means, scales, rotations, sh0 = map(np.concatenate, zip(*parts, strict=True))
    arrays = (array.astype(np.float32) for array in (means, scales, rotations, np.full(len(means), 0.95), sh0[None]))
    return Splats(*arrays, up=np.array([0.0, 0.0, 1.0]), background=labels == SKY), labels
