"""From fields, a sub-pixel factor and a sparsity to splats."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from jaxtyping import Float
from torch import Tensor

from snapsplat.cpu.threads import per_view
from snapsplat.decode.nodes import Nodes, make_nodes
from snapsplat.decode.quadtree import Tree, count, grow
from snapsplat.errors import InputError
from snapsplat.fields import Field
from snapsplat.frames import Frame, SolvedView
from snapsplat.fusion.backing import backing
from snapsplat.fusion.colour import MERGED, merged
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.ownership import Share
from snapsplat.gaussians import Gaussians
from snapsplat.settings import MAX_SPLATS

SPARSITY_STEPS = 10_000  # that a budget chooses among


class Decoder:
    """Keeps what the last factor needed, so that a change of sparsity is only a selection."""

    def __init__(self, views: Sequence[SolvedView], shares: Sequence[Share]) -> None:
        self.views, self.shares = views, shares
        self.free_space = free_space = FreeSpace(views)
        layers = self._per_view(
            lambda i: backing(views[i], shares[i], [views[j] for j in views[i].neighbours], free_space)
        )
        self.backing = Gaussians.joined(layers)
        self._subpixel, self._trees = 0, list[Tree]()
        self._nodes: Nodes | None = None

    def trees(self, subpixel: int) -> list[Tree]:
        if subpixel != self._subpixel:
            self._subpixel, self._trees, self._nodes = 0, [], None

            @lru_cache(2 * MERGED + 2)
            def fine(i: int) -> Frame:
                camera = self.views[i].camera
                return self.views[i].frame_at(camera.width * subpixel, camera.height * subpixel)

            def tree(i: int) -> Tree:
                others = [(self.views[j], fine(j)) for j in self.views[i].neighbours[:MERGED]]
                return grow(self.views[i], self.shares[i], merged(self.views[i], fine(i), others))

            self._subpixel, self._trees = subpixel, self._per_view(tree)
        return self._trees

    def count(self, subpixel: int, sparsity: float) -> int:
        return len(self.backing) + sum(count(tree, sparsity) for tree in self.trees(subpixel))

    def sparsity_for(self, subpixel: int, max_splats: int) -> float:
        """The lowest that fits the budget."""
        if (fewest := self.count(subpixel, 1)) > max_splats:
            raise InputError(f"max_splats must be at least {fewest} for these photos; or lower the resolution")
        low, high = -1, SPARSITY_STEPS
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.count(subpixel, middle / SPARSITY_STEPS) > max_splats else (low, middle)
        return high / SPARSITY_STEPS

    def surface(
        self, fields: Sequence[Field | None], subpixel: int, sparsity: float
    ) -> tuple[Gaussians, Float[Tensor, "2 n"]]:
        """The splats without the backing, and their levels and confidence."""
        trees = self.trees(subpixel)
        if self._nodes is None or sparsity < self._nodes.floor:
            # A second call means a slider, which will go on.
            floor = sparsity if self._nodes is None or self.count(subpixel, sparsity / 2) > MAX_SPLATS else sparsity / 2
            if sum(tree[-1].score.numel() for tree in trees) > MAX_SPLATS < (total := self.count(subpixel, floor)):
                raise InputError(
                    f"these settings make {total:,} splats, and the limit is {MAX_SPLATS:,}; "
                    "raise the sparsity, or lower subpixel or resolution"
                )
            self._nodes = None
            self._nodes = Nodes.joined(
                self._per_view(lambda i: make_nodes(self.views[i], trees[i], fields[i], floor, self.free_space))
            )
        return self._nodes.at(sparsity)

    def _per_view[Result](self, work: Callable[[int], Result]) -> list[Result]:
        return per_view(work, len(self.views), self.views[0].planes.device)
