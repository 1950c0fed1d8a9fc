"""Reader for RealityCapture's (RealityScan's) CSV export "Internal/External camera parameters"."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snapsplat.capture.readers.common import CameraFile, compose_pose, find_labeled_image
from snapsplat.capture.readers.realitycapture import DISTORTION_NAMES, create_view, get_up_vector
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.core.system.file_index import FileIndex

COLUMN_ALIASES = {"z": "alt", "yaw": "heading", "f_35mm": "f", "px_norm": "px", "py_norm": "py"}
REQUIRED_COLUMNS = ("name", "x", "y", "alt", "heading", "pitch", "roll", "f")
DISTORTION_COLUMNS = ("k1", "k2", "k3", "k4", "t1", "t2")
NUMERIC_COLUMNS = (*REQUIRED_COLUMNS[1:], "px", "py", *DISTORTION_COLUMNS)
DELIMITERS = ",;\t"  # spreadsheets with a decimal comma save semicolons
EXPORT_ADVICE = 'export "Internal/External camera parameters", XMP or COLMAP from RealityScan'
# Longitude and latitude in degrees span far less than the altitude in meters.
MAX_GEOGRAPHIC_EXTENT, MIN_GEOGRAPHIC_ALTITUDE_RATIO = 0.1, 20


def matches_file(path: Path, header: bytes) -> bool:
    """Match only files with intrinsics, so that images beside a flight log are solved by structure from motion."""
    lines = header.decode("utf-8-sig", "replace").splitlines()
    return any(set(REQUIRED_COLUMNS) <= set(_parse_header(line)) for line in lines)


def read_file(path: Path, file_index: FileIndex) -> CameraFile:
    """Read one view per row. The images give the size, to whose long side the intrinsics are relative."""
    rows, views, missing_names = list(_read_rows(path)), [], []
    _reject_geographic_coordinates(np.array([[row[key] for key in ("x", "y", "alt")] for _, row in rows]))
    for name, row in rows:
        if (image_path := find_labeled_image(path.parent, name, file_index)) is None:
            missing_names.append(name)
            continue
        values = [row.get(key, 0.0) for key in DISTORTION_COLUMNS]
        if values[0] and not any(values[1:]):  # the file names no model, but each Brown model has k2 and k3
            raise ValueError(f"{name} has only k1, as in the division model; align with a Brown model and export again")
        pose = compose_pose(
            _compute_rotation(row["heading"], row["pitch"], row["roll"]), [row["x"], row["y"], row["alt"]]
        )
        offset, dist_coeffs = (row.get("px", 0.0), row.get("py", 0.0)), dict(zip(DISTORTION_NAMES, values, strict=True))
        views.append(create_view(image_path, pose @ FLIP_YZ, row["f"], offset, dist_coeffs))
    if missing_names and not views:
        raise ValueError(f"the image {missing_names[0]} is missing, and the CSV has no size; put the images beside it")
    return CameraFile(views, get_up_vector(views), missing_names=missing_names)


def _parse_header(line: str) -> list[str]:
    names = (name.strip(' #"').lower() for name in re.split(f"[{DELIMITERS}]", line))
    return [COLUMN_ALIASES.get(name, name) for name in names]


def _read_rows(path: Path) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the image name and the numbers of each row below the header. Blank rows and comments are skipped."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    header_index = next((index for index, line in enumerate(lines) if {"name", "x"} <= set(_parse_header(line))), None)
    if header_index is None:
        raise ValueError(f"it has no header row with the columns {', '.join(REQUIRED_COLUMNS)}; {EXPORT_ADVICE}")
    columns, delimiter = _parse_header(lines[header_index]), max(DELIMITERS, key=lines[header_index].count)
    if absent := [column for column in REQUIRED_COLUMNS if column not in columns]:
        cause = "it has no intrinsics" if {"f", "f_pix"}.isdisjoint(columns) else f"it has no column {absent[0]}"
        raise ValueError(f"{cause}; {EXPORT_ADVICE}")
    if duplicates := [column for column in NUMERIC_COLUMNS if columns.count(column) > 1]:
        raise ValueError(f"it has the column {duplicates[0]} twice; remove one")
    for line_number, line in enumerate(lines[header_index + 1 :], header_index + 2):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        if not any(cells) or _parse_header(line) == columns or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if len(cells) < len(columns) - columns.count("") or any(cells[len(columns) :]):
            raise ValueError(f"line {line_number} has {len(cells)} values, but the header has {len(columns)} columns")
        fields, numbers = dict(zip(columns, cells, strict=False)), {}
        for column in filter(columns.__contains__, NUMERIC_COLUMNS):
            text = fields.get(column, "")
            try:
                numbers[column] = float(text.replace(",", "."))
            except ValueError:
                raise ValueError(f"line {line_number} has {text!r} as {column}, which must be a number") from None
        yield fields["name"], numbers


def _compute_rotation(heading: float, pitch: float, roll: float) -> NDArray[np.float64]:
    """Return Rz(-heading) Rx(pitch) Ry(roll): camera to world, with OpenGL's camera axes. Angles are in degrees."""
    angles = np.radians([-heading, pitch, roll])
    (cos_z, cos_x, cos_y), (sin_z, sin_x, sin_y) = np.cos(angles), np.sin(angles)
    about_z = np.array([[cos_z, -sin_z, 0], [sin_z, cos_z, 0], [0, 0, 1]])
    about_x = np.array([[1, 0, 0], [0, cos_x, -sin_x], [0, sin_x, cos_x]])
    return about_z @ about_x @ np.array([[cos_y, 0, sin_y], [0, 1, 0], [-sin_y, 0, cos_y]])


def _reject_geographic_coordinates(positions: NDArray[np.float64]) -> None:
    """Raise ValueError if `positions` are longitude, latitude and altitude. The file does not name its system."""
    if not len(positions):
        return
    (x, y, _), (x_extent, y_extent, altitude_extent) = np.abs(positions).max(0), np.ptp(positions, axis=0)
    extent = max(x_extent, y_extent)
    is_in_range = max(x, y) > 1 and x <= 180 and y <= 90
    if is_in_range and extent < min(MAX_GEOGRAPHIC_EXTENT, altitude_extent / MIN_GEOGRAPHIC_ALTITUDE_RATIO):
        raise ValueError("x and y are longitude and latitude; export again with the coordinate system Grid Plane")
