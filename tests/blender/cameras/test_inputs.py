"""Cameras, images and clips as artists configure them.

Expected projections come from Blender's own `world_to_camera_view`, and expected surfaces from the synthetic scene.
"""

import shutil
import subprocess
from dataclasses import replace

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import captures, thumbnails, view_selection
from bl_ext.user_default.snapsplat.addon.cameras.image_source import ImageSource
from bl_ext.user_default.snapsplat.addon.client import jobs
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.common.scheduler import run_to_completion
from bl_ext.user_default.snapsplat.operators import inputs as input_operators
from bpy_extras.object_utils import world_to_camera_view
from mathutils import Euler, Matrix, Vector

import synthetic
from blender_session import (
    IMAGE_SIZE,
    MAX_SURFACE_ERROR,
    compute_surface_error,
    get_world_positions,
    import_cameras,
    reconstruct_capture,
    select_objects,
)
from snapsplat.capture.readers.dispatch import CAMERA_SUFFIXES
from snapsplat.core.cameras import FLIP_YZ
from snapsplat.core.system.file_index import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from snapsplat.interface.protocol import ResolveViewsRequest

TEST_POINTS = np.array([[0, 0, 0.7], [0.8, 0.5, 0.1], [-0.6, 1.6, 1.5]])


def resolve_views(cameras):
    """Return the views that the engine derives from the Blender `cameras`."""
    views = run_to_completion(view_selection.record_background_views(cameras))
    return jobs.run_task(ResolveViewsRequest(views=views)).capture.views


ENCODE_VIDEO_SCRIPT = """
import av, pathlib, PIL.Image
frames = [PIL.Image.open(path) for path in sorted(pathlib.Path(sys.argv[1]).glob("*.png"))]
with av.open(f"{sys.argv[1]}/shot.mov", "w") as video:
    stream = video.add_stream("png", 24, width=frames[0].width, height=frames[0].height, pix_fmt="rgb24")
    for frame in frames:
        video.mux(stream.encode(av.VideoFrame.from_image(frame)))
    video.mux(stream.encode())
"""


@pytest.fixture(autouse=True)
def small_scene(empty_scene):
    scene = bpy.context.scene
    scene.render.resolution_x, scene.render.resolution_y = IMAGE_SIZE
    scene.snapsplat.refine = 0


@pytest.fixture(scope="module")
def run_in_engine(engine_python):
    """A function that runs Python code in the engine's environment, which has Pillow and PyAV."""
    return lambda code, *paths: subprocess.run([engine_python, "-c", f"import sys\n{code}", *paths], check=True)


def add_camera(pinhole, image_path=None, name="Camera"):
    """Add a camera object for `pinhole` through Blender's API, without the add-on's calibration."""
    obj = bpy.data.objects.new(name, bpy.data.cameras.new(name))
    bpy.context.collection.objects.link(obj)
    obj.matrix_world = Matrix((pinhole.pose @ FLIP_YZ).tolist())
    obj.data.lens = pinhole.fx / max(pinhole.width, pinhole.height) * obj.data.sensor_width
    if image_path:
        obj.data.background_images.new().image = bpy.data.images.load(str(image_path))
    return obj


def add_manual_cameras(directory, size=IMAGE_SIZE, angles=(-6, 6)):
    pinholes = [synthetic.create_camera(degrees, size) for degrees in angles]
    synthetic.write_views(directory, pinholes, [synthetic.trace_scene(pinhole)[0] for pinhole in pinholes])
    cameras = [add_camera(pinhole, directory / f"images/{i:02}.png", f"{i:02}") for i, pinhole in enumerate(pinholes)]
    select_objects(*cameras)
    return cameras


def project_points(camera, points):
    pixels = np.c_[points, np.ones(len(points))] @ camera.projection.T
    return pixels[:, :2] / pixels[:, 2:]


def project_with_blender(obj, points, size):
    bpy.context.view_layer.update()
    coords = np.array([world_to_camera_view(bpy.context.scene, obj, Vector(point)) for point in points])
    return np.c_[coords[:, 0], 1 - coords[:, 1]] * size


def reconstruct_and_measure_error():
    bpy.ops.snapsplat.reconstruct()
    return compute_surface_error(get_world_positions(bpy.context.object))


