"""`blender -b FILE.blend -c snapsplat ...`: reconstruct the file's cameras, or add them to a batch file."""

import re
import signal
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import NO_WEIGHTS, get_prior_directory
from snapsplat.interface.console import (
    EXIT_FAILURE,
    LineProgress,
    get_reconstruction_exit_status,
    print_error,
    print_message,
    run_with_exit_status,
)
from snapsplat.interface.options import (
    SETTINGS_OPTIONS,
    OptionParser,
    add_settings_options,
    add_splat_output_options,
    parse_settings,
)

from .cameras import captures, conversion
from .client import jobs
from .common.properties import is_reconstruction
from .common.scheduler import Steps, run_to_completion
from .import_export import batch_export
from .import_export.batch_export import ShotDefinition

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


def run_command(arguments: list[str]) -> int:
    """Run the subcommand in `arguments` and return the exit status."""
    # With Blender's own signal handlers, the wait for the engine would continue or its directory would be left behind.
    previous_handlers = {
        number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)
    }
    jobs.progress_listener = LineProgress()
    try:
        return run_with_exit_status(
            lambda: _run_subcommand(_build_parser().parse_args(list(map(_expand_blend_relative_path, arguments))))
        )
    except SystemExit:  # --help
        return 0
    except (jobs.EngineError, KeyboardInterrupt) as error:
        print_error(str(error) or "stopped")
        jobs.stop_engine()
        return EXIT_FAILURE
    finally:
        jobs.progress_listener = NULL_PROGRESS
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _expand_blend_relative_path(argument: str) -> str:
    """Replace a leading // by the .blend's directory. This precedes parsing, which makes it a UNC path on Windows."""
    match = re.fullmatch(r"(-o|--output=|)(//.*)", argument)
    return match[1] + bpy.path.abspath(match[2]) if match else argument


def _build_parser() -> "ArgumentParser":
    parser = OptionParser(prog="blender -b FILE.blend -c snapsplat")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser_options: dict[str, Any] = {
        "allow_abbrev": False,
        "epilog": "Settings that are not given come from the file.",
    }
    reconstruct = subparsers.add_parser("reconstruct", help="make splats from the file's cameras", **parser_options)
    add_splat_output_options(reconstruct)
    add_shot = subparsers.add_parser("add-shot", help="add the file's cameras to a batch file", **parser_options)
    add_shot.add_argument("output", type=Path, metavar="SHOTS.toml")
    add_shot.add_argument("--name", help="the shot's name (default: the capture's, or the file's)")
    for subparser in (reconstruct, add_shot):
        subparser.add_argument(
            "--object",
            action="append",
            default=[],
            metavar="NAME",
            help="a camera (repeat for more), a capture's empty, or a cloud with its own views and settings "
            "(default: every camera that has an image)",
        )
    add_settings_options(reconstruct, [name for name in SETTINGS_OPTIONS if name != "holdout"], displayed_defaults=None)
    add_settings_options(add_shot, displayed_defaults=None)
    return parser


def _run_subcommand(options: "Namespace") -> int:
    shot = run_to_completion(_select_shot(bpy.context, options.object))
    settings = parse_settings(options, shot.settings)
    # A batch file would resolve relative paths against its own directory, not the working directory.
    if settings.weights not in (None, NO_WEIGHTS):
        settings = replace(settings, weights=str(Path(str(settings.weights)).absolute()))
    if prior_directory := get_prior_directory(settings.prior):
        settings = replace(settings, prior=str(prior_directory.absolute()))
    shot, output = replace(shot, settings=settings), options.output.absolute()
    if options.command == "add-shot":
        batch_export.add_shot(output, replace(shot, name=options.name or shot.name))
        return 0
    return _reconstruct_to_file(shot, output, options.axes)


def _select_shot(context: bpy.types.Context, object_names: list[str]) -> Steps[ShotDefinition]:
    """Return the shot of the named objects, or of all cameras with an image. The saved selection is ignored."""
    scene, file_name = context.scene, bpy.data.filepath or "the start-up file"
    if missing_names := [name for name in object_names if name not in scene.objects]:
        raise InputError(f"{file_name}: the scene {scene.name} has no object named {missing_names[0]!r}")
    named_objects = [scene.objects[name] for name in object_names]
    if len(named_objects) == 1 and is_reconstruction(named_objects[0]):
        return batch_export.shot_from_cloud(named_objects[0])
    if invalid_names := [obj.name for obj in named_objects if obj.type != "CAMERA" and not captures.get_cameras(obj)]:
        raise InputError(
            f"{file_name}: {invalid_names[0]} is not a camera and has no child camera; "
            "name cameras, a capture, or one cloud"
        )
    candidates = (
        {member for obj in named_objects for member in (obj, *obj.children_recursive)}
        if named_objects
        else scene.objects
    )
    cameras = [
        obj for obj in candidates if obj.type == "CAMERA" and (obj in named_objects or conversion.has_image(obj, scene))
    ]
    if not cameras:
        raise InputError(f"{file_name}: no camera has a background image")
    if not named_objects and len(roots := {captures.find_root(camera) for camera in cameras}) > 1:
        root_names = ", ".join(sorted(root.name if root else "cameras without a capture" for root in roots))
        raise InputError(f"{file_name}: it has several captures ({root_names}); choose one with --object")
    return batch_export.shot_from_cameras(sorted(cameras, key=lambda camera: camera.name))


def _reconstruct_to_file(shot: ShotDefinition, output: Path, axes: str) -> int:
    from snapsplat.core.format_catalog import validate_splat_output
    from snapsplat.core.system.output_validation import format_output_summary
    from snapsplat.core.thinning import thin_splats
    from snapsplat.core.transform import select_splats
    from snapsplat.interface.protocol import DraftRequest, RefineRequest, WriteSplatsRequest

    start_time = time.perf_counter()
    validate_splat_output(output, axes)
    request_type = DraftRequest if shot.settings.is_draft else RefineRequest
    result = jobs.run_task(request_type(views=shot.views, settings=shot.settings))
    for name, reason in result.left_out.items():
        jobs.progress_listener.note(f"{name} was left out: {reason}")
    splats = result.splats
    if not shot.settings.background and splats.background is not None:
        splats = select_splats(splats, ~splats.background)
    splats = thin_splats(splats, shot.settings.sparsity, shot.settings.max_splats)  # as the modifier of a cloud does
    jobs.run_task(WriteSplatsRequest(splats=splats, path=output, axes=axes))
    summary = format_output_summary(len(splats), output.stat().st_size, time.perf_counter() - start_time)
    print_message(f"{output}: {summary}")
    return get_reconstruction_exit_status(splats.input_psnr)
