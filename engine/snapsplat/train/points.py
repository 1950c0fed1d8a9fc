"""Train Splat-SAP stage 1 on L_render + gamma L_CD, and on ground-truth depth where a scene has it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import (
    create_pixel_centers,
    downsample_2x,
    is_inside_image,
    reproject_pixels,
    resize_image,
    sample_image,
)
from snapsplat.ops.planes import resample_planes
from snapsplat.ops.posed_image import DepthView
from snapsplat.ops.surfels import create_surface_gaussians
from snapsplat.procedural.priors import simulate_monocular_disparity
from snapsplat.rasterizer.rendering import render_gaussians
from snapsplat.splat_sap.point_map.alignment import AlignedPrior, DepthPrior, align_prior
from snapsplat.splat_sap.point_map.features import (
    InitialPointMap,
    InputFeatures,
    compute_input_features,
    create_grid_view,
)
from snapsplat.splat_sap.point_map.hypothesis_head import HypothesisPrediction
from snapsplat.splat_sap.point_map.network import PointMapNetwork
from snapsplat.train.chamfer import compute_chamfer_loss
from snapsplat.train.dataset import TrainingScene
from snapsplat.train.task import PerceptualLoss, TrainingTask

L1_WEIGHT, PERCEPTUAL_WEIGHT = 0.8, 0.2  # Splat-SAP's L_render = 0.8 L_1 + 0.2 L_ssim
# Loss weights, relative to the ground-truth depth loss.
RENDER_WEIGHT, CHAMFER_WEIGHT, PHOTOMETRIC_WEIGHT, ITERATION_WEIGHT, SCALE_WEIGHT = 10.0, 1.0, 0.4, 0.3, 0.3
COLOR_ERROR_SCALE = 0.06  # the L1 color difference that is as significant as 1 to 2 pixels of disparity
DEPTH_ERROR_WEIGHT = 2.0  # per median depth of error; distant points have almost no disparity
TOO_FAR_WEIGHT = 1.4  # an eroded foreground is more visible than a dilated one
TEMPERATURE = 0.07  # hypotheses whose expected errors differ by this much have optimal odds of e to 1
PRIOR_STEP_FRACTION = 0.3  # of the steps, which start from a simulated prior
RENDER_STEP_FRACTION = 0.1  # of the steps with ground-truth depth, which also render; all other steps do
# A pixel on a larger relative depth step gets the foreground's depth; otherwise its mixed color causes ghosting.
DEPTH_EDGE_FRACTION = 0.05
GAUSSIAN_SIGMA_PX, GAUSSIAN_OPACITY, EPS2D = 0.5, 0.95, 0.1


class PreparedScene:
    """A scene at the working resolution. Each view's network inputs are computed on first use."""

    def __init__(self, scene: TrainingScene, rng: np.random.Generator) -> None:
        self.geometry, self.views = scene.geometry, scene.geometry.views
        self.grid_views = [create_grid_view(view) for view in self.views]
        self.targets = [target.limit_size(max(self.views[0].confidence.shape)) for target in scene.targets]
        self.samples = [
            ViewSample(self, i, self._resample_ground_truth(scene, i), rng.spawn(1)[0]) for i in range(len(self.views))
        ]

    @cached_property
    def backgrounds(self) -> list[Tensor]:
        """Per target, the rendering of all views' stereo points."""
        gaussians = Gaussians.concatenate([_create_pixel_gaussians(view, view.inverse_depth) for view in self.views])
        near_plane = self.geometry.near_plane
        return [render_gaussians(gaussians, target.camera, near_plane, EPS2D).color for target in self.targets]

    def _resample_ground_truth(self, scene: TrainingScene, index: int) -> Float[Tensor, "h w"] | None:
        """Return the ground-truth inverse depth of view `index` at the working resolution, if `scene` has any."""
        if scene.depths is None:
            return None
        confidence = self.views[index].confidence
        height, width = confidence.shape
        inverse_depth = confidence.new_tensor(self.geometry.unit / scene.depths[index])
        inverse_depth = resize_image(inverse_depth[None], 2 * height, 2 * width, "nearest-exact")[0]
        mean, nearest = downsample_2x(inverse_depth), downsample_2x(inverse_depth, torch.maximum)
        return torch.where(nearest > (1 + DEPTH_EDGE_FRACTION) * mean, nearest, mean)


