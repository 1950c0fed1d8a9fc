"""Parse and extend TOML batch files. It needs only the standard library, so the add-on uses it too."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import AXES
from snapsplat.core.postprocess_options import DEFAULT_FACE_COUNT, FILTER_NAMES, MIN_FACE_COUNT, Filters
from snapsplat.core.settings import NO_WEIGHTS, Settings
from snapsplat.core.system.ranges import parse_frames, parse_views

FORMAT_VERSION = 1
# Blender 0.1.0 wrote these defaults into every shot. Read as automatic, they give the same result for few views, and
# do not cut a dense capture's optimization short.
_WRITTEN_DEFAULTS = {"refine": 100, "sh_degree": 1}
MAX_NESTING_DEPTH = 16  # a valid file has 4
NESTING_MESSAGE = f"its arrays or tables are nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]*)\}")

_SETTINGS_KEYS = tuple(field.name for field in fields(Settings))
_DEFAULTS_KEYS = ("output", "views", "frames", "axes", *_SETTINGS_KEYS, *FILTER_NAMES, "mesh", "max_faces")
_SHOT_KEYS = ("name", "input", *_DEFAULTS_KEYS)


@dataclass(frozen=True)
class Shot:
    """One [[shot]] table merged with [defaults]. Its paths are unexpanded patterns, relative to the batch file."""

    name: str | None
    input: str
    outputs: tuple[str, ...]  # the splat files, followed by the mesh if `max_faces` is set
    views: tuple[int | str, ...] | None
    frames: Sequence[int] | None
    has_explicit_frames: bool  # False if `frames` comes from [defaults], which a still capture ignores
    axes: str
    settings: Settings
    filters: Filters
    max_faces: int | None  # of the proxy mesh; None if the shot has none

    @property
    def weights_file(self) -> Path | None:
        return None if self.settings.weights in (None, NO_WEIGHTS) else Path(str(self.settings.weights))

    def resolve_weights_path(self, directory: Path) -> "Shot":
        """Return the shot with `settings.weights` resolved against the batch file's `directory`."""
        if self.weights_file is None:
            return self
        return replace(self, settings=replace(self.settings, weights=str(resolve_path(directory, self.weights_file))))


def resolve_path(directory: Path, path: Path | str) -> Path:
    """Expand a leading `~` in `path`, and resolve a relative result against the batch file's `directory`."""
    return directory / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def read_shots(path: Path) -> list[Shot]:
    """Return the shots of the batch file `path`. Raise InputError if it is invalid or has none."""
    if not (shots := parse_shots(read_batch_text(path), path)):
        raise InputError(f"{path}: it contains no [[shot]] table")
    return shots


def read_batch_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from error


def parse_shots(text: str, path: Path) -> list[Shot]:
    """Parse and validate the batch file `text`. `path` is used in error messages only."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_explain_syntax_error(text, str(error))}") from error
    except RecursionError as error:
        raise InputError(f"{path}: {NESTING_MESSAGE}") from error
    except ValueError as error:
        raise InputError(f"{path}: a number has more than {sys.get_int_max_str_digits():,} digits") from error
    location = ""
    try:
        _check_nesting(document)
        defaults, shot_tables = _split_document(document)
        location = "[defaults]: "
        _check_keys(defaults, _DEFAULTS_KEYS)
        _parse_shot(defaults, {"input": "in", "output": defaults.get("output", "out.ply")})  # validates [defaults]
        shots = []
        for number, table in enumerate(shot_tables, 1):
            location = f"shot {number} ({table['name']}): " if "name" in table else f"shot {number}: "
            _check_keys(table, _SHOT_KEYS)
            shots.append(_parse_shot(defaults, table))
    except InputError as error:
        raise InputError(f"{path}: {location}{error}", parameter=error.parameter) from error
    return shots


def append_shot(text: str, table: dict[str, str | int | float]) -> str:
    """Return the batch file `text` with `table` as a new last shot. Existing content and comments are preserved."""
    # JSON strings and numbers are valid TOML, except for an unescaped DEL.
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", r"\u007f") for key, value in table.items()
    ]
    line_ending = "\r\n" if "\r\n" in text else "\n"
    return line_ending.join([text.rstrip("\r\n") or f"version = {FORMAT_VERSION}", "", "[[shot]]", *lines, ""])


def suggest_name(name: str, valid_names: Collection[str]) -> str:
    """Return the end of an error message for the unknown `name`: its closest match, or a list of `valid_names`."""
    matches = get_close_matches(name.lower(), valid_names, 1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(list(valid_names)[:20])}"


def _explain_syntax_error(text: str, message: str) -> str:
    """Return a suffix for tomllib's `message` that names backslash escapes, typographic quotes or unusual spaces."""
    if re.search(r"\\|hex", message):
        return "; write paths with / or in 'single quotes'"
    if not (position := re.search(r"line (\d+), column (\d+)", message)):
        return ""
    line = text.replace("\r\n", "\n").split("\n")[int(position[1]) - 1] + "\n"
    if (character := line[int(position[2]) - 1]) == "\n":
        return ""
    return f"; it has {character!r} there" + ", so retype that as plain text" * (character > "~")


