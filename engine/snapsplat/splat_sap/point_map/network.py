"""The affine transform of Splat-SAP stage 1, X' = S X + T: an MLP predicts the scale S, and a GRU the translation T."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, relu

from snapsplat.networks.blocks import PointwiseLinear, ResidualUNet, softsign, upsample_like, zero_init
from snapsplat.ops.image import max_filter, min_filter, push_pull_fill, resize_image
from snapsplat.ops.planes import Planes, resample_planes
from snapsplat.splat_sap.point_map.features import (
    COARSE_CHANNEL_COUNT,
    FINE_CHANNEL_COUNT,
    InputFeatures,
    warp_source_maps,
)
from snapsplat.splat_sap.point_map.hypothesis_head import HypothesisHead, HypothesisPrediction
from snapsplat.stereo.stereo_view import StereoView, compute_disparity_scale

IMAGE_FEATURE_DIM, HIDDEN_DIM, FINE_DIM, TOKEN_DIM = 6, 32, 16, 16
CONTEXT_CHANNEL_COUNTS = (HIDDEN_DIM, 48, 64, 64)
COARSE_DILATIONS, FINE_DILATIONS = (8, 4, 2, 1), (3, 1)  # distance to the neighbor hypotheses, per iteration
COARSE_EXTRA_HYPOTHESIS_COUNT, FINE_EXTRA_HYPOTHESIS_COUNTS = 4, (3, 1)
TOKEN_GRID_SIZE = 8  # attention tokens along each image side
FREQUENCY_COUNT = 4  # octaves of the positional encoding
MAX_SCALE_CORRECTION = 0.05  # relative, per axis


class ScaleHead(nn.Module):
    """Splat-SAP's scale equation: S = MLP(self-attention, cross-attention, PE(focal length, baseline))."""

    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Linear(IMAGE_FEATURE_DIM + 3, TOKEN_DIM)
        self.self_attention = nn.MultiheadAttention(TOKEN_DIM, 2)
        self.cross_attention = nn.MultiheadAttention(TOKEN_DIM, 2)
        self.mlp = nn.Sequential(
            nn.Linear(2 * TOKEN_DIM + 4 * FREQUENCY_COUNT, 32), nn.ReLU(), zero_init(nn.Linear(32, 3))
        )

    def forward(
        self, reference_maps: Tensor, source_maps: Tensor, focal_length: float, baseline: float
    ) -> Float[Tensor, " 3"]:
        """`focal_length` is in image widths, and `baseline` in median scene depths."""
        reference, source = (
            self.token_embedding(adaptive_avg_pool2d(maps, TOKEN_GRID_SIZE).flatten(1).T)
            for maps in (reference_maps, source_maps)
        )
        frequencies = reference_maps.new_tensor(range(FREQUENCY_COUNT)).exp2()
        angles = (reference_maps.new_tensor([focal_length, baseline]).log()[:, None] * frequencies).flatten()
        self_features = self.self_attention(reference, reference, reference)[0].mean(0)
        cross_features = self.cross_attention(reference, source, source)[0].mean(0)
        features = torch.cat([self_features, cross_features, angles.sin(), angles.cos()])
        return 1 + MAX_SCALE_CORRECTION * self.mlp(features).tanh()


