"""Composite a scene's objects over a plate: the footage of the scene's camera, or else the splats.

A shadow catcher or a holdout makes everything behind it transparent, including the splats. So the splats are rendered
in a view layer of their own, which excludes the proxies, and the compositor puts the main layer over it.
"""

from typing import Any

import bpy

from ..common import status
from ..splats import nodes

HAS_COMPOSITOR_EFFECTS = "compositor_effects" in bpy.types.Scene.bl_rna.properties  # from Blender 5.3
PLATE_LAYER_NAME = "Splat Plate"
SPLATS_ROLE, PROXIES_ROLE, COMPOSITOR_ROLE = "Plate Splats", "Proxies", "Composite"


def set_up_composite(scene: bpy.types.Scene, clouds: list[bpy.types.Object], proxy: bpy.types.Object) -> None:
    """Link `proxy` to `scene`, and render `clouds` as the plate. An existing compositor tree is not modified."""
    splat_collection, proxy_collection = (_ensure_collection(scene, role) for role in (SPLATS_ROLE, PROXIES_ROLE))
    proxy_collection.objects.link(proxy)
    # The plate already contains the capture's own shadows, and a room would block all light from the world.
    proxy.visible_shadow = proxy.visible_diffuse = proxy.visible_glossy = proxy.visible_transmission = False
    scene_collections = {scene.collection, *scene.collection.children_recursive}
    for cloud in clouds:
        cloud.visible_shadow = cloud.visible_diffuse = False
        for collection in scene_collections.intersection(cloud.users_collection):
            collection.objects.unlink(cloud)
        splat_collection.objects.link(cloud)
    scene.render.engine, scene.render.film_transparent = "CYCLES", True
    main_layers = [layer for layer in scene.view_layers if layer.name != PLATE_LAYER_NAME]
    for layer in main_layers:
        layer.layer_collection.children[splat_collection.name].indirect_only = True

    background = _find_clip_background(scene)
    if not background and PLATE_LAYER_NAME not in scene.view_layers:
        scene.view_layers.new(PLATE_LAYER_NAME)
    if plate_layer := scene.view_layers.get(PLATE_LAYER_NAME):
        plate_layer.layer_collection.children[proxy_collection.name].exclude = True
    if not (trees := get_compositor_trees(scene)):
        add_compositor_tree(scene, _build_compositor_tree(scene, main_layers[0], background))
        scene.render.use_compositing = True
    elif all(tree.get(nodes.ROLE_KEY) != COMPOSITOR_ROLE for tree in trees):
        plate_name = background.clip.name if background else f"the view layer {PLATE_LAYER_NAME}"
        status.add_message(f"The scene has compositor nodes: put the render over {plate_name} there", "WARNING")


def get_compositor_trees(scene: bpy.types.Scene) -> list[bpy.types.NodeTree]:
    if HAS_COMPOSITOR_EFFECTS:
        return [effect.node_group for effect in scene.compositor_effects if effect.node_group]
    return [scene.compositing_node_group] if scene.compositing_node_group else []


def add_compositor_tree(scene: bpy.types.Scene, tree: bpy.types.NodeTree) -> None:
    """Append `tree` to the compositor effects of `scene`. In Blender 5.2, it replaces the only tree."""
    if HAS_COMPOSITOR_EFFECTS:
        scene.compositor_effects.new(tree.name).node_group = tree
    else:
        scene.compositing_node_group = tree


def _ensure_collection(scene: bpy.types.Scene, role: str) -> bpy.types.Collection:
    if not (collection := nodes.find_data_block(scene.collection.children, role)):
        collection = bpy.data.collections.new(role)
        collection[nodes.ROLE_KEY], collection[nodes.FORMAT_KEY] = role, nodes.FORMAT_VERSION
        scene.collection.children.link(collection)
    return collection


def _find_clip_background(scene: bpy.types.Scene) -> Any:
    """Return the background of the scene's camera that shows the scene's active clip, as after Track Camera."""
    backgrounds = getattr(scene.camera.data, "background_images", ()) if scene.camera and scene.active_clip else ()
    return next((item for item in backgrounds if item.source == "MOVIE_CLIP" and item.clip == scene.active_clip), None)


def _build_compositor_tree(scene: bpy.types.Scene, layer: bpy.types.ViewLayer, background: Any) -> bpy.types.NodeTree:
    tree = bpy.data.node_groups.new(f"SnapSplat {COMPOSITOR_ROLE}", "CompositorNodeTree")
    tree.interface.new_socket("Image", in_out="OUTPUT", socket_type="NodeSocketColor")
    tree[nodes.ROLE_KEY] = COMPOSITOR_ROLE
    graph = nodes.Graph(tree)
    if background:
        plate = graph.add_node("CompositorNodeMovieClip", clip=background.clip)
        if background.clip_user.use_render_undistorted:
            plate = graph.add_node("CompositorNodeMovieDistortion", plate, clip=background.clip, Type="Undistort")
        plate = graph.add_node("CompositorNodeScale", plate, Type="Render Size")
    else:
        plate = graph.add_node("CompositorNodeRLayers", scene=scene, layer=PLATE_LAYER_NAME)
    foreground = graph.add_node("CompositorNodeRLayers", scene=scene, layer=layer.name)
    graph.add_node(
        "NodeGroupOutput", graph.add_node("CompositorNodeAlphaOver", Background=plate, Foreground=foreground)
    )
    graph.arrange_nodes()
    return tree
