"""The table of task handlers. Handlers import torch late, so that reading cameras never waits for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from snapsplat.capture import transforms_writer
from snapsplat.core.progress import Progress
from snapsplat.core.splats import Splats
from snapsplat.export import splat_reader, splat_writer
from snapsplat.interface import protocol
from snapsplat.server import capture_tasks, postprocess_tasks, reconstruction_tasks, sequence_tasks
from snapsplat.server.cache import ReconstructionCache

type TaskHandler = Callable[[Any, Progress], object]


def create_task_handlers(cache: ReconstructionCache) -> dict[type, TaskHandler]:
    """Return the handler of each request type. The reconstruction handlers use `cache`."""
    return {
        protocol.WarmUpRequest: warm_up,
        protocol.DiagnosticsRequest: run_diagnostics,
        protocol.ReadCaptureRequest: capture_tasks.read_capture,
        protocol.ReadSequenceRequest: sequence_tasks.read_sequence,
        protocol.ReadImagesRequest: capture_tasks.read_images,
        protocol.CreatePreviewRequest: capture_tasks.create_preview,
        protocol.ThumbnailRequest: capture_tasks.create_thumbnail,
        protocol.TrackCameraRequest: capture_tasks.track_camera,
        protocol.ResolveViewsRequest: resolve_views,
        protocol.DraftRequest: partial(reconstruction_tasks.decode_draft, cache),
        protocol.RefineRequest: partial(reconstruction_tasks.refine_splats, cache),
        protocol.ReadSplatsRequest: read_splats,
        protocol.WriteSplatsRequest: write_splats,
        protocol.FindFloatersRequest: postprocess_tasks.find_floaters,
        protocol.ProxyMeshRequest: postprocess_tasks.build_proxy_mesh,
        protocol.EnvironmentRequest: postprocess_tasks.render_environment,
        protocol.WriteTransformsRequest: write_transforms,
        protocol.ReconstructSequenceRequest: sequence_tasks.reconstruct_sequence,
        protocol.RenderViewsRequest: sequence_tasks.render_views,
    }


def warm_up(request: protocol.WarmUpRequest, progress: Progress) -> protocol.WarmUpResult:
    import torch

    import snapsplat.pipeline.reconstruction  # noqa: F401
    from snapsplat.ops.devices import select_device

    is_cuda = select_device(request.device).type == "cuda"
    return protocol.WarmUpResult(torch.cuda.get_device_name() if is_cuda else protocol.CPU_DEVICE_NAME)


def run_diagnostics(request: protocol.DiagnosticsRequest, progress: Progress) -> protocol.DiagnosticsResult:
    from snapsplat.diagnostics.checks import run_checks

    return protocol.DiagnosticsResult(
        [protocol.DiagnosticCheck(check.name, check.ok, check.detail, check.remedy) for check in run_checks()]
    )


def resolve_views(request: protocol.ResolveViewsRequest, progress: Progress) -> protocol.ResolvedViewsResult:
    capture, _ = reconstruction_tasks.create_capture(request.views)
    return protocol.ResolvedViewsResult(capture)


def read_splats(request: protocol.ReadSplatsRequest, progress: Progress) -> Splats:
    return splat_reader.read_splats(request.path, progress=progress)


def write_splats(request: protocol.WriteSplatsRequest, progress: Progress) -> protocol.OutputResult:
    splat_writer.write_splats(request.splats, request.path, axes=request.axes, progress=progress)
    return protocol.OutputResult(request.path)


def write_transforms(request: protocol.WriteTransformsRequest, progress: Progress) -> protocol.OutputResult:
    transforms_writer.write_transforms(request.capture, request.path, progress=progress)
    return protocol.OutputResult(request.path)
