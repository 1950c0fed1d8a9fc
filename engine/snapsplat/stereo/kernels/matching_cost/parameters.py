"""Constants shared by the implementations of the matching cost."""

from typing import NamedTuple


class CostWeights(NamedTuple):
    """Costs range from 0 to about 1, and colors from 0 to 1."""

    bilateral_scale: float = 0.1  # the color distance that halves a pixel's weight in the window
    noise_std: float = 0.004  # regularizes the NCC of textureless windows
    color_weight: float = 0.3  # the fraction of the photometric cost that is color distance; the rest is 1 - NCC
    max_color_distance: float = 0.12  # at which the color cost saturates
    occlusion_cost: float = 0.67  # where a source view cannot see the point: just below the cost of a chance match
    textureless_occlusion_cost: float = 0.25  # lower, because chance matches of textureless windows cost less
    best_source_weight: float = 0.4  # interpolates from the mean cost of the source views to their minimum
    consistency_tolerance_px: float = 2.0  # the disparity within which a point lies on a source view's surface
    consistency_reward: float = 0.1  # for lying on that surface
    free_space_cost: float = 0.1  # for lying in front of it
    free_space_color_cost: float = 0.4  # added to `free_space_cost` if the colors differ too


COST_WEIGHTS = CostWeights()
WINDOW_OFFSETS = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y] + [(0, 0)]  # the center must be last
