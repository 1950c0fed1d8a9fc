"""Detection of a camera file's format, choice among a project's camera files, and conversion of parse errors."""

import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snapsplat.capture.readers import (
    colmap,
    inria,
    llff,
    meshroom,
    metashape,
    polycam,
    realestate,
    realitycapture,
    realitycapture_csv,
    record3d,
    transforms,
)
from snapsplat.capture.readers.common import CameraFile
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.system.file_index import FileIndex, format_name_list

HEADER_BYTES = 4096
MAX_CANDIDATE_COUNT = 16  # camera files that are read and compared; a data set of clips may have thousands
DEFAULT_TRANSFORMS_NAMES = ("transforms.json", "transforms_train.json")
HELD_OUT_NAME_PATTERN = re.compile(r"(^|[_-])(test|val|eval|holdout)\.json$")
ARCHIVE_SUFFIXES = (".r3d", ".zip")


class AmbiguousCameraFileError(InputError):
    """A directory contains several equally complete camera files of one format."""


@dataclass(frozen=True)
class CameraFormat:
    label: str  # for error messages
    suffix: str
    read_file: Callable[[Path, FileIndex], CameraFile]
    matches_file: Callable[[Path, bytes], bool]  # from the path and the first HEADER_BYTES bytes


class Candidate(NamedTuple):
    camera_format: CameraFormat
    path: Path  # the file or directory to pass to the reader
    is_default: bool = False  # whether it has a conventional name, which decides between equally complete files


COLMAP = CameraFormat("a COLMAP model", "", colmap.read_file, lambda path, header: False)
TRANSFORMS = CameraFormat("transforms.json", ".json", transforms.read_file, transforms.matches_file)
POLYCAM = CameraFormat("Polycam cameras", ".json", polycam.read_file, polycam.matches_file)
REALITYCAPTURE = CameraFormat("RealityCapture XMP", ".xmp", realitycapture.read_file, realitycapture.matches_file)
# In order of preference. A suffix is also a whole file name, and the first format with a suffix is its default.
FILE_FORMATS = (
    TRANSFORMS,
    CameraFormat("LLFF poses", ".npy", llff.read_file, llff.matches_file),
    CameraFormat("Meshroom cameras", ".sfm", meshroom.read_file, lambda path, header: True),
    CameraFormat("Metashape cameras", ".xml", metashape.read_file, metashape.matches_file),
    REALITYCAPTURE,
    CameraFormat("RealityCapture CSV", ".csv", realitycapture_csv.read_file, realitycapture_csv.matches_file),
    CameraFormat("RealEstate10K cameras", ".txt", realestate.read_file, realestate.matches_file),
    CameraFormat("3DGS cameras", ".json", inria.read_file, inria.matches_file),
    *(
        CameraFormat("Record3D metadata", name, record3d.read_file, record3d.matches_file)
        for name in record3d.FILE_NAMES
    ),
    POLYCAM,
)
CAMERA_SUFFIXES = (".bin", *(other.suffix for other in FILE_FORMATS if other.suffix.startswith(".")))


def read_camera_file(path: Path, file_index: FileIndex, progress: Progress) -> tuple[Path, CameraFile] | None:
    """Read the camera file `path`, or the one with the most existing images in the project directory `path`.

    Return its path and its content, or None for a directory without a camera file.
    """
    candidates = list_candidates(path, file_index)
    if len(candidates) < 2:
        return (candidates[0].path, _read_candidate(candidates[0], file_index)) if candidates else None
    if len(candidates) > MAX_CANDIDATE_COUNT and not candidates[0].is_default:
        raise _create_ambiguity_error(path, candidates)
    camera_files, image_counts, errors = {}, {}, []
    for candidate in candidates[:MAX_CANDIDATE_COUNT]:
        try:
            camera_files[candidate] = _read_candidate(candidate, file_index)
        except InputError as error:
            if candidate is candidates[0] and candidate.is_default:
                raise
            errors.append(error)
        else:
            image_counts[candidate] = sum(map(Path.exists, {view.photo for view in camera_files[candidate].views}))
    if errors and not any(image_counts.values()) and not candidates[0].is_default:
        raise errors[0]
    best = max(image_counts, key=image_counts.__getitem__)
    ties = [other for other, count in image_counts.items() if (other[0], count) == (best[0], image_counts[best])]
    if len(ties) > 1 and not best.is_default:
        raise _create_ambiguity_error(path, ties)

    def describe_candidate(candidate: Candidate) -> str:
        state = f"{image_counts[candidate]} images" if candidate in image_counts else "not read"
        name = candidate.camera_format.label if candidate.path == path else candidate.path.relative_to(path).as_posix()
        return f"{name} ({state})"

    others = format_name_list(describe_candidate(candidate) for candidate in candidates if candidate is not best)
    progress.inform(f"Using {describe_candidate(best)}, and not {others}. Give a camera file itself to use that one.")
    return best.path, camera_files[best]


