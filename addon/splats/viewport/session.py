"""All GPU state of the viewport drawing, which lasts until a file is loaded."""

import math
import time

import bpy

from .cloud_cache import CloudCache
from .guides import draw_guides
from .region_painter import RegionPainter
from .renderer import Renderer, View

UPLOAD_TIMEOUT_SECONDS = 0.03  # per redraw
SORT_TIMEOUT_SECONDS = 0.008  # a cloud that sorts within this time is never drawn in an outdated order
# Upper bounds of the factors in Blender's `GPU_polygon_offset_calc`, for a depth range of 0 to 1.
PERSPECTIVE_DEPTH_OFFSET, ORTHOGRAPHIC_DEPTH_OFFSET = 1e-3, 3e-6


class DrawSession:
    def __init__(self) -> None:
        self.cache = CloudCache()
        self.painters: dict[int, RegionPainter] = {}  # by the region's address
        self.redraw_times: dict[int, float] = {}  # of the regions whose last redraw had an unfinished upload or sort
        self.renderer = Renderer()

    def draw_region(self, context: bpy.types.Context) -> None:
        shading, region = context.space_data.shading, context.region
        objects = _list_visible_objects(context)
        # Each frame of a sequence replaces the points, so an upload that spans redraws would never finish.
        timeout_seconds = math.inf if context.screen.is_animation_playing else UPLOAD_TIMEOUT_SECONDS
        instances, is_uploaded = self.cache.load_instances(objects, context.view_layer.depsgraph, timeout_seconds)

        view = _create_view(context)
        opacity = shading.xray_alpha if shading.type == "SOLID" and shading.show_xray else 1.0
        if (address := region.as_pointer()) not in self.painters:
            self.painters[address] = RegionPainter()
        is_sorted = self.painters[address].paint_splats(self.renderer, view, instances, opacity, SORT_TIMEOUT_SECONDS)
        if not (is_uploaded and is_sorted):
            self.redraw_times[address] = self.cache.recheck_time if is_sorted else 0
        if instances:
            draw_guides(context, objects)

    def redraw_outdated_regions(self) -> None:
        """Request a redraw of each outdated region that no longer waits for its sort, and forget closed regions."""
        areas = (area for window in bpy.context.window_manager.windows for area in window.screen.areas)
        regions = {region.as_pointer(): region for area in areas if area.type == "VIEW_3D" for region in area.regions}
        self.painters = {address: painter for address, painter in self.painters.items() if address in regions}
        for address, redraw_time in list(self.redraw_times.items()):
            if address not in regions:
                del self.redraw_times[address]
            elif redraw_time <= time.perf_counter() and not self.painters[address].sorter.is_sorting:
                del self.redraw_times[address]
                regions[address].tag_redraw()


def _create_view(context: bpy.types.Context) -> View:
    region_view, preferences = context.region_data, context.preferences
    projection = region_view.window_matrix.copy()
    if region_view.is_perspective:
        depth_offset = PERSPECTIVE_DEPTH_OFFSET * abs(projection[2][3])
    else:
        is_camera = region_view.view_perspective == "CAMERA"
        distance = 1 / max(projection[0][0], projection[1][1]) if is_camera else region_view.view_distance
        depth_offset = ORTHOGRAPHIC_DEPTH_OFFSET * distance
    radius_px = preferences.themes[0].view_3d.vertex_size * preferences.system.pixel_size + 1
    size = context.region.width, context.region.height
    return View(region_view.view_matrix.copy(), projection, size, radius_px, depth_offset)


def _list_visible_objects(context: bpy.types.Context) -> list[bpy.types.Object]:
    """Return the point clouds and empties that the context's viewport shows, including a background scene's."""
    space, layer = context.space_data, context.view_layer
    if space.shading.type == "WIREFRAME":
        return []
    objects = [obj for obj in layer.objects if obj.type in {"POINTCLOUD", "EMPTY"} and obj.visible_get(viewport=space)]
    if space.shading.type == "RENDERED":  # a cloud behind a shadow catcher would cover the shadows
        objects = [obj for obj in objects if obj.visible_camera and not (obj.indirect_only_get() or obj.holdout_get())]
    scene = context.scene
    while (scene := scene.background_set) and not space.local_view:
        objects += [obj for obj in scene.objects if obj.type == "POINTCLOUD" or obj.instance_collection]
    return objects
