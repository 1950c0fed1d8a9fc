"""SubSplat's feature aggregation (key design 1): three stages of deformable attention into neighboring views."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snapsplat.networks.blocks import zero_init
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.image import (
    create_nearest_sampler,
    create_pixel_centers,
    downsample_2x,
    is_inside_image,
    reproject_pixels,
    sample_image,
)
from snapsplat.ops.posed_image import DepthView
from snapsplat.ops.surfels import compute_surface_slopes

DESCRIPTOR_SIZE = 16
DESCRIPTOR_GRID_LEVEL = 3  # the descriptor grid has 1/2^3 of the working resolution
KEY_STRIDE = 4  # working pixels per key
ATTENDED_VIEW_COUNT = 2
SAMPLING_POINT_COUNT = 4  # per attended view and stage
STAGE_OFFSET_SCALES = (1.0, 2.0, 4.0)  # of the sampling offsets, in keys: from local to global
ATTENTION_KEY_PREFIXES = ("descriptors.geometry.", "descriptors.appearance.")  # of the stages, in a weights file


class AttentionSource(NamedTuple):
    """One attended view, and the projection of each query into it."""

    values: Float[Tensor, "d *b p q"]
    u: Float[Tensor, "*b n 1"]  # in pixels of `values`
    v: Float[Tensor, "*b n 1"]
    visibility_logits: Float[Tensor, "*b n 1"]  # 0 if visible; negative if occluded or outside the image


class DeformableAttentionStage(nn.Module):
    def __init__(self, offset_scale: float) -> None:
        super().__init__()
        self.offset_scale = offset_scale
        self.sampling_head = zero_init(nn.Linear(DESCRIPTOR_SIZE, 3 * SAMPLING_POINT_COUNT))
        self.update = nn.Sequential(
            nn.Linear(2 * DESCRIPTOR_SIZE, 2 * DESCRIPTOR_SIZE),
            nn.ReLU(),
            nn.Linear(2 * DESCRIPTOR_SIZE, DESCRIPTOR_SIZE),
        )

    def forward(self, query: Float[Tensor, "*b n d"], sources: Sequence[AttentionSource]) -> Float[Tensor, "*b n d"]:
        """Update `query` with values sampled at learned offsets around its projection into each of `sources`."""
        dx, dy, logits = self.sampling_head(query).chunk(3, -1)
        base_offsets = copy_to_device([[-0.5, 0.5, -0.5, 0.5], [-0.5, -0.5, 0.5, 0.5]], query.device)
        dx, dy = (dx + base_offsets[0]) * self.offset_scale, (dy + base_offsets[1]) * self.offset_scale
        samples = torch.cat([sample_image(source.values, source.u + dx, source.v + dy) for source in sources], -1)
        # An extra logit without a value absorbs the weight of a point that no source sees.
        source_logits = [logits + source.visibility_logits for source in sources]
        weights = torch.cat([*source_logits, torch.zeros_like(logits[..., :1])], -1).softmax(-1)
        return query + self.update(torch.cat([query, (samples * weights[..., :-1]).sum(-1).movedim(0, -1)], -1))


class DescriptorNetwork(nn.Module):
    """Computes a geometry and an appearance descriptor per grid cell, from keys with `key_channels` channels."""

    def __init__(self, key_channels: int, attention: bool) -> None:
        super().__init__()
        self.geometry_query = nn.Linear(key_channels + 3, DESCRIPTOR_SIZE)
        self.appearance_query = nn.Linear(DESCRIPTOR_SIZE + 3, DESCRIPTOR_SIZE)
        self.values = nn.Linear(key_channels, 2 * DESCRIPTOR_SIZE)  # in every weights file, but only attention reads it
        self.geometry, self.appearance = (
            nn.ModuleList(map(DeformableAttentionStage, STAGE_OFFSET_SCALES if attention else ())) for _ in range(2)
        )

    @property
    def attended_view_count(self) -> int:
        return ATTENDED_VIEW_COUNT if self.geometry else 0

    def forward(
        self, view: DepthView, keys: Float[Tensor, "k *b p q"], neighbors: Sequence[tuple[DepthView, Tensor]]
    ) -> Float[Tensor, "2 d *b rows columns"]:
        """Return the geometry and appearance descriptors of `view`.

        `neighbors` has at most `attended_view_count` other views with their keys.
        """
        maps = torch.cat([view.planes, view.confidence[None], view.posed_image.image - 0.5])
        grid = downsample_2x(maps, level_count=DESCRIPTOR_GRID_LEVEL)
        grid_u, grid_v = (centers * 2**DESCRIPTOR_GRID_LEVEL for centers in create_pixel_centers(grid))
        geometry_sources: list[AttentionSource] = []
        appearance_sources: list[AttentionSource] = []
        for neighbor, neighbor_keys in neighbors:
            projection = reproject_pixels(grid[0], view.camera, neighbor.camera, (grid_u, grid_v))
            u, v, inverse_depth = (component.flatten(-2)[..., None] for component in projection)
            surface = create_nearest_sampler(u, v, neighbor.camera)(neighbor.inverse_depth)
            depth_ratio = surface / inverse_depth.clamp(min=1e-9)
            occlusion = depth_ratio.log().clamp(0, 0.2)
            visibility_logits = torch.where(is_inside_image(u, v, neighbor.camera), -30 * occlusion, -20)
            value_maps = self.values(neighbor_keys.movedim(0, -1)).movedim(-1, 0).chunk(2)
            for sources, values in zip((geometry_sources, appearance_sources), value_maps, strict=True):
                sources.append(AttentionSource(values, u.clamp(min=0) / KEY_STRIDE, v / KEY_STRIDE, visibility_logits))

        geometry_inputs = torch.cat([downsample_2x(keys), compute_surface_slopes(view.camera, grid[:3]), grid[3:4]])
        geometry = self.geometry_query(geometry_inputs.flatten(-2).movedim(0, -1))
        for stage in self.geometry:
            geometry = stage(geometry, geometry_sources)
        appearance = self.appearance_query(torch.cat([geometry, grid[4:].flatten(-2).movedim(0, -1)], -1))
        for stage in self.appearance:
            appearance = stage(appearance, appearance_sources)
        return torch.stack([geometry, appearance]).view(2, *grid.shape[1:], DESCRIPTOR_SIZE).movedim(-1, 1)
