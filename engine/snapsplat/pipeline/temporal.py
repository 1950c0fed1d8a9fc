"""Solves a sequence frame from its keyframe: static regions keep the keyframe's pixels and depth.

A frame depends only on its keyframe, so errors do not accumulate, and frames can be solved in any order.
"""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.core.views import LoadedImage
from snapsplat.ops.cpu.threads import map_views
from snapsplat.ops.image import box_blur, downsample_2x, max_filter, min_filter, resize_image
from snapsplat.ops.posed_image import DepthView, PosedImage
from snapsplat.stereo.background_mask import propagate_background_regions
from snapsplat.stereo.patchmatch import UNVERIFIED_CONFIDENCE, PyramidPass, estimate_depth_maps
from snapsplat.stereo.solve import Geometry
from snapsplat.stereo.view_graph import InverseDepthRange, build_view_graph

# Change detection. Color differences are in sRGB units from 0 to 1.
MIN_NOISE_LEVEL, MAX_NOISE_LEVEL = 0.002, 0.015  # bounds of the median difference, which estimates the noise
NOISE_THRESHOLD_FACTOR = 2.5
LUMA_WEIGHTS = (0.3, 0.59, 0.11)
CHROMA_WEIGHT = 0.35  # below 1, because video compression adds chroma artifacts
EDGE_NOISE_FRACTION = 0.08  # of the local contrast, added to the threshold: compression shifts edges slightly
STRONG_CHANGE_FACTOR = 3  # above this multiple of the threshold, even an isolated pixel counts as motion
MIN_MOTION_DENSITY = 0.4  # otherwise, this fraction of a 5 x 5 window must exceed the threshold
CLOSING_RADIUS_CELLS = 3  # in 4 x 4 cells; fills untextured objects, which change only at their outline
MASK_MARGIN_PX = 2
MAX_CHANGED_FRACTION = 0.7  # of all pixels; above it, the lighting or the whole scene has changed

# Stereo on the moving regions.
CROP_MARGIN_FRACTION = 0.06  # of the long side
MIN_CROP_MARGIN_PX = 16
# Fewer passes than for a keyframe, since its planes are the initial estimate. In the first pass only static pixels
# are confident, so the planar prior describes the background; at full weight it would flatten the moving objects.
PROPAGATION_PASSES = (
    PyramidPass(2, True, 1, prior_weight_scale=0.3),
    PyramidPass(2, False, 1),
    PyramidPass(1, False, 1),
)


