"""A ray-traced textured room with boxes, for any camera model. Z is up, and the floor is the plane z = 0."""

import cv2
import numpy as np
from PIL import Image

from snapsplat.core.cameras import Camera

ROOM_BOUNDS = np.array([[-6.0, -6, 0], [6, 6, 6]])
BOXES = (
    ((-0.5, -0.5, 0), (0.4, 0.4, 1.2)),
    ((-1.7, 0.3, 0), (-1.0, 1.0, 0.8)),
    ((0.9, -0.9, 0), (1.6, -0.3, 0.6)),
    ((0.7, 1.2, 0), (1.3, 1.8, 1.0)),
)
IMAGE_SIZE = (256, 192)
FOCAL_PX = 207.0  # a 28 mm equivalent lens
TEXELS_PER_UNIT = 30


def create_texture():
    rng = np.random.default_rng(0)
    noise = sum(sigma * cv2.GaussianBlur(rng.normal(size=(1024, 1024)), (0, 0), sigma) for sigma in (1.5, 3, 6))
    return (140 + 100 * np.tanh(noise / noise.std())).astype(np.float32)


TEXTURE = create_texture()


def create_rotation(rotation_vector_degrees):
    return cv2.Rodrigues(np.radians(rotation_vector_degrees))[0]


def create_camera(position, target=(0, 0, 0.4), focal=FOCAL_PX, size=IMAGE_SIZE):
    """Return a camera without roll that looks from `position` at `target`."""
    forward = np.subtract(target, position) / np.linalg.norm(np.subtract(target, position))
    right = np.cross(forward, (0, 0, 1)) / np.linalg.norm(forward[:2])
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, position])
    return Camera(*size, focal, focal, size[0] / 2, size[1] / 2, pose)


def create_orbit_camera(degrees, focal=FOCAL_PX, size=IMAGE_SIZE):
    """Return a handheld camera at an azimuth of `degrees`, whose height and target vary."""
    position = create_rotation((0, 0, degrees)) @ (0, -4, 2.4 + 0.3 * np.sin(degrees / 5))
    return create_camera(position, (0.3 * np.sin(degrees / 7), 0, 0.4), focal, size)


def render_photo(camera, *, is_fisheye=False, boxes=BOXES, box_yaw_degrees=0):
    """Return a pinhole or equidistant fisheye image. `box_yaw_degrees` rotates `boxes`, but not the room."""
    u, v = create_sample_grid(camera.width, camera.height)
    x, y = (u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy
    radius = np.hypot(x, y)
    rays = np.dstack([x, y, radius / np.tan(radius) if is_fisheye else np.ones_like(x)])
    return trace_rays(camera.position, rays @ camera.pose[:3, :3].T, boxes, box_yaw_degrees)


def render_panorama(position, width):
    """Return a level equirectangular image whose center looks along +y."""
    u, v = create_sample_grid(width, width // 2)
    longitude, latitude = 2 * np.pi * (u / width - 0.5), 2 * np.pi * (0.25 - v / width)
    rays = np.dstack([np.sin(longitude) * np.cos(latitude), np.cos(longitude) * np.cos(latitude), np.sin(latitude)])
    return trace_rays(np.array(position), rays, BOXES, 0)


def save_photos(directory, images, **options):
    """Save `images` as 00.jpg, 01.jpg and so on. `options` go to Pillow."""
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index:02d}.jpg", quality=95, **options)


def create_sample_grid(width, height):
    return np.meshgrid(*((np.arange(2 * side) + 0.5) / 2 for side in (width, height)))


@np.errstate(divide="ignore", invalid="ignore")
def intersect_bounds(origin, rays, bounds):
    """Return the ray parameters of entry into and exit from the axis-aligned `bounds`. `rays` is 3 x n."""
    lower, upper = np.subtract(bounds, origin).astype(np.float32)[..., None] / rays
    return np.minimum(lower, upper).max(0), np.maximum(lower, upper).min(0)


def trace_rays(origin, ray_image, boxes, box_yaw_degrees):
    """Return the 8-bit RGB image of `ray_image`, which has 2 x 2 rays per pixel."""
    rays = np.ascontiguousarray(ray_image.reshape(-1, 3).T, np.float32)
    depths = intersect_bounds(origin, rays, ROOM_BOUNDS)[1]
    points = origin[:, None] + depths * rays
    rotation = create_rotation((0, 0, -box_yaw_degrees))
    local_origin, local_rays = rotation @ origin, rotation.astype(np.float32) @ rays
    for bounds in boxes:
        entry_depths, exit_depths = intersect_bounds(local_origin, local_rays, bounds)
        is_hit = (entry_depths > 0) & (entry_depths < np.minimum(exit_depths, depths))
        depths[is_hit] = entry_depths[is_hit]
        points[:, is_hit] = local_origin[:, None] + depths[is_hit] * local_rays[:, is_hit] + 0.37
    # The texture is projected along a space diagonal, so that no axis-aligned face is degenerate.
    coordinates = TEXELS_PER_UNIT * np.array([[0.9, -0.9, 0], [0.52, 0.52, -1.04]]) @ points + 512
    columns, rows = coordinates.astype(np.float32).reshape(2, *ray_image.shape[:2])
    gray = cv2.remap(TEXTURE, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    gray = cv2.resize(gray, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.repeat(gray.round().astype(np.uint8)[..., None], 3, axis=2)