def _check_nesting(value: object, depth: int = 0) -> None:
    """Reject a deep `value`, whose repr in another error message would exceed the recursion limit."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(NESTING_MESSAGE)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_nesting(item, depth + 1)


def _split_document(document: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Validate the top level of `document`, and return the [defaults] table and the [[shot]] tables."""
    version = document.get("version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise InputError(f"version must be {FORMAT_VERSION}, not {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(f"format version {version} is newer than this SnapSplat reads; update SnapSplat")
    if misplaced_key := next((key for key in document if key in _SHOT_KEYS), None):
        alternative = " or [defaults]" if misplaced_key in _DEFAULTS_KEYS else ""
        raise InputError(f"{misplaced_key!r} belongs under [[shot]]{alternative}")
    _check_keys(document, ("version", "defaults", "shot"))
    defaults, shot_tables = document.get("defaults", {}), document.get("shot", [])
    if not isinstance(defaults, dict):
        raise InputError("write [defaults] once, with single brackets")
    if not isinstance(shot_tables, list) or not all(isinstance(table, dict) for table in shot_tables):
        raise InputError("start each shot with [[shot]], with double brackets")
    return defaults, shot_tables


def _check_keys(table: dict[str, Any], valid_keys: Collection[str]) -> None:
    for key in table:
        if key not in valid_keys:
            raise InputError(f"unknown key {key!r}; {suggest_name(key, valid_keys)}")


def _parse_shot(defaults: dict[str, Any], shot_table: dict[str, Any]) -> Shot:
    table = defaults | shot_table
    if "quality" not in table and all(table.get(key) == value for key, value in _WRITTEN_DEFAULTS.items()):
        table = {key: value for key, value in table.items() if key not in _WRITTEN_DEFAULTS}
    for key in ("input", "output"):
        if table.get(key, []) == []:
            raise InputError(f"{key!r} is missing")
    output_values = table["output"] if isinstance(table["output"], list) else [table["output"]]
    outputs = tuple(_parse_string("output", output) for output in output_values)
    mesh, max_faces = _parse_mesh(table, shot_table)
    for key, pattern in ("output", "/".join(outputs)), ("mesh", mesh or ""), ("prior", str(table.get("prior"))):
        for name in PLACEHOLDER_PATTERN.findall(pattern):
            if name not in ("name", "input"):
                raise InputError(f"{key} has {{{name}}}; it may have {{name}}, {{input}} and, for the frame, ####")
    if (axes := table.get("axes", AXES[0])) not in AXES:
        raise InputError(f"axes must be one of {', '.join(AXES)}, not {axes!r}", parameter="axes")
    table |= {key: _parse_string(key, table[key]) for key in ("weights", "prior") if key in table}
    return Shot(
        name=_parse_string("name", table["name"]) if "name" in table else None,
        input=_parse_string("input", table["input"]),
        outputs=(*outputs, mesh) if mesh else outputs,
        views=_parse_views_value(table["views"]) if "views" in table else None,
        frames=parse_frames(str(table["frames"])) if "frames" in table else None,
        has_explicit_frames="frames" in shot_table,
        axes=axes,
        settings=Settings(**{key: table[key] for key in _SETTINGS_KEYS if key in table}),
        filters=_parse_filters(table, shot_table),
        max_faces=max_faces,
    )


def _parse_filters(table: dict[str, Any], shot_table: dict[str, Any]) -> Filters:
    """Return the filters of the merged `table`. `keep_ground` in [defaults] applies to the shots that isolate."""
    filters = Filters(**{key: table[key] for key in FILTER_NAMES if key in table})
    if shot_table.get("keep_ground") and not filters.isolate_subject:
        raise InputError("keep_ground applies only with isolate_subject = true", parameter="keep_ground")
    return replace(filters, keep_ground=filters.keep_ground and filters.isolate_subject)


def _parse_mesh(table: dict[str, Any], shot_table: dict[str, Any]) -> tuple[str, int] | tuple[None, None]:
    """Return the mesh's path pattern and face budget. `max_faces` in [defaults] applies to the shots with a mesh."""
    mesh, max_faces = table.get("mesh", False), table.get("max_faces", DEFAULT_FACE_COUNT)
    if type(max_faces) is not int or max_faces < MIN_FACE_COUNT:
        raise InputError(f"max_faces must be an integer of at least {MIN_FACE_COUNT}, not {max_faces!r}")
    if mesh is False:
        if "max_faces" in shot_table:
            raise InputError('max_faces applies only with a mesh, such as mesh = "out/{name}.mesh.glb"')
        return None, None
    if not isinstance(mesh, str) or not mesh.lower().endswith(".glb"):
        raise InputError(f"mesh must be a path that ends with .glb, or false, not {mesh!r}", parameter="mesh")
    return _parse_string("mesh", mesh), max_faces


def _parse_string(key: str, value: object) -> str:
    """Validate `value` as nonblank text. For every `key` but "name" it is a path, whose backslashes become slashes."""
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{key} must be text in quotes, not {value!r}")
    if re.search(r"[\x00-\x1f]", value):  # TOML parses the \f of "captures\fountain" as a form feed
        raise InputError(f"{key} {value!r} has a control character; write paths with / or in 'single quotes'")
    return value if key == "name" else value.replace("\\", "/")  # a file written on Windows may run on Linux


def _parse_views_value(value: object) -> tuple[int | str, ...]:
    if isinstance(value, str):
        return parse_views(value)
    if isinstance(value, list) and value and all(type(view) in (int, str) for view in value):
        return tuple(value)
    raise InputError(f'views must be like [0, 2, "left.jpg"] or "0-9", not {value!r}', parameter="views")