@torch.no_grad()
def propagate_keyframe_geometry(
    keyframe: Geometry, images: Mapping[str, LoadedImage], progress: Progress
) -> Geometry | None:
    """Propagate the geometry of `keyframe` to `images`, which are keyed by the keyframe's view names.

    Return None if a camera or an image size differs, or the changed pixel fraction exceeds MAX_CHANGED_FRACTION.
    """
    images = {name: replace(image, camera=keyframe.to_local_camera(image.camera)) for name, image in images.items()}
    key_views = keyframe.views
    if not all(_has_same_camera(view.loaded_image, images[view.loaded_image.name]) for view in key_views):
        return None

    def compare_view(index: int) -> tuple[DepthView, Tensor, float]:
        key_view = key_views[index]
        view = replace(key_view, loaded_image=images[key_view.loaded_image.name])
        view = replace(view, posed_image=view.create_posed_image(view.camera.width, view.camera.height))
        motion_mask, change_mask = _detect_changes(key_view.posed_image, view.posed_image)
        posed_image = propagate_background_regions(key_view.posed_image, view.posed_image, motion_mask)
        view = replace(view, posed_image=posed_image)
        return _copy_static_pixels(key_view, view, change_mask), motion_mask, float(change_mask.float().mean())

    comparisons = map_views(compare_view, len(key_views), key_views[0].planes.device)
    compared_views, motion_masks, changed_fractions = zip(*comparisons, strict=True)
    if np.mean(changed_fractions) > MAX_CHANGED_FRACTION:
        return None
    views = list(compared_views)
    if not any(motion_mask.any() for motion_mask in motion_masks):
        return replace(keyframe, views=views)

    crop_boxes = [_compute_crop_box(motion_mask) for motion_mask in motion_masks]
    crops = [view.posed_image.crop_to(*box) for view, box in zip(views, crop_boxes, strict=True)]
    # A moving object may be nearer than everything in the keyframe, so extend the depth ranges from new matches.
    graph = build_view_graph([crop.limit_size(max(crop.mask.shape) // 2) for crop in crops], progress)
    depth_ranges = [
        InverseDepthRange(depth_range.far, max(depth_range.near, graph.depth_ranges[index].near))
        if index in graph.depth_ranges and index in graph.verified_views
        else depth_range
        for index, depth_range in enumerate(keyframe.depth_ranges)
    ]
    windows = [(..., slice(top, bottom), slice(left, right)) for left, top, right, bottom in crop_boxes]
    initial_estimates = [
        (view.planes[window], torch.where((view.confidence > 0) & ~motion_mask, 1, UNVERIFIED_CONFIDENCE)[window])
        for view, motion_mask, window in zip(key_views, motion_masks, windows, strict=True)
    ]
    neighbors = [view.neighbors for view in views]
    estimates = estimate_depth_maps(crops, neighbors, depth_ranges, progress, PROPAGATION_PASSES, initial_estimates)
    for index, (key_view, estimate, window) in enumerate(zip(key_views, estimates, windows, strict=True)):
        planes, confidence = key_view.planes.clone(), key_view.confidence.clone()
        planes[window], confidence[window] = estimate.planes, estimate.confidence
        view = replace(views[index], planes=planes, confidence=confidence)
        views[index] = _copy_static_depth(key_view, view, motion_masks[index])
    return replace(keyframe, views=views, depth_ranges=depth_ranges)


def restore_static_depth(keyframe: Geometry, geometry: Geometry) -> Geometry:
    """Return the propagated `geometry` with the depth of `keyframe` wherever their pixels are identical.

    This undoes the changes that a later stage, such as a depth prior, made to static regions.
    """
    views = [
        _copy_static_depth(key_view, view, (key_view.posed_image.image != view.posed_image.image).any(0))
        for key_view, view in zip(keyframe.views, geometry.views, strict=True)
    ]
    return replace(geometry, views=views)


def _has_same_camera(key_image: LoadedImage, image: LoadedImage) -> bool:
    return (
        key_image.pixels.shape == image.pixels.shape
        and np.allclose(key_image.camera.intrinsics, image.camera.intrinsics, rtol=0, atol=1e-2)
        and np.allclose(key_image.camera.pose, image.camera.pose, rtol=0, atol=1e-5)
    )


def _detect_changes(key_image: PosedImage, image: PosedImage) -> tuple[Bool[Tensor, "h w"], Bool[Tensor, "h w"]]:
    """Return the motion mask, and the change mask, which also contains pixels whose shading changed."""
    difference, gray = image.image - key_image.image, key_image.image.mean(0)
    luma_difference = (difference * difference.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(0)
    difference = torch.lerp(luma_difference, difference, CHROMA_WEIGHT)
    magnitude = box_blur(difference.abs().amax(0), 1)
    noise_level = magnitude[::4, ::4].median().clamp(MIN_NOISE_LEVEL, MAX_NOISE_LEVEL)
    local_contrast = max_filter(gray, 1) - min_filter(gray, 1)
    threshold = NOISE_THRESHOLD_FACTOR * noise_level + MIN_NOISE_LEVEL + EDGE_NOISE_FRACTION * local_contrast
    relative_change = magnitude / threshold
    is_dense_change = box_blur((relative_change > 1).float(), 2) > MIN_MOTION_DENSITY
    is_moving = is_dense_change | (relative_change > STRONG_CHANGE_FACTOR) | (key_image.mask != image.mask)
    moving_cells = downsample_2x(is_moving, torch.maximum, 2)
    moving_cells = min_filter(max_filter(moving_cells, CLOSING_RADIUS_CELLS), CLOSING_RADIUS_CELLS)
    # Signed noise averages to zero over a wide window, whereas a faint shadow does not.
    shaded_cells = box_blur(downsample_2x(difference, level_count=2), 1).abs().amax(0) > noise_level + MIN_NOISE_LEVEL
    masks = torch.stack([moving_cells, moving_cells | shaded_cells]).repeat_interleave(4, 1).repeat_interleave(4, 2)
    motion_mask, change_mask = max_filter(masks[:, : len(gray), : gray.shape[1]], MASK_MARGIN_PX)
    return motion_mask, change_mask


def _copy_static_pixels(key_view: DepthView, view: DepthView, change_mask: Bool[Tensor, "h w"]) -> DepthView:
    """Return `view` with the pixels of `key_view` outside `change_mask`, at both the loaded and the working size."""
    height, width = view.loaded_image.pixels.shape[:2]
    full_size_mask = resize_image(change_mask[None].byte(), height, width, "nearest-exact")[0].cpu().numpy()
    pixels = cv2.copyTo(view.loaded_image.pixels, full_size_mask, key_view.loaded_image.pixels.copy())
    working_image = torch.where(change_mask, view.posed_image.image, key_view.posed_image.image)
    return replace(
        view,
        loaded_image=replace(view.loaded_image, pixels=np.asarray(pixels, np.uint8)),
        posed_image=replace(view.posed_image, image=working_image),
    )


def _copy_static_depth(key_view: DepthView, view: DepthView, change_mask: Bool[Tensor, "h w"]) -> DepthView:
    """Return `view` with the planes and the confidence of `key_view` outside `change_mask`."""
    planes = torch.where(change_mask, view.planes, key_view.planes)
    confidence = torch.where(change_mask, view.confidence, key_view.confidence)
    return replace(view, planes=planes, confidence=confidence)


def _compute_crop_box(motion_mask: Bool[Tensor, "h w"]) -> tuple[int, int, int, int]:
    """Return the padded bounding box of `motion_mask` as (left, top, right, bottom).

    An empty mask gives the whole image, since a static view may see a surface that is disoccluded in another view.
    """
    height, width = motion_mask.shape
    if not motion_mask.any():
        return 0, 0, width, height
    (top, bottom), (left, right) = (motion_mask.any(axis).nonzero()[[0, -1], 0].tolist() for axis in (1, 0))
    margin = max(MIN_CROP_MARGIN_PX, round(CROP_MARGIN_FRACTION * max(height, width)))
    return max(0, left - margin), max(0, top - margin), min(width, right + margin), min(height, bottom + margin)
