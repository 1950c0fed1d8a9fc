"""Splat-SAP stage 2: render each novel view through a plane of Gaussians that is predicted for its camera."""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.cameras import Camera
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import Settings
from snapsplat.networks import weights
from snapsplat.ops.backend import run_with_cpu_fallback
from snapsplat.ops.devices import move_to_cpu
from snapsplat.ops.posed_image import PosedImage, to_uint8_image
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlane, GaussianPlaneNetwork, create_untrained_network
from snapsplat.splat_sap.gaussian_plane.sources import SOURCE_VIEW_COUNT, SourceView, select_source_views
from snapsplat.splat_sap.gaussian_plane.splatting import splat_plane
from snapsplat.splat_sap.gaussian_plane.warping import create_depth_layers
from snapsplat.stereo.solve import Geometry

MIP_SCALE_FACTOR = 2**0.5  # between the sizes of a source image; sampling one much larger than the output would alias
MAX_CACHED_IMAGE_COUNT = 2 * SOURCE_VIEW_COUNT


class PlaneRenderer:
    """Renders the `geometry` of one frame from any camera. `progress` receives the warning of a CPU fallback."""

    def __init__(self, geometry: Geometry, network: GaussianPlaneNetwork, progress: Progress = NULL_PROGRESS) -> None:
        self.progress = progress
        self._set_inputs(geometry, network)

    def _set_inputs(self, geometry: Geometry, network: GaussianPlaneNetwork) -> None:
        self.geometry, self.network = geometry, network
        self.sources = [SourceView(view) for view in geometry.views]
        self._image_cache: dict[tuple[int, int], PosedImage] = {}

    def render_uint8(self, camera: Camera) -> NDArray[np.uint8]:
        """Return height x width x RGB. If the GPU runs out of memory, warn and move this renderer to the CPU."""

        def render_on_device() -> NDArray[np.uint8]:
            return to_uint8_image(self.render_image(camera))

        def render_on_cpu() -> NDArray[np.uint8]:
            self._set_inputs(move_to_cpu(self.geometry), self.network.cpu())
            return render_on_device()

        return run_with_cpu_fallback(render_on_device, render_on_cpu, self.progress)

    @torch.no_grad()
    def render_image(self, camera: Camera) -> Float[Tensor, "3 h w"]:
        """Render from `camera`, in the capture's world frame, at an exposure interpolated among the source views."""
        views, camera = self.geometry.views, self.geometry.to_local_camera(camera)
        view_weights = select_source_views(self.sources, camera)
        plane_camera = camera.limit_size(max(max(view.confidence.shape) for view in views))
        image = self.render_plane(camera, plane_camera, view_weights)[1].clamp_(0, 1)
        gain = torch.stack([-weight * views[i].gain.log() for i, weight in view_weights.items()]).sum(0).exp()
        return PosedImage(camera, image, image[0].bool()).apply_gain(gain).image

    def render_plane(
        self, camera: Camera, plane_camera: Camera, view_weights: dict[int, float]
    ) -> tuple[GaussianPlane, Float[Tensor, "3 h w"]]:
        """Return the Gaussian plane and its image at the common exposure. Both cameras are in the local frame.

        `plane_camera` is `camera` at the plane's resolution. `view_weights` maps view indices to blend weights.
        """
        sources = [self.sources[i] for i in view_weights]
        plane = self.network(create_depth_layers(sources, list(view_weights.values()), plane_camera))
        return plane, splat_plane(plane, [self._get_source_image(i, camera) for i in view_weights], camera)

    def _get_source_image(self, index: int, camera: Camera) -> PosedImage:
        """Return the masked image of view `index` at the smallest mip level that `camera` needs, from an LRU cache."""
        view = self.geometry.views[index]
        full_camera = view.loaded_image.camera
        oversampling = full_camera.fx / view.camera.fx / self.sources[index].compute_magnification(camera)
        level = int(math.log(max(oversampling, 1), MIP_SCALE_FACTOR))
        if (posed_image := self._image_cache.pop((index, level), None)) is None:
            long_side = round(max(full_camera.width, full_camera.height) / MIP_SCALE_FACTOR**level)
            level_camera = full_camera.limit_size(long_side)
            posed_image = view.create_posed_image(level_camera.width, level_camera.height)
            posed_image = replace(posed_image, image=posed_image.image.mul_(posed_image.mask))
        self._image_cache[index, level] = posed_image
        if len(self._image_cache) > MAX_CACHED_IMAGE_COUNT:
            del self._image_cache[next(iter(self._image_cache))]
        return posed_image


def create_plane_renderer(
    geometry: Geometry,
    settings: Settings,
    network: GaussianPlaneNetwork | None = None,
    progress: Progress = NULL_PROGRESS,
) -> PlaneRenderer:
    """Create a renderer with `settings.weights`. Pass an earlier renderer's `network` to avoid loading it again."""
    device = geometry.views[0].planes.device
    network = (
        network
        or weights.load_network("plane", GaussianPlaneNetwork, settings.weights, device)
        or create_untrained_network(device)
    )
    return PlaneRenderer(geometry, network.to(device), progress)
