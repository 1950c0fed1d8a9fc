"""Constants shared by the implementations of plane smoothing."""

MAX_SURFACE_SLOPE = 4.0  # depth change per lateral distance; a larger deviation from a pixel's plane is a depth edge
MIN_CONFIDENCE_WEIGHT = 0.02  # added to each confidence
GRADIENT_PRIOR_WEIGHT = 1e-3  # of a pixel's own gradient, against the mean weight in its window
