"""A movie clip's distortion, converted to OpenCV's model, against Blender's Movie Distortion compositor node."""

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras.conversion import serialize_camera
from bl_ext.user_default.snapsplat.addon.cameras.optics import parse_optics
from bl_ext.user_default.snapsplat.addon.postprocess.compositing import add_compositor_tree

import synthetic
from blender_session import IMAGE_SIZE
from snapsplat.core.distortion import distort_points

MAX_UNDISTORTION_ERROR_PX = 0.45
WIDTH, HEIGHT = IMAGE_SIZE
PIXEL_COORDS = np.dstack(np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5))
IMAGE_CENTER = np.divide(IMAGE_SIZE, 2)


def add_camera_with_coordinate_clip(directory):
    """Add a scene camera whose clip stores each pixel's coordinates, doubled, in red and green. Return the clip."""
    scene = bpy.context.scene
    scene.render.resolution_x, scene.render.resolution_y = IMAGE_SIZE
    scene.camera = bpy.data.objects.new("Camera", bpy.data.cameras.new("Camera"))
    scene.collection.objects.link(scene.camera)
    scene.camera.data.lens = 39.6  # differs from the clip's, so the coefficients must be rescaled
    pixels = np.dstack([2 * PIXEL_COORDS, np.zeros((HEIGHT, WIDTH))]).astype(np.uint8)
    synthetic.write_png(directory / "coords.png", pixels)
    background = scene.camera.data.background_images.new()
    background.source, background.clip = "MOVIE_CLIP", bpy.data.movieclips.load(str(directory / "coords.png"))
    background.clip.colorspace_settings.name = "Non-Color"
    background.clip.tracking.camera.focal_length = 30
    return background.clip


def render_source_coords(clip, directory):
    """Undistort the coordinate clip in the compositor, and return the source coordinates of each output pixel."""
    scene, tree = bpy.context.scene, bpy.data.node_groups.new("Undistort", "CompositorNodeTree")
    tree.interface.new_socket("Image", in_out="OUTPUT", socket_type="NodeSocketColor")
    clip_node, distortion_node = map(tree.nodes.new, ("CompositorNodeMovieClip", "CompositorNodeMovieDistortion"))
    clip_node.clip = distortion_node.clip = clip
    tree.links.new(clip_node.outputs[0], distortion_node.inputs[0])
    tree.links.new(distortion_node.outputs[0], tree.nodes.new("NodeGroupOutput").inputs[0])
    add_compositor_tree(scene, tree)
    scene.render.compositor_device, scene.render.engine = "CPU", "CYCLES"
    # An 8-bit output would quantize the coordinates by up to 0.25 px.
    scene.render.image_settings.file_format, scene.render.image_settings.color_depth = "OPEN_EXR", "32"
    scene.render.filepath = str(directory / "undistorted.exr")
    bpy.ops.render.render(write_still=True)
    return np.reshape(bpy.data.images.load(scene.render.filepath).pixels, (HEIGHT, WIDTH, 4))[::-1, :, :2] * 255 / 2


def measure_output_offset(source_coords):
    """Return the offset, 0 or half a pixel per axis, by which the node shifts its output for asymmetric distortion.

    Every distortion model maps the principal point to itself, so the offset is measured there, without the add-on.
    """
    central_pixels = source_coords[HEIGHT // 2 - 1 : HEIGHT // 2 + 1, WIDTH // 2 - 1 : WIDTH // 2 + 1]
    offset = central_pixels.mean((0, 1)) - IMAGE_CENTER
    rounded_offset = np.round(2 * offset).clip(-1, 1) / 2
    np.testing.assert_allclose(offset, rounded_offset, atol=0.01)
    return rounded_offset


@pytest.mark.parametrize(
    ("model", "dist_coeffs"),
    [
        ("POLYNOMIAL", {"k1": -0.3, "k2": 0.1, "k3": -0.2}),
        ("DIVISION", {"division_k1": 0.3, "division_k2": 0.2}),
        ("NUKE", {"nuke_k1": -0.06, "nuke_k2": -0.01}),
        ("BROWN", {"brown_k1": -0.2, "brown_k4": -1.0, "brown_p1": 0.04, "brown_p2": -0.02}),
    ],
)
def test_a_clips_distortion_matches_blenders(model, dist_coeffs, tmp_path):
    scene, clip = bpy.context.scene, add_camera_with_coordinate_clip(tmp_path)
    clip.tracking.camera.distortion_model = model
    for name, value in dist_coeffs.items():
        setattr(clip.tracking.camera, name, value)
    expected = render_source_coords(clip, tmp_path)
    assert np.abs(expected - PIXEL_COORDS).max() > 2

    optics = parse_optics(serialize_camera(scene.camera, scene, None))
    # The offset applies before the distortion, so it is not a constant shift of the source coordinates.
    normalized = (PIXEL_COORDS + measure_output_offset(expected) - IMAGE_CENTER) / optics.camera.fx
    distorted = np.dstack(distort_points(optics.distortion, normalized[..., 0], normalized[..., 1]))
    actual = distorted * optics.camera.fx + IMAGE_CENTER
    assert np.abs(actual - expected)[4:-4, 4:-4].max() < MAX_UNDISTORTION_ERROR_PX
