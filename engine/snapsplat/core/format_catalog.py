"""The splat file formats and axis presets. It imports no numpy, so `--help` and add-on registration stay fast."""

from dataclasses import dataclass
from pathlib import Path

from snapsplat.core.errors import InputError
from snapsplat.core.system.output_validation import check_writable

# The up vector of each axis preset. The remaining choice, "capture", leaves the coordinates unchanged.
UP_VECTORS = {"y-down": (0.0, -1.0, 0.0), "y-up": (0.0, 1.0, 0.0), "z-up": (0.0, 0.0, 1.0)}
AXES = ("capture", *UP_VECTORS)


@dataclass(frozen=True)
class SplatFormat:
    label: str
    bytes_per_splat: float  # at SH degree 0
    bytes_per_sh_coefficient: float  # per splat and RGB coefficient above degree 0; 0 if the format has none
    is_readable: bool = False
    axes: tuple[str, ...] = AXES  # the supported presets; the first replaces any unsupported one
    stores_antialiasing: bool = False  # in a way that other tools read
    needs_engine: bool = False  # `export` reads and writes it, since numpy and plyfile are not enough


# A suffix precedes any shorter suffix that it ends with. The SPZ and SOG sizes are typical values after compression.
FORMATS = {
    ".compressed.ply": SplatFormat("Compressed PLY", 16.3, 3, is_readable=True, stores_antialiasing=True),
    ".ply": SplatFormat("PLY", 56, 12, is_readable=True, stores_antialiasing=True),
    ".splat": SplatFormat("Splat", 32, 0, is_readable=True),
    ".spz": SplatFormat("SPZ", 16, 1.4, is_readable=True, axes=("y-up", "y-down"), stores_antialiasing=True),
    ".sog": SplatFormat("SOG", 14, 0.25, is_readable=True, stores_antialiasing=True, needs_engine=True),
    ".glb": SplatFormat("glTF Binary", 60, 12, axes=("y-up",)),
    ".gltf": SplatFormat("glTF Embedded", 80, 16, axes=("y-up",)),
    ".usdz": SplatFormat("USD Package", 56, 12),
    ".usdc": SplatFormat("USD Binary", 56, 12),
    ".usd": SplatFormat("USD", 56, 12),
    ".usda": SplatFormat("USD Text", 180, 41),
}
SOG_METADATA_NAME = "meta.json"  # an unbundled SOG is read through this file
READABLE_SUFFIXES = tuple(suffix for suffix, splat_format in FORMATS.items() if splat_format.is_readable)


def get_format_suffix(path: Path | str) -> str | None:
    """Return the key of FORMATS that `path` ends with, ignoring case."""
    return next((suffix for suffix in FORMATS if str(path).lower().endswith(suffix)), None)


def validate_splat_output(path: Path | str, axes: str = "capture") -> SplatFormat:
    """Return the format of `path`, or raise InputError if it cannot be written. Call it before a long job."""
    path = Path(path)
    if axes not in AXES:
        raise InputError(f"axes must be one of {', '.join(AXES)}, not {axes!r}", parameter="axes")
    check_writable(path)
    if not (suffix := get_format_suffix(path)):
        raise InputError(f"{path}: not the name of a splat file; end it with one of {' '.join(FORMATS)}")
    return FORMATS[suffix]


def resolve_export_axes(splat_format: SplatFormat, axes: str) -> str:
    """Return the preset that `axes` gives in `splat_format`. "auto" is the one that the format's viewers expect."""
    if axes == "auto" and "capture" in splat_format.axes:
        return "y-down"
    return axes if axes in splat_format.axes else splat_format.axes[0]


def estimate_file_size(count: int, sh_degree: int = 0, suffix: str = ".ply") -> int:
    """Return the approximate size in bytes of a file of `count` splats."""
    splat_format, shN_count = FORMATS[suffix], (sh_degree + 1) ** 2 - 1
    return round(count * (splat_format.bytes_per_splat + splat_format.bytes_per_sh_coefficient * shN_count))
