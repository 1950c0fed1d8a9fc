"""Decides which black or sky-colored regions are background, and which are surfaces, from all views together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.ops.batching import map_view_batches
from snapsplat.ops.devices import copy_to_device
from snapsplat.ops.posed_image import TEXTURELESS_CONFIDENCE, PosedImage
from snapsplat.stereo.background_mask import classify_background_colors, is_sky_blue
from snapsplat.stereo.outline import OUTLINE_WIDTH_PX, CoarseDepthMap, Mask, Outline, get_border_pixels
from snapsplat.stereo.patchmatch import PyramidPass, estimate_depth_maps
from snapsplat.stereo.stereo_view import compute_disparity_scale
from snapsplat.stereo.view_graph import InverseDepthRange

COARSE_LONG_SIDE_PX = 128  # all sizes in pixels are at this resolution
COARSE_PASSES = PyramidPass(1, True, 0), PyramidPass(1, False, 1)
MIN_MATCH_CONFIDENCE = TEXTURELESS_CONFIDENCE + 0.3
MAX_COARSE_SKY_CONTRAST = 0.04  # the range of green in a 3 x 3 window
MIN_REGION_WIDTH_PX = 3
REGION_MARGIN_PX = 3
MIN_BACKDROP_BORDER_FRACTION = 1 / 3  # of an image's border; an object that the border crops covers less
MIN_BACKDROP_VIEW_FRACTION = 0.15  # that fraction is averaged over this many of the views, and over at least two
MIN_SKY_TOP_FRACTION = 0.15  # of the top row, for a view to count as evidence of sky
MIN_SKY_VOTE = 1 / 3  # the fraction of the large sky-colored regions that must be blue or have a skyline
MIN_SKY_VIEW_FRACTION = 0.2  # with sky in this many views, white at the top of others is sky, not a ceiling
MAX_GAP_DROP_PX = 8  # by which a gap in foliage may begin below the open sky
MIN_BLUE_FRACTION = 0.25  # of a region, for it to count as blue
MAX_SKYLINE_BRIGHTNESS_RATIO = 0.75  # of what borders a white sky, to that sky, which is the light source
MAX_BRIGHTER_FRACTION = 0.03  # of the rest of the image, than a white sky
MIN_CLOUD_BLUE = 0.95  # for white to count as sky without evidence in its own view
MIN_ISLAND_DEPTH_RATIO = 0.25  # of an island's inverse depth to the range's near bound; clouds are farther


class Candidates(NamedTuple):
    """The connected regions of a view that have a background's color."""

    black_regions: list[Mask]
    sky_regions: list[Mask]
    colors: NDArray[np.float32]  # h x w x RGB
    gray: NDArray[np.float32]
    is_blue: Mask


@dataclass(frozen=True, eq=False)
class SkyRegion:
    """A sky-colored region that reaches the top of its image."""

    mask: Mask
    is_large: bool
    is_blue: bool
    is_bright: bool
    is_light_source: bool
    is_wall: bool
    has_skyline: bool


def find_background_regions(
    images: Sequence[PosedImage], neighbors: Sequence[Sequence[int]], depth_ranges: Sequence[InverseDepthRange]
) -> list[PosedImage]:
    """Return `images` with their `background_regions`, or unchanged if none has a black backdrop or sky."""
    results = map_view_batches(_create_coarse_maps, lambda i: (images[i],), len(images), images[0].image.device)
    candidates = [_find_candidates(maps.cpu().numpy()) for _, maps in results]
    black_regions = [view.black_regions for view in candidates]
    if not _is_backdrop(black_regions) and not any(_may_show_sky(view) for view in candidates):
        return list(images)

    depth_maps = _estimate_coarse_depth_maps([image for image, _ in results], neighbors, depth_ranges)
    black_regions = [
        [region for region in regions if not Outline(region, depth_map).is_occluding()]
        for regions, depth_map in zip(black_regions, depth_maps, strict=True)
    ]
    if not _is_backdrop(black_regions):
        black_regions = [[] for _ in images]
    sky_regions = _select_sky(
        [_describe_sky_regions(*view) for view in zip(candidates, depth_maps, depth_ranges, strict=True)]
    )
    if not any(black_regions + sky_regions):
        return list(images)
    return [
        _attach_regions(image, black, sky + _find_sky_gaps(view, depth_map, sky))
        for image, view, depth_map, black, sky in zip(
            images, candidates, depth_maps, black_regions, sky_regions, strict=True
        )
    ]


def _create_coarse_maps(image: PosedImage) -> tuple[PosedImage, Float[Tensor, "6 *b h w"]]:
    """Return `image` at the coarse resolution, and its colors stacked with its black, sky-colored and blue pixels."""
    coarse = image.limit_size(COARSE_LONG_SIDE_PX)
    color_classes = classify_background_colors(coarse, MAX_COARSE_SKY_CONTRAST)
    return coarse, torch.cat([coarse.image, color_classes, is_sky_blue(coarse.image)[None]])


def _find_candidates(maps: NDArray[np.float32]) -> Candidates:
    colors, (is_black, is_sky, is_blue) = np.moveaxis(maps[:3], 0, -1), maps[3:] > 0
    return Candidates(_split_regions(is_black), _split_regions(is_sky), colors, colors.mean(2), is_blue)


def _split_regions(mask: Mask) -> list[Mask]:
    """Return the connected components of `mask`, without the parts narrower than MIN_REGION_WIDTH_PX."""
    kernel = np.ones((MIN_REGION_WIDTH_PX, MIN_REGION_WIDTH_PX), np.uint8)
    count, labels = cv2.connectedComponents(cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, kernel))
    return [labels == label for label in range(1, count)]


