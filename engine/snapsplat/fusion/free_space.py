"""Free-space voting: tests points against the depth maps of all views."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from snapsplat.core.cameras import Camera
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.camera_batch import transform_vectors
from snapsplat.ops.devices import copy_to_device, is_launch_bound
from snapsplat.ops.elementwise.dispatch import fuse_elementwise
from snapsplat.ops.image import create_pixel_centers, downsample_2x, max_filter, select_columns
from snapsplat.ops.posed_image import TEXTURELESS_CONFIDENCE, DepthView

MAP_LONG_SIDE = 128  # pixels; the depth maps are halved until they are at most this large
# These two are fractions of the frustum's width at the point's depth, so that they suit long and wide lenses alike.
SURFACE_TOLERANCE = 0.02  # the depth difference within which a view confirms a point
FREE_SPACE_MARGIN = 0.04  # the distance by which a point must precede a surface to violate its free space
MIN_CONFIRMATION = 1.5  # summed confidence; a point below it is unconfirmed
VIOLATIONS_PER_CONFIRMATION = 0.3  # tolerated, in summed confidence
TOLERATED_VIOLATIONS = 0.4  # in summed confidence, even without a confirmation
# Divided by the view count and added: among few views, a removed pixel leaves a hole that no other view fills.
FEW_VIEW_TOLERANCE = 5.0
MAX_COLOR_DISTANCE = 0.4  # summed over RGB; a view that sees a point in a more distant color contradicts it
CLEARANCE_DEPTH_RATIO = 0.9  # the radius around a camera that is presumed empty, relative to its nearest surfaces
BACKGROUND_DEPTH_RATIO = 1.3  # beyond this multiple of a view's farthest matched depth, its depths are arbitrary
# A camera orbits its subject if this fraction of the cameras see it, from directions whose mean is at most this long.
MIN_ORBIT_VIEW_FRACTION, MAX_ORBIT_MEAN_DIRECTION = 0.6, 0.8
ORBIT_NEIGHBOR_RANK = 3  # the gap around a camera reaches to this nearest camera
ORBIT_GAP_DEPTH_RATIO = 0.97  # the gap ends at this fraction of the camera's nearest matched depth
ORBIT_GAP_REAR_RATIO = 0.5  # and begins this far behind the camera, relative to the subject's distance
PAIRS_PER_CHUNK, PAIRS_PER_GPU_CHUNK = 1 << 17, 1 << 23  # of a view and a point


class Votes(NamedTuple):
    """Per point, sums over the views, weighted by their confidence."""

    confirmations: Float[Tensor, " n"]
    violations: Float[Tensor, " n"]  # less the tolerance for few views
    is_near_camera: Bool[Tensor, " n"]
    is_in_orbit_gap: Bool[Tensor, " n"]  # between an orbited subject and a viewpoint among the cameras

    @property
    def is_seen_through(self) -> Bool[Tensor, " n"]:
        """Depth maps contradict it, or it is unconfirmed and would hide the subject of an orbit."""
        is_contradicted = self.violations > VIOLATIONS_PER_CONFIRMATION * self.confirmations + TOLERATED_VIOLATIONS
        return is_contradicted | self.hides_subject

    @property
    def hides_subject(self) -> Bool[Tensor, " n"]:
        return self.is_in_orbit_gap & (self.confirmations < MIN_CONFIRMATION)

    @property
    def is_obstructing(self) -> Bool[Tensor, " n"]:
        """Unconfirmed and near a camera. No image shows the space between adjacent cameras, so none can vote on it."""
        return self.is_near_camera & (self.confirmations < MIN_CONFIRMATION)


class ViewColumns(NamedTuple):
    """The parameters of the voting views, each views x 1."""

    widths: Tensor
    heights: Tensor
    strides: Tensor  # this and `offsets` locate a view's pixels in the table of maps
    offsets: Tensor
    frustum_widths: Tensor  # at a depth of 1
    clearances: Tensor
    subject_depths: Tensor
    gap_depths: Tensor
    gap_radii: Tensor  # 0 unless the camera orbits its subject


class FreeSpace:
    """Tests points against the depth maps of all `views` at once, and against a clearance around each camera."""

    def __init__(self, views: Sequence[DepthView]) -> None:
        device, rows, offset = views[0].planes.device, [], 0
        maps, statistics = zip(
            *map_view_batches(_create_vote_maps, lambda i: (views[i],), len(views), device), strict=True
        )
        for view, layers in zip(views, maps, strict=True):
            camera, level_count = view.camera, compute_halving_count(view.camera)
            projection = camera.projection * np.array([[0.5**level_count], [0.5**level_count], [1]])
            size = np.array([camera.width, camera.height]) / 2**level_count
            frustum_width = min(1, max(camera.width / camera.fx, camera.height / camera.fy))
            rows.append([*projection.flat, *camera.position, *size, layers.shape[2], offset, frustum_width])
            offset += layers.shape[1:].numel()
        table, self._maps = copy_to_device(rows, device), torch.cat([layers.flatten(1) for layers in maps], 1)
        self._projections, self._positions = table[:, :12].view(-1, 3, 4), table[:, 12:15]
        layout = table[:, 15:].T[..., None].unbind()
        self._sizes = layout[:2]
        matched_ranges, min_inverse_depths = torch.stack(statistics).flatten(1).split(2, 1)
        clearances, gap_depths = (r / matched_ranges[:, 1:] for r in (CLEARANCE_DEPTH_RATIO, ORBIT_GAP_DEPTH_RATIO))
        subject_depths = 1 / matched_ranges.mean(1, keepdim=True)
        gap_radii = self._compute_gap_radii(subject_depths)
        self._columns = ViewColumns._make([*layout, clearances, subject_depths, gap_depths, gap_radii])
        # From any camera, this depth lies beyond every other camera and most surfaces.
        far_depth = 1 / min_inverse_depths.median()
        self.background_depth = far_depth + 4 * self._positions.norm(dim=1).max()

    @property
    def has_orbit(self) -> bool:
        return bool(self._columns.gap_radii.any())

    def _compute_gap_radii(self, subject_depths: Float[Tensor, "view 1"]) -> Float[Tensor, "view 1"]:
        """Return the distance to the adjacent cameras for each camera that orbits its subject, and 0 for the others."""
        subjects = self._positions + self._projections[:, 2, :3] * subject_depths
        is_seen = _test_frustums(self._project_points(subjects), *self._sizes)
        directions = normalize(self._positions[:, None] - subjects, dim=2) * is_seen[..., None]
        is_surrounded = directions.sum(0).norm(dim=1) < MAX_ORBIT_MEAN_DIRECTION * is_seen.sum(0)
        is_orbiting = is_surrounded & (is_seen.float().mean(0) > MIN_ORBIT_VIEW_FRACTION)
        spacings = torch.cdist(self._positions, self._positions).sort().values
        return (spacings[:, min(ORBIT_NEIGHBOR_RANK, len(spacings) - 1)] * is_orbiting)[:, None]

    def _project_points(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "3 view n"]:
        """Return the homogeneous pixel coordinates in each view."""
        return (self._projections[..., :3] @ points.T + self._projections[..., 3:]).transpose(0, 1)

    def is_in_any_frustum(self, points: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
        return _test_frustums(self._project_points(points), *self._sizes).any(0)

    def count_votes(self, points: Float[Tensor, "n 3"], colors: Float[Tensor, "3 n"] | None = None) -> Votes:
        """Count the views that confirm each of `points`, and those that see through it.

        With `colors`, a view that sees a point on its surface in another color counts as a violation too.
        """
        pair_count = PAIRS_PER_GPU_CHUNK if is_launch_bound(points.device) else PAIRS_PER_CHUNK
        chunk_size = max(1, pair_count // len(self._positions))
        chunks = (slice(start, start + chunk_size) for start in range(0, max(1, len(points)), chunk_size))
        votes = [self._count_chunk(points[chunk], None if colors is None else colors[:, chunk]) for chunk in chunks]
        return Votes(*map(torch.cat, zip(*votes, strict=True))) if len(votes) > 1 else votes[0]

    def _count_chunk(self, points: Float[Tensor, "n 3"], colors: Float[Tensor, "3 n"] | None) -> Votes:
        maps, colors = (self._maps[:3], None) if colors is None else (self._maps, colors[:, None])
        distances = torch.cdist(self._positions, points)
        votes = _compute_view_votes(self._project_points(points), distances, maps, colors, self._columns)
        violations = votes.violations.sum(0) - FEW_VIEW_TOLERANCE / len(self._positions)
        return Votes(votes.confirmations.sum(0), violations, votes.is_near_camera.any(0), votes.is_in_orbit_gap.any(0))

    def compute_pixel_mask(self, view: DepthView) -> Bool[Tensor, "*b h w"]:
        """Return which of the view's pixels lie in free space, from the nearest and farthest depth of each block.

        The cameras' clearance applies only to arbitrary depths: a textureless wall near a camera is unconfirmed too.
        """
        level_count, (height, width) = compute_halving_count(view.camera), view.inverse_depth.shape[-2:]
        extremes = torch.stack(
            [downsample_2x(view.inverse_depth, op, level_count) for op in (torch.maximum, torch.minimum)]
        )
        block_size, colors = (
            2**level_count,
            downsample_2x(view.posed_image.image, level_count=level_count).flatten(1).repeat(1, 2),
        )
        u, v = (centers * block_size for centers in create_pixel_centers(extremes))
        votes = self.count_votes(unproject_pixels(view.camera, u, v, extremes), colors)
        farthest = compute_matched_range(view.inverse_depth.flatten(-2), compute_match_confidence(view).flatten(-2))[0]
        is_arbitrary = (extremes * BACKGROUND_DEPTH_RATIO < farthest[..., None, None]).flatten()
        is_free = (votes.is_seen_through | (votes.is_obstructing & is_arbitrary)).view_as(extremes)
        blocks = torch.cat([is_free, extremes.mean(0, keepdim=True)])
        blocks = blocks.repeat_interleave(block_size, -2).repeat_interleave(block_size, -1)[..., :height, :width]
        return torch.where(view.inverse_depth > blocks[2], blocks[0], blocks[1]) > 0


@fuse_elementwise(projected=1)
def _test_frustums(projected: Float[Tensor, "3 view n"], widths: Tensor, heights: Tensor) -> Bool[Tensor, "view n"]:
    return _divide_by_depth(projected, widths, heights)[2]


def _divide_by_depth(projected: Tensor, widths: Tensor, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return u, v and whether the point is in the frustum."""
    x, y, depth = projected
    u, v = x / depth, y / depth
    return u, v, (depth > 0) & (u > 0) & (u < widths) & (v > 0) & (v < heights)


