"""The argument parser. It imports only the standard library, so `--help` is fast."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress

from snapsplat import __version__
from snapsplat.core import postprocess_options as limits
from snapsplat.core.format_catalog import FORMATS, READABLE_SUFFIXES
from snapsplat.core.settings import DEFAULT_FPS, DEFAULT_PATH_FRAME_COUNT
from snapsplat.core.system.ranges import parse_frames, parse_views
from snapsplat.interface.options import (
    SETTINGS_OPTIONS,
    OptionParser,
    OptionSpec,
    add_axes_option,
    add_field_options,
    add_output_option,
    add_settings_options,
    add_splat_output_options,
    get_field_values,
    parse_path,
)
from snapsplat.train.config import PARTS, PERCEPTUAL_LOSSES, VARIANTS, TrainConfig

DEFAULT_RETRY_COUNT = 2
MAX_PORT = 65535

_CAPTURE_HELP = "a camera file or its directory, a directory of images, or a video"
_SEQUENCE_FRAMES_HELP = "the frame range of a video, or the frames of a sequence"
_SIZE_HELP = "downscale the images to this long side"
_TRAIN_OPTIONS = {
    "part": OptionSpec(str, "|".join(PARTS), "the network to train"),
    "steps": OptionSpec(int, "N", "training steps, with one scene per step"),
    "minutes": OptionSpec(float, "M", "time limit; the schedule is compressed to fit it"),
    "seed": OptionSpec(int, "N", "random seed of the scenes and the initial weights"),
    "resolution": SETTINGS_OPTIONS["resolution"],
    "perceptual": OptionSpec(str, "|".join(PERCEPTUAL_LOSSES), "the perceptual loss added to the squared error"),
    "variant": OptionSpec(str, "|".join(VARIANTS), "the splats network; `full` adds attention to the default"),
    "start": OptionSpec(str, "FILE|shipped", "weights to fine-tune"),
    "device": SETTINGS_OPTIONS["device"],
}


def build_parser() -> OptionParser:
    parser = OptionParser(prog="snapsplat", description="Reconstruct Gaussian splats from a few images in seconds.")
    parser.add_argument("--version", action="version", version=f"snapsplat {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_options in (
        ("reconstruct", "reconstruct splats from images", _add_reconstruct_options),
        ("cameras", "read or solve a capture's cameras, and write them as transforms.json", _add_cameras_options),
        ("convert", "convert a splat file to another format, and clean it up", _add_convert_options),
        ("view", "show a splat file in the browser", _add_view_options),
        ("mesh", "make a proxy mesh of splats, for shadows, occlusion and collisions", _add_mesh_options),
        ("environment", "render splats to an equirectangular image, for lighting", _add_environment_options),
        ("render", "render splats from the cameras of a file", _add_render_options),
        ("views", "render novel views of a capture or a sequence, as images or a video", _add_views_options),
        ("batch", "reconstruct a list of shots, on this machine or a cluster", _add_batch_options),
        ("train", "train a network on procedural scenes or your own captures", _add_train_options),
        ("doctor", "check the installation, and print a fix for each problem", lambda _: None),
        ("demo", "reconstruct the bundled sample", _add_demo_options),
    ):
        # An abbreviated option in a script would break when a later release adds one with the same prefix.
        add_options(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def parse_train_config(options: Namespace) -> TrainConfig:
    return TrainConfig(**get_field_values(options, _TRAIN_OPTIONS))


def _add_reconstruct_options(parser: ArgumentParser) -> None:
    input_help = f"{_CAPTURE_HELP}; or a sequence, with -o out/####.ply"
    parser.add_argument("input", type=parse_path, metavar="INPUT", help=input_help)
    add_splat_output_options(parser)
    _add_selection_options(parser, _SEQUENCE_FRAMES_HELP)
    add_settings_options(parser)


def _add_cameras_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="INPUT", help=_CAPTURE_HELP)
    add_output_option(parser, "transforms.json", "the file to write")
    _add_selection_options(parser, "the frame range of a video")
    parser.add_argument("--track", action="store_true", help="write a camera and an image for every frame of a video")


def _add_convert_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="IN", help=" ".join(READABLE_SUFFIXES))
    parser.add_argument("output", type=parse_path, metavar="OUT", help=" ".join(FORMATS))
    add_axes_option(parser)
    _add_filter_options(parser)
    budget_help = "keep the N splats that contribute most"
    parser.add_argument("--max-splats", type=_create_integer_parser(1), metavar="N", help=budget_help)
    parser.add_argument("--sh-degree", type=int, choices=range(4), metavar="0..3", help="drop the higher SH bands")


def _add_view_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="SPLATS", help=" ".join(READABLE_SUFFIXES))
    port_help = "the port on 127.0.0.1 (default: a free one)"
    parser.add_argument("--port", type=_create_integer_parser(0, MAX_PORT), default=0, metavar="N", help=port_help)
    parser.add_argument("--no-browser", dest="open_browser", action="store_false", help="only print the URL")


def _add_mesh_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="SPLATS", help=" ".join(READABLE_SUFFIXES))
    add_output_option(parser, "OUT.glb", "the mesh: y-up, with vertex colors")
    parser.add_argument(
        "--max-faces",
        type=_create_integer_parser(limits.MIN_FACE_COUNT),
        default=limits.DEFAULT_FACE_COUNT,
        metavar="N",
        help="the triangle budget (default: %(default)s)",
    )
    _add_filter_options(parser)


def _add_environment_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="SPLATS", help=" ".join(READABLE_SUFFIXES))
    add_output_option(parser, "OUT.hdr", "a linear .hdr or an sRGB .png")
    parser.add_argument(
        "--position",
        type=_create_coordinate_parser(3),
        metavar="X,Y,Z",
        help="the viewpoint, in the file's coordinates (default: the camera position in the file's header)",
    )
    parser.add_argument(
        "--width",
        type=_create_integer_parser(limits.MIN_ENVIRONMENT_WIDTH, limits.MAX_ENVIRONMENT_WIDTH),
        default=limits.DEFAULT_ENVIRONMENT_WIDTH,
        metavar="PX",
        help="default: %(default)s",
    )
    add_settings_options(parser, ["device"])


def _add_filter_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--remove-floaters", action="store_true", help="remove small clusters that touch no surface")
    add_argument("--isolate-subject", action="store_true", help="keep only the object that the capture orbits")
    add_argument("--keep-ground", action="store_true", help="with --isolate-subject, keep the surface under it")
    add_argument(
        "--crop",
        type=_create_coordinate_parser(6),
        nargs="?",
        const=True,
        default=False,
        metavar="X,Y,Z,X,Y,Z",
        help="keep the splats between two corners or, without them, in a box around the subject",
    )
    add_argument("--max-size", type=float, metavar="SIGMA", help="remove splats with a larger standard deviation")
    add_argument("--cameras", type=parse_path, metavar="FILE", help="the capture's cameras, which locate the subject")


def _add_render_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=parse_path, metavar="SPLATS", help=" ".join(READABLE_SUFFIXES))
    parser.add_argument(
        "--cameras", type=parse_path, required=True, metavar="FILE", help="any camera file; its images are not needed"
    )
    add_output_option(parser, "DIR", "the directory for 0000.png, 0001.png ..., in camera order")
    parser.add_argument("--size", type=_create_integer_parser(1), metavar="PX", help=_SIZE_HELP)
    add_settings_options(parser, ["device", "rasterizer"])


def _add_views_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    input_help = f"{_CAPTURE_HELP}; a directory per frame; or a rig's footage"
    add_argument("input", type=parse_path, metavar="INPUT", help=input_help)
    add_argument(
        "--cameras", type=parse_path, metavar="FILE", help="any camera file (default: a path through the input cameras)"
    )
    add_output_option(
        parser, "DIR|FILE.mp4", "a video, or a directory for 0000.png ..., numbered by camera or by sequence frame"
    )
    _add_selection_options(parser, _SEQUENCE_FRAMES_HELP)
    add_argument(
        "--freeze",
        type=_create_integer_parser(0),
        metavar="FRAME",
        help="render this frame of a sequence from every camera",
    )
    add_argument("--size", type=_create_integer_parser(1), metavar="PX", help=_SIZE_HELP)
    add_argument(
        "--length",
        type=_create_integer_parser(2),
        metavar="N",
        help=f"images in one pass of the default camera path (default: {DEFAULT_PATH_FRAME_COUNT})",
    )
    add_argument(
        "--fps", type=float, metavar="RATE", help=f"frame rate of the MP4 (default: the input's, or {DEFAULT_FPS:g})"
    )
    add_settings_options(parser, ["resolution", "prior", "weights", "device"])


def _add_batch_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("file", type=parse_path, metavar="SHOTS.toml")
    add_argument("--check", action="store_true", help="validate every shot without computing it")
    add_argument("--shot", action="append", default=[], metavar="NAME", help="run only this shot; may be repeated")
    add_argument("--frames", type=parse_frames, metavar="A-B", help="run only these frames of the sequences")
    add_argument("--force", action="store_true", help="also compute the outputs that are up to date")
    add_argument(
        "--retries",
        type=_create_integer_parser(0),
        default=DEFAULT_RETRY_COUNT,
        metavar="N",
        help=f"retries after a crash (default: {DEFAULT_RETRY_COUNT})",
    )
    add_argument("--report", type=parse_path, metavar="FILE.json", help="the JSON report; the HTML report is FILE.html")
    executor_group = parser.add_mutually_exclusive_group()
    executor_group.add_argument(
        "--workers",
        type=_create_integer_parser(1),
        metavar="N",
        help="local worker processes (default: one per GPU; on the CPU, chosen from the shot sizes)",
    )
    executor_group.add_argument("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")


def _add_train_options(parser: ArgumentParser) -> None:
    parser.add_argument("captures", nargs="*", type=parse_path, metavar="CAPTURE", help="default: procedural scenes")
    parser.add_argument(
        "-o", "--output", type=parse_path, default="weights.safetensors", metavar="FILE", help="default: %(default)s"
    )
    add_field_options(parser, _TRAIN_OPTIONS, TrainConfig())


def _add_demo_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=parse_path, default="snapsplat-demo", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument("--orbit", action="store_true", help="render a dense capture, and reconstruct that instead")
    add_settings_options(parser)


def _add_selection_options(parser: ArgumentParser, frames_help: str) -> None:
    parser.add_argument(
        "--views", type=parse_views, metavar="LIST", help="zero-based indices or names: 0,2,5-9 or a.jpg,b.jpg"
    )
    parser.add_argument("--frames", type=parse_frames, metavar="A-B", help=frames_help)


def _create_coordinate_parser(count: int) -> Callable[[str], list[float]]:
    def parse_coordinates(text: str) -> list[float]:
        with suppress(ValueError):
            coordinates = [float(item) for item in text.split(",")]
            if len(coordinates) == count and all(map(math.isfinite, coordinates)):
                return coordinates
        raise ArgumentTypeError(f"must be {count} numbers separated by commas, not {text!r}")

    return parse_coordinates


def _create_integer_parser(minimum: int, maximum: float = math.inf) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise ArgumentTypeError(f"must be an integer of at least {minimum}, not {text!r}")
        if int(text) > maximum:
            raise ArgumentTypeError(f"must be at most {maximum}, not {text}")
        return int(text)

    return parse_integer
