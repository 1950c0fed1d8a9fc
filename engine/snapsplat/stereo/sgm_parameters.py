"""Constants shared by the implementations of semi-global matching."""

PATH_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))  # (dy, dx); each is traversed forward and backward
MAX_LABEL_SHIFT = 4  # per pixel along a path