@pytest.mark.parametrize("fit", ["AUTO", "HORIZONTAL", "VERTICAL"])
@pytest.mark.parametrize("size", [(48, 32), (32, 48)])
@pytest.mark.parametrize("pixel_aspect", [(1, 1), (2, 1), (1, 1.7)])
def test_views_project_as_blender_does(fit, size, pixel_aspect, tmp_path):
    render = bpy.context.scene.render
    (render.resolution_x, render.resolution_y), (render.pixel_aspect_x, render.pixel_aspect_y) = size, pixel_aspect
    cameras = add_manual_cameras(tmp_path, (2 * size[0], 2 * size[1]))
    rig = bpy.data.objects.new("Rig", None)
    bpy.context.collection.objects.link(rig)
    rig.matrix_world = Matrix.LocRotScale((0.2, 0, 0.1), Euler((0.1, 0, 0.1)), (1.3,) * 3)
    cameras[0].parent, cameras[1].scale = rig, (3, 0.5, 2)
    cameras[1].constraints.new("TRACK_TO").target = rig
    for obj in cameras:
        obj.data.sensor_fit, obj.data.shift_x, obj.data.shift_y = fit, 0.1, -0.07
    for obj, view in zip(cameras, resolve_views(cameras), strict=True):
        expected = 2 * project_with_blender(obj, TEST_POINTS, size)
        assert np.allclose(project_points(view.camera, TEST_POINTS), expected, atol=0.01)


def test_imported_cameras_keep_their_projection_at_any_scene_resolution(tmp_path):
    pinholes = [
        replace(synthetic.create_camera(-5, (64, 48)), fy=75.0, cx=30.0, cy=27.0),
        replace(synthetic.create_camera(5, (40, 60)), fx=70.0, cx=23.0, cy=28.0),
    ]
    cameras = import_cameras(
        synthetic.write_views(tmp_path, pinholes, [synthetic.trace_scene(pinhole)[0] for pinhole in pinholes])
    )
    for obj, pinhole in zip(cameras, pinholes, strict=True):
        bpy.ops.snapsplat.look_through(camera=obj.name)
        assert obj.data.background_images[0].image.size[:] == (pinhole.width, pinhole.height)
        actual = project_with_blender(obj, TEST_POINTS, (pinhole.width, pinhole.height))
        assert np.allclose(actual, project_points(pinhole, TEST_POINTS), atol=0.01)
    bpy.context.scene.render.resolution_x = 500
    for view, pinhole in zip(resolve_views(cameras), pinholes, strict=True):
        assert np.allclose(project_points(view.camera, TEST_POINTS), project_points(pinhole, TEST_POINTS), atol=0.01)


@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_tilted_capture_is_aligned_with_gravity_even_in_survey_coordinates(offset, tmp_path):
    capture_matrix = np.array(Euler((-np.pi / 2, 0, 0)).to_matrix().to_4x4(), float).round()
    capture_matrix[:3, 3] = offset
    pinholes = [synthetic.create_camera(degrees, IMAGE_SIZE) for degrees in (-6, 6)]
    transformed = [replace(pinhole, pose=capture_matrix @ pinhole.pose) for pinhole in pinholes]
    obj = reconstruct_capture(
        synthetic.write_views(tmp_path, transformed, [synthetic.trace_scene(pinhole)[0] for pinhole in pinholes])
    )
    first = min(captures.get_cameras(obj.parent), key=lambda camera: camera.name)
    points = get_world_positions(obj)
    assert compute_surface_error(points - first.matrix_world.translation + pinholes[0].position) < MAX_SURFACE_ERROR
    assert np.allclose(captures.get_origin(obj.parent) + first.location, transformed[0].position, atol=1e-4, rtol=0)


def test_a_background_fitted_into_another_aspect_ratio_is_used_as_displayed(tmp_path):
    cameras = add_manual_cameras(tmp_path)
    bpy.context.scene.render.resolution_x = 2 * IMAGE_SIZE[0]
    for obj in cameras:
        obj.data.lens /= 2
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR
    cameras[0].data.background_images[0].frame_method = "STRETCH"
    select_objects(*cameras)
    with pytest.raises(RuntimeError, match=r"00\.png.*stretched"):
        bpy.ops.snapsplat.reconstruct()


def test_packed_images_need_no_files(tmp_path):
    add_manual_cameras(tmp_path)
    bpy.ops.file.pack_all()
    shutil.rmtree(tmp_path / "images")
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR


@pytest.fixture(scope="module")
def exif_rotated_capture(tmp_path_factory, run_in_engine):
    """Portrait images, stored in landscape with EXIF orientations 6 and 8."""
    directory = tmp_path_factory.mktemp("phone")
    path = synthetic.write_capture(directory, 2, IMAGE_SIZE[::-1])
    code = """
from PIL import Image
for name, orientation, angle in ("00", 6, 90), ("01", 8, -90):
    exif = Image.Exif()
    exif[274] = orientation
    upright = Image.open(f"{sys.argv[1]}/{name}.png")
    upright.rotate(angle, expand=True).save(f"{sys.argv[1]}/{name}.JPG", quality=98, exif=exif)
"""
    run_in_engine(code, directory / "images")
    path.write_text(path.read_text().replace(".png", ".JPG"))
    return directory


