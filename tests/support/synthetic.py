"""A small ray-traced scene with exact depth: a ball on a floor before a wall. Z is up. Needs only numpy."""

import json
import struct
import zlib

import numpy as np

from snapsplat.cameras import FLIP_YZ, Camera

BALL, RADIUS, WALL = np.array([0.0, 0.0, 0.7]), 0.7, 1.6


def camera_at(degrees, size=(160, 120), distance=4.0, roll=0.0):
    """On an arc around the ball, looking at it."""
    angle, roll = np.radians([degrees, roll])
    position = BALL + distance * np.array([np.sin(angle), -np.cos(angle), 0.3])
    forward = (BALL - position) / np.linalg.norm(BALL - position)
    right = np.cross(forward, [0, 0, 1]) / np.linalg.norm(np.cross(forward, [0, 0, 1]))
    right = np.cos(roll) * right + np.sin(roll) * np.cross(forward, right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, position])
    return Camera(*size, 1.1 * max(size), 1.1 * max(size), size[0] / 2, size[1] / 2, pose)


def trace(camera, seed=0, has_wall=True):
    """The picture (height x width x 3 bytes) and the depth."""
    u, v = np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)
    rays = np.stack([u, v, np.ones_like(u)], -1) @ (camera.pose[:3, :3] @ np.linalg.inv(camera.intrinsics)).T
    eye = camera.position
    a, b, c = (rays**2).sum(-1), rays @ (eye - BALL), ((eye - BALL) ** 2).sum() - RADIUS**2
    with np.errstate(all="ignore"):
        hits = np.stack([(-b - np.sqrt(b * b - a * c)) / a, -eye[2] / rays[..., 2], (WALL - eye[1]) / rays[..., 1]])
    hits = np.where(hits > 0, hits, 1e3)[: 2 + has_wall]
    depth, thing = hits.min(0), hits.argmin(0)
    points, random = eye + rays * depth[..., None], np.random.default_rng(seed)
    colour = np.array([[0.65, 0.35, 0.3], [0.35, 0.5, 0.35], [0.45, 0.5, 0.65]])[thing]
    for frequency in np.geomspace(4, 30, 40):
        direction = random.normal(size=3)
        wave = np.sin(points @ (frequency * direction / np.linalg.norm(direction)) + random.uniform(0, 7))
        colour = colour + 0.03 * wave[..., None] * random.uniform(0.4, 1.2, 3)
    return (255 * colour.clip(0, 1)).round().astype(np.uint8), depth


def write_png(path, pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), 1)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_views(folder, cameras, pictures):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    frames = []
    for i, (camera, pixels) in enumerate(zip(cameras, pictures, strict=True)):
        name = f"images/{i:02}.png"
        write_png(folder / name, pixels)
        lens = {"w": camera.width, "h": camera.height, "fl_x": camera.fx, "fl_y": camera.fy}
        pose = (camera.pose @ FLIP_YZ).tolist()
        frames.append({"file_path": name, **lens, "cx": camera.cx, "cy": camera.cy, "transform_matrix": pose})
    (folder / "transforms.json").write_text(json.dumps({"frames": frames}, indent=1))
    return folder / "transforms.json"


def write_capture(folder, views=3, size=(160, 120), seed=0):
    """Write photos and a transforms.json into `folder`, and return the path of the latter."""
    reach = min(5.0 * (views - 1), 30.0)
    cameras = [camera_at(degrees, size) for degrees in np.linspace(-reach, reach, views)]
    return write_views(folder, cameras, [trace(camera, seed)[0] for camera in cameras])
