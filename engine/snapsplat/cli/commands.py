"""The command handlers. Each validates its outputs before it imports torch."""

import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from snapsplat.capture.sequences import as_video_range
from snapsplat.cli.arguments import parse_train_config
from snapsplat.cli.progress_bar import open_progress_display
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import validate_splat_output
from snapsplat.core.settings import Settings
from snapsplat.core.system.file_index import VIDEO_SUFFIXES
from snapsplat.core.system.output_validation import (
    check_outputs_differ_from_inputs,
    check_writable,
    format_output_summary,
    list_capture_files,
)
from snapsplat.export.image_sequence import get_frame_path, open_png_writer
from snapsplat.export.splat_reader import read_splats
from snapsplat.export.splat_writer import write_splats
from snapsplat.interface.console import EXIT_FAILURE, EXIT_INVALID_INPUT, print_error, print_message
from snapsplat.interface.options import parse_settings


def handle_reconstruct(options: Namespace) -> int:
    from snapsplat.cli.reconstruct import reconstruct_input

    return reconstruct_input(options, _parse_and_validate_settings(options))


def handle_views(options: Namespace) -> int:
    start_time, failed_frames = time.perf_counter(), []
    from snapsplat.pipeline.novel_views import Film

    def report_frame_error(frame_number: int, error: InputError) -> None:
        print_error(f"frame {frame_number}: {error}")
        failed_frames.append(frame_number)

    with open_progress_display() as progress:
        film = Film(
            options.input,
            options.cameras,
            views=options.views,
            frames=options.frames,
            freeze=options.freeze,
            size=options.size,
            length=options.length,
            progress=progress,
            **asdict(_parse_and_validate_settings(options)),
        )
        film.write(options.output, options.fps, report_frame_error)
    image_count = len(film.numbers) - len(failed_frames)
    print_message(f"{options.output}: {_format_image_count(image_count)}, {time.perf_counter() - start_time:.1f} s")
    return EXIT_INVALID_INPUT if failed_frames else 0


def handle_cameras(options: Namespace) -> None:
    if options.output.suffix.lower() != ".json":
        raise InputError(f"{options.output}: --output must be a JSON file, such as transforms.json")
    if options.track and options.input.suffix.lower() not in VIDEO_SUFFIXES:
        raise InputError(f"{options.input}: --track needs a video")
    check_writable(options.output)
    from snapsplat.capture.loader import read_capture
    from snapsplat.capture.transforms_writer import write_transforms

    with open_progress_display() as progress:
        frames = as_video_range(options.frames)
        capture = read_capture(options.input, views=options.views, frames=frames, limit=None, progress=progress)
        check_outputs_differ_from_inputs([options.output], [options.input, *list_capture_files(capture)])
        if options.track:
            from snapsplat.capture.sfm.tracking import track_camera

            capture = replace(capture, views=tuple(track_camera(capture.views, progress, frames)))
        write_transforms(capture, options.output, progress=progress)
    print_message(f"{options.output}: {len(capture.views)} cameras")


def handle_convert(options: Namespace) -> None:
    from snapsplat.cli.postprocess import clean_up_splats

    start_time = time.perf_counter()
    validate_splat_output(options.output, options.axes)
    check_outputs_differ_from_inputs([options.output], [options.input])
    with open_progress_display() as progress:
        splats = clean_up_splats(read_splats(options.input, progress=progress), options)
        write_splats(splats, options.output, axes=options.axes, progress=progress)
    summary = format_output_summary(len(splats), options.output.stat().st_size, time.perf_counter() - start_time)
    print_message(f"{options.output}: {summary}")


def handle_view(options: Namespace) -> None:
    from snapsplat.cli.view import view_splat_file

    view_splat_file(options)


def handle_mesh(options: Namespace) -> None:
    from snapsplat.cli.postprocess import write_mesh_file

    write_mesh_file(options)


def handle_environment(options: Namespace) -> None:
    from snapsplat.cli.postprocess import write_environment_image

    write_environment_image(options)


