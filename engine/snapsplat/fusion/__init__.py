"""Which view keeps which surface, what is a floater, and what backs a gap."""

import math
from collections.abc import Sequence

from snapsplat.cpu.threads import per_view
from snapsplat.frames import SolvedView
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.ownership import Share, rank, share
from snapsplat.progress import Progress


def fuse(views: Sequence[SolvedView], progress: Progress) -> list[Share]:
    count, device, free_space = len(views), views[0].planes.device, FreeSpace(views)
    free_masks = per_view(lambda i: free_space.compute_pixel_mask(views[i]), count, device)
    # A removed pixel must not take a surface from another view.
    ranks = [rank(view, i).masked_fill_(free_masks[i], -math.inf) for i, view in enumerate(views)]

    def shared(i: int) -> Share:
        return share(views[i], ranks[i], [(views[j], ranks[j]) for j in views[i].neighbours], free_masks[i])

    return per_view(shared, count, device, lambda done: progress.step("Fusing views", done, count))