@fuse_elementwise(projected=1, maps=1, colors=1)
def _compute_view_votes(
    projected: Float[Tensor, "3 view n"],
    distances: Float[Tensor, "view n"],
    maps: Float[Tensor, "c m"],
    colors: Float[Tensor, "3 1 n"] | None,
    views: ViewColumns,
) -> Votes:
    """Return the votes of each view on each point, before their sum over the views."""
    (u, v, is_inside), depth = _divide_by_depth(projected, views.widths, views.heights), projected[2]
    indices = torch.where(is_inside, v.floor() * views.strides + u.floor() + views.offsets, 0).int()
    samples = select_columns(maps, indices)
    nearest_surface, inverse_depth, confidence = samples[0], samples[1], samples[2] * is_inside
    depth_error = (depth * inverse_depth - 1) / views.frustum_widths
    confirms = depth_error.abs() < SURFACE_TOLERANCE
    violates = depth * nearest_surface < 1 - FREE_SPACE_MARGIN * views.frustum_widths
    if colors is not None:
        differs = (samples[3:] - colors).abs_().sum(0) > MAX_COLOR_DISTANCE
        confirms, violates = confirms & ~differs, violates | (differs & (depth_error < SURFACE_TOLERANCE))
    is_near_camera = distances < views.clearances
    # A gap is a cone around the optical axis, with its apex at the subject and its radius at the camera.
    relative_depth, axis_distances = depth / views.subject_depths, (distances.square_() - depth.square()).clamp_(min=0)
    is_in_cone = axis_distances.sqrt_() < views.gap_radii * (1 - relative_depth)
    is_in_gap = is_in_cone & (depth < views.gap_depths) & (relative_depth > -ORBIT_GAP_REAR_RATIO)
    return Votes(confidence * confirms, confidence * violates, is_near_camera, is_in_gap)