def test_exif_rotation_is_applied_to_the_backgrounds_of_portrait_cameras(exif_rotated_capture):
    render = bpy.context.scene.render
    render.resolution_x, render.resolution_y = IMAGE_SIZE[::-1]
    pinholes = [synthetic.create_camera(degrees, IMAGE_SIZE[::-1]) for degrees in (-5, 5)]
    cameras = [add_camera(pinhole, exif_rotated_capture / f"images/{i:02}.JPG") for i, pinhole in enumerate(pinholes)]
    for _ in range(2):  # the second time, the backgrounds are already rotated
        select_objects(*cameras)
        assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR
        rotations = [obj.data.background_images[0].rotation for obj in cameras]
        assert np.allclose(rotations, [np.pi / 2, -np.pi / 2])


def test_imported_images_are_displayed_with_their_exif_rotation(exif_rotated_capture):
    cameras = import_cameras(exif_rotated_capture)
    pixels = cameras[0].data.background_images[0].image.pixels
    displayed = np.reshape(pixels, (*IMAGE_SIZE, 4))[::-1, :, :3]
    expected = synthetic.trace_scene(synthetic.create_camera(-5, IMAGE_SIZE[::-1]))[0] / 255
    assert np.abs(displayed - expected).mean() < 0.03
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR


def test_images_are_paired_with_cameras_by_name(exif_rotated_capture):
    pinholes = [synthetic.create_camera(degrees, IMAGE_SIZE[::-1]) for degrees in (-5, 5)]
    select_objects(add_camera(pinholes[1], name="01.jpg"), add_camera(pinholes[0], name="00"))
    directory = str(exif_rotated_capture / "images")
    with pytest.raises(RuntimeError, match="both match"):
        bpy.ops.snapsplat.pair_photos(directory=directory)
    bpy.ops.snapsplat.pair_photos(directory=directory, files=[{"name": "00.JPG"}, {"name": "01.JPG"}])
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR


def test_unusable_cameras_are_reported_with_the_cause(tmp_path):
    cameras = add_manual_cameras(tmp_path, angles=(-6, 6, 0, 3, -3))
    cameras[2].data.type = "ORTHO"
    (tmp_path / "images/03.png").unlink()
    cameras[4].scale.x = -1
    select_objects(*cameras, add_camera(synthetic.create_camera(9), name="Bare"))
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR
    messages = [text for text, _ in status.messages]
    for name, cause in [("02", "perspective"), ("03", "missing"), ("04", "mirrored"), ("Bare", "no background")]:
        assert any(f"{name}:" in text and cause in text for text in messages)


def test_the_engine_provides_thumbnails_and_read_errors(tmp_path):
    cameras = add_manual_cameras(tmp_path)
    (tmp_path / "images/01.png").write_bytes((tmp_path / "images/01.png").read_bytes()[:500])
    valid_source, truncated_source = (ImageSource(obj.data.background_images[0].image) for obj in cameras)
    for source in (valid_source, truncated_source):
        thumbnails.get_thumbnail(source)
        thumbnails.request_next_thumbnail()
    assert [preview.image_size[:] for preview in thumbnails._previews.values()] == [IMAGE_SIZE]
    assert (
        "truncated" in thumbnails.get_thumbnail(truncated_source)[1] and not thumbnails.get_thumbnail(valid_source)[1]
    )


CAMERA_ANGLES = (-8, 40, 0, -40, 8)  # every second frame is used; an off-by-one error gives wrong poses


@pytest.fixture(scope="module")
def footage(tmp_path_factory, run_in_engine):
    """Two unused frames, then the shot, as an image sequence numbered from 1001, and as a video."""
    directory = tmp_path_factory.mktemp("footage")
    for index, degrees in enumerate((60, 60, *CAMERA_ANGLES)):
        synthetic.write_png(
            directory / f"v2.{1001 + index}.png", synthetic.trace_scene(synthetic.create_camera(degrees, IMAGE_SIZE))[0]
        )
    run_in_engine(ENCODE_VIDEO_SCRIPT, directory)
    return directory


def add_animated_camera():
    obj = add_camera(synthetic.create_camera(0, IMAGE_SIZE))
    for frame, degrees in enumerate(CAMERA_ANGLES, 11):
        obj.matrix_world = Matrix((synthetic.create_camera(degrees).pose @ FLIP_YZ).tolist())
        for path in ("location", "rotation_euler"):
            obj.keyframe_insert(path, frame=frame)
    scene = bpy.context.scene
    scene.frame_start, scene.snapsplat.frame_step = 11, 2
    select_objects(obj)
    return obj


