"""Validation of `Settings.prior`, and the assignment of depth or point map files to views."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from snapsplat.core.errors import InputError
from snapsplat.core.settings import NO_PRIOR, PRIOR_MODELS, get_prior_directory
from snapsplat.core.system.file_index import normalize_name
from snapsplat.core.system.ranges import substitute_frame_number
from snapsplat.core.views import View

# In order of precision, because depth estimators often save a PNG visualization beside the raw values.
PRIOR_SUFFIXES = (".npy", ".npz", ".exr", ".pfm", ".tif", ".tiff", ".png")
STEM_ENDINGS = ("", "_depth", ".depth", "_raw_depth_meter", "_points")  # which depth estimators append to an image name


def resolve_frame_prior(prior: str | None, frame_number: int) -> str | None:
    """Substitute `frame_number` for the `#` placeholder, which is required if `prior` is a directory."""
    if prior is None or get_prior_directory(prior) is None:
        return prior
    if "#" not in prior:
        raise InputError(
            f"{prior}: a sequence needs a prior for each frame; put #### in this path for the frame number"
        )
    return substitute_frame_number(prior, frame_number)


def has_prior(prior: str | None, views: Sequence[View]) -> bool:
    """Return whether a prior is used. If `prior` is None, the default is the measured depth of `views`."""
    return any(view.depth for view in views) if prior is None else prior != NO_PRIOR


def validate_prior(prior: str | None, views: Sequence[View]) -> list[Path]:
    """Raise InputError if `prior` is unavailable. Return its files for `views`, or all if `views` is empty."""
    if prior in PRIOR_MODELS and find_spec("transformers") is None:
        raise InputError(f"the prior {prior} needs the `prior` extra; install it, or give a directory of depth maps")
    if (directory := get_prior_directory(prior)) is None:
        return [view.depth for view in views if view.depth and prior is None]
    return list(find_prior_files(directory, views).values()) if views else _list_prior_files(directory)


def find_prior_files(directory: Path, views: Sequence[View]) -> dict[str, Path]:
    """Return the map file in `directory` for each view that has one, by view name. Raise InputError if none has."""
    available = {normalize_name(path.relative_to(directory).as_posix()): path for path in _list_prior_files(directory)}
    paths_by_view = {}
    for view in views:
        stems = [view.name, *([str(PurePosixPath(view.name).with_suffix(""))] if view.frame is None else [])]
        stems = [f"{view.photo.parent.name}/{stem}" for stem in stems] + stems
        names = (
            normalize_name(stem + ending + suffix)
            for suffix in PRIOR_SUFFIXES
            for stem in stems
            for ending in STEM_ENDINGS
        )
        candidates = (available[name] for name in names if name in available)
        if path := next((path for path in candidates if path.resolve() != view.photo.resolve()), None):
            paths_by_view[view.name] = path
    if not paths_by_view:
        raise InputError(
            f"{directory}: contains no depth or point map for any view; name each map after its image, such as "
            f"{PurePosixPath(views[0].name).with_suffix('.npy')} (or {' '.join(PRIOR_SUFFIXES[1:])})"
        )
    return paths_by_view


def _list_prior_files(directory: Path) -> list[Path]:
    """List the map files in `directory` and its direct subdirectories, of which a rig has one per camera."""
    if not directory.is_dir():
        raise InputError(
            f"{directory}: no such directory; prior must be a directory of maps, or {', '.join(PRIOR_MODELS)}"
        )
    paths = (*directory.glob("*"), *directory.glob("*/*"))
    return sorted(path for path in paths if path.suffix.lower() in PRIOR_SUFFIXES and path.is_file())
