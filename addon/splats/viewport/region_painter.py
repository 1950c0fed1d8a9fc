"""The state of one viewport region: its depth order and its last image."""

from collections.abc import Sequence
from typing import Any

import gpu
import numpy as np

from .cloud_cache import CloudInstance
from .draw_order import DepthSorter
from .renderer import Renderer, View, ensure_texture, read_active_depth


class RegionPainter:
    def __init__(self) -> None:
        self.sorter = DepthSorter()
        self.image: gpu.types.GPUTexture | None = None
        self._rendered_state: Any = None
        self._rendered_depth = np.empty(0, np.float32)

    def paint_splats(
        self, renderer: Renderer, view: View, instances: Sequence[CloudInstance], opacity: float, timeout_seconds: float
    ) -> bool:
        """Draw `instances` over the active frame buffer, and return whether their depth order was current."""
        is_current = self.sorter.update_order(instances, view.view_matrix, timeout_seconds)
        if (order := self.sorter.order) is None or not instances:
            return is_current
        # Blender redraws an unchanged view for each sample of its own engines, and when a gizmo is highlighted.
        state, depth = (view, instances, order), read_active_depth(view.size)
        self.image = ensure_texture(self.image, view.size, "RGBA16F")
        if state != self._rendered_state or not np.array_equal(depth, self._rendered_depth):
            renderer.render_splats(self.image, view, instances, order, depth)
            self._rendered_state, self._rendered_depth = state, depth
        renderer.composite_image(self.image, opacity)
        return is_current