@dataclass(frozen=True, eq=False)
class ViewSample:
    """The network inputs and the losses of view `index` of a scene."""

    prepared: PreparedScene
    index: int
    true_inverse_depth: Float[Tensor, "h w"] | None  # 0 where the ray misses
    rng: np.random.Generator

    @property
    def view(self) -> DepthView:
        return self.prepared.views[self.index]

    def _compute_inputs(self, initial_map: InitialPointMap) -> InputFeatures:
        prepared, depth_range = self.prepared, self.prepared.geometry.depth_ranges[self.index]
        return compute_input_features(prepared.views, prepared.grid_views, self.index, depth_range, initial_map)

    @cached_property
    def stereo_inputs(self) -> InputFeatures:
        return self._compute_inputs(InitialPointMap(self.view.planes))

    @cached_property
    def prior_and_inputs(self) -> tuple[AlignedPrior, InputFeatures] | None:
        """A simulated prior and its network inputs. Without ground truth, it is simulated from the stereo depth."""
        inverse_depth = self.view.inverse_depth if self.true_inverse_depth is None else self.true_inverse_depth
        values = inverse_depth.new_tensor(
            simulate_monocular_disparity(inverse_depth.reciprocal().cpu().numpy(), self.rng)
        )
        depth_range = self.prepared.geometry.depth_ranges[self.index]
        prior = align_prior(self.view, depth_range, DepthPrior(values[None], values > 0))
        return None if prior is None else (prior, self._compute_inputs(prior.create_initial_map()))

    def render_image_pair(self, inverse_depth: Tensor, target_index: int) -> tuple[Tensor, Tensor]:
        """Return (rendered, expected) for a target: this view's points at `inverse_depth`, over the stereo points."""
        target, gaussians = self.prepared.targets[target_index], _create_pixel_gaussians(self.view, inverse_depth)
        output = render_gaussians(gaussians, target.camera, self.prepared.geometry.near_plane, EPS2D)
        color = torch.addcmul(output.color, 1 - output.alpha, self.prepared.backgrounds[target_index])
        return torch.where(target.mask, color, target.image), target.image

    def compute_point_errors(self, inverse_depth: Tensor, inputs: InputFeatures, target_index: int) -> Tensor:
        """Return each point's photometric error against a target, plus its depth error if there is ground truth.

        `inverse_depth` is (..., h, w), on the coarse grid or at the working resolution. Each term is bounded or
        logarithmic, so that outliers do not dominate.
        """
        size, ground_truth = max(inverse_depth.shape[-2:]), self.true_inverse_depth
        reference, target = self.view.posed_image.limit_size(size), self.prepared.targets[target_index]
        target = target if size == max(self.view.confidence.shape) else target.limit_size(size)
        # Ground truth gives a more reliable gradient than the photometric error.
        warp_depth = inverse_depth if ground_truth is None else inverse_depth.detach()
        u, v, _ = reproject_pixels(warp_depth, reference.camera, target.camera)
        color_distance = (sample_image(target.image, u, v).movedim(0, -3) - reference.image).abs().sum(-3)
        # Ignore the pixels whose stereo points project outside the target image.
        u, v, _ = reproject_pixels(
            resample_planes(self.view.planes, reference.mask)[0], reference.camera, target.camera
        )
        errors = (
            PHOTOMETRIC_WEIGHT * (color_distance / COLOR_ERROR_SCALE).log1p() * is_inside_image(u, v, target.camera)
        )
        if ground_truth is not None:
            far = self.prepared.geometry.depth_ranges[self.index].far
            expected = torch.where(ground_truth > 0, ground_truth, 0.5 * far)
            if expected.shape != reference.mask.shape:
                expected_planes = torch.cat([expected[None], self.view.planes[1:] * (ground_truth > 0)])
                expected = resample_planes(expected_planes, reference.mask)[0]
            disparity_error = (inverse_depth - expected) * (inputs.disparity_scale * size / max(ground_truth.shape))
            depth_error = (1 / inverse_depth - 1 / expected).abs() * expected.median()
            error = disparity_error.abs().log1p() + DEPTH_ERROR_WEIGHT * depth_error.clamp(max=2) * (
                expected > 0.6 * far
            )
            errors = errors + error * torch.where(disparity_error < 0, TOO_FAR_WEIGHT, 1)
        return errors * resize_image(inputs.update_mask[None].float(), *reference.mask.shape)[0]

    def compute_prediction_loss(
        self, prediction: HypothesisPrediction, inputs: InputFeatures, target_index: int
    ) -> Tensor:
        """Return the selected depth's error plus the entropy-regularized expected error over all hypotheses.

        The second term gives every logit a gradient, which converges much faster.
        """
        inverse_depths = torch.cat([prediction.hypotheses.detach(), prediction.planes[:1]])
        errors = self.compute_point_errors(inverse_depths, inputs, target_index)
        log_probabilities = prediction.logits.log_softmax(0)
        expected_errors = log_probabilities.exp() * (errors[:-1].detach() + TEMPERATURE * log_probabilities)
        return expected_errors.sum(0).mean() + errors[-1].mean()


