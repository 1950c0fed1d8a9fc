"""The pinhole camera model of every stage."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# `pose @ FLIP_YZ` converts between OpenCV's camera axes and OpenGL's (Blender, nerfstudio), in both directions.
FLIP_YZ = np.diag([1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera. Intrinsics are in pixels from the image's top-left corner, with pixel centers at +0.5."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    pose: NDArray[np.float64]  # 4 x 4, camera to world, rigid; x right, y down, z forward

    @property
    def intrinsics(self) -> NDArray[np.float64]:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def position(self) -> NDArray[np.float64]:
        return self.pose[:3, 3]

    @property
    def projection(self) -> NDArray[np.float64]:
        """The 3 x 4 matrix from homogeneous world points to (u z, v z, z)."""
        rotation = self.pose[:3, :3].T
        return self.intrinsics @ np.column_stack([rotation, -rotation @ self.position])

    def compute_transfer_matrix(self, target: "Camera") -> NDArray[np.float64]:
        """Return the 3 x 4 matrix from this camera's (u, v, 1, inverse depth) to homogeneous pixels of `target`.

        The homogeneous coordinate is the point's depth in `target` divided by its depth in this camera.
        """
        unprojection = np.diag([1 / self.fx, 1 / self.fy, 1, 1])
        unprojection[:2, 2] = -self.cx / self.fx, -self.cy / self.fy
        return target.projection @ self.pose @ unprojection

    def with_size(self, width: int, height: int) -> "Camera":
        """Return the camera of the same image resampled to `width` x `height` pixels."""
        x_scale, y_scale = width / self.width, height / self.height
        intrinsics = self.fx * x_scale, self.fy * y_scale, self.cx * x_scale, self.cy * y_scale
        return Camera(width, height, *intrinsics, self.pose)

    def limit_size(self, long_side: int) -> "Camera":
        """Return the camera downscaled so that neither side exceeds `long_side` pixels. It is never upscaled."""
        scale = min(1.0, long_side / max(self.width, self.height))
        return self.with_size(max(1, round(self.width * scale)), max(1, round(self.height * scale)))

    def with_origin(self, origin: NDArray[np.float64], unit: float = 1.0) -> "Camera":
        """Return the camera in the world coordinates `(point - origin) / unit`."""
        pose = self.pose.copy()
        pose[:3, 3] = (self.position - origin) / unit
        return replace(self, pose=pose)
