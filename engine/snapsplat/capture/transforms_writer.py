"""Export of a capture as nerfstudio's transforms.json."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snapsplat.capture.generated_images import export_generated_images
from snapsplat.capture.orientation import QUARTER_TURNS_TO_UPRIGHT, rotate_clockwise
from snapsplat.capture.video_decoders import open_decoder_pool
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.core.distortion import create_distortion, get_named_coefficients
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.image_names import INVERTED_MASK_PREFIX
from snapsplat.core.system.output_validation import check_writable
from snapsplat.core.views import Capture, View

# Common image readers ignore the EXIF orientation of these formats.
ORIENTATION_IGNORED_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".webp")


def write_transforms(capture: Capture, path: Path | str, *, progress: Progress = NULL_PROGRESS) -> None:
    """Write the cameras of `capture` to the JSON file `path`, with relative image paths.

    Video frames, panorama crops and generated masks are saved in the directory `<stem>_frames` beside `path`.
    """
    path = Path(path).resolve()
    if path.suffix.lower() != ".json":
        raise InputError(f"{path}: cameras are written as JSON; use a file name that ends in .json")
    check_writable(path)
    entries, image_directory = [], path.parent / f"{path.stem}_frames"
    with open_decoder_pool(capture.views) as decoders:
        for view_index, view in enumerate(capture.views):
            if view.frame is not None:
                from snapsplat.capture.video import save_frame_as_jpeg

                progress.step("Saving frames", view_index, len(capture.views))
                image_path = image_directory / f"{view.photo.stem}_{view.frame:06d}.jpg"
                save_frame_as_jpeg(view.photo, view.frame, image_path, decoders)
                view = replace(view, photo=image_path, frame=None)
            view = export_generated_images(view, image_directory)
            entries.append(_create_frame_entry(_rotate_to_stored_orientation(view), path.parent))
    # nerfstudio reads `camera_model` from the top level only.
    models = {entry["camera_model"] for entry in entries}
    document: dict[str, Any] = {"camera_model": models.pop() if len(models) == 1 else "OPENCV"}
    if capture.up is not None:
        document["up"] = np.asarray(capture.up, float).tolist()
        if document["up"] == [0, 0, 1]:
            document["orientation_override"] = "none"  # nerfstudio then keeps the poses level
    document["frames"] = entries
    with write_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(document, indent=1) + "\n", encoding="ascii")


def _create_frame_entry(view: View, output_directory: Path) -> dict[str, Any]:
    """Return the element of the `frames` array for `view`."""
    camera, dist_coeffs = view.camera, get_named_coefficients(view.lens) if view.lens else {}
    is_fisheye = view.lens is not None and view.lens.model == "fisheye"
    # nerfstudio would invert the meaning of instant-ngp's masks, which are found by their names anyway.
    mask = None if view.mask and view.mask.name.lower().startswith(INVERTED_MASK_PREFIX) else view.mask
    return {
        "file_path": _format_relative_path(view.photo, output_directory),
        **({"mask_path": _format_relative_path(mask, output_directory)} if mask else {}),
        **({"depth_file_path": _format_relative_path(view.depth, output_directory)} if view.depth else {}),
        **({"upright": True} if view.upright else {}),
        "camera_model": "OPENCV_FISHEYE" if is_fisheye else "FULL_OPENCV" if dist_coeffs.get("k4") else "OPENCV",
        "w": int(camera.width),
        "h": int(camera.height),
        "fl_x": float(camera.fx),
        "fl_y": float(camera.fy),
        "cx": float(camera.cx),
        "cy": float(camera.cy),
        **dist_coeffs,
        "transform_matrix": (camera.pose @ FLIP_YZ).tolist(),
    }


def _format_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` with forward slashes. A path on another Windows drive stays absolute."""
    path = path.parent.resolve() / path.name
    is_same_drive = path.drive == directory.drive
    return Path(os.path.relpath(path, directory) if is_same_drive else path).as_posix()


def _rotate_to_stored_orientation(view: View) -> View:
    """Roll the camera of `view` so that it describes the image before EXIF rotation, as nerfstudio assumes.

    Return `view` unchanged if a roll cannot express that: for a mirrored orientation, a skew term or a mask.
    """
    if not view.upright or view.photo.suffix.lower() not in ORIENTATION_IGNORED_SUFFIXES or not view.photo.is_file():
        return view
    from snapsplat.capture.image_io import invert_orientation, read_image_header

    quarter_turns = QUARTER_TURNS_TO_UPRIGHT.get(invert_orientation(read_image_header(view.photo).orientation))
    dist_coeffs = get_named_coefficients(view.lens) if view.lens else {}
    if quarter_turns is None or (quarter_turns and (dist_coeffs.get("skew") or view.mask)):
        return view
    camera = view.camera
    for _ in range(quarter_turns):
        camera = rotate_clockwise(camera)
        dist_coeffs |= {"p1": dist_coeffs.get("p2", 0.0), "p2": -dist_coeffs.get("p1", 0.0)}
    distortion = view.lens and create_distortion(view.lens.model, **dist_coeffs)
    return replace(view, camera=camera, lens=distortion, upright=False)
