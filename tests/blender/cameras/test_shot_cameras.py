"""The animated cameras: a video's track and an orbit."""

import subprocess
from pathlib import Path

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import captures, conversion
from bl_ext.user_default.snapsplat.addon.cameras.distortion import get_clip_distortion, set_clip_distortion
from bl_ext.user_default.snapsplat.addon.common import status
from bpy_extras.object_utils import world_to_camera_view
from mathutils import Vector
from mathutils.bvhtree import BVHTree

import synthetic
from blender_session import compute_surface_error, reconstruct_capture, select_objects
from snapsplat.core.cameras import FLIP_YZ, Camera
from snapsplat.core.views import Distortion

VIDEO_SIZE = (320, 240)
AZIMUTHS = np.linspace(-14, 14, 20).tolist()  # degrees, one per frame
VIDEO_SCRIPT = f"""
import sys, pathlib, synthetic, video_files
frames = [synthetic.trace_scene(synthetic.create_camera(degrees, {VIDEO_SIZE}))[0] for degrees in {AZIMUTHS}]
video_files.save_video(pathlib.Path(sys.argv[1]), frames, rotation=90)
"""


@pytest.fixture(scope="module")
def video_path(engine_python, tmp_path_factory):
    """A clip that is stored on its side with a display rotation, as phones record."""
    path = tmp_path_factory.mktemp("video") / "walk.mp4"
    subprocess.run([engine_python, "-c", VIDEO_SCRIPT, path], cwd=Path(synthetic.__file__).parent, check=True)
    return path


def test_the_track_has_every_frame_and_passes_through_the_solved_cameras(video_path):
    bpy.ops.snapsplat.import_photos(filepath=str(video_path), reconstruct=False, frame_start=3, frame_end=18)
    scene, cameras = bpy.context.scene, bpy.context.selected_objects
    assert all(2 <= camera.data.snapsplat.number <= 17 for camera in cameras)
    assert "INFO" in {level for text, level in status.messages if "frames" in text}
    bpy.ops.snapsplat.track_camera()

    track, clip = scene.camera, scene.camera.data.background_images[0].clip
    assert (scene.frame_start, scene.frame_end, scene.render.fps / scene.render.fps_base) == (1, len(AZIMUTHS), 30)
    assert tuple(clip.size) == (scene.render.resolution_x, scene.render.resolution_y) == VIDEO_SIZE
    assert track.parent == cameras[0].parent and captures.get_cameras(track.parent)[-1] == track
    for camera in cameras:
        scene.frame_set(camera.data.snapsplat.number + 1)
        assert (
            conversion.get_image_source(track, scene, scene.frame_current).frame_number == camera.data.snapsplat.number
        )
        assert np.allclose(track.matrix_world, camera.matrix_world, atol=1e-3)
        assert track.data.lens == pytest.approx(camera.data.lens, rel=1e-3)


