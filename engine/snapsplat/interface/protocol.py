"""The messages between Blender and the engine process, and their serialization.

Each message is one line of JSON whose envelope carries the protocol version. Large arrays are passed as memory-mapped
files in a private directory. Only the dataclasses in WIRE_TYPES can be sent, so decoding never executes code.
"""

import base64
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.background_image import BackgroundPlacement, BackgroundView
from snapsplat.core.cameras import Camera
from snapsplat.core.settings import Settings
from snapsplat.core.splats import Splats
from snapsplat.core.views import Capture, Distortion, View

VERSION = 3
CPU_DEVICE_NAME = "the CPU"
MAX_INLINE_ARRAY_SIZE = 16  # elements; arrays up to the size of a 4 x 4 pose are written into the JSON line


class VersionError(Exception):
    """The peer uses a different protocol version."""


# Results


@dataclass(frozen=True)
class WarmUpResult:
    device_name: str


@dataclass(frozen=True)
class DiagnosticCheck:
    name: str
    ok: bool
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class DiagnosticsResult:
    checks: list[DiagnosticCheck]


@dataclass(frozen=True, eq=False)
class ViewPreview:
    """A view from which Blender creates a camera."""

    view: View
    preview_jpeg: bytes | None = None  # set if Blender cannot decode, undistort or rotate the image file itself
    is_deferred: bool = False  # `preview_jpeg` is needed, but left to a CreatePreviewRequest


@dataclass(frozen=True, eq=False)
class CaptureResult:
    name: str
    source: Path
    previews: list[ViewPreview]
    up_vector: NDArray[np.float64]
    selected_indices: list[int]  # into `previews`: the views to reconstruct from


@dataclass(frozen=True, eq=False)
class SequenceResult(CaptureResult):
    """The cameras of a sequence's first frame, and the sequence's frame numbers."""

    frames: str  # in the syntax of `parse_frames`, such as "1-3,8"
    fps: float | None  # None unless the source consists of videos


@dataclass(frozen=True, eq=False)
class ImagesResult:
    previews: list[ViewPreview]


@dataclass(frozen=True, eq=False)
class ThumbnailResult:
    pixels: NDArray[np.uint8]  # height x width x 3


@dataclass(frozen=True, eq=False)
class CameraTrackResult:
    frames: list[int]  # ascending, from 0; a frame that could not be tracked is absent
    poses: NDArray[np.float64]  # frame x 4 x 4, camera to world
    focal_lengths: NDArray[np.float64]  # per frame: fx in the pixels of `camera`
    camera: Camera  # the size and the principal point of all frames
    lens: Distortion | None
    fps: float
    frame_count: int  # of the video


@dataclass(frozen=True, eq=False)
class ResolvedViewsResult:
    capture: Capture


@dataclass(frozen=True, eq=False)
class ReconstructionResult:
    splats: Splats
    sparsity: float  # the requested value, raised if `max_splats` requires it
    left_out: dict[str, str]  # view name -> why the view was excluded
    rotated_placements: dict[str, BackgroundPlacement]  # view name -> placement, where EXIF rotation changed it

    @property
    def is_finished(self) -> bool:
        """False if a Stop message ended the optimization."""
        return self.splats.completion in (None, 1)


@dataclass(frozen=True, eq=False)
class FloatersResult:
    gaps: NDArray[np.float32]  # per splat: the distance from the nearest surface, over the viewing distance


@dataclass(frozen=True, eq=False)
class ProxyMeshResult:
    vertices: NDArray[np.float32]  # V x 3
    faces: NDArray[np.int32]  # F x 3
    colors: NDArray[np.float32]  # V x 3, sRGB


@dataclass(frozen=True, eq=False)
class EnvironmentResult:
    pixels: NDArray[np.float32]  # height x width x 3, linear, top row first


@dataclass(frozen=True)
class OutputResult:
    path: Path  # the file, directory or pattern that the task wrote


# Tasks


class TaskRequest[Result]:
    """The arguments of one task. The subclass selects the task, and `Result` is the type of `Response.result`."""


@dataclass(frozen=True)
class WarmUpRequest(TaskRequest[WarmUpResult]):
    """Import the reconstruction modules, and resolve `device` ("auto", "cpu" or "cuda") to a display name."""

    device: str


@dataclass(frozen=True)
class DiagnosticsRequest(TaskRequest[DiagnosticsResult]):
    """Run the checks of `snapsplat doctor`."""


@dataclass(frozen=True)
class ReadCaptureRequest(TaskRequest[CaptureResult]):
    """Read one camera file, directory or video, or solve the poses of several images. No paths select the sample."""

    paths: list[Path]
    first_frame: int = 0  # of a video, 0-based
    last_frame: int | None = None  # inclusive; None for the end of the video


@dataclass(frozen=True)
class ReadSequenceRequest(TaskRequest[SequenceResult]):
    """Read the sequence at `path`, or the sequence that contains the frame at `path`."""

    path: Path


