"""The handlers of the tasks on finished splats. They import their libraries late, which keeps the start fast."""

from snapsplat.core.progress import Progress
from snapsplat.interface import protocol


def find_floaters(request: protocol.FindFloatersRequest, progress: Progress) -> protocol.FloatersResult:
    from snapsplat.postprocess.floaters import compute_surface_gaps

    return protocol.FloatersResult(compute_surface_gaps(request.splats))


def build_proxy_mesh(request: protocol.ProxyMeshRequest, progress: Progress) -> protocol.ProxyMeshResult:
    from snapsplat.postprocess import proxy_mesh

    mesh = proxy_mesh.build_proxy_mesh(request.splats, request.max_faces, progress)
    return protocol.ProxyMeshResult(mesh.vertices, mesh.faces, mesh.colors)


def render_environment(request: protocol.EnvironmentRequest, progress: Progress) -> protocol.EnvironmentResult:
    from snapsplat.core.srgb import decode_srgb
    from snapsplat.postprocess import environment

    pixels = environment.render_environment(request.splats, request.position, request.width, request.device, progress)
    return protocol.EnvironmentResult(decode_srgb(pixels))