@pytest.mark.parametrize("file", ["v2.1001.png", "shot.mov"])
@pytest.mark.parametrize("kind", ["clip", "image"])
def test_an_animated_camera_with_footage(kind, file, footage):
    background = add_animated_camera().data.background_images.new()
    if kind == "clip":
        background.source, background.clip = "MOVIE_CLIP", bpy.data.movieclips.load(str(footage / file))
        background.clip.frame_start, background.clip.frame_offset = 10, 1
    else:
        background.image, user = bpy.data.images.load(str(footage / file)), background.image_user
        user.frame_start, user.frame_duration, user.frame_offset = 11, 5, 2
        if file.endswith("png"):
            background.image.source, user.frame_offset = "SEQUENCE", 1002
            for candidate in view_selection.list_candidates([bpy.context.object], bpy.context.scene):
                user.frame_current = candidate.frame - 11 + 1 + 1002
                assert str(candidate.source.path) == background.image.filepath_from_user(image_user=user)
    bpy.context.scene.frame_set(12)
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR
    assert [view.reason for view in bpy.context.object.snapsplat.views] == [""] * 3
    assert bpy.context.scene.frame_current == 12


def test_a_frame_can_be_disabled(footage):
    add_animated_camera()
    bpy.context.scene.active_clip = bpy.data.movieclips.load(str(footage / "shot.mov"))
    bpy.context.scene.active_clip.frame_start = 9
    bpy.ops.snapsplat.toggle_frame(frame=13)
    assert reconstruct_and_measure_error() < MAX_SURFACE_ERROR
    assert [view.use for view in bpy.context.object.snapsplat.views] == [True, False, True]


def test_images_alone_give_cameras_and_splats(tmp_path):
    synthetic.write_capture(tmp_path, 3, (400, 300))
    bpy.context.scene.snapsplat.resolution = 96
    files = [{"name": path.name} for path in sorted((tmp_path / "images").iterdir())]
    bpy.ops.snapsplat.import_photos(directory=str(tmp_path / "images"), files=files)
    obj = bpy.context.object
    assert len(captures.get_cameras(obj.parent)) == 3 and [view.reason for view in obj.snapsplat.views] == [""] * 3
    coords = project_with_blender(bpy.context.scene.camera, get_world_positions(obj)[::50], (1, 1))
    assert ((coords > 0) & (coords < 1)).all(1).mean() > 0.6


def test_a_video_alone_gives_cameras_that_show_their_frames(tmp_path, run_in_engine):
    synthetic.write_capture(tmp_path, 3, (400, 300))
    run_in_engine(ENCODE_VIDEO_SCRIPT, tmp_path / "images")
    bpy.context.scene.snapsplat.resolution = 96
    bpy.ops.snapsplat.import_photos(filepath=str(tmp_path / "images/shot.mov"))
    obj = bpy.context.object
    assert len(obj.snapsplat.views) >= 2 and not any(view.reason for view in obj.snapsplat.views)
    for camera in captures.get_cameras(obj.parent):
        frame = bpy.data.images.load(str(tmp_path / f"images/{camera.data.snapsplat.number:02}.png"))
        assert np.abs(np.subtract(camera.data.background_images[0].image.pixels[:], frame.pixels[:])).mean() < 0.02


def test_the_sample_is_packed_selected_and_upright_in_a_scene_of_its_own():
    user_scene = bpy.context.scene
    bpy.ops.snapsplat.load_sample()
    assert not user_scene.objects and user_scene.render.resolution_x == IMAGE_SIZE[0]
    cameras = view_selection.get_selected_cameras(bpy.context)
    assert len(cameras) >= 2 and all(obj.data.background_images[0].image.packed_file for obj in cameras)
    assert cameras[0].parent.matrix_world == Matrix()
    bpy.context.scene.snapsplat.resolution, bpy.context.scene.snapsplat.refine = 128, 0
    bpy.ops.snapsplat.reconstruct()
    assert not any(view.reason for view in bpy.context.object.snapsplat.views)


def test_the_file_filters_match_the_engines_suffixes():
    assert set(input_operators.IMAGE_EXTENSIONS.split(";")) == set(IMAGE_SUFFIXES)
    assert set(input_operators.VIDEO_EXTENSIONS.split(";")) == set(VIDEO_SUFFIXES)
    assert set(input_operators.CAMERA_EXTENSIONS.split(";")) == set(CAMERA_SUFFIXES)
