"""Constants and types shared by the implementations of the weighted quantile."""

from jaxtyping import Float
from torch import Tensor

COLOR_DISTANCE_SCALE = 0.1  # the RGB distance that reduces a weight by a factor of e
SPATIAL_DISTANCE_SCALE = 0.02  # in image long sides; beyond it, a weight falls as distance^-4
QUANTILE = 0.4  # from far to near; below the median, because surfaces that only one view sees are mostly background
BIN_COUNT = 64
AVERAGING_RADIUS_BINS = 2  # predictions this close to the quantile's bin are averaged

Cells = Float[Tensor, "5 m"]  # x and y in image long sides, and RGB
SupportPlanes = Float[Tensor, "8 n"]  # the same, then the inverse depth in bins at (0, 0), and its gradient in x and y
