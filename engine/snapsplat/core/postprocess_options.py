"""Options, defaults and limits of cleanup, the proxy mesh and the environment map. It imports no numpy."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields

from snapsplat.core.errors import validate_fields

DEFAULT_FLOATER_GAP = 0.02  # a detached cluster's distance from the nearest surface, over its viewing distance
DEFAULT_FACE_COUNT, MIN_FACE_COUNT = 100_000, 100
DEFAULT_ENVIRONMENT_WIDTH, MIN_ENVIRONMENT_WIDTH, MAX_ENVIRONMENT_WIDTH = 1024, 16, 8192


@dataclass(frozen=True)
class Filters:
    """The options of `convert` and the keys of a batch shot that remove splats. An invalid value raises InputError."""

    remove_floaters: bool = False
    isolate_subject: bool = False
    keep_ground: bool = False  # with `isolate_subject`
    crop: bool | Sequence[float] = False  # two opposite corners in world coordinates, or True for a box that is fitted
    max_size: float | None = None  # of a splat's largest standard deviation

    def __post_init__(self) -> None:
        crop, max_size = self.crop, self.max_size
        has_corners = isinstance(crop, list | tuple) and len(crop) == 6 and all(map(_is_finite_number, crop))
        flag_names = "remove_floaters", "isolate_subject", "keep_ground"
        rules = {name: (isinstance(getattr(self, name), bool), "true or false") for name in flag_names} | {
            "crop": (isinstance(crop, bool) or has_corners, "true, false or two corners, like [-1, -1, 0, 1, 1, 2]"),
            "max_size": (max_size is None or (_is_finite_number(max_size) and max_size > 0), "a number above 0"),
        }
        validate_fields(self, rules)


FILTER_NAMES = tuple(field.name for field in fields(Filters))


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
