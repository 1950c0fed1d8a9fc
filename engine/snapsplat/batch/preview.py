"""The preview image of a task in the HTML report."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from snapsplat.core.camera_path import interpolate_camera
from snapsplat.core.splats import Splats
from snapsplat.core.views import LoadedImage
from snapsplat.pipeline.api import render

PANEL_LONG_SIDE_PX = 320
JPEG_QUALITY = 80


def render_preview_jpeg(splats: Splats, images: Sequence[LoadedImage], device: str) -> str:
    """Return a base64 JPEG with three panels: the central input image, a render from its camera, and a novel view.

    The novel view is halfway to the nearest other camera. It reveals depth errors, which an input view cannot show.
    """
    positions = np.array([image.camera.position for image in images])
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    central_index = int(distances.sum(1).argmin())
    nearest_index = int(np.where(distances[central_index] > 0, distances[central_index], np.inf).argmin())
    camera = images[central_index].camera.limit_size(PANEL_LONG_SIDE_PX)
    panels = [
        np.asarray(Image.fromarray(images[central_index].pixels).resize((camera.width, camera.height))),
        render(splats, camera, device=device),
        render(splats, interpolate_camera([camera, images[nearest_index].camera], 0.5), device=device),
    ]
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(panels)).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()