def _create_vote_maps(view: DepthView) -> tuple[Float[Tensor, "6 *b p q"], Float[Tensor, "3 *b 1 1"]]:
    """Return the view's small maps, and its matched range followed by its lowest inverse depth.

    The maps are the nearest surface around each pixel, the inverse depth, the match confidence and the color.
    """
    level_count = compute_halving_count(view.camera)
    inverse_depth = torch.where(view.posed_image.mask, view.inverse_depth, torch.inf)
    nearest_surface = max_filter(downsample_2x(inverse_depth, torch.maximum, level_count), 1)
    averaged_maps = torch.cat([view.planes[:1], compute_match_confidence(view)[None], view.posed_image.image])
    maps = torch.cat([nearest_surface[None], downsample_2x(averaged_maps, level_count=level_count)])
    inverse_depth, confidence = maps[1:3].flatten(-2)
    statistics = torch.stack([*compute_matched_range(inverse_depth, confidence), inverse_depth.amin(-1)])
    return maps, statistics[..., None, None]


def unproject_pixels(camera: Camera, u: Tensor, v: Tensor, inverse_depth: Tensor) -> Float[Tensor, "n 3"]:
    """Return the world points at pixel coordinates `u` and `v`, which broadcast against `inverse_depth`."""
    return transform_vectors(lambda c: c.pose[:3], camera, _compute_local_points(camera, u, v, inverse_depth))


