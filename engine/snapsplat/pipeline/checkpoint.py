"""The checkpoint from which an interrupted dense optimization resumes: a safetensors file beside the output.

Its metadata holds two keys. `input_key` covers the files from which structure from motion solved the stored cameras,
and `state_key` covers the views, files and settings that the optimizer's tensors depend on.
"""

import hashlib
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from snapsplat import __version__
from snapsplat.capture.loader import find_unposed_files, read_capture
from snapsplat.capture.prior_paths import validate_prior
from snapsplat.core.progress import Progress
from snapsplat.core.settings import DEFAULT_SPARSITY, Settings
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.file_index import FileIndex
from snapsplat.core.system.file_signature import get_file_signature
from snapsplat.core.system.output_validation import list_capture_files
from snapsplat.core.views import Capture, serialize_view
from snapsplat.interface.protocol import Codec, VersionError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


class Checkpoint:
    """The checkpoint of the job that writes `output`. No failure to read or write it fails that job."""

    def __init__(self, output: Path) -> None:
        # A directory, so that `remove` also deletes the temporary file of a process that was killed while saving.
        self.path = output.absolute().with_name(f".{output.name}.checkpoint") / "state.safetensors"
        self._metadata: dict[str, str] = {}
        self._is_writable = True

    def read_capture(
        self, source: Path, *, views: Sequence[int | str] | None, frames: range | None, progress: Progress
    ) -> Capture:
        """Return `read_capture(source, ...)`, with the stored cameras if they were solved from the same files."""
        if not (paths := find_unposed_files(source)):
            return read_capture(source, views=views, frames=frames, progress=progress)
        masks = filter(None, map(FileIndex().find_mask, paths))
        input_key, codec = _compute_key([views and list(views), frames], [*paths, *masks]), Codec(self.path.parent)
        capture = self._load_cameras(input_key, codec)
        capture = capture or read_capture(source, views=views, frames=frames, progress=progress)
        self._metadata = {"input_key": input_key, "capture": codec.encode(capture).decode()}
        return capture

    def load_state(self, capture: Capture, settings: Settings, progress: Progress) -> "dict[str, Tensor] | None":
        """Bind the checkpoint to `capture` and `settings`, and return the state that was saved for them, if any."""
        paths = [*list_capture_files(capture)[1:], *validate_prior(settings.prior, capture.views)]
        paths += [Path(settings.weights)] if settings.weights else []
        # These settings apply only after the optimization.
        optimizer_settings = replace(settings, sparsity=DEFAULT_SPARSITY, background=True, rasterizer="auto")
        self._metadata["state_key"] = _compute_key([optimizer_settings, *map(serialize_view, capture.views)], paths)
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("state_key") != self._metadata["state_key"]:
                    progress.note(f"{self.path}: this checkpoint is ignored, because the inputs or settings differ")
                    return None
                state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            if metadata.get("checksum") == _compute_checksum(state):
                return state
        except (OSError, SafetensorError):
            if not self.path.exists():
                return None
        progress.note(f"{self.path}: this checkpoint is ignored, because it is corrupt")
        return None

    def save_state(self, state: "Mapping[str, Tensor]", progress: Progress) -> None:
        """Replace the checkpoint atomically. After a failure, which `progress` is told, no more are written."""
        from safetensors.torch import save_file

        if not self._is_writable:
            return
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
        try:
            with write_atomically(self.path) as temp_path:
                save_file(tensors, temp_path, self._metadata | {"checksum": _compute_checksum(tensors)})
        except (OSError, SafetensorError) as error:
            self._is_writable = False
            progress.note(f"{self.path}: cannot be written ({error}), so an interrupted run cannot resume from here")

    def remove(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)

    def _load_cameras(self, input_key: str, codec: Codec) -> Capture | None:
        try:
            with safe_open(self.path, "numpy") as file:
                metadata = file.metadata() or {}
            if metadata["input_key"] != input_key:
                return None
            capture: Capture = codec.decode(metadata["capture"].encode())
            return capture if all(path.exists() for path in list_capture_files(capture)) else None
        except (OSError, SafetensorError, VersionError, KeyError, TypeError, ValueError):
            return None  # `load_state` reports the cause


def _compute_key(values: Sequence[object], paths: Iterable[Path]) -> str:
    signatures = [(str(path), get_file_signature(path)) for path in dict.fromkeys(paths) if path.is_file()]
    return hashlib.sha256(ascii([FORMAT_VERSION, __version__, values, signatures]).encode()).hexdigest()


def _compute_checksum(state: "Mapping[str, Tensor]") -> str:
    """Return the CRC-32 of each tensor. safetensors detects truncation, but not altered data."""
    return str([(name, zlib.crc32(state[name].reshape(-1).numpy().data)) for name in sorted(state)])
