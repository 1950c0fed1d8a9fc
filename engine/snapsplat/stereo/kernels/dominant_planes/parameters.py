"""Constants shared by the implementations of the plane fit."""

DOMINANT_PLANE_COUNT = 7
TOLERANCE_SCALES = (3.0, 1.5, 1.0)  # per iteration of reweighted least squares
RIDGE_WEIGHT = 1e-3  # keeps a plane without inliers at its previous value
