"""The proxy mesh as a file, for `snapsplat mesh` and batches."""

from pathlib import Path

from snapsplat.core.format_catalog import UP_VECTORS
from snapsplat.core.progress import Progress
from snapsplat.core.splats import Splats
from snapsplat.core.thinning import reduce_splats
from snapsplat.core.transform import align_up_vector
from snapsplat.export.mesh_writer import write_mesh
from snapsplat.postprocess.proxy_mesh import build_proxy_mesh


def export_proxy_mesh(splats: Splats, path: Path, max_faces: int, progress: Progress) -> int:
    """Write the mesh of `splats` as binary glTF, aligned with a .glb of the same splats. Return its face count."""
    splats = align_up_vector(reduce_splats(splats, None, 0), UP_VECTORS["y-up"])
    mesh = build_proxy_mesh(splats, max_faces, progress)
    write_mesh(path, mesh.vertices, mesh.faces, mesh.colors, splats.origin)
    return len(mesh.faces)
