"""Parse and format frame and view ranges such as 3, 10-20 or 1-5,8."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from snapsplat.core.errors import InputError

MAX_RANGE_LENGTH = 1_000_000  # for a range that must be expanded to a list
_FRAME_PLACEHOLDER_PATTERN = re.compile("#+")
_RANGE_PATTERN = re.compile(r"([0-9]{1,12})(?:\s*[-\N{EN DASH}]\s*([0-9]{1,12}))?")


def parse_frames(text: str) -> Sequence[int]:
    """Return the sorted frame numbers of the inclusive ranges in `text`, as a `range` if they are contiguous."""
    ranges = [_parse_range(part.strip()) for part in text.split(",")]
    if not all(ranges):
        raise InputError(f"frames must be like 7, 10-20 or 1-5,8, not {text!r}", parameter="frames")
    if len(ranges) == 1:
        return ranges[0]
    frames = sorted({frame for frame_range in ranges for frame in _expand_range(frame_range)})
    bounding_range = range(frames[0], frames[-1] + 1)
    return bounding_range if len(bounding_range) == len(frames) else tuple(frames)


def parse_views(text: str) -> tuple[int | str, ...]:
    """Return the view indices and names in `text`. A number with a leading zero, such as 0012, is a name."""
    views: list[int | str] = []
    for part in (part.strip() for part in text.split(",")):
        if not part:
            raise InputError(f"views must be like 0,2,5-9 or left.jpg,right.jpg, not {text!r}", parameter="views")
        indices = range(0) if re.match(r"0[0-9]", part) else _parse_range(part)
        views += _expand_range(indices) if indices else [part]
    return tuple(views)


def format_frames(frames: Iterable[int]) -> str:
    """Return the text that `parse_frames` converts to the sorted `frames`."""
    if isinstance(frames, range) and frames and frames.step == 1:
        bounds = [(frames[0], frames[-1])]
    else:
        runs = ([frame for _, frame in run] for _, run in groupby(enumerate(frames), lambda pair: pair[1] - pair[0]))
        bounds = [(run[0], run[-1]) for run in runs]
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in bounds)


def substitute_frame_number(pattern: str, frame: int) -> str:
    """Replace the longest run of `#` in `pattern` (the last, on a tie) with `frame`, zero-padded to its length."""
    run = max(reversed(list(_FRAME_PLACEHOLDER_PATTERN.finditer(pattern))), key=lambda match: len(match[0]))
    return f"{pattern[: run.start()]}{frame:0{len(run[0])}}{pattern[run.end() :]}"


def _parse_range(text: str) -> range:
    """Return the range of "N" or "N-M", or an empty range for any other `text`."""
    match = _RANGE_PATTERN.fullmatch(text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def _expand_range(numbers: range) -> list[int]:
    if len(numbers) > MAX_RANGE_LENGTH:
        raise InputError(f"the range {format_frames(numbers)} is too long; the limit is {MAX_RANGE_LENGTH:,} numbers")
    return list(numbers)
