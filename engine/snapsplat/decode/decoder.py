"""Decoding of Gaussians from attribute fields, for a sub-pixel factor and a sparsity."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from snapsplat.compactsplat.detail import DETAIL_FACTOR, DetailImage, DetailLevel
from snapsplat.compactsplat.quadtree import Quadtree, QuadtreeLevel, build_quadtree_levels, count_nodes
from snapsplat.core.errors import InputError
from snapsplat.core.settings import MAX_SPLATS
from snapsplat.decode.network import AttributeField
from snapsplat.decode.nodes import NodeGaussians, create_node_gaussians
from snapsplat.fusion.color import BLENDED_VIEW_COUNT, blend_view_colors, compute_blend_weights
from snapsplat.fusion.fill_layer import create_fill_layer
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.visibility import ViewVisibility
from snapsplat.ops.batching import map_batches, map_view_batches
from snapsplat.ops.camera_batch import PerView
from snapsplat.ops.cpu.threads import map_views
from snapsplat.ops.devices import is_launch_bound
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.posed_image import DepthView, PosedImage

SPARSITY_STEP_COUNT = 10_000  # the resolution of the search in `find_sparsity`


class Decoder:
    """Caches the quadtrees and node Gaussians of the last sub-pixel factor, so that a new sparsity is a selection.

    The factors 2 and 4 share their dense levels.
    """

    def __init__(
        self, views: Sequence[DepthView], visibilities: Sequence[ViewVisibility], free_space: FreeSpace
    ) -> None:
        self.views, self.visibilities, self.free_space = views, visibilities, free_space
        self._device = views[0].planes.device

        def get_arguments(i: int) -> tuple[Any, ...]:
            return views[i], visibilities[i], [views[j] for j in views[i].neighbors]

        self.fill_layer = Gaussians.concatenate(
            self._map_batches(partial(create_fill_layer, free_space=free_space), get_arguments)
        )
        self._blended_views = [[i, *view.neighbors[:BLENDED_VIEW_COUNT]] for i, view in enumerate(views)]

        def get_blend_arguments(i: int) -> tuple[Any, ...]:
            return views[i], [views[j] for j in self._blended_views[i][1:]]

        self._blend_weights = map_view_batches(compute_blend_weights, get_blend_arguments, len(views), self._device)
        self._subpixel, self._quadtrees = 0, list[Quadtree]()
        self._dense_factor, self._dense_levels = 0, list[list[QuadtreeLevel]]()
        self._nodes: NodeGaussians | None = None

    def get_quadtrees(self, subpixel: int) -> list[Quadtree]:
        """Return each view's quadtree for the factor `subpixel`, rebuilding them if the factor has changed."""
        if subpixel != self._subpixel:
            self._subpixel, self._quadtrees, self._nodes = 0, [], None
            has_detail = subpixel == DETAIL_FACTOR
            levels = self._get_dense_levels(subpixel // 2 if has_detail else subpixel)
            details = self._create_detail_levels() if has_detail else [None] * len(levels)
            self._quadtrees = [Quadtree(*pair) for pair in zip(levels, details, strict=True)]
            self._subpixel = subpixel
        return self._quadtrees

    def _create_detail_levels(self) -> list[DetailLevel]:
        images = map_views(lambda i: DetailImage.from_view(self.views[i]), len(self.views), self._device)
        pairs = zip(self._blended_views, self._blend_weights, strict=True)
        return [DetailLevel([images[j] for j in indices], weights) for indices, weights in pairs]

    def _get_dense_levels(self, factor: int) -> list[list[QuadtreeLevel]]:
        """Return each view's levels down to `factor` times the working resolution."""
        if factor != self._dense_factor:
            self._dense_factor, self._dense_levels = 0, []

            # A GPU batch needs the images of all its views at once.
            @lru_cache(None if is_launch_bound(self._device) else 2 * BLENDED_VIEW_COUNT + 2)
            def get_fine_image(i: int) -> PosedImage:
                camera = self.views[i].camera
                return self.views[i].create_posed_image(camera.width * factor, camera.height * factor)

            def get_arguments(i: int) -> tuple[Any, ...]:
                view, fine_images = self.views[i], [get_fine_image(j) for j in self._blended_views[i]]
                return view, self.visibilities[i], fine_images, self._blend_weights[i], view.loaded_image.camera.width

            self._dense_levels = map_view_batches(_build_blended_levels, get_arguments, len(self.views), self._device)
            self._dense_factor = factor
        return self._dense_levels

    def count_splats(self, subpixel: int, sparsity: float) -> int:
        """Return the number of splats, including the fill layer."""
        quadtrees = self.get_quadtrees(subpixel)
        counts = self._map_batches(lambda _, tree: count_nodes(tree, sparsity), lambda i: (self.views[i], quadtrees[i]))
        return len(self.fill_layer) + sum(counts)

    def find_sparsity(self, subpixel: int, max_splats: int) -> float:
        """Return the lowest sparsity that gives at most `max_splats` splats, by bisection."""
        if (min_count := self.count_splats(subpixel, 1)) > max_splats:
            raise InputError(
                f"max_splats must be at least {min_count} for these images, not {max_splats}; "
                "raise it, or lower the resolution",
                parameter="max_splats",
            )
        low, high = -1, SPARSITY_STEP_COUNT
        while high - low > 1:
            middle = (low + high) // 2
            exceeds_budget = self.count_splats(subpixel, middle / SPARSITY_STEP_COUNT) > max_splats
            low, high = (middle, high) if exceeds_budget else (low, middle)
        return high / SPARSITY_STEP_COUNT

    def decode_surface(
        self, fields: Sequence[AttributeField | None], subpixel: int, sparsity: float
    ) -> tuple[Gaussians, Float[Tensor, "2 n"]]:
        """Return the Gaussians without the fill layer, and their quadtree depth and confidence."""
        quadtrees = self.get_quadtrees(subpixel)
        if self._nodes is None or sparsity < self._nodes.min_sparsity:
            # A second call indicates an interactive slider, so decode down to half the sparsity for later calls.
            should_prefetch = self._nodes is not None and self.count_splats(subpixel, sparsity / 2) <= MAX_SPLATS
            min_sparsity = sparsity / 2 if should_prefetch else sparsity
            finest_node_count = subpixel**2 * sum(view.confidence.numel() for view in self.views)
            if finest_node_count > MAX_SPLATS < (splat_count := self.count_splats(subpixel, min_sparsity)):
                raise InputError(
                    f"subpixel={subpixel} and sparsity={sparsity:g} give {splat_count:,} splats, above the limit of "
                    f"{MAX_SPLATS:,}; raise the sparsity, or lower subpixel or resolution"
                )

            self._nodes = None  # frees the old nodes before the new ones are allocated
            create_nodes = partial(create_node_gaussians, min_sparsity=min_sparsity, free_space=self.free_space)
            self._nodes = NodeGaussians.concatenate(
                self._map_batches(create_nodes, lambda i: (self.views[i], quadtrees[i], fields[i]))
            )
        return self._nodes.select_at_sparsity(sparsity)

    def _map_batches[Result](
        self, function: Callable[..., Result], get_arguments: Callable[[int], tuple[Any, ...]]
    ) -> list[Result]:
        return [result for _, result in map_batches(function, get_arguments, len(self.views), self._device)]


def _build_blended_levels(
    view: DepthView,
    visibility: ViewVisibility,
    fine_images: Sequence[PosedImage],
    blend_weights: Tensor,
    input_width: PerView,
) -> list[QuadtreeLevel]:
    return build_quadtree_levels(view, visibility, blend_view_colors(view, fine_images, blend_weights), input_width)
