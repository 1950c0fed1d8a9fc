"""Read and write splat files by suffix. numpy and the format modules are imported on first use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import (
    FORMATS,
    READABLE_SUFFIXES,
    UP_VECTORS,
    get_format_suffix,
    validate_splat_output,
)
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.system.atomic_write import write_atomically

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

type Reader = Callable[[Path, Callable[[str], None]], Splats]  # the second argument receives warnings
type Writer = Callable[[Splats, Path], None]


def read_splats(path: Path | str, *, progress: Progress = NULL_PROGRESS, reader: Reader | None = None) -> "Splats":
    """Return the finite splats of a file, in its own coordinates. `reader` is for a format that needs the engine."""
    from snapsplat.formats.quantization import remove_nonfinite_splats

    def warn(message: str) -> None:
        progress.note(f"{path}: {message}")

    path = Path(path)
    reader = reader or load_readers().get(get_format_suffix(path))
    if reader is None:
        _reject_engine_format(path)
        raise InputError(f"{path}: not a splat file that can be read; those end with {' '.join(READABLE_SUFFIXES)}")
    try:
        return remove_nonfinite_splats(reader(path, warn), warn)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def write_splats(
    splats: "Splats",
    path: Path | str,
    *,
    axes: str = "capture",
    progress: Progress = NULL_PROGRESS,
    writer: Writer | None = None,
) -> None:
    """Write `splats` atomically. `axes` is one of AXES. `writer` is for a format that needs the engine."""
    from snapsplat.core.transform import align_up_vector
    from snapsplat.formats.quantization import remove_nonfinite_splats

    path = Path(path)
    splat_format = validate_splat_output(path, axes)
    warnings: list[str] = []
    if writer is None:
        _reject_engine_format(path)
        writer = load_writers(warnings.append)[get_format_suffix(path)]
    if axes not in splat_format.axes:
        if axes in UP_VECTORS:
            warnings.append(f"it is written {splat_format.axes[0]} instead of {axes}, as this format's readers expect")
        axes = splat_format.axes[0]
    try:
        splats = remove_nonfinite_splats(splats, warnings.append)
        if axes in UP_VECTORS:
            splats = align_up_vector(splats, UP_VECTORS[axes])
        with write_atomically(path) as temp_path:
            writer(splats, temp_path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if splats.origin.any():
        offset = " ".join(f"{value:.15g}" for value in splats.origin)
        warnings.append(f"coordinates are relative to {offset}, an offset too large for 32-bit floats")
    if splats.antialiased and not splat_format.stores_antialiasing:
        warnings.append("this format has no antialiasing flag, so other viewers draw small splats too opaque")
    if splats.sh_degree and not splat_format.bytes_per_sh_coefficient:
        warnings.append("this format stores no view-dependent color, so only SH degree 0 is written")
    for warning in warnings:
        progress.note(f"{path}: {warning}")


def load_readers() -> dict[str | None, Reader]:
    """Import the format modules and return the reader for each readable format that does not need the engine."""
    from snapsplat.formats import ply, splat, spz

    return {".compressed.ply": ply.read_ply, ".ply": ply.read_ply, ".splat": splat.read_splat, ".spz": spz.read_spz}


def load_writers(warn: Callable[[str], None]) -> dict[str | None, Writer]:
    """Import the format modules and return the writer for each format that does not need the engine."""
    from snapsplat.formats import compressed_ply, gltf, ply, splat, spz, usd

    return {
        ".compressed.ply": compressed_ply.write_compressed_ply,
        ".ply": ply.write_ply,
        ".splat": partial(splat.write_splat, warn=warn),
        ".spz": partial(spz.write_spz, warn=warn),
        **dict.fromkeys((".glb", ".gltf"), gltf.write_gltf),
        **dict.fromkeys((".usdz", ".usdc", ".usd", ".usda"), usd.write_usd),
    }


def _reject_engine_format(path: Path) -> None:
    if (suffix := get_format_suffix(path)) and FORMATS[suffix].needs_engine:
        raise InputError(f"{path}: {FORMATS[suffix].label} needs the engine, which is not used here; convert it to SPZ")
