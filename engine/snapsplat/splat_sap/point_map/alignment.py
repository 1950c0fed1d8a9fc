"""Align a view's depth prior to its camera, and measure its agreement with stereo."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snapsplat.ops.planes import fit_planes
from snapsplat.ops.posed_image import DepthView
from snapsplat.splat_sap.point_map.control_points import ControlPoints, select_control_points
from snapsplat.splat_sap.point_map.features import InitialPointMap
from snapsplat.splat_sap.point_map.scale import PointMap, clamp_inverse_depth, fit_scale, project_onto_rays
from snapsplat.splat_sap.point_map.spline_correction import compute_detail_correlation, fit_spline_correction
from snapsplat.stereo.view_graph import InverseDepthRange

MIN_CORRELATION = 0.3  # noise scores below 0.2, and ground-truth depth usually above 0.5


@dataclass(frozen=True, eq=False)
class DepthPrior:
    """A prior at the working resolution, undistorted."""

    values: Float[Tensor, "c h w"]  # depth or disparity (c = 1), or points (c = 3); in any unit and coordinate frame
    valid_mask: Bool[Tensor, "h w"]


@dataclass(frozen=True, eq=False)
class AlignedPrior:
    """A prior as `points` in the camera frame of `view`, scaled to fit `control_points`."""

    view: DepthView
    depth_range: InverseDepthRange
    points: PointMap
    valid_mask: Bool[Tensor, "h w"]
    control_points: ControlPoints

    def compute_inverse_depth(self, scale_correction: Float[Tensor, " 3"] | None = None) -> Float[Tensor, "h w"]:
        """Return the inverse depth after the global scale and the per-axis `scale_correction`, without the spline."""
        points = self.points if scale_correction is None else self.points * scale_correction[:, None, None]
        return project_onto_rays(points, self.view.camera, self.depth_range)

    def create_initial_map(self, scale_correction: Float[Tensor, " 3"] | None = None) -> InitialPointMap:
        """Apply the spline correction, fill invalid pixels with stereo depth, and fit planes to the result."""
        corrected = fit_spline_correction(self.compute_inverse_depth(scale_correction), self.control_points)
        clamped = clamp_inverse_depth(corrected, self.depth_range)
        inverse_depth = torch.where(self.valid_mask, clamped, self.view.inverse_depth)
        return InitialPointMap(fit_planes(inverse_depth, self.view.camera.fx), self.valid_mask)

    @cached_property
    def correlation(self) -> float:
        """The correlation (-1 to 1) between the high-frequency depth of the prior and that of stereo."""
        return compute_detail_correlation(self.compute_inverse_depth(), self.control_points)

    @property
    def is_useful(self) -> bool:
        return self.correlation > MIN_CORRELATION


def align_prior(view: DepthView, depth_range: InverseDepthRange, prior: DepthPrior) -> AlignedPrior | None:
    """Fit `prior` to the stereo depth of `view`. Return None if there are too few control points."""
    if (control_points := select_control_points(view, prior.valid_mask)) is None:
        return None
    points = fit_scale(prior.values, view.camera, depth_range, control_points)
    return AlignedPrior(view, depth_range, points, prior.valid_mask, control_points)
