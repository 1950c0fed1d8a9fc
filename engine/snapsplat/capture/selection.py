"""Selection of a capture's views: by index or name, or by farthest point sampling."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.core.errors import InputError
from snapsplat.core.system.file_index import format_name_list, normalize_name, parse_portable_path


def resolve_view_indices(source: Path, names: Sequence[str], requested_views: Sequence[int | str]) -> list[int]:
    """Return the sorted indices into `names` of `requested_views`, which are indices or names.

    `source` is the path that error messages name.
    """
    indices: set[int] = set()
    for view in requested_views:
        if isinstance(view, str):
            indices.add(_find_view_index(source, names, view))
        elif 0 <= view < len(names):
            indices.add(int(view))
        else:
            raise InputError(f"{source}: there is no view {view}; the views are numbered 0 to {len(names) - 1}")
    return sorted(indices)


def _find_view_index(source: Path, names: Sequence[str], requested_name: str) -> int:
    """Return the index of `requested_name`. Case, directory and extension may differ if the match is unique."""
    if requested_name in names:
        return names.index(requested_name)
    key = normalize_name(str(parse_portable_path(requested_name)))
    paths = (PurePosixPath(normalize_name(name)) for name in names)
    matches = [index for index, path in enumerate(paths) if key in (str(path), path.name, path.stem)]
    if len(matches) > 1:
        candidates = format_name_list(names[index] for index in matches)
        raise InputError(f"{source}: the view name {requested_name!r} matches {candidates}; use the full name")
    if not matches:
        raise InputError(f"{source}: there is no view {requested_name!r}; the views are {format_name_list(names)}")
    return matches[0]


def sample_farthest_points(cameras: Sequence[Camera], count: int) -> list[int]:
    """Return the sorted indices of `count` cameras, by farthest point sampling of position and viewing direction."""
    positions = np.array([camera.position for camera in cameras])
    positions -= np.median(positions, axis=0)
    positions /= np.median(np.linalg.norm(positions, axis=1)) or 1.0
    points = np.hstack([positions, [camera.pose[:3, 2] for camera in cameras]])
    min_distances = np.full(len(points), np.inf)
    indices = []
    for _ in range(count):
        indices.append(int(min_distances.argmax()))
        min_distances = np.minimum(min_distances, np.linalg.norm(points - points[indices[-1]], axis=1))
        min_distances[indices[-1]] = -1
    return sorted(indices)