@dataclass(frozen=True)
class ReadImagesRequest(TaskRequest[ImagesResult]):
    """Read images without poses. Only the width and height of the resulting cameras are meaningful."""

    paths: list[Path]


@dataclass(frozen=True, eq=False)
class CreatePreviewRequest(TaskRequest[ImagesResult]):
    """Create the preview of `view` that an earlier result deferred."""

    view: View


@dataclass(frozen=True)
class ThumbnailRequest(TaskRequest[ThumbnailResult]):
    """Load an image, or frame `frame` of a video, with at most `long_side` pixels per side."""

    path: Path
    frame: int | None
    long_side: int


@dataclass(frozen=True, eq=False)
class TrackCameraRequest(TaskRequest[CameraTrackResult]):
    """Solve the camera of every frame of a video, in the world of `views`: at least two solved frames of that video."""

    views: list[BackgroundView]


@dataclass(frozen=True, eq=False)
class ResolveViewsRequest(TaskRequest[ResolvedViewsResult]):
    """Convert Blender cameras with background images to cameras that describe the images' pixels."""

    views: list[BackgroundView]


@dataclass(frozen=True, eq=False)
class DraftRequest(TaskRequest[ReconstructionResult]):
    """Decode feed-forward splats. For a dense capture that will be optimized, they are the optimizer's start."""

    views: list[BackgroundView]
    settings: Settings


@dataclass(frozen=True, eq=False)
class RefineRequest(TaskRequest[ReconstructionResult]):
    """Decode splats and optimize them. The result of a dense capture is not thinned: the client does that."""

    views: list[BackgroundView]
    settings: Settings
    send_previews: bool = False
    resume_from: Splats | None = None  # an earlier dense result, whose optimization is continued


@dataclass(frozen=True)
class ReadSplatsRequest(TaskRequest[Splats]):
    path: Path


@dataclass(frozen=True, eq=False)
class WriteSplatsRequest(TaskRequest[OutputResult]):
    splats: Splats
    path: Path
    axes: str = "capture"


@dataclass(frozen=True, eq=False)
class FindFloatersRequest(TaskRequest[FloatersResult]):
    splats: Splats


@dataclass(frozen=True, eq=False)
class ProxyMeshRequest(TaskRequest[ProxyMeshResult]):
    splats: Splats
    max_faces: int


@dataclass(frozen=True, eq=False)
class EnvironmentRequest(TaskRequest[EnvironmentResult]):
    """Render `splats` around `position` to an equirectangular image."""

    splats: Splats
    position: NDArray[np.float64]
    width: int
    device: str


@dataclass(frozen=True, eq=False)
class WriteTransformsRequest(TaskRequest[OutputResult]):
    capture: Capture
    path: Path


@dataclass(frozen=True)
class ReconstructSequenceRequest(TaskRequest[OutputResult]):
    """Write one splat file per frame. The `#` characters in the name of `output_pattern` become the frame number."""

    source: Path
    frames: list[int]
    views: list[int] | None
    output_pattern: Path
    settings: Settings


@dataclass(frozen=True, eq=False)
class RenderTarget:
    """Output image `number` shows sequence frame `frame` from `camera`."""

    number: int
    frame: int
    camera: Camera


@dataclass(frozen=True, eq=False)
class RenderViewsRequest(TaskRequest[OutputResult]):
    """Render novel views of a sequence (a path) or a static scene (views) to an MP4 file or a directory of PNGs."""

    source: Path | list[BackgroundView]
    views: list[int] | None
    targets: list[RenderTarget]
    output: Path
    fps: float
    settings: Settings


# Messages


@dataclass(frozen=True)
class Request:
    """Queue `task`. It replaces any request with the same `slot` that has not started."""

    id: int
    task: TaskRequest[Any]
    slot: str | None = None


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Stop:
    """End a dense optimization, which responds with its result so far. Any other request is canceled."""

    id: int


@dataclass(frozen=True)
class Handshake:
    """The engine's first message."""

    engine_version: str


@dataclass(frozen=True)
class ProgressUpdate:
    id: int
    stage: str
    done: int
    total: int
    remaining_seconds: float | None = None
    psnr: float | None = None  # dB, on the recent training images


@dataclass(frozen=True, eq=False)
class PreviewMessage:
    """An intermediate result, which supersedes the earlier ones of its request."""

    id: int
    splats: Splats


@dataclass(frozen=True)
class WarningMessage:
    id: int
    message: str
    is_routine: bool = False


@dataclass(frozen=True)
class Response:
    """The last message for a request. Every request receives exactly one."""

    id: int
    status: Literal["done", "canceled", "invalid_input", "failed"]
    result: Any = None  # for "done": the task's result dataclass
    error: str = ""  # for "invalid_input" and "failed": a one-line message
    parameter: str | None = None  # for "invalid_input": `InputError.parameter`


