"""Get each view's prior from a model or a file, and resample it to the undistorted working resolution."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from snapsplat.capture.depth_io import read_prior_map
from snapsplat.capture.image_io import apply_orientation, invert_orientation, read_image_header
from snapsplat.capture.prior_paths import find_prior_files
from snapsplat.core.cameras import Camera
from snapsplat.core.distortion import distort_points
from snapsplat.core.errors import InputError
from snapsplat.core.settings import PRIOR_MODELS
from snapsplat.core.views import Capture, Distortion, View
from snapsplat.ops.posed_image import DepthView
from snapsplat.splat_sap.point_map.alignment import DepthPrior

ASPECT_RATIO_TOLERANCE = 0.05  # between a map and its image; models round their sizes to whole patches
# A larger step, as a fraction of the map's value range, is not interpolated: that would create points between surfaces.
EDGE_STEP_FRACTION = 0.05

# Returns one prior per possible orientation of the view's map, or none if the view has no map.
PriorSource = Callable[[DepthView], list[DepthPrior]]


def open_prior_source(prior: str | None, capture: Capture, device: torch.device) -> PriorSource:
    """Return the source for `prior`: a key of PRIOR_MODELS, a directory of maps, or None for the measured depth."""
    if prior is not None and prior in PRIOR_MODELS:
        from snapsplat.splat_sap.point_map.monocular import load_model, predict_disparity

        model = load_model(PRIOR_MODELS[prior], device)

        def predict_priors(depth_view: DepthView) -> list[DepthPrior]:
            disparity = predict_disparity(model, depth_view.loaded_image)
            return [resample_prior(disparity[..., None], depth_view.camera, None, device)]

        return predict_priors
    views_by_name = {view.name: view for view in capture.views}
    measured_paths = {view.name: view.depth for view in capture.views if view.depth}
    map_paths = measured_paths if prior is None else find_prior_files(Path(prior), capture.views)

    def read_priors(depth_view: DepthView) -> list[DepthPrior]:
        view = views_by_name[depth_view.loaded_image.name]
        maps = _read_oriented_maps(map_paths[view.name], view) if view.name in map_paths else []
        return [resample_prior(values, depth_view.camera, view.lens, device) for values in maps]

    return read_priors


def resample_prior(
    values: NDArray[np.floating], camera: Camera, distortion: Distortion | None, device: torch.device
) -> DepthPrior:
    """Normalize `values` (height x width x channels, NaN where invalid), undo `distortion`, and resize to `camera`."""
    samples = values[np.isfinite(values[..., 0])]
    samples = samples[:: len(samples) // 4096 + 1] if len(samples) else np.zeros((1, 1))
    low, median, high = np.percentile(samples, [10, 50, 90], axis=0)
    values = ((values - median) / (np.linalg.norm(high - low) or 1.0)).astype(np.float32)

    u, v = np.meshgrid(np.arange(0.5, camera.width), np.arange(0.5, camera.height))
    if distortion:
        x, y = distort_points(distortion, (u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy)
        u, v = x * camera.fx + camera.cx, y * camera.fy + camera.cy
    coords = np.dstack([u * values.shape[1] / camera.width, v * values.shape[0] / camera.height]).astype("f4") - 0.5
    nearest, bilinear = (
        np.atleast_3d(cv2.remap(values, coords[..., 0], coords[..., 1], mode, borderMode=cv2.BORDER_REPLICATE))
        for mode in (cv2.INTER_NEAREST, cv2.INTER_LINEAR)
    )
    is_smooth = np.linalg.norm(bilinear - nearest, axis=2, keepdims=True) < EDGE_STEP_FRACTION / 4
    maps = torch.tensor(np.where(is_smooth, bilinear, nearest), device=device).permute(2, 0, 1)
    return DepthPrior(maps.nan_to_num(), maps[0].isfinite())


def _read_oriented_maps(path: Path, view: View) -> list[NDArray[np.float64]]:
    """Return the map at `path` in each possible orientation that matches the aspect ratio of `view.camera`.

    The tool that wrote the map and the camera file may each have applied or ignored the image's EXIF orientation.
    """
    values, camera = read_prior_map(path, view.camera.width / view.camera.height), view.camera
    height, width = values.shape[:2]
    exif_orientation, oriented_maps = read_image_header(view.photo, view.frame).orientation, []
    index_image = Image.fromarray(np.arange(height * width, dtype="i4").reshape(height, width))
    for orientation in dict.fromkeys((1, exif_orientation, invert_orientation(exif_orientation))):
        indices = np.asarray(apply_orientation(index_image, orientation))
        if abs(np.log(indices.shape[1] * camera.height / (indices.shape[0] * camera.width))) < ASPECT_RATIO_TOLERANCE:
            oriented_maps.append(values.reshape(height * width, -1)[indices])
    if not oriented_maps:
        raise InputError(
            f"{path}: the map is {width} x {height}, but its camera is {camera.width} x {camera.height}; "
            "a map may be scaled, but not cropped or padded"
        )
    return oriented_maps
