"""The cache record that lets a rerun skip a task. It is stored beside the task's first output.

A record holds content hashes of the inputs and outputs, so a copied or touched project remains up to date. A file is
hashed again only if its signature (size, mtime and ctime) has changed.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapsplat import __version__
from snapsplat.batch.results import TaskStats
from snapsplat.batch.staging import get_state_path
from snapsplat.batch.tasks import Task
from snapsplat.capture.prior_paths import validate_prior
from snapsplat.core.errors import InputError
from snapsplat.core.postprocess_options import Filters
from snapsplat.core.settings import MAX_VIEWS, Settings
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.file_index import VIDEO_SUFFIXES, FileIndex
from snapsplat.core.system.file_signature import get_file_signature
from snapsplat.core.views import View

FORMAT_VERSION = 1
INITIAL_SETTINGS = (
    "subpixel",
    "sparsity",
    "max_splats",
    "refine",
    "resolution",
    "device",
    "sh_degree",
    "weights",
    "prior",
)
CAMERA_DECIMALS = 9  # two machines may differ in later digits when they convert the same camera file


class CacheRecord:
    """The JSON keys are `version`, `fingerprint`, `outputs` (digests), `made` (stats), `picture`, `stamps`, `batch`."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._path = get_state_path(task.outputs[0], ".json")
        self._file_signatures: dict[str, list[int | str]] = {}  # path -> [*signature, digest]; stored as `stamps`
        try:
            document = json.loads(self._path.read_bytes())
        except (OSError, ValueError, RecursionError):
            document = None
        is_valid = isinstance(document, dict) and document.get("version") == FORMAT_VERSION
        self._document: dict[str, Any] = document if is_valid else {}

    @property
    def exists(self) -> bool:
        return bool(self._document)

    @property
    def own_digests(self) -> list[str]:
        """The digests of the recorded outputs, unless another batch file wrote them."""
        is_own = self._document.get("batch") in (None, self._get_batch_name())
        return list(self._document.get("outputs", ())) if is_own else []

    @property
    def preview_jpeg(self) -> str | None:
        """The report's preview image, in base64."""
        return self._document.get("picture")

    def compute_fingerprint(
        self, views: Sequence[View], unposed_files: Sequence[Path], up: NDArray | None = None
    ) -> str:
        """Hash everything that the outputs depend on. `unposed_files` replace `views` if the poses must be solved."""
        task, weights_path = self._task, self._task.shot.weights_file
        prior_digests = [
            (path.name, self._get_digest(path)) for path in validate_prior(task.shot.settings.prior, views)
        ]
        dependencies = [
            __version__,
            self._serialize_settings(views, unposed_files)
            | ({"weights": self._get_digest(weights_path)} if weights_path else {})
            | ({"prior": prior_digests} if prior_digests else {}),
            [task.shot.axes, task.shot.views, str(task.video_frames)],
            [output.name for output in task.outputs],
            [self._serialize_view_content(view) for view in views],
            [(path.name, self._get_digest(path)) for path in unposed_files],
        ]
        if task.shot.filters != Filters() or task.shot.max_faces:  # the fingerprints of other shots do not change
            dependencies.append(asdict(task.shot.filters) | {"max_faces": task.shot.max_faces})
        if up is not None:
            dependencies.append((np.round(up, CAMERA_DECIMALS) + 0.0).tolist())
        file_index = FileIndex()
        if any(masks := [file_index.find_mask(path) for path in unposed_files]):
            dependencies.append([self._get_digest(mask) if mask else None for mask in masks])
        if keyframe := task.sequence_frame and task.sequence_frame.read_keyframe_capture(task.shot.views):
            with suppress(InputError, OSError):  # a frame does not depend on a keyframe whose files are unreadable
                view_contents = [self._serialize_view_content(view) for view in keyframe.views]
                prior_paths = validate_prior(task.keyframe_prior, keyframe.views)
                dependencies.append([*view_contents, *map(self._get_digest, prior_paths)])
        return hashlib.sha256(json.dumps(dependencies).encode()).hexdigest()

    def get_cached_stats(self, fingerprint: str) -> TaskStats | None:
        """Return the stats of an earlier run if it had the same `fingerprint` and its outputs are unmodified."""
        try:
            if self._document["fingerprint"] != fingerprint:
                return None
            if self._document["outputs"] != [self._get_digest(output) for output in self._task.outputs]:
                return None
            stats = TaskStats.from_json(self._document["made"])
        except (OSError, KeyError, TypeError):
            return None
        if self._file_signatures != self._document.get("stamps"):
            with suppress(OSError):  # the update only saves the next run from hashing the files again
                self._write_document(self._document)
        return stats

    def save(self, fingerprint: str, output_digests: Sequence[str], stats: TaskStats, preview_jpeg: str) -> None:
        for output, digest in zip(self._task.outputs, output_digests, strict=True):
            self._file_signatures[str(output)] = [*get_file_signature(output), digest]
        document = {"fingerprint": fingerprint, "outputs": output_digests, "made": stats.to_json()}
        self._write_document(document | {"picture": preview_jpeg, "batch": self._get_batch_name()})

    def _get_batch_name(self) -> str | None:
        """Return the batch file's path relative to the output, which stays valid in a copy of the project."""
        if (batch_path := self._task.batch_path) is None:
            return None
        try:
            return Path(os.path.relpath(batch_path, self._task.outputs[0].parent)).as_posix()
        except ValueError:  # on another Windows drive
            return batch_path.as_posix()

    def _write_document(self, document: dict[str, Any]) -> None:
        with write_atomically(self._path) as temp_path:
            temp_path.write_text(json.dumps(document | {"version": FORMAT_VERSION, "stamps": self._file_signatures}))

    def _serialize_settings(self, views: Sequence[View], unposed_files: Sequence[Path]) -> dict[str, Any]:
        """Return the settings that apply. Those added after version 0.1.0 are omitted at their defaults."""
        settings = self._task.shot.settings
        has_video = any(path.suffix.lower() in VIDEO_SUFFIXES for path in unposed_files)
        max_view_count = MAX_VIEWS if has_video else len(views or unposed_files)
        if self._task.sequence_frame or not settings.is_dense(max_view_count):
            settings = settings.resolve_few_view_defaults()
        defaults = asdict(Settings())
        return {
            name: value
            for name, value in asdict(settings).items()
            if name in INITIAL_SETTINGS or (value != defaults[name] and name != "rasterizer")  # rasterizers agree
        }

    def _serialize_view_content(self, view: View) -> list[object]:
        """Describe `view` independently of the machine: `serialize_view` includes paths and unrounded numbers."""
        camera, distortion = view.camera, view.lens
        camera_values = [camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy, *camera.pose.flat]
        distortion_fields = distortion and {"model": distortion.model, "coefficients": distortion.coefficients}
        return [
            [view.name, view.frame, view.upright, distortion_fields],
            (np.round(camera_values, CAMERA_DECIMALS) + 0.0).tolist(),  # adding zero turns -0.0 into 0.0
            [path and self._get_digest(path) for path in (view.photo, view.mask)],
        ]

    def _get_digest(self, path: Path) -> str:
        """Return the SHA-256 of the file, reusing the recorded digest if the file's signature is unchanged."""
        signature = list(get_file_signature(path))
        recorded = self._file_signatures.get(str(path)) or self._document.get("stamps", {}).get(str(path))
        digest = str(recorded[-1]) if recorded and recorded[:-1] == signature else compute_file_digest(path)
        self._file_signatures[str(path)] = [*signature, digest]
        return digest


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
