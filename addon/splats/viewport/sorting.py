"""Order the splats of several clouds by depth. This accesses no Blender data, so it can run in any thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SortInput:
    means: NDArray[np.float32]  # N x 3, in the cloud's coordinates
    kept_indices: NDArray[np.int32]
    view_z_row: tuple[float, ...]  # maps (x, y, z, 1) to view-space z, which increases toward the viewer
    first_index: int  # is added to `kept_indices` in the result


def sort_back_to_front(inputs: Sequence[SortInput]) -> NDArray[np.int32]:
    """Return the indices of all kept splats, farthest first. At equal depths, the lowest index comes last."""
    # Sorting 64-bit keys, with the depth in the high half, is several times faster than `argsort`.
    keys = np.empty((sum(len(item.kept_indices) for item in inputs), 2), "<i4")
    start = 0
    for item in inputs:
        row = np.array(item.view_z_row, np.float32)
        depth_bits = (item.means @ -row[:3] - row[3]).take(item.kept_indices).view(np.int32)
        end = start + len(depth_bits)
        keys[start:end, 0] = item.kept_indices + item.first_index
        keys[start:end, 1] = depth_bits ^ ((depth_bits >> 31) & 0x7FFFFFFF)  # ordered like the floats, if negative too
        start = end
    keys.view("<i8").ravel().sort()
    return keys[::-1, 0]
