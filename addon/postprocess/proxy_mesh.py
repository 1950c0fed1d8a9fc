"""Add a mesh that follows the splats' surfaces, as a shadow catcher, a holdout, a collider or a plain mesh."""

from typing import TYPE_CHECKING

import bpy
from mathutils import Matrix

from ..client import jobs
from ..client.undo_step import push_undo_step
from ..common.scheduler import Steps
from ..splats import nodes
from . import compositing
from .cleanup import find_object

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats
    from snapsplat.interface.protocol import ProxyMeshResult

ROLES = {  # identifier -> label, description
    "MESH": ("Mesh", "A visible mesh with the splats' colors"),
    "SHADOW_CATCHER": ("Shadow Catcher", "In Cycles, other objects cast shadows on the capture and go behind it"),
    "HOLDOUT": ("Holdout", "In Cycles, other objects go behind the capture, without shadows"),
    "COLLIDER": ("Collider", "Rigid bodies, cloth and particles collide with the capture. It is not rendered"),
}
COLOR_ATTRIBUTE = "Color"
MATERIAL_ROLE = "Proxy"


def request_proxy_mesh(
    scene: bpy.types.Scene, clouds: list[bpy.types.Object], bake: "Steps[Splats]", role: str, max_faces: int
) -> Steps[None]:
    """Mesh the result of `bake`: the splats of `clouds` in world coordinates. The mesh is a child of the first one."""
    from snapsplat.interface.protocol import ProxyMeshRequest

    scene_uid, cloud_uids = scene.session_uid, [cloud.session_uid for cloud in clouds]
    parent_inverse = clouds[0].matrix_world.inverted(Matrix())

    def add_result(result: "ProxyMeshResult") -> Steps[None]:
        mesh = yield from _create_mesh(result)
        target_scene = next((scene for scene in bpy.data.scenes if scene.session_uid == scene_uid), None)
        if not (target_scene and (parent := find_object(cloud_uids[0]))):
            bpy.data.meshes.remove(mesh)
            return
        mesh.name = name = f"{parent.name} {ROLES[role][0]}"
        proxy = bpy.data.objects.new(name, mesh)
        proxy.parent, proxy.matrix_parent_inverse = parent, parent_inverse
        if role in ("SHADOW_CATCHER", "HOLDOUT"):
            proxy.is_shadow_catcher, proxy.is_holdout = role == "SHADOW_CATCHER", role == "HOLDOUT"
            compositing.set_up_composite(target_scene, list(filter(None, map(find_object, cloud_uids))), proxy)
        else:
            target_scene.collection.objects.link(proxy)
        if role == "COLLIDER":
            _make_collider(target_scene, proxy)
        if role != "MESH":
            proxy.display_type = "BOUNDS"  # a wireframe of this density would cover the splats
        push_undo_step("Make Proxy Mesh")

    request = ProxyMeshRequest((yield from bake), max_faces)
    jobs.start_job(request, title="Meshing", on_success=lambda result: jobs.start_steps(add_result(result)))


def _create_mesh(result: "ProxyMeshResult") -> Steps[bpy.types.Mesh]:
    import numpy as np

    mesh = bpy.data.meshes.new(MATERIAL_ROLE)
    mesh.vertices.add(len(result.vertices))
    mesh.loops.add(result.faces.size)
    mesh.polygons.add(len(result.faces))
    mesh.attributes["position"].data.foreach_set("vector", result.vertices.ravel())
    mesh.attributes[".corner_vert"].data.foreach_set("value", result.faces.ravel())
    mesh.polygons.foreach_set("loop_start", np.arange(0, result.faces.size, 3, dtype=np.int32))
    yield
    mesh.update(calc_edges=True)
    yield
    mesh.validate()
    yield
    # Flat shading: at a rim, the normals of the two sides would cancel. `shade_flat` loops over the faces in Python.
    is_sharp = mesh.attributes.get("sharp_face") or mesh.attributes.new("sharp_face", "BOOLEAN", "FACE")
    is_sharp.data.foreach_set("value", np.ones(len(mesh.polygons), bool))
    colors = mesh.color_attributes.new(COLOR_ATTRIBUTE, "BYTE_COLOR", "POINT")
    colors.data.foreach_set("color_srgb", np.pad(result.colors, ((0, 0), (0, 1)), constant_values=1).ravel())
    mesh.color_attributes.active_color_name = mesh.color_attributes.default_color_name = COLOR_ATTRIBUTE
    mesh.materials.append(_ensure_material())
    return mesh


def _ensure_material() -> bpy.types.Material:
    if material := nodes.find_data_block(bpy.data.materials, MATERIAL_ROLE):
        return material
    material = bpy.data.materials.new(f"SnapSplat {MATERIAL_ROLE}")
    material.node_tree.nodes.clear()
    graph = nodes.Graph(material.node_tree)
    color = graph.add_node("ShaderNodeVertexColor", layer_name=COLOR_ATTRIBUTE)
    graph.add_node("ShaderNodeOutputMaterial", graph.add_node("ShaderNodeBsdfDiffuse", color))
    graph.arrange_nodes()
    material[nodes.ROLE_KEY], material[nodes.FORMAT_KEY] = MATERIAL_ROLE, nodes.FORMAT_VERSION
    return material


def _make_collider(scene: bpy.types.Scene, proxy: bpy.types.Object) -> None:
    proxy.hide_render = True
    proxy.modifiers.new("Collision", "COLLISION")
    view_layer = bpy.context.view_layer if scene == bpy.context.scene else scene.view_layers[0]
    with bpy.context.temp_override(scene=scene, view_layer=view_layer, object=proxy, active_object=proxy):
        bpy.ops.rigidbody.object_add(type="PASSIVE")
    proxy.rigid_body.collision_shape, proxy.rigid_body.collision_margin = "MESH", 0