@fuse_elementwise()
def _compute_local_points(camera: Camera, u: Tensor, v: Tensor, inverse_depth: Tensor) -> Tensor:
    depth = inverse_depth.reciprocal()
    return torch.stack([(u - camera.cx) / camera.fx * depth, (v - camera.cy) / camera.fy * depth, depth])


def compute_halving_count(camera: Camera) -> int:
    """Return how often the camera's image must be halved to fit MAP_LONG_SIDE."""
    return ((max(camera.width, camera.height) - 1) // MAP_LONG_SIDE).bit_length()


def compute_match_confidence(view: DepthView) -> Float[Tensor, "h w"]:
    """Return the photometric part of the view's confidence, from 0 to 1."""
    return ((view.confidence - TEXTURELESS_CONFIDENCE) / (1 - TEXTURELESS_CONFIDENCE)).clamp_(min=0)


def compute_matched_range(
    inverse_depth: Float[Tensor, "*b n"], confidence: Float[Tensor, "*b n"]
) -> tuple[Tensor, Tensor]:
    """Return the confidence-weighted mean of `inverse_depth`, minus and plus 1.5 standard deviations."""
    weight = confidence + 1e-6
    weight /= weight.sum(-1, keepdim=True)
    mean = (weight * inverse_depth).sum(-1)
    deviation = 1.5 * (weight * (inverse_depth - mean[..., None]).square()).sum(-1).sqrt()
    return mean - deviation, mean + deviation
