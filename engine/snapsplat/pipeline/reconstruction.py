"""Runs the stages for one capture: stereo, point map completion, fusion, decoding and optimization."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from snapsplat.capture.preprocess import load_image
from snapsplat.capture.prior_paths import validate_prior
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import DEFAULT_SPARSITY, MAX_WORKING_PIXELS, SUBPIXEL_FACTORS, Settings, describe_failure
from snapsplat.core.splats import Splats
from snapsplat.core.thinning import thin_splats
from snapsplat.core.transform import select_splats
from snapsplat.core.views import Capture, LoadedImage
from snapsplat.decode.decoder import Decoder
from snapsplat.decode.network import AttributeField, SplatNetwork
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.fuse import fuse_views
from snapsplat.networks import weights
from snapsplat.ops.backend import OptionalBackend, run_with_cpu_fallback
from snapsplat.ops.cpu.threads import parallel_map
from snapsplat.ops.devices import CPU, move_to_cpu, select_device
from snapsplat.ops.elementwise.dispatch import report_fusion_fallbacks
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.dense.schedule import KEYFRAME_COUNT
from snapsplat.optimize.loop import optimize_gaussians
from snapsplat.pipeline.backends import record_backends
from snapsplat.pipeline.checkpoint import Checkpoint
from snapsplat.pipeline.coordinates import to_local_gaussians, to_world_splats
from snapsplat.pipeline.dense_optimization import DenseOptimization
from snapsplat.pipeline.fit_check import compute_input_psnr, load_target, score_holdout_views, select_checked_views
from snapsplat.pipeline.keyframes import UNPAIRED_REASONS, KeyframeProgress, get_keyframe_settings
from snapsplat.pipeline.view_selection import select_keyframes, split_holdout
from snapsplat.rasterizer.dispatch import prefer_rasterizer, select_rasterizer_backend
from snapsplat.splat_sap.point_map.refinement import complete_geometry
from snapsplat.stereo.solve import Geometry, estimate_geometry

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool

DENSE_DRAFT_SUBPIXEL = 1
PRUNE_OPACITY = 0.02  # Gaussians at or below this opacity are removed after optimization

type AttributeFields = Sequence[AttributeField | None]  # one per view; None without a network


def load_images(capture: Capture, resolution: int, decoders: "DecoderPool | None" = None) -> list[LoadedImage]:
    """Load the images at the size that the largest sub-pixel factor needs at `resolution`.

    Raise InputError first if the capture exceeds MAX_WORKING_PIXELS.
    """
    view_count = len(capture.views)
    working_cameras = [view.camera.limit_size(resolution) for view in capture.views]
    pixel_count = sum(camera.width * camera.height for camera in working_cameras)
    if pixel_count > MAX_WORKING_PIXELS:
        max_resolution = int(resolution * (MAX_WORKING_PIXELS / pixel_count) ** 0.5)
        raise InputError(
            f"{capture.source}: {view_count} views at resolution={resolution} have {pixel_count:,} working pixels, "
            f"above the limit of {MAX_WORKING_PIXELS:,}; set resolution to {max_resolution} or less, "
            "or select fewer views",
            parameter="resolution",
        )
    return parallel_map(lambda view: load_image(view, resolution * max(SUBPIXEL_FACTORS), decoders), capture.views)


def solve_geometry(
    capture: Capture, settings: Settings, progress: Progress = NULL_PROGRESS, decoders: "DecoderPool | None" = None
) -> Geometry:
    """Estimate each view's depth by stereo, and complete it with the point map network and `settings.prior`.

    Of a capture with more than MAX_DRAFT_VIEWS views, that many are used.
    """
    capture = select_keyframes(capture, progress=progress)
    validate_prior(settings.prior, capture.views)
    images = load_images(capture, settings.resolution, decoders)

    def solve_on_device(device: torch.device) -> Geometry:
        geometry = estimate_geometry(capture.source, images, settings.resolution, device, progress)
        return complete_geometry(geometry, capture, settings, progress)

    return run_with_cpu_fallback(
        lambda: solve_on_device(select_device(settings.device)), lambda: solve_on_device(CPU), progress
    )


class Reconstruction:
    """A capture's geometry and attribute fields, from which splats are decoded at any sub-pixel factor and sparsity.

    If `is_dense`, they cover only keyframes, at a reduced resolution, and refinement fits all views.
    """

    def __init__(
        self, capture: Capture, settings: Settings, progress: Progress = NULL_PROGRESS, geometry: Geometry | None = None
    ) -> None:
        """Solve `capture`, unless its `geometry` is given, and predict the attribute fields."""
        self.capture, self._settings = capture, settings
        self._network = weights.load_network("splats", SplatNetwork, settings.weights, CPU)
        training_capture, self._holdout_views = split_holdout(capture, settings.holdout)
        self.is_dense = geometry is None and settings.is_dense(len(training_capture.views))
        if self.is_dense:
            keyframes = select_keyframes(training_capture, KEYFRAME_COUNT)
            self.geometry = solve_geometry(keyframes, get_keyframe_settings(settings), KeyframeProgress(progress))
            reasons = self.geometry.left_out
            self.left_out = {name: reason for name, reason in reasons.items() if reason not in UNPAIRED_REASONS}
        else:
            self.geometry = geometry or solve_geometry(training_capture, settings, progress)
            self.left_out = self.geometry.left_out
        self.agreement = self.geometry.agreement
        self._training_views = [view for view in training_capture.views if view.name not in self.left_out]
        self._decoder_state: tuple[Decoder, AttributeFields] | None = None
        self._run_with_decoder(lambda *_: None, progress)

    @property
    def view_count(self) -> int:
        """The number of views that the result is fitted to."""
        return len(self._training_views if self.is_dense else self.geometry.views)

    @property
    def device(self) -> torch.device:
        return self.geometry.views[0].planes.device

    @property
    def images(self) -> list[LoadedImage]:
        """The images that have a depth map, with cameras in the capture's world coordinates."""
        center, unit = self.geometry.center, self.geometry.unit
        images = [view.loaded_image for view in self.geometry.views]
        return [replace(image, camera=image.camera.with_origin(-center / unit, 1 / unit)) for image in images]

    @property
    def nbytes(self) -> int:
        values: list[object] = [self.geometry]
        if self._decoder_state:
            decoder, fields = self._decoder_state
            values += [fields, *vars(decoder).values()]
        return sum(_collect_storage_sizes(values).values())

    def sparsity_for(self, subpixel: int, max_splats: int, progress: Progress = NULL_PROGRESS) -> float:
        """Return the lowest sparsity that gives at most `max_splats` splats at the factor `subpixel`."""
        return self._run_with_decoder(lambda decoder, _: decoder.find_sparsity(subpixel, max_splats), progress)

    def resolve_sparsity(self, settings: Settings, progress: Progress = NULL_PROGRESS) -> float:
        """Return `settings.sparsity`, raised as far as `settings.max_splats` requires."""
        if settings.max_splats is None:
            return settings.sparsity
        return max(settings.sparsity, self.sparsity_for(settings.subpixel, settings.max_splats, progress))

    def decode(self, subpixel: int, sparsity: float, progress: Progress = NULL_PROGRESS) -> Splats:
        """Return the feed-forward splats, without optimization."""

        def decode_splats(decoder: Decoder, fields: AttributeFields) -> Splats:
            return self._export_splats(decoder, *decoder.decode_surface(fields, subpixel, sparsity))

        return record_backends(self._run_with_decoder(decode_splats, progress), self.device)

    def check_fit(self, splats: Splats, progress: Progress = NULL_PROGRESS) -> Splats:
        """Return `splats` with their `input_psnr`, and report to `progress` if the reconstruction has failed."""

        def measure_psnr() -> float:
            geometry = self.geometry
            if self.is_dense:
                views = select_checked_views(self._training_views)
                targets = [load_target(view, geometry, self._settings.resolution) for view in views]
            else:
                targets = [view.posed_image for view in select_checked_views(geometry.views)]
            gaussians = to_local_gaussians(splats, geometry, self.device)
            return compute_input_psnr(gaussians, targets, geometry.near_plane, fit_exposure=self.is_dense)

        rasterizer = self._select_rasterizer(progress)
        input_psnr = self._run_with_fallback(measure_psnr, progress)
        if message := describe_failure(input_psnr):
            progress.note(message)
        return record_backends(replace(splats, input_psnr=input_psnr), self.device, rasterizer)

    def refine(
        self, subpixel: int, sparsity: float, steps: int, sh_degree: int = 0, progress: Progress = NULL_PROGRESS
    ) -> Splats:
        """Decode splats, optimize them against the images for `steps` steps, and prune the transparent ones.

        The result has at most as many splats as `decode(subpixel, sparsity)`.
        """
        if self.is_dense and steps:
            count = self._run_with_decoder(lambda decoder, _: decoder.count_splats(subpixel, sparsity), progress)
            settings = replace(self._settings, subpixel=subpixel, refine=steps, sh_degree=sh_degree)
            splats = self.start_optimization(settings, progress, count).run(progress)
            return self.check_fit(thin_splats(splats, DEFAULT_SPARSITY, count), progress)
        if self.device.type == "cuda":
            progress.step("Preparing the rasterizer", 0, 1)  # its first use compiles GPU code
            self._select_rasterizer(progress)

        def optimize_splats(decoder: Decoder, fields: AttributeFields) -> Splats:
            views, near_plane = self.geometry.views, self.geometry.near_plane
            initial, metadata = decoder.decode_surface(fields, subpixel, sparsity)
            long_side = subpixel * max(max(view.confidence.shape) for view in views)
            optimized = optimize_gaussians(
                initial, decoder.fill_layer, views, long_side, near_plane, steps, sh_degree, progress
            )
            keep_indices = (optimized.opacities > PRUNE_OPACITY).nonzero()[:, 0]
            return self._export_splats(decoder, optimized.select(keep_indices), metadata[:, keep_indices])

        return self.check_fit(self._run_with_decoder(optimize_splats, progress), progress)

    def start_optimization(
        self, settings: Settings, progress: Progress = NULL_PROGRESS, splat_limit: int | None = None
    ) -> DenseOptimization:
        """Return the optimization of all views, before its first step. `splat_limit` can only lower its budget.

        The attribute fields are released; a later `decode` computes them again.
        """
        draft, _ = self._run_with_decoder(
            lambda decoder, fields: decoder.decode_surface(fields, DENSE_DRAFT_SUBPIXEL, DEFAULT_SPARSITY), progress
        )
        self._decoder_state = None
        return DenseOptimization(
            self.capture, self._training_views, self.geometry, draft, settings, progress, splat_limit
        )

    def decode_draft(self, settings: Settings, progress: Progress = NULL_PROGRESS) -> Splats:
        """Return the feed-forward splats of `settings`, or those that a dense optimization starts from."""
        if self.is_dense and not settings.is_draft:
            return self.decode(DENSE_DRAFT_SUBPIXEL, DEFAULT_SPARSITY, progress)
        return self.decode(settings.subpixel, self.resolve_sparsity(settings, progress), progress)

    def create_splats(
        self, settings: Settings, progress: Progress = NULL_PROGRESS, checkpoint: Checkpoint | None = None
    ) -> Splats:
        """Return the finished splats of `settings`. A dense optimization resumes from `checkpoint`, and updates it."""
        if progress.accepts_previews and not settings.is_draft:
            progress.preview(self.decode_draft(settings, progress))
        if settings.is_draft:
            splats = self.check_fit(self.decode_draft(settings, progress), progress)
        elif self.is_dense:
            splats = self.start_optimization(settings, progress).run(progress, checkpoint)
            splats = self.check_fit(thin_splats(splats, settings.sparsity, settings.max_splats), progress)
        else:
            sparsity = self.resolve_sparsity(settings, progress)
            splats = self.refine(settings.subpixel, sparsity, *settings.few_view_refinement, progress)
        if self._holdout_views:
            splats = self._score_holdout(splats, settings.resolution * settings.subpixel, progress)
        return splats if settings.background or splats.background is None else select_splats(splats, ~splats.background)

    def _score_holdout(self, splats: Splats, max_size: int, progress: Progress) -> Splats:
        def compute_scores() -> tuple[float, float]:
            gaussians = to_local_gaussians(splats, self.geometry, self.device)
            return score_holdout_views(gaussians, self._holdout_views, self.geometry, max_size, progress)

        psnr, ssim = self._run_with_fallback(compute_scores, progress)
        return replace(splats, holdout_psnr=psnr, holdout_ssim=ssim)

    def _select_rasterizer(self, progress: Progress) -> OptionalBackend | None:
        return self._run_with_fallback(lambda: select_rasterizer_backend(self.device, progress), progress)

    def _run_with_decoder[Result](
        self, function: Callable[[Decoder, AttributeFields], Result], progress: Progress
    ) -> Result:
        result = self._run_with_fallback(lambda: function(*self._get_decoder_state(progress)), progress)
        report_fusion_fallbacks(self.device, progress)
        return result

    @torch.no_grad()
    def _run_with_fallback[Result](self, function: Callable[[], Result], progress: Progress) -> Result:
        """Return `function()`. If the GPU runs out of memory, move to the CPU permanently and retry."""

        def run_on_cpu() -> Result:
            self._decoder_state, self.geometry = None, move_to_cpu(self.geometry)
            return function()

        with prefer_rasterizer(self._settings.rasterizer):
            return run_with_cpu_fallback(function, run_on_cpu, progress)

    def _get_decoder_state(self, progress: Progress) -> tuple[Decoder, AttributeFields]:
        """Return the decoder and the attribute fields. The first call fuses the views and runs the network."""
        if self._decoder_state is None:
            views = self.geometry.views
            free_space = FreeSpace(views)
            visibilities = fuse_views(views, free_space, progress)
            network = self._network
            if self.device != CPU:
                network = weights.load_network("splats", SplatNetwork, self._settings.weights, self.device)
            fields = network(views, visibilities, progress) if network else [None] * len(views)
            self._decoder_state = Decoder(views, visibilities, free_space), fields
        return self._decoder_state

    def _export_splats(self, decoder: Decoder, surface: Gaussians, metadata: Tensor) -> Splats:
        """Append the fill layer to `surface`, and convert to numpy arrays in the capture's world coordinates.

        `metadata` (2 x n) holds the quadtree level and the confidence of each surface Gaussian.
        """
        fill_layer = decoder.fill_layer
        padded_sh = pad(fill_layer.sh, (0, 0, 0, 0, 0, len(surface.sh) - 1))
        gaussians = Gaussians.concatenate([surface, replace(fill_layer, sh=padded_sh)])
        levels, confidence = pad(metadata, (0, len(fill_layer)))
        attributes = {
            "levels": levels,
            "confidence": confidence,
            "background": torch.arange(len(levels), device=CPU) >= len(surface),
        }
        return to_world_splats(gaussians, self.geometry, self.capture, **attributes)


def _collect_storage_sizes(value: object) -> dict[int, int]:
    """Return the byte size of each tensor storage and array in `value`, keyed by address so that views count once."""
    if isinstance(value, Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    if isinstance(value, np.ndarray):
        return {value.ctypes.data: value.nbytes}
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if not isinstance(value, list | tuple):
        return {}
    return {address: size for item in value for address, size in _collect_storage_sizes(item).items()}
