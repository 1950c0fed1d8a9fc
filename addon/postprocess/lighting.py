"""Light a scene from its capture: the splats around a point become the world's environment texture."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import InputError

from ..client import jobs
from ..client.undo_step import push_undo_step
from ..common import preferences, status
from ..common.scheduler import Steps, compute_in_thread
from ..splats import nodes, point_cloud

if TYPE_CHECKING:
    from snapsplat.interface.protocol import EnvironmentResult

SH_DEGREE = 1  # higher bands extrapolate poorly to a point that no camera occupied


def request_environment(
    scene: bpy.types.Scene, cloud: bpy.types.Object, position: Sequence[float], width: int
) -> Steps[None]:
    """Render all stored splats of `cloud` around the world point `position`: those that it hides also cast light."""
    import numpy as np

    from snapsplat.core.transform import transform_splats
    from snapsplat.interface.protocol import EnvironmentRequest

    if not cloud.data.points or not cloud.matrix_world.determinant():
        raise InputError(f"{cloud.name} has no splats, or a scale of zero")
    bpy.context.view_layer.update()
    scene_uid, name, matrix = scene.session_uid, f"{cloud.name} Environment", np.array(cloud.matrix_world)

    def set_world(result: "EnvironmentResult") -> Steps[None]:
        image = yield from _create_image(name, result.pixels)
        if target_scene := next((scene for scene in bpy.data.scenes if scene.session_uid == scene_uid), None):
            if target_scene.world and target_scene.world.is_editable:
                target_scene.world.use_fake_user = True  # Blender would not save the replaced world
            target_scene.world = _create_world(name, image)
            status.add_message("The world has the capture's light")
            push_undo_step("Light from Capture")

    splats = yield from point_cloud.read_snapshot(cloud.data, SH_DEGREE)
    splats = yield from compute_in_thread(transform_splats, splats, matrix)
    splats = replace(splats, up=np.array([0.0, 0.0, 1.0]))
    request = EnvironmentRequest(splats, np.array(position), width, preferences.get_device())
    jobs.start_job(request, title="Rendering the light", on_success=lambda result: jobs.start_steps(set_world(result)))


def _create_image(name: str, pixels: Any) -> Steps[bpy.types.Image]:
    import numpy as np

    padding = (0, 0), (0, 0), (0, 1)
    rgba = yield from compute_in_thread(lambda: np.pad(pixels[::-1], padding, constant_values=1).astype(np.float32))
    image = bpy.data.images.new(name, pixels.shape[1], pixels.shape[0], float_buffer=True)
    image.pixels.foreach_set(rgba.ravel())
    yield
    image.pack()
    yield
    return image


def _create_world(name: str, image: bpy.types.Image) -> bpy.types.World:
    world = bpy.data.worlds.new(name)
    world.node_tree.nodes.clear()
    graph = nodes.Graph(world.node_tree)
    texture = graph.add_node("ShaderNodeTexEnvironment", image=image)
    graph.add_node("ShaderNodeOutputWorld", graph.add_node("ShaderNodeBackground", texture))
    graph.arrange_nodes()
    return world
