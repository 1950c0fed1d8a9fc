"""Constants shared by the implementations of the depth agreement test. The two tolerances are added."""

DISPARITY_TOLERANCE_PX = 1.0
RELATIVE_TOLERANCE = 0.002  # of the inverse depth