def handle_render(options: Namespace) -> None:
    settings = _parse_and_validate_settings(options)
    from snapsplat.capture.loader import read_cameras
    from snapsplat.capture.orientation import get_upright_camera

    capture = read_cameras(options.cameras)
    output_paths = [get_frame_path(options.output, index) for index in range(len(capture.views))]
    for output_path in output_paths:
        check_writable(output_path)
    check_outputs_differ_from_inputs(output_paths, [options.input, *list_capture_files(capture)])
    with open_progress_display() as progress, open_png_writer() as write_image:
        splats = read_splats(options.input, progress=progress)
        from snapsplat.core.transform import has_different_up_vector, match_cameras_to_splats
        from snapsplat.pipeline import api

        upright_cameras = [get_upright_camera(view) for view in capture.views]
        cameras = match_cameras_to_splats(splats, upright_cameras, capture.up)
        if cameras == upright_cameras and has_different_up_vector(splats, cameras, capture.up):
            progress.note(
                f"{options.input} has a different up vector than the cameras in {options.cameras}; "
                "to render it from its capture's cameras, write a PLY with --axes capture"
            )
        for index, (camera, output_path) in enumerate(zip(cameras, output_paths, strict=True)):
            progress.step("Rendering", index, len(output_paths))
            camera = camera.limit_size(options.size) if options.size else camera
            image = api.render(
                splats, camera, device=settings.device, rasterizer=settings.rasterizer, progress=progress
            )
            write_image(output_path, image)
    print_message(f"{options.output}: {_format_image_count(len(output_paths))}")


def handle_batch(options: Namespace) -> int:
    from snapsplat.cli.batch import execute_batch, validate_batch

    return validate_batch(options) if options.check else execute_batch(options)


def handle_train(options: Namespace) -> None:
    config = parse_train_config(options)
    if options.output.suffix != ".safetensors":
        raise InputError(f"{options.output}: --output must be a .safetensors file")
    check_writable(options.output)
    check_outputs_differ_from_inputs([options.output], [Path(config.start)] if config.start else [])
    from snapsplat.capture.loader import read_capture
    from snapsplat.train.loop import train_network

    with open_progress_display() as progress:
        captures = [read_capture(path, limit=None, progress=progress) for path in options.captures]
        psnr_gain = train_network(options.output, config, captures, progress)
    print_message(f"{options.output}: {psnr_gain:+.2f} dB on held-out scenes")


def handle_doctor(_options: Namespace) -> int:
    from snapsplat.diagnostics.checks import run_checks

    checks = run_checks()
    name_width = max(len(check.name) for check in checks)
    for check in checks:
        print_message(f"{'ok' if check.ok else 'FAILED':6}  {check.name:{name_width}}  {check.detail}")
        for line in (check.remedy or "").splitlines():
            print_message(f"{'':6}  {'':{name_width}}  {line}")
    return 0 if all(check.ok for check in checks) else EXIT_FAILURE


def handle_demo(options: Namespace) -> None:
    settings = parse_settings(options)
    check_writable(options.output / "splats.ply")
    from snapsplat.demo.runner import run_demo

    with open_progress_display() as progress:
        splats_path, image_path = run_demo(options.output, settings, progress, options.orbit)
    print_message(f"Splats: {splats_path}")
    print_message(f"Image: {image_path}")


# A handler returns the exit status; None means 0.
COMMAND_HANDLERS: dict[str, Callable[[Namespace], int | None]] = {
    "reconstruct": handle_reconstruct,
    "cameras": handle_cameras,
    "convert": handle_convert,
    "view": handle_view,
    "mesh": handle_mesh,
    "environment": handle_environment,
    "render": handle_render,
    "views": handle_views,
    "batch": handle_batch,
    "train": handle_train,
    "doctor": handle_doctor,
    "demo": handle_demo,
}


def _parse_and_validate_settings(options: Namespace) -> Settings:
    settings = parse_settings(options)
    if settings.device == "cuda":  # report a missing GPU once, before structure from motion, instead of per frame
        from snapsplat.ops.devices import select_device

        select_device(settings.device)
    return settings


def _format_image_count(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"