class PointMapTask(TrainingTask):
    learning_rate = 2.5e-3

    def create_network(self, **options: Any) -> PointMapNetwork:
        return PointMapNetwork(**options)

    def prepare_scene(self, scene: TrainingScene, rng: np.random.Generator) -> PreparedScene:
        return PreparedScene(scene, rng)

    def compute_loss(
        self,
        network: PointMapNetwork,
        prepared: PreparedScene,
        completed_fraction: float,
        perceptual_loss: PerceptualLoss,
        rng: np.random.Generator,
    ) -> Tensor:
        sample = prepared.samples[rng.integers(len(prepared.samples))]
        prior_and_inputs = sample.prior_and_inputs if rng.random() < PRIOR_STEP_FRACTION else None
        prior, inputs = prior_and_inputs or (None, sample.stereo_inputs)
        view, neighbor = sample.view, prepared.views[sample.view.neighbors[0]]
        predictions, target_index = network(inputs), int(rng.integers(len(prepared.targets)))
        iteration_losses = torch.stack(
            [sample.compute_prediction_loss(prediction, inputs, target_index) for prediction in predictions]
        )
        loss = ITERATION_WEIGHT * iteration_losses.sum() + (1 - ITERATION_WEIGHT) * iteration_losses[-2:].mean()
        if sample.true_inverse_depth is None or rng.random() < RENDER_STEP_FRACTION:
            rendered, expected = sample.render_image_pair(predictions[-1].planes[0], target_index)
            l1_loss = (rendered - expected).abs().mean()
            loss = loss + RENDER_WEIGHT * (
                L1_WEIGHT * l1_loss + PERCEPTUAL_WEIGHT * perceptual_loss(rendered, expected)
            )
            loss = loss + CHAMFER_WEIGHT * compute_chamfer_loss(view, predictions[-1].planes[0], neighbor, rng)
        if prior is not None:
            # Supervise the scale head directly: the spline correction hides scale errors from the losses above.
            correction = network.predict_scale(inputs.reference, inputs.source_views[0], prior.compute_inverse_depth())
            inverse_depth = prior.compute_inverse_depth(correction)
            loss = loss + SCALE_WEIGHT * compute_chamfer_loss(view, inverse_depth, neighbor, rng)
            if sample.true_inverse_depth is not None:
                loss = loss + SCALE_WEIGHT * sample.compute_point_errors(inverse_depth, inputs, target_index).mean()
        return loss

    def compute_psnr_gain(self, network: PointMapNetwork, prepared: PreparedScene) -> float:
        sample = prepared.samples[0]
        stereo_mse, network_mse = (
            float(torch.sub(*sample.render_image_pair(inverse_depth, 0)).square().mean())
            for inverse_depth in (sample.view.inverse_depth, network(sample.stereo_inputs)[-1].planes[0])
        )
        return 10 * float(np.log10(stereo_mse / network_mse))


def _create_pixel_gaussians(view: DepthView, inverse_depth: Tensor) -> Gaussians:
    """Return the auxiliary Gaussian plane of Splat-SAP stage 1: one Gaussian per pixel of `view`."""
    coords = torch.stack(torch.broadcast_tensors(*create_pixel_centers(inverse_depth))).flatten(1)
    planes, mask = torch.cat([inverse_depth[None], view.planes[1:]]).flatten(1), view.posed_image.mask.flatten().float()
    sigma, colors = torch.full_like(mask, GAUSSIAN_SIGMA_PX), view.posed_image.image.flatten(1)
    return create_surface_gaussians(view.camera, coords, planes, sigma, GAUSSIAN_OPACITY * mask, colors)
