"""Command-line options that `snapsplat` and `blender -c snapsplat` share. Only the standard library is imported."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import AXES, FORMATS
from snapsplat.core.settings import (
    DEVICES,
    NO_WEIGHTS,
    PRIOR_MODELS,
    QUALITIES,
    RASTERIZERS,
    SUBPIXEL_FACTORS,
    Settings,
)


class OptionSpec(NamedTuple):
    """The argparse arguments of an option that sets the dataclass field of the same name."""

    type: Callable[[str], object]
    metavar: str
    help: str


DEFAULT_SETTINGS = Settings()
SETTINGS_OPTIONS = {
    "quality": OptionSpec(str, "|".join(QUALITIES), "how long to optimize; draft is feed-forward"),
    "subpixel": OptionSpec(
        int, "|".join(map(str, SUBPIXEL_FACTORS)), "maximum subdivision of a working pixel per axis"
    ),
    "sparsity": OptionSpec(float, "T", "0 to 1; higher values give fewer splats on untextured surfaces"),
    "max_splats": OptionSpec(int, "N", "make at most N splats"),
    "refine": OptionSpec(int, "STEPS", "optimization steps, in place of those of --quality; 0 is feed-forward"),
    "resolution": OptionSpec(int, "PX", "working resolution, in pixels on the long side"),
    "sh_degree": OptionSpec(int, "0..3", "SH degree of the view-dependent color (default: from the view count)"),
    "holdout": OptionSpec(int, "N", "exclude every Nth image, and report PSNR and SSIM on those"),
    "background": OptionSpec(bool, "", "leave the background layer out of the result"),
    "weights": OptionSpec(str, f"FILE|{NO_WEIGHTS}", "a weights file to replace the pretrained weights, or no network"),
    "prior": OptionSpec(str, "|".join([*PRIOR_MODELS, "DIR"]), "depth prior: a model, or a directory of depth maps"),
    "device": OptionSpec(str, "|".join(DEVICES), "compute device"),
    "rasterizer": OptionSpec(str, "|".join(RASTERIZERS), "GPU backend for rendering and few-view refinement"),
}


class OptionParser(ArgumentParser):
    """An ArgumentParser that raises InputError instead of exiting on a usage error."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def add_output_option(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument("-o", "--output", type=parse_path, required=True, metavar=metavar, help=help_text)


def add_axes_option(parser: ArgumentParser) -> None:
    help_text = "keep the capture's coordinate system (the default), or align the up vector with an axis"
    parser.add_argument("--axes", choices=AXES, default=AXES[0], metavar="|".join(AXES), help=help_text)


def add_splat_output_options(parser: ArgumentParser) -> None:
    """Add `--output` and `--axes`."""
    add_output_option(parser, "OUT.ply", f"the extension selects the format: {' '.join(FORMATS)}")
    add_axes_option(parser)


def add_settings_options(
    parser: ArgumentParser,
    names: Iterable[str] = SETTINGS_OPTIONS,
    displayed_defaults: Settings | None = DEFAULT_SETTINGS,
) -> None:
    """Add an option for each `Settings` field in `names`. The help text shows the values of `displayed_defaults`."""
    add_field_options(parser, {name: SETTINGS_OPTIONS[name] for name in names}, displayed_defaults)


def add_field_options(parser: ArgumentParser, specs: Mapping[str, OptionSpec], displayed_defaults: object) -> None:
    """Add options that appear in the namespace only if given, so that a dataclass defines their defaults.

    A bool field, which must default to True, gets the flag `--no-NAME`.
    """
    for name, (value_type, metavar, help_text) in specs.items():
        flag = name.replace("_", "-")
        if value_type is bool:
            parser.add_argument(f"--no-{flag}", dest=name, action="store_false", default=SUPPRESS, help=help_text)
            continue
        if (default := getattr(displayed_defaults, name, None)) is not None:
            help_text += f" (default: {default})"
        parser.add_argument(f"--{flag}", type=value_type, default=SUPPRESS, metavar=metavar, help=help_text)


def get_field_values(options: Namespace, specs: Mapping[str, OptionSpec]) -> dict[str, Any]:
    """Return the values of the options in `specs` that the command line sets."""
    return {name: getattr(options, name) for name in specs if name in options}


def parse_settings(options: Namespace, defaults: Settings = DEFAULT_SETTINGS) -> Settings:
    """Return `defaults` with the fields that the command line sets replaced."""
    return replace(defaults, **get_field_values(options, SETTINGS_OPTIONS))


def parse_path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(text)
