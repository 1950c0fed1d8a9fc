"""The cleanup of `snapsplat convert` and of batch shots: each filter removes splats."""

import numpy as np
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.postprocess_options import DEFAULT_FLOATER_GAP, Filters
from snapsplat.core.splats import Splats
from snapsplat.core.subject import compute_subject_masks, fit_crop_box
from snapsplat.core.transform import select_splats


def filter_splats(splats: Splats, filters: Filters, poses: NDArray[np.float64] | None = None) -> Splats:
    """Return the splats that pass all `filters`, each of which is evaluated on the whole cloud, as in Blender.

    `poses` are the capture's cameras, as `compute_subject_masks` takes them.
    """
    keep_mask = np.ones(len(splats), bool)
    if filters.remove_floaters:
        from snapsplat.postprocess.floaters import compute_surface_gaps  # late: scipy takes 0.3 s to import

        keep_mask &= compute_surface_gaps(splats) <= DEFAULT_FLOATER_GAP
    if filters.isolate_subject:
        is_subject, is_ground = compute_subject_masks(splats, poses)
        keep_mask &= is_subject | (is_ground & filters.keep_ground)
    if not isinstance(filters.crop, bool):
        low, high = np.sort(np.array(filters.crop, np.float64).reshape(2, 3), axis=0) - splats.origin
        keep_mask &= ((splats.means >= low) & (splats.means <= high)).all(1)
    elif filters.crop:
        to_box = np.linalg.inv(fit_crop_box(splats, poses))
        keep_mask &= np.abs(splats.means @ to_box[:3, :3].T + to_box[:3, 3]).max(1) < 1
    if filters.max_size is not None:
        keep_mask &= splats.scales.max(1) <= filters.max_size
    if keep_mask.all():
        return splats
    if not keep_mask.any():
        raise InputError(f"the filters remove all {len(splats):,} splats; enlarge the crop box or the maximum size")
    return select_splats(splats, keep_mask)
