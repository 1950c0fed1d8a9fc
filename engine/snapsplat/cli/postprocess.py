"""The commands on finished splats: the cleanup of `convert`, `mesh` and `environment`."""

import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snapsplat.cli.progress_bar import open_progress_display
from snapsplat.core.errors import InputError
from snapsplat.core.postprocess_options import FILTER_NAMES, Filters
from snapsplat.core.splats import Splats
from snapsplat.core.srgb import decode_srgb
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.output_validation import check_outputs_differ_from_inputs, check_writable
from snapsplat.core.thinning import reduce_splats
from snapsplat.core.transform import match_cameras_to_splats
from snapsplat.export.splat_reader import read_splats
from snapsplat.interface.console import print_message
from snapsplat.interface.options import parse_settings
from snapsplat.postprocess.filters import filter_splats


def clean_up_splats(splats: Splats, options: Namespace) -> Splats:
    """Apply the filters, the budget and the SH degree of `snapsplat convert`."""
    return reduce_splats(_apply_filters(splats, options), options.max_splats, options.sh_degree)


def write_mesh_file(options: Namespace) -> None:
    start_time = time.perf_counter()
    _validate_output(options, (".glb",))
    from snapsplat.postprocess.mesh_export import export_proxy_mesh

    with open_progress_display() as progress:
        splats = reduce_splats(read_splats(options.input, progress=progress), None, 0)
        face_count = export_proxy_mesh(_apply_filters(splats, options), options.output, options.max_faces, progress)
    print_message(f"{options.output}: {face_count:,} faces, {time.perf_counter() - start_time:.1f} s")


def write_environment_image(options: Namespace) -> None:
    device = parse_settings(options).device
    _validate_output(options, (".hdr", ".png"))
    import cv2

    from snapsplat.postprocess.environment import render_environment

    with open_progress_display() as progress:
        splats = read_splats(options.input, progress=progress)
        position = splats.anchor if options.position is None else np.array(options.position)
        if position is None:
            raise InputError(f"{options.input}: the file stores no camera position; give --position X,Y,Z")
        bgr = render_environment(splats, position, options.width, device, progress)[..., ::-1]
    suffix = options.output.suffix.lower()
    pixels = decode_srgb(bgr) if suffix == ".hdr" else (255 * bgr.clip(max=1)).round().astype(np.uint8)
    with write_atomically(options.output) as temp_path:
        temp_path.write_bytes(cv2.imencode(suffix, pixels)[1].tobytes())
    print_message(f"{options.output}: {bgr.shape[1]} x {bgr.shape[0]}")


def _validate_output(options: Namespace, suffixes: tuple[str, ...]) -> None:
    if options.output.suffix.lower() not in suffixes:
        raise InputError(f"{options.output}: --output must end with {' or '.join(suffixes)}")
    check_writable(options.output)
    check_outputs_differ_from_inputs([options.output], [options.input])


def _apply_filters(splats: Splats, options: Namespace) -> Splats:
    filters = Filters(**{name: getattr(options, name) for name in FILTER_NAMES})
    if filters.keep_ground and not filters.isolate_subject:
        raise InputError("--keep-ground applies only with --isolate-subject")
    return filter_splats(splats, filters, options.cameras and _read_poses(options.cameras, splats))


def _read_poses(path: Path, splats: Splats) -> NDArray[np.float64]:
    from snapsplat.capture.loader import read_cameras

    capture = read_cameras(path)
    cameras = match_cameras_to_splats(splats, [view.camera for view in capture.views], capture.up)
    return np.array([camera.with_origin(splats.origin).pose for camera in cameras])