class PointMapNetwork(nn.Module):
    """Translates each point along its camera ray: with a GRU on a coarse grid, and then per working pixel."""

    def __init__(self) -> None:
        super().__init__()
        # The order of these assignments fixes the parameter indices in a checkpoint's optimizer state.
        self.encoder = nn.Conv2d(3, IMAGE_FEATURE_DIM, 3, padding=1, padding_mode="replicate")
        self.scale_head = ScaleHead()
        self.stem = PointwiseLinear(IMAGE_FEATURE_DIM + COARSE_CHANNEL_COUNT, HIDDEN_DIM)
        self.context_unet = ResidualUNet(CONTEXT_CHANNEL_COUNTS)
        self.input_projection = PointwiseLinear(IMAGE_FEATURE_DIM + 3 + COARSE_EXTRA_HYPOTHESIS_COUNT + 4, HIDDEN_DIM)
        self.update_conv = nn.Conv2d(HIDDEN_DIM, HIDDEN_DIM, 3, padding=1)
        self.gates = PointwiseLinear(2 * HIDDEN_DIM, 2 * HIDDEN_DIM)
        self.candidate = PointwiseLinear(2 * HIDDEN_DIM, HIDDEN_DIM)
        self.confidence_head = zero_init(PointwiseLinear(HIDDEN_DIM, 1, planar=True))
        self.coarse_head = HypothesisHead(HIDDEN_DIM, COARSE_EXTRA_HYPOTHESIS_COUNT)
        self.coarse_to_fine = PointwiseLinear(HIDDEN_DIM, FINE_DIM)
        self.fine_projection = PointwiseLinear(FINE_CHANNEL_COUNT + 2, FINE_DIM)
        self.fine_unet = ResidualUNet((FINE_DIM, 24))
        self.fine_heads = nn.ModuleList(HypothesisHead(FINE_DIM, count) for count in FINE_EXTRA_HYPOTHESIS_COUNTS)

    def predict_scale(
        self, reference: StereoView, source: StereoView, prior_inverse_depth: Float[Tensor, "h w"]
    ) -> Float[Tensor, " 3"]:
        """Return scale factors along the camera axes that correct the robustly aligned `prior_inverse_depth`."""
        median = float(reference.inverse_depth.median())

        def compute_token_maps(view: StereoView, inverse_depth: Tensor) -> Tensor:
            stereo_residual = softsign(30 * (view.inverse_depth / inverse_depth).log()) * view.confidence
            depth_features = torch.stack([(inverse_depth / median).log(), view.confidence, stereo_residual])
            return torch.cat([self._encode_image(view), depth_features])

        coarse_prior = resize_image(prior_inverse_depth[None], *reference.gray.shape)[0]
        token_maps = compute_token_maps(reference, coarse_prior), compute_token_maps(source, source.inverse_depth)
        camera = reference.camera
        baseline = compute_disparity_scale(camera, source.camera) / camera.fx * median
        return self.scale_head(*token_maps, camera.fx / camera.width, baseline)

    def forward(self, inputs: InputFeatures) -> list[HypothesisPrediction]:
        """Return the prediction of each coarse and fine iteration. The last one is the result."""
        reference, (planes, stereo_planes, prior_planes) = inputs.reference, inputs.coarse_planes
        features = self._encode_image(reference)
        disparity_scale = compute_disparity_scale(reference.camera, inputs.source_views[0].camera)
        source_maps = [
            torch.cat([source.inverse_depth[None], self._encode_image(source), source.confidence[None]])
            for source in inputs.source_views
        ]
        context = self.context_unet(self.stem(torch.cat([features, inputs.coarse_features])[None]))
        hidden, predictions = context.tanh(), []
        for dilation in COARSE_DILATIONS:
            # Two hypotheses are interpolated from confident cells: their planes, and their offsets to stereo depth.
            stereo_reliability = 0.001 + inputs.coarse_features[0].square() * reference.texture
            confidence = (3 * self.confidence_head(hidden)[0, 0] - 1).sigmoid() * stereo_reliability
            inverse_depth = planes[0]
            filled = push_pull_fill(torch.cat([planes, stereo_planes[:1] - planes[:1]]), confidence.clamp(max=1))
            offset_planes = torch.cat([planes[:1] + filled[3:], planes[1:]])
            extra_planes = torch.stack([filled[:3], offset_planes, prior_planes, stereo_planes])
            context_depths = torch.stack(
                [min_filter(inverse_depth, dilation), max_filter(inverse_depth, dilation), inputs.coarse_planes[0, 0]]
            )
            disparity_offsets = softsign(
                (torch.cat([extra_planes[:, 0].detach(), context_depths]) - inverse_depth) * disparity_scale
            )
            matching_features = _compute_matching_features(
                inputs, features, source_maps, inverse_depth, disparity_scale
            )
            dilation_encoding = torch.full_like(disparity_offsets[:1], dilation / 4 - 1)
            x = self.input_projection(torch.cat([matching_features, disparity_offsets, dilation_encoding])[None])
            x = relu(_normalize_channels(self.update_conv(relu(x + context))))
            update_gate, reset_gate = self.gates(torch.cat([hidden, x], 1)).sigmoid().chunk(2, 1)
            hidden = torch.lerp(self.candidate(torch.cat([reset_gate * hidden, x], 1)).tanh(), hidden, update_gate)
            image = reference.posed_image.image
            predictions.append(self.coarse_head(hidden, image, planes, extra_planes, dilation, disparity_scale))
            planes = predictions[-1].planes.detach()
        return predictions + self._refine_pixels(inputs, hidden, predictions[-1].planes)

    def _encode_image(self, view: StereoView) -> Float[Tensor, "f a b"]:
        return self.encoder(4 * view.posed_image.image - 2).tanh()

    def _refine_pixels(
        self, inputs: InputFeatures, hidden: Tensor, coarse_planes: Planes
    ) -> list[HypothesisPrediction]:
        """Select per pixel between the upsampled coarse translation and nearby depths, which localizes depth edges."""
        (initial_planes, stereo_planes), disparity_scale = inputs.fine_planes, inputs.disparity_scale
        translation = resize_image(coarse_planes[:1] - inputs.coarse_planes[0, :1], *initial_planes.shape[1:])
        translated_planes = torch.cat([initial_planes[:1] + translation, initial_planes[1:]])
        extra_planes = torch.stack([translated_planes, resample_planes(coarse_planes, initial_planes), stereo_planes])
        disparity_offsets = softsign((extra_planes[:2, 0].detach() - initial_planes[0]) * disparity_scale)
        x = self.fine_projection(torch.cat([inputs.fine_features, disparity_offsets])[None])
        x = self.fine_unet(x + upsample_like(self.coarse_to_fine(hidden), x))
        first = self.fine_heads[0](x, inputs.image, initial_planes, extra_planes, FINE_DILATIONS[0], disparity_scale)
        second = self.fine_heads[1](
            x, inputs.image, first.planes.detach(), initial_planes[None], FINE_DILATIONS[1], disparity_scale
        )
        return [first, second]


def _compute_matching_features(
    inputs: InputFeatures, features: Tensor, source_maps: list[Tensor], inverse_depth: Tensor, disparity_scale: float
) -> Tensor:
    """Average over the source views: feature difference, source confidence, in-image mask and disparity offset."""
    per_source = []
    for source, maps in zip(inputs.source_views, source_maps, strict=True):
        samples, is_inside, offset = warp_source_maps(
            inverse_depth, inputs.reference.camera, source.camera, maps, disparity_scale
        )
        feature_difference = 2 * (samples[:-1] - features).abs()
        per_source.append(torch.cat([feature_difference, torch.stack([samples[-1], is_inside, offset])]) * is_inside)
    return torch.stack(per_source).mean(0)


def _normalize_channels(maps: Tensor) -> Tensor:
    """Apply layer normalization per cell, independent of image size. It keeps the gates from saturating in training."""
    return layer_norm(maps.permute(0, 2, 3, 1), maps.shape[1:2]).permute(0, 3, 1, 2)
