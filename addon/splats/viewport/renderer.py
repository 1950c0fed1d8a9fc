"""Render sorted splats into a texture, occluded by the scene's depth, and composite that over the viewport."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gpu
import numpy as np
from mathutils import Matrix, Vector
from numpy.typing import NDArray

from . import textures
from .cloud_cache import CloudInstance
from .draw_order import DrawOrder
from .shaders import Shaders


@dataclass(frozen=True)
class View:
    view_matrix: Matrix
    projection_matrix: Matrix
    size: tuple[int, int]  # width and height in pixels
    vertex_radius_px: float  # of Blender's dots for loose vertices
    vertex_depth_offset: float  # by at most this over the clip-space w, Blender moves those dots toward the viewer

    @property
    def is_perspective(self) -> bool:
        return bool(self.projection_matrix[3][3] == 0)


class Renderer:
    """The GPU resources that all viewports share."""

    def __init__(self) -> None:
        self._shaders = Shaders()
        vertex_format = gpu.types.GPUVertFormat()
        vertex_format.attr_add(id="corner", comp_type="F32", len=2, fetch_mode="FLOAT")
        corners = gpu.types.GPUVertBuf(vertex_format, 4)
        corners.attr_fill("corner", [(-1, -1), (1, -1), (-1, 1), (1, 1)])
        self._quad = gpu.types.GPUBatch(type="TRI_STRIP", buf=corners)
        self._targets: dict[str, gpu.types.GPUTexture] = {}

    def render_splats(
        self,
        image: gpu.types.GPUTexture,
        view: View,
        instances: Sequence[CloudInstance],
        order: DrawOrder,
        scene_depth: NDArray[np.float32],
    ) -> None:
        """Fill `image` with premultiplied sRGB and alpha. `scene_depth` is the height x width depth buffer."""
        projected = self._project_splats(view, instances, order)
        depth_target = self._ensure_target("depth", view.size, "DEPTH_COMPONENT32F")
        framebuffer = gpu.types.GPUFrameBuffer(depth_slot=depth_target, color_slots=image)
        with framebuffer.bind():
            with _override_state("NONE", "ALWAYS", writes_depth=True):
                self._write_occluder_depth(view, instances, textures.create_texture(scene_depth, "R32F"))
            with _override_state("ALPHA_PREMULT", "LESS_EQUAL"):
                samplers = {"order": order.texture, **projected}
                self._draw_quads(self._shaders.blend, order.splat_count, viewport_size=view.size, **samplers)

    def composite_image(self, image: gpu.types.GPUTexture, opacity: float) -> None:
        """Draw the result of `render_splats` over the active frame buffer."""
        with _override_state("ALPHA_PREMULT", "NONE"):
            self._draw_quads(self._shaders.composite, 1, image=image, opacity=opacity)

    def _project_splats(
        self, view: View, instances: Sequence[CloudInstance], order: DrawOrder
    ) -> dict[str, gpu.types.GPUTexture]:
        """Write each splat's 2D Gaussian and color to textures that all clouds share, so that one draw sorts them."""
        size = textures.TEXTURE_WIDTH, max(1, order.row_count)
        formats = {"centers": "RGBA32F", "shapes": "RGBA32F", "colors": "RGBA16F"}
        targets = {name: self._ensure_target(name, size, texture_format) for name, texture_format in formats.items()}
        matrices = {instance.key: view.view_matrix @ instance.matrix for instance in instances}
        view_space_eye = Vector((0, 0, 0, 1) if view.is_perspective else (0, 0, 1, 0))
        framebuffer = gpu.types.GPUFrameBuffer(color_slots=tuple(targets.values()))
        with framebuffer.bind(), _override_state("NONE", "NONE"):
            framebuffer.clear(color=(0, 0, 0, 0))  # the order may include a cloud that has since been hidden
            for row_range in (row_range for row_range in order.ranges if row_range.key in matrices):
                object_to_view, first_row = matrices[row_range.key], row_range.first_row
                for chunk in row_range.splats.textures.chunks:
                    self._draw_quads(
                        self._shaders.project,
                        1,
                        object_to_clip=view.projection_matrix @ object_to_view,
                        eye=object_to_view.inverted_safe() @ view_space_eye,
                        viewport_size=view.size,
                        first_row=first_row,
                        row_count=chunk.row_count,
                        target_row_count=size[1],
                        sh_count=row_range.splats.textures.sh_count,
                        geometry=chunk.geometry,
                        sh=chunk.sh,
                    )
                    first_row += chunk.row_count
        return targets

    def _write_occluder_depth(
        self, view: View, instances: Sequence[CloudInstance], scene_depth: gpu.types.GPUTexture
    ) -> None:
        """Clear the color, and copy `scene_depth` without the selection vertices, which would make holes."""
        self._draw_quads(self._shaders.copy_depth, 1, scene_depth=scene_depth)
        for instance in instances:
            self._draw_quads(
                self._shaders.erase_depth,
                instance.selection_vertex_count,
                object_to_clip=view.projection_matrix @ view.view_matrix @ instance.matrix,
                radius_ndc=[2 * view.vertex_radius_px / length for length in view.size],
                depth_offset=view.vertex_depth_offset,
                points=instance.selection_vertices,
                scene_depth=scene_depth,
            )

    def _draw_quads(self, shader: gpu.types.GPUShader, quad_count: int, **uniforms: Any) -> None:
        shader.bind()
        for name, value in uniforms.items():
            if isinstance(value, gpu.types.GPUTexture):
                shader.uniform_sampler(name, value)
            elif isinstance(value, int):
                shader.uniform_int(name, value)
            else:
                shader.uniform_float(name, value)
        if quad_count:  # Blender takes 0 for 1
            self._quad.draw_instanced(shader, instance_count=quad_count)

    def _ensure_target(self, name: str, size: tuple[int, int], texture_format: str) -> gpu.types.GPUTexture:
        self._targets[name] = ensure_texture(self._targets.get(name), size, texture_format)
        return self._targets[name]


def ensure_texture(
    texture: gpu.types.GPUTexture | None, size: tuple[int, int], texture_format: str
) -> gpu.types.GPUTexture:
    """Return `texture` if it has `size`, and otherwise a new one."""
    if texture is None or (texture.width, texture.height) != size:
        return gpu.types.GPUTexture(size, format=texture_format)
    return texture


def read_active_depth(size: tuple[int, int]) -> NDArray[np.float32]:
    """Return the active frame buffer's depth. The `gpu` module gives no access to its texture."""
    depth = np.empty(size[::-1], np.float32)
    gpu.state.active_framebuffer_get().read_depth(
        0, 0, *size, data=gpu.types.Buffer("FLOAT", depth.size, depth.ravel())
    )
    return depth


@contextmanager
def _override_state(blend: str, depth_test: str, *, writes_depth: bool = False) -> Iterator[None]:
    setters = gpu.state.blend_set, gpu.state.depth_test_set, gpu.state.depth_mask_set
    previous_values = gpu.state.blend_get(), gpu.state.depth_test_get(), gpu.state.depth_mask_get()
    try:
        for set_value, value in zip(setters, (blend, depth_test, writes_depth), strict=True):
            set_value(value)
        yield
    finally:
        for set_value, value in zip(setters, previous_values, strict=True):
            set_value(value)
