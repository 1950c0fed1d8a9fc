"""Write a triangle mesh with vertex colors as binary glTF."""

from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray

from snapsplat.core.srgb import decode_srgb
from snapsplat.core.system.atomic_write import write_atomically


def write_mesh(
    path: Path, vertices: NDArray, faces: NDArray, colors: NDArray[np.float32], origin: NDArray[np.float64]
) -> None:
    """Write y-up `vertices` with sRGB `colors`. `origin` becomes the node's translation, which keeps its precision."""
    linear_colors = (255 * decode_srgb(colors)).round().astype(np.uint8)  # glTF's COLOR_0 is linear
    scene = trimesh.Scene()
    mesh = trimesh.Trimesh(vertices, faces, vertex_colors=linear_colors, process=False)
    scene.add_geometry(mesh, geom_name="Proxy", transform=trimesh.transformations.translation_matrix(origin))
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(scene.export(file_type="glb"))