def list_candidates(path: Path, file_index: FileIndex) -> list[Candidate]:
    """Return the file `path` with its format, or the camera files of the directory `path` in order of preference."""
    try:
        return _search_directory(path, file_index) if path.is_dir() else [_detect_file_format(path)]
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error


def has_camera_file(path: Path) -> bool:
    """Return whether `path` is a camera file, or a directory with at least one. The file may be invalid."""
    try:
        return os.path.exists(path) and bool(list_candidates(path, FileIndex()))  # noqa: PTH110 (Path's can raise)
    except InputError:
        return path.is_dir()  # a directory has unreadable candidates; a file has no camera file's suffix


def _read_candidate(candidate: Candidate, file_index: FileIndex) -> CameraFile:
    """Read `candidate`, and convert each parse error to an InputError that names the file."""
    camera_format, source, _ = candidate
    try:
        with np.errstate(all="ignore"):  # `create_camera` reports values that are not finite
            camera_file = camera_format.read_file(source, file_index)
    except OSError as error:
        raise InputError(f"{error.filename or source}: {error.strerror}") from error
    except KeyError as error:
        raise InputError(f"{source}: cannot be read as {camera_format.label}: {error} is missing") from error
    except UnicodeError as error:
        raise InputError(f"{source}: the file is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, SyntaxError, EOFError, ArithmeticError) as error:
        raise InputError(f"{source}: cannot be read as {camera_format.label}: {error}") from error
    except (TypeError, LookupError, AttributeError, RecursionError, struct.error) as error:
        raise InputError(f"{source}: cannot be read as {camera_format.label}: it is truncated or malformed") from error
    if not camera_file.views:
        raise InputError(f"{source}: contains no camera with a pose; align the images, then export again")
    return camera_file


def _create_ambiguity_error(directory: Path, candidates: list[Candidate]) -> AmbiguousCameraFileError:
    names = format_name_list(candidate.path.name for candidate in candidates)
    return AmbiguousCameraFileError(f"{directory}: contains several camera files ({names}); give one of them")


def _detect_file_format(path: Path) -> Candidate:
    """Select the format of an explicitly given file by its name, and by its content if formats share the suffix."""
    name = path.name.lower()
    if name in colmap.MODEL_FILE_NAMES:
        return Candidate(COLMAP, path)
    if formats := [camera_format for camera_format in FILE_FORMATS if name.endswith(camera_format.suffix)]:
        return Candidate(next((other for other in formats if _has_format(path, other)), formats[0]), path)
    if name.endswith(ARCHIVE_SUFFIXES):
        raise InputError(
            f"{path}: is an archive; unzip it (an .r3d file of Record3D is a ZIP file) and give the directory"
        )
    raise InputError(
        f"{path}: is not a camera file or a video; give a .json, .xml, .xmp, .csv, .sfm or RealEstate10K .txt file, "
        "poses_bounds.npy, a COLMAP or phone scan directory, a directory of images, or a video"
    )


def _search_directory(directory: Path, file_index: FileIndex) -> list[Candidate]:
    """List transforms.json, then COLMAP models, then the FILE_FORMATS in order. Held-out views are a last resort."""
    default_paths = list(filter(None, (file_index.find_path(directory, name) for name in DEFAULT_TRANSFORMS_NAMES)))
    candidates = [Candidate(TRANSFORMS, path, True) for path in default_paths]
    candidates += [Candidate(COLMAP, path, True) for path in colmap.list_models(directory, file_index)]
    for camera_format in FILE_FORMATS:
        if camera_format is POLYCAM:
            paths = list(filter(None, [polycam.find_camera_directory(directory, file_index)]))
        elif camera_format is REALITYCAPTURE:
            sidecars = realitycapture.list_sidecars(directory, file_index)
            paths = [directory] if any(_has_format(path, camera_format) for path in sidecars) else []
        else:
            paths = file_index.list_files(directory, (camera_format.suffix,))
            paths = [path for path in paths if path not in default_paths and _has_format(path, camera_format)]
        candidates += [Candidate(camera_format, path) for path in paths]
    return [other for other in candidates if not HELD_OUT_NAME_PATTERN.search(other.path.name.lower())] or candidates


def _has_format(path: Path, camera_format: CameraFormat) -> bool:
    with path.open("rb") as file:
        return camera_format.matches_file(path, file.read(HEADER_BYTES))