# Changing a tag, or a field of one of these classes, requires a new VERSION. A task's tag is its name.
WIRE_TYPES: dict[str, Any] = {
    # Messages
    "request": Request,
    "cancel": Cancel,
    "stop": Stop,
    "handshake": Handshake,
    "progress": ProgressUpdate,
    "preview": PreviewMessage,
    "warning": WarningMessage,
    "response": Response,
    # Tasks
    "warm_up": WarmUpRequest,
    "run_diagnostics": DiagnosticsRequest,
    "read_capture": ReadCaptureRequest,
    "read_sequence": ReadSequenceRequest,
    "read_images": ReadImagesRequest,
    "create_preview": CreatePreviewRequest,
    "create_thumbnail": ThumbnailRequest,
    "track_camera": TrackCameraRequest,
    "resolve_views": ResolveViewsRequest,
    "decode_draft": DraftRequest,
    "refine_splats": RefineRequest,
    "read_splats": ReadSplatsRequest,
    "write_splats": WriteSplatsRequest,
    "find_floaters": FindFloatersRequest,
    "build_proxy_mesh": ProxyMeshRequest,
    "render_environment": EnvironmentRequest,
    "write_transforms": WriteTransformsRequest,
    "reconstruct_sequence": ReconstructSequenceRequest,
    "render_views": RenderViewsRequest,
    # Results
    "warm_up_result": WarmUpResult,
    "diagnostics_result": DiagnosticsResult,
    "capture_result": CaptureResult,
    "sequence_result": SequenceResult,
    "images_result": ImagesResult,
    "thumbnail_result": ThumbnailResult,
    "camera_track_result": CameraTrackResult,
    "resolved_views_result": ResolvedViewsResult,
    "reconstruction_result": ReconstructionResult,
    "floaters_result": FloatersResult,
    "proxy_mesh_result": ProxyMeshResult,
    "environment_result": EnvironmentResult,
    "output_result": OutputResult,
    # Values
    "background_placement": BackgroundPlacement,
    "background_view": BackgroundView,
    "camera": Camera,
    "capture": Capture,
    "diagnostic_check": DiagnosticCheck,
    "distortion": Distortion,
    "render_target": RenderTarget,
    "settings": Settings,
    "splats": Splats,
    "view": View,
    "view_preview": ViewPreview,
}
_TAGS = {wire_type: tag for tag, wire_type in WIRE_TYPES.items()}


class Codec:
    """Converts messages to and from JSON lines. Array files go to `directory`, and the receiver deletes them."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._mapped_paths: list[Path] = []

    def encode(self, message: object) -> bytes:
        return json.dumps({"protocol": VERSION, "message": self._serialize_value(message)}).encode() + b"\n"

    def decode(self, line: bytes) -> Any:
        """Return the message in `line`. Raise VersionError if the envelope has another protocol version."""
        envelope = json.loads(line)
        if envelope["protocol"] != VERSION:
            raise VersionError(f"it uses protocol {envelope['protocol']}, expected {VERSION}")
        message = self._deserialize_value(envelope["message"])
        for path in list(self._mapped_paths):
            with suppress(PermissionError):  # Windows cannot delete a mapped file; the next message retries
                path.unlink(missing_ok=True)
                self._mapped_paths.remove(path)
        return message

    def _serialize_value(self, value: Any) -> Any:
        """Return `value` as JSON data. Types that JSON lacks become `{tag: payload}`."""
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self._serialize_value(item) for item in value]
            case tuple():
                return {"tuple": [self._serialize_value(item) for item in value]}
            case dict():
                return {"dict": {key: self._serialize_value(item) for key, item in value.items()}}
            case Path():
                return {"path": str(value)}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case np.ndarray() if value.size <= MAX_INLINE_ARRAY_SIZE:
                return {"array": [value.ravel().tolist(), value.dtype.name, value.shape]}
            case np.ndarray():
                file_name = f"{secrets.token_hex(8)}.npy"
                np.save(self.directory / file_name, value, allow_pickle=False)
                return {"file": file_name}
        if (tag := _TAGS.get(type(value))) is None:
            raise TypeError(f"cannot serialize {type(value).__name__}: it is not in WIRE_TYPES")
        return {tag: {field.name: self._serialize_value(getattr(value, field.name)) for field in fields(value)}}

    def _deserialize_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._deserialize_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, payload),) = value.items()
        match tag:
            case "tuple":
                return tuple(self._deserialize_value(payload))
            case "path":
                return Path(payload)
            case "bytes":
                return base64.b64decode(payload)
            case "array":
                elements, dtype, shape = payload
                return np.array(elements, dtype).reshape(shape)
            case "file":
                self._mapped_paths.append(self.directory / Path(payload).name)
                return np.asarray(np.load(self._mapped_paths[-1], mmap_mode="c"))
        items = {key: self._deserialize_value(item) for key, item in payload.items()}
        return items if tag == "dict" else WIRE_TYPES[tag](**items)