def _is_backdrop(black_regions: Sequence[Sequence[Mask]]) -> bool:
    """Return whether the views' `black_regions` surround the subject. If so, those within it are openings."""
    fractions = [sum(get_border_pixels(region).mean() for region in regions) for regions in black_regions]
    view_count = max(2, int(MIN_BACKDROP_VIEW_FRACTION * len(fractions)))
    return bool(np.sort(fractions)[-view_count:].mean() > MIN_BACKDROP_BORDER_FRACTION)


def _may_show_sky(view: Candidates) -> bool:
    return any(_is_large(r) and (_is_blue(view, r) or _is_light_source(view, r)) for r in view.sky_regions)


def _is_large(region: Mask) -> bool:
    return bool(region[0].mean() > MIN_SKY_TOP_FRACTION)


def _is_blue(view: Candidates, region: Mask) -> bool:
    return bool(view.is_blue[region].mean() > MIN_BLUE_FRACTION)


def _is_light_source(view: Candidates, region: Mask) -> bool:
    """Return whether `region` is the brightest part of the image, and far brighter than most of what borders it."""
    inner_mask, outer_mask = (_dilate_mask(region, factor * OUTLINE_WIDTH_PX) for factor in (1, 2))
    border, brightness = view.gray[outer_mask & ~inner_mask], np.percentile(view.gray[region], 90)
    if not border.size or np.median(border) > MAX_SKYLINE_BRIGHTNESS_RATIO * brightness:
        return False
    return bool(np.mean(view.gray[~inner_mask] > brightness + MAX_COARSE_SKY_CONTRAST) < MAX_BRIGHTER_FRACTION)


def _dilate_mask(mask: Mask, radius: int) -> Mask:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)) > 0


def _estimate_coarse_depth_maps(
    images: Sequence[PosedImage], neighbors: Sequence[Sequence[int]], depth_ranges: Sequence[InverseDepthRange]
) -> list[CoarseDepthMap]:
    estimates, depth_maps = estimate_depth_maps(images, neighbors, depth_ranges, NULL_PROGRESS, COARSE_PASSES), []
    for image, estimate, indices in zip(images, estimates, neighbors, strict=True):
        planes, confidence = estimate.planes.cpu().numpy(), estimate.confidence.cpu().numpy()
        scale = float(compute_disparity_scale(image.camera, images[indices[0]].camera))
        depth_maps.append(
            CoarseDepthMap(image.camera, planes, confidence > 0, confidence > MIN_MATCH_CONFIDENCE, scale)
        )
    return depth_maps


def _describe_sky_regions(
    view: Candidates, depth_map: CoarseDepthMap, depth_range: InverseDepthRange
) -> list[SkyRegion]:
    """Return the view's sky-colored regions at the top, except the objects, which occlude their surroundings."""
    outlines = [Outline(mask, depth_map) for mask in view.sky_regions if mask[0].any()]
    return [
        SkyRegion(
            outline.region,
            is_large=_is_large(outline.region),
            is_blue=_is_blue(view, outline.region),
            is_bright=bool(np.median(view.colors[outline.region, 2]) > MIN_CLOUD_BLUE),
            is_light_source=_is_light_source(view, outline.region),
            is_wall=outline.meets_floor() or outline.has_attached_island(MIN_ISLAND_DEPTH_RATIO * depth_range.near),
            has_skyline=outline.is_skyline(),
        )
        for outline in outlines
        if not outline.is_occluding()
    ]


def _select_sky(view_regions: Sequence[Sequence[SkyRegion]]) -> list[list[Mask]]:
    """Return each view's sky. The views vote, since one that sees only a straight roof cannot rule out a ceiling."""
    voters = [r for regions in view_regions for r in regions if r.is_large and (r.is_blue or r.is_light_source)]
    accepted = [region for region in voters if not region.is_wall and (region.is_blue or region.has_skyline)]
    if 2 * sum(region.is_wall for region in voters) >= len(voters) or len(accepted) < MIN_SKY_VOTE * len(voters):
        accepted = []
    if len(accepted) > MIN_SKY_VIEW_FRACTION * len(view_regions):
        all_regions = (region for regions in view_regions for region in regions if not region.is_wall)
        accepted = [region for region in all_regions if region.is_blue or region.is_bright or region.is_light_source]
    return [[region.mask for region in regions if region in accepted] for regions in view_regions]


def _find_sky_gaps(view: Candidates, depth_map: CoarseDepthMap, sky_regions: Sequence[Mask]) -> list[Mask]:
    """Return the enclosed regions, such as those between branches, that have the color and the rows of the sky."""
    if not sky_regions:
        return []
    sky = np.logical_or.reduce(sky_regions)
    color, last_row = np.median(view.colors[sky], 0), np.flatnonzero(sky.any(1))[-1]
    return [
        mask
        for mask in view.sky_regions
        if not mask[0].any()
        and mask[: last_row + MAX_GAP_DROP_PX].any()
        and np.abs(np.median(view.colors[mask], 0) - color).max() < MAX_COARSE_SKY_CONTRAST
        and not Outline(mask, depth_map).is_occluding()
    ]


def _attach_regions(image: PosedImage, black_regions: Sequence[Mask], sky_regions: Sequence[Mask]) -> PosedImage:
    """Return `image` with the union of each kind's regions, dilated by REGION_MARGIN_PX and resized to it."""
    camera = image.camera
    masks = np.zeros((2, camera.height, camera.width), np.uint8)
    for mask, regions in zip(masks, (black_regions, sky_regions), strict=True):
        if regions:
            union = _dilate_mask(np.logical_or.reduce(regions), REGION_MARGIN_PX).astype(np.uint8)
            mask[:] = cv2.resize(union, (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(image, background_regions=copy_to_device(masks, image.image.device).to(torch.bool))
