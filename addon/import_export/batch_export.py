"""Export cameras and settings from the scene as a shot of a batch file."""

import itertools
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.settings import Settings

from ..cameras import captures, view_selection
from ..client import jobs
from ..common import status
from ..common.properties import FORMAT_VERSION, NEWER_FORMAT_MESSAGE, is_reconstruction
from ..common.scheduler import Steps
from ..reconstruction.cache_key import get_settings

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundView
    from snapsplat.core.views import Capture
    from snapsplat.interface.protocol import OutputResult, ResolvedViewsResult

JOB_TITLE = "Adding the shot"


@dataclass(frozen=True)
class ShotDefinition:
    """Views and settings to reconstruct. The poses are in the capture's coordinates, like the command line's output."""

    name: str
    views: "list[BackgroundView]"
    settings: Settings


def shot_from_cloud(cloud: bpy.types.Object) -> Steps[ShotDefinition]:
    """Return the stored views and settings of a reconstruction."""
    if cloud.snapsplat.format > FORMAT_VERSION:
        raise InputError(f"{cloud.name} {NEWER_FORMAT_MESSAGE}")
    return _create_shot(captures.find_root(cloud), view_selection.load_records(cloud), get_settings(cloud))


def shot_from_cameras(cameras: Sequence[bpy.types.Object]) -> Steps[ShotDefinition]:
    """Return the current views of `cameras`, with the scene's settings."""
    records = yield from view_selection.record_views(cameras)
    return (yield from _create_shot(captures.find_common_root(cameras), records, get_settings(bpy.context.scene)))


def shot_from_selection(context: bpy.types.Context) -> Steps[ShotDefinition]:
    """Return the shot of the selected cameras or, if no camera is selected, of the active reconstruction."""
    active = context.view_layer.objects.active
    if is_reconstruction(active) and not any(obj.type == "CAMERA" for obj in context.view_layer.objects.selected):
        return shot_from_cloud(active)
    return shot_from_cameras(view_selection.get_selected_cameras(context))


def _create_shot(
    root: bpy.types.Object | None, records: Iterable[view_selection.ViewRecord], settings: Settings
) -> Steps[ShotDefinition]:
    views = yield from view_selection.to_background_views(records)
    if root:
        origin = -captures.get_origin(root)  # of the capture's coordinates, relative to the root
        views = [replace(item, view=replace(item.view, camera=item.view.camera.with_origin(origin))) for item in views]
    return ShotDefinition(root.name if root else Path(bpy.data.filepath).stem, views, settings)


def add_shot(batch_path: Path, shot: ShotDefinition) -> None:
    """Write the cameras of `shot` beside `batch_path` and append an entry for them, which runs without the .blend."""
    from snapsplat.core.system.atomic_write import write_atomically
    from snapsplat.core.system.output_validation import check_writable
    from snapsplat.interface.protocol import ResolveViewsRequest, WriteTransformsRequest

    if batch_path.suffix.lower() != ".toml":
        raise InputError(f"{batch_path}: the name of a batch file must end with .toml")
    check_writable(batch_path)
    camera_directory = _choose_camera_directory(batch_path, shot.name)
    _format_batch_with_shot(batch_path, camera_directory, shot)  # rejects an invalid file before anything is written

    def remove_camera_directory(_: Exception) -> None:
        shutil.rmtree(camera_directory, ignore_errors=True)

    def write_cameras(result: "ResolvedViewsResult") -> None:
        try:
            camera_directory.mkdir(parents=True)
            capture = _copy_packed_images(result.capture, camera_directory)
        except OSError as error:
            raise InputError(f"{camera_directory}: cannot be written ({error.strerror})") from error
        request = WriteTransformsRequest(capture=capture, path=camera_directory / "transforms.json")
        jobs.start_job(request, title=JOB_TITLE, on_success=write_batch_file, on_failure=remove_camera_directory)

    def write_batch_file(_: "OutputResult") -> None:
        try:
            with write_atomically(batch_path) as temp_path:
                temp_path.write_bytes(_format_batch_with_shot(batch_path, camera_directory, shot).encode())
                with suppress(FileNotFoundError):
                    shutil.copymode(batch_path, temp_path)  # a group-writable file must stay group-writable
        except OSError as error:
            remove_camera_directory(error)
            raise InputError(f"{batch_path}: cannot be written ({error.strerror})") from error
        status.add_message(f"Added the shot {camera_directory.name} to {batch_path.name}")

    jobs.start_job(ResolveViewsRequest(views=shot.views), title=JOB_TITLE, on_success=write_cameras)


def _read_existing_text(batch_path: Path) -> str:
    from snapsplat.interface.batch_file import read_batch_text

    return read_batch_text(batch_path) if batch_path.exists() else ""


def _choose_camera_directory(batch_path: Path, requested_name: str) -> Path:
    """Return a new directory whose name, which becomes the shot's, collides with no existing shot or output."""
    from snapsplat.interface.batch_file import parse_shots

    shots = parse_shots(_read_existing_text(batch_path), batch_path)
    used_names = {Path(text).stem.casefold() for shot in shots for text in (shot.name or shot.input, *shot.outputs)}
    base_name = re.sub(r"[^\w-]+", "_", requested_name).strip("_") or "shot"
    parent = batch_path.with_suffix(".cameras")
    names = (f"{base_name}_{number}" if number > 1 else base_name for number in itertools.count(1))
    return next(
        parent / name
        for name in names
        if name.casefold() not in used_names
        and not (parent / name).exists()
        and not (batch_path.parent / _get_output_path(name)).exists()
    )


def _get_output_path(shot_name: str) -> str:
    return f"out/{shot_name}.ply"


def _format_batch_with_shot(batch_path: Path, camera_directory: Path, shot: ShotDefinition) -> str:
    """Return the text of `batch_path` with a table for `shot` appended."""
    from snapsplat.interface.batch_file import append_shot, parse_shots

    text = _read_existing_text(batch_path)
    table: dict[str, Any] = {
        "name": camera_directory.name,
        "input": camera_directory.relative_to(batch_path.parent).as_posix(),
        "output": _get_output_path(camera_directory.name),
    }
    table |= {
        key: value
        for key, value in asdict(shot.settings).items()
        if value is not None and key not in ("device", "rasterizer")
    }
    if parse_shots(append_shot(text, table), batch_path)[-1].views:
        table["views"] = f"0-{len(shot.views) - 1}"  # overrides `views` in [defaults], which indexes other cameras
    return append_shot(text, table)


def _copy_packed_images(capture: "Capture", directory: Path) -> "Capture":
    """Copy packed images from the engine's temporary directory to `directory`, and return the updated capture."""
    temp_directory = jobs.ensure_engine().temp_directory

    def copy_if_temporary(path: Path, prefix: str) -> Path:
        if not path.is_relative_to(temp_directory):
            return path
        return Path(shutil.copyfile(path, directory / f"{prefix}_{path.name}"))

    views = (
        replace(
            view,
            photo=copy_if_temporary(view.photo, f"photo_{index:03}"),
            mask=view.mask and copy_if_temporary(view.mask, f"mask_{index:03}"),
        )
        for index, view in enumerate(capture.views)
    )
    return replace(capture, views=tuple(views))
