"""SPZ's extension records: a type, a size and a payload each."""

import struct
from collections.abc import Callable

import numpy as np

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import UP_VECTORS
from snapsplat.core.splats import Splats
from snapsplat.formats.metadata import SPZ_EXTENSION_PREFIX

RECORD_HEADER = struct.Struct("<II")
COORDINATE_EXTENSION_TYPE = 0xADBE0003
# Safe orbit camera and georeference. They describe the scene as a whole, so they are carried as comments.
CARRIED_EXTENSION_TYPES = (0xADBE0002, 0x4E530001)
UNREAD_EXTENSION_NAMES = {0x4E530002: "custom attributes", 0x4E530003: "animation"}
# The directions of x, y and z (Left, Right, Down, Up, Back, Front), by that extension's value. 0 is the default.
COORDINATE_SYSTEMS = ["RUB", *(x + y + z for z in "BF" for y in "DU" for x in "LR")]
COORDINATE_SYSTEMS += [x + y + z for y in "FB" for z in "DU" for x in "LR"]


def parse_extensions(data: bytes, warn: Callable[[str], None]) -> tuple[str, list[str]]:
    """Return the entry of COORDINATE_SYSTEMS that the records select, and a comment for each record to carry."""
    coordinate_system, comments, unread_names, offset = COORDINATE_SYSTEMS[0], [], set(), 0
    while offset < len(data):
        extension_type, size = RECORD_HEADER.unpack_from(data, offset)
        record = data[offset : (offset := offset + RECORD_HEADER.size + size)]
        if extension_type == COORDINATE_EXTENSION_TYPE:
            (index,) = struct.unpack_from("<I", record, RECORD_HEADER.size)
            if index >= len(COORDINATE_SYSTEMS):
                raise InputError(f"its coordinate system, number {index}, is unknown to this release")
            coordinate_system = COORDINATE_SYSTEMS[index]
        elif extension_type in CARRIED_EXTENSION_TYPES:
            comments.append(SPZ_EXTENSION_PREFIX + record.hex())
        else:
            unread_names.add(UNREAD_EXTENSION_NAMES.get(extension_type, f"0x{extension_type:08X}"))
    if unread_names:
        warn(f"these extensions are not read: {', '.join(sorted(unread_names))}")
    return coordinate_system, comments


def encode_extensions(splats: Splats, warn: Callable[[str], None]) -> tuple[bytes, tuple[str, ...]]:
    """Return the records for `splats`, which are y-up or y-down, and the comments that no record represents."""
    records, comments = b"", []
    if np.array_equal(splats.up, UP_VECTORS["y-down"]):
        records += struct.pack("<III", COORDINATE_EXTENSION_TYPE, 4, COORDINATE_SYSTEMS.index("RDF"))
        warn("y-down suits SuperSplat; readers that follow the format, such as Niantic's and Blender's, need y-up")
    is_in_source_frame = splats.capture_transform is None and not records
    for comment in splats.comments:
        if is_in_source_frame and (record := _parse_carried_record(comment)):
            records += record
        else:
            comments.append(comment)
    return records, tuple(comments)


def _parse_carried_record(comment: str) -> bytes | None:
    try:
        record = bytes.fromhex(comment.removeprefix(SPZ_EXTENSION_PREFIX))
        extension_type, size = RECORD_HEADER.unpack_from(record)
    except (ValueError, struct.error):
        return None
    return record if extension_type in CARRIED_EXTENSION_TYPES and len(record) == RECORD_HEADER.size + size else None