def test_a_clip_becomes_a_shot_in_which_a_cube_casts_a_shadow_on_the_footage(video_path, tmp_path):
    scene = bpy.context.scene
    scene.snapsplat.quality, scene.snapsplat.resolution = "draft", 160
    bpy.ops.snapsplat.import_photos(filepath=str(video_path))
    select_objects(cloud := next(obj for obj in scene.objects if obj.type == "POINTCLOUD"))
    bpy.ops.snapsplat.track_camera()
    select_objects(cloud)
    bpy.ops.snapsplat.make_proxy_mesh(role="SHADOW_CATCHER", max_faces=5000)

    # The first camera and the baseline to the last one fix the similarity between the true scene and the solved one.
    true_first, true_last = (synthetic.create_camera(AZIMUTHS[index], VIDEO_SIZE) for index in (0, -1))
    scene.frame_set(scene.frame_end)
    last_position = scene.camera.matrix_world.translation.copy()
    scene.frame_set(scene.frame_start)
    origin = scene.camera.matrix_world.translation
    scale = (last_position - origin).length / np.linalg.norm(true_last.position - true_first.position)
    to_true = true_first.pose @ FLIP_YZ @ np.diag([1 / scale] * 3 + [1]) @ np.linalg.inv(scene.camera.matrix_world)
    depsgraph, rotation = bpy.context.evaluated_depsgraph_get(), scene.camera.matrix_world.to_3x3()
    (proxy,) = cloud.children
    tree = BVHTree.FromObject(proxy, depsgraph)
    rays = [rotation @ Vector((x, y, -1)) for x in np.linspace(-0.3, 0.3, 9) for y in np.linspace(-0.3, 0.3, 9)]
    hits = np.array([(*hit, 1) for ray in rays if (hit := tree.ray_cast(origin, ray)[0])])
    assert len(hits) > 0.95 * len(rays)  # the others graze the ball
    # A video has no scale. The baseline gives it only as accurately as the focal length, so the depths refine it.
    footage, true_depths = synthetic.trace_scene(true_first)
    u, v, depths = true_first.projection @ to_true @ hits.T
    depth_ratio = np.median(true_depths[(v / depths).astype(int), (u / depths).astype(int)] / depths)
    points = true_first.position + depth_ratio * ((hits @ to_true.T)[:, :3] - true_first.position)
    assert depth_ratio == pytest.approx(1, abs=0.05) and compute_surface_error(points) < 0.01 * np.median(true_depths)

    def to_world(point):
        return Vector(np.linalg.solve(to_true, (*point, 1))[:3])

    bpy.ops.mesh.primitive_cube_add(size=0.4 * scale, location=to_world((-1.2, 0, 0.2)))
    sun_direction = to_world((0, 1, 1)) - to_world((0, 0, 0))
    bpy.ops.object.light_add(type="SUN", rotation=sun_direction.to_track_quat("Z", "Y").to_euler())
    bpy.ops.snapsplat.match_photos()
    scene.cycles.samples, scene.cycles.use_denoising, scene.render.filepath = 2, False, str(tmp_path / "shot.png")
    bpy.ops.render.render(write_still=True)
    image = np.reshape(bpy.data.images.load(scene.render.filepath).pixels, (*VIDEO_SIZE[::-1], 4))[::-1, :, :3]
    footage = footage / 255
    u, v, depth = true_first.projection @ (-1.2, -0.35, 0, 1)
    shadow_pixel = int(v / depth), int(u / depth)
    assert np.median(np.abs(image - footage)) < 0.02 and image[shadow_pixel].sum() < 0.5 * footage[shadow_pixel].sum()


def test_a_frame_range_outside_the_video_is_refused(video_path):
    with pytest.raises(RuntimeError, match=f"from 1 to {len(AZIMUTHS)}"):
        bpy.ops.snapsplat.import_photos(filepath=str(video_path), frame_end=len(AZIMUTHS) + 1)


def test_a_clip_receives_the_intrinsics_and_the_distortion(video_path):
    clip, coefficients = bpy.data.movieclips.load(str(video_path)), (0.1, -0.02, 0.003, -0.004, 0.01)
    assert set_clip_distortion(
        clip, Camera(*VIDEO_SIZE, 300, 300, 170, 100, np.eye(4)), Distortion("opencv", coefficients)
    )
    assert clip.tracking.camera.focal_length_pixels == pytest.approx(300)
    assert tuple(clip.tracking.camera.principal_point_pixels) == pytest.approx((170, VIDEO_SIZE[1] - 100))
    assert get_clip_distortion(clip, 1).coefficients[:5] == pytest.approx(coefficients)


def test_the_orbit_loops_around_what_the_views_look_at():
    cloud, scene = reconstruct_capture(), bpy.context.scene
    cloud.parent.location = 5, 0, 0
    scene.frame_start, scene.frame_end = 1, 8
    bpy.ops.snapsplat.add_orbit_camera()
    ball_center, positions = Vector(synthetic.BALL_CENTER) + cloud.parent.location, []
    for frame in (1, 3, 5, 9):
        scene.frame_set(frame)
        positions.append(scene.camera.matrix_world.translation.copy())
        assert world_to_camera_view(scene, scene.camera, ball_center)[:2] == pytest.approx((0.5, 0.5), abs=0.15)
    assert [position.z for position in positions] == pytest.approx([positions[0].z] * 4)
    assert (positions[0] - positions[2]).length == pytest.approx(8, rel=0.15)  # the views are 4 units from the ball
    assert (positions[0] - positions[3]).length < 1e-4
