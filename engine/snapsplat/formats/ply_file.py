"""The PLY container: its header and its element tables.

plyfile parses and formats the header. numpy reads the rows in chunks, which is many times faster.
"""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from snapsplat.core.errors import InputError
from snapsplat.core.splats import Splats
from snapsplat.formats.conventions import SH_DEGREE_4_WARNING
from snapsplat.formats.metadata import encode_comments

MAX_HEADER_BYTES = 1 << 20
SHN_PROPERTY_COUNTS = (0, 9, 24, 45, 72)  # f_rest properties at SH degrees 0 to 4
TRUNCATED_MESSAGE = "the file is truncated or its header is invalid; copy or export it again"


@dataclass(frozen=True)
class ElementTable:
    """The rows of one PLY element. Slicing reads them as a structured array, and is thread-safe."""

    dtype: np.dtype
    row_count: int
    path: Path
    offset: int  # of the first row, in bytes
    parsed_rows: NDArray | None = None  # all rows, if the file is ASCII

    @property
    def names(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    def __getitem__(self, chunk: slice) -> NDArray:
        if self.parsed_rows is not None:
            return self.parsed_rows[chunk]
        start, stop, _ = chunk.indices(self.row_count)
        rows = np.empty(stop - start, self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(rows.view(np.uint8).data) < rows.nbytes:
                raise InputError(TRUNCATED_MESSAGE)
        return rows


@dataclass(frozen=True)
class PlyFile:
    path: Path
    header: PlyData  # with every element's count set to 0
    row_counts: list[int]  # per element
    body_offset: int  # in bytes

    def get_property_names(self, element: str) -> list[str]:
        """Return the property names of `element`, or an empty list if the file lacks it."""
        return [item.name for item in self.header[element].properties] if element in self.header else []

    def open_table(self, name: str) -> ElementTable:
        """Return the element `name`. Its row count is checked against the file size before any allocation."""
        offset, line_offset, file_size = self.body_offset, 0, self.path.stat().st_size
        for element, row_count in zip(self.header, self.row_counts, strict=True):
            if row_count and any(isinstance(item, PlyListProperty) for item in element.properties):
                raise InputError(f"its {element.name} element has list properties, which splat files never have")
            dtype = element.dtype(self.header.byte_order)
            # In ASCII, each value but the file's last takes at least one digit and one separator.
            min_bytes = row_count * (2 * len(dtype) if self.header.text else dtype.itemsize)
            if offset + min_bytes > file_size + self.header.text:
                raise InputError(f"its header declares {row_count:,} {element.name} rows, but {TRUNCATED_MESSAGE}")
            if element.name == name:
                rows = self._parse_ascii_rows(dtype, line_offset, row_count) if self.header.text and row_count else None
                return ElementTable(dtype, row_count, self.path, offset, rows)
            offset, line_offset = offset + min_bytes, line_offset + row_count
        raise InputError(f"its {name} element is missing")

    def list_comments(self) -> list[str]:
        element_comments = (text for element in self.header for text in element.comments)
        return [*self.header.comments, *self.header.obj_info, *element_comments]

    def _parse_ascii_rows(self, dtype: np.dtype, line_offset: int, row_count: int) -> NDArray:
        with self.path.open(encoding="latin-1") as file, warnings.catch_warnings(action="ignore"):
            file.seek(self.body_offset)
            try:
                rows = np.loadtxt(file, dtype, skiprows=line_offset, max_rows=row_count, ndmin=1)
            except ValueError as error:
                raise InputError(f"a data row is invalid: {str(error).split(';')[0]}") from error
        if len(rows) < row_count:
            raise InputError(f"it contains {len(rows):,} of {row_count:,} rows: {TRUNCATED_MESSAGE}")
        return rows


def open_ply(path: Path) -> PlyFile:
    """Parse the header of `path`, which may have a byte order mark and any line ending. No rows are read."""
    with path.open("rb") as file:
        prefix = file.read(MAX_HEADER_BYTES)
    if not (magic := re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\r|\n)", prefix)):
        raise InputError("not a PLY file: it does not begin with 'ply'" if prefix else "the file is empty")
    # If lines end with a bare CR, a following byte 10 belongs to the first binary row.
    line_end = rb"\r" if magic[1] == b"\r" else rb"\r?\n"
    if not (end_header := re.search(rb"[\r\n]end_header[ \t]*(?:" + line_end + rb"|\Z)", prefix)):
        raise InputError(f"it has no end_header line: {TRUNCATED_MESSAGE}")
    text = b"\n".join(prefix[magic.end() : end_header.start()].splitlines()).decode("ascii", "backslashreplace")
    element_pattern = re.compile(r"^(\s*element\s+\S+\s+)(\S+)", re.MULTILINE)
    row_counts = [count for _, count in element_pattern.findall(text)]
    if invalid_counts := [count for count in row_counts if not re.fullmatch(r"\d{1,18}", count)]:
        raise InputError(f"its header has the invalid row count {invalid_counts[0][:40]!r}")
    # With all row counts set to 0, plyfile stops after the header.
    header_text = "ply\n" + element_pattern.sub(r"\g<1>0", text) + "\nend_header\n"
    try:
        header = PlyData.read(io.BytesIO(header_text.encode("ascii", "replace")))
    except (PlyParseError, ValueError) as error:
        raise InputError(f"its PLY header is invalid: {error}") from error
    return PlyFile(path, header, list(map(int, row_counts)), end_header.end())


def get_shN_names(names: list[str], warn: Callable[[str], None]) -> list[str]:
    """Return the f_rest properties (SH degrees 1 to 3) that `names` implies: all red, then green, then blue."""
    count = sum(name.startswith("f_rest_") for name in names)
    if count not in SHN_PROPERTY_COUNTS:
        raise InputError(f"it has {count} f_rest properties, but SH degrees 0 to 4 have 0, 9, 24, 45 or 72")
    if count == SHN_PROPERTY_COUNTS[4]:
        warn(SH_DEGREE_4_WARNING)
    return [f"f_rest_{index}" for index in range(count) if index % (count // 3) < SHN_PROPERTY_COUNTS[3] // 3]


def list_numbered_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def require_properties(names: list[str], required_names: list[str]) -> None:
    if missing_names := [name for name in required_names if name not in names]:
        raise InputError(f"it lacks the splat properties {', '.join(missing_names)}")


def encode_header(splats: Splats, elements: dict[str, tuple[int, str, list[str]]]) -> bytes:
    """Return a binary little-endian header whose comments record the metadata of `splats`.

    `elements` maps each element's name to (row count, property type, property names).
    """
    ply_elements = [
        PlyElement(element, [PlyProperty(name, property_type) for name in names], row_count)
        for element, (row_count, property_type, names) in elements.items()
    ]
    return f"{PlyData(ply_elements, byte_order='<', comments=encode_comments(splats)).header}\n".encode("ascii")
