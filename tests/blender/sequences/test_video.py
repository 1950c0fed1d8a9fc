"""Play a sequence on the timeline, and render the scene camera with the Gaussian plane."""

import shutil

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import conversion
from bl_ext.user_default.snapsplat.addon.client import jobs
from bl_ext.user_default.snapsplat.addon.common import status
from bl_ext.user_default.snapsplat.addon.sequences import timeline
from mathutils import Euler, Matrix

import synthetic
from blender_session import get_positions, import_cameras, nonblocking_jobs, wait_for_jobs
from snapsplat.formats.dispatch import read_splats
from snapsplat.interface.protocol import WriteSplatsRequest
from synthetic_sequence import CENTER_CAMERA, IMAGE_SIZE, compute_cropped_psnr, render_frame, write_sequence


@pytest.fixture(scope="module")
def sequence_directory(tmp_path_factory):
    return write_sequence(tmp_path_factory.mktemp("footage"), (8, 9, 10))


def read_pixels(path):
    image = bpy.data.images.load(str(path))
    return 255 * np.reshape(image.pixels[:], (*image.size[::-1], 4))[::-1, :, :3]


def add_animated_camera(root, camera_path):
    """Add a scene camera with one keyframe per camera of `camera_path`, starting at frame 1."""
    camera = bpy.context.scene.camera = bpy.data.objects.new("Moving", bpy.data.cameras.new("Moving"))
    bpy.context.collection.objects.link(camera)
    camera.parent = root
    for frame, pinhole in enumerate(camera_path, 1):
        conversion.apply_pinhole_camera(camera, pinhole)
        for channel in ("location", "rotation_quaternion"):
            camera.keyframe_insert(channel, frame=frame)


def test_frames_play_and_render_on_the_timeline(sequence_directory, tmp_path):
    scene = bpy.context.scene
    scene.snapsplat.refine = 0
    bpy.ops.snapsplat.import_sequence(filepath=str(sequence_directory / "frame_9/transforms.json"))
    assert (scene.frame_start, scene.frame_end) == (1, 3)
    scene.frame_start = 2
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "a.blend"))
    bpy.ops.snapsplat.reconstruct_frames()
    files = sorted(tmp_path.glob("splats/*/*.ply"))
    assert [file.name for file in files] == ["0009.ply", "0010.ply"]
    bpy.ops.wm.save_mainfile()
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "a.blend"))
    obj, scene = bpy.context.object, bpy.context.scene
    for frame, file in ((3, files[1]), (2, files[0]), (50, files[1])):
        scene.frame_set(frame)
        np.testing.assert_array_equal(get_positions(obj), read_splats(file).means)

    add_animated_camera(obj.parent, [CENTER_CAMERA])
    bpy.ops.snapsplat.match_photos()
    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 4, False
    scene.render.filepath = str(tmp_path / "render/")
    bpy.ops.render.render(animation=True)
    for path, frame, other_frame in zip(sorted(tmp_path.glob("render*.png")), (9, 10), (10, 9), strict=True):
        actual = read_pixels(path)
        other_frame_psnr = compute_cropped_psnr(actual, render_frame(CENTER_CAMERA, other_frame))
        assert compute_cropped_psnr(actual, render_frame(CENTER_CAMERA, frame)) > other_frame_psnr + 2

    scene.frame_set(2)
    files[1].unlink()
    scene.frame_set(3)
    assert not obj.data.points and "0010.ply" in status.messages[-1][0]
    scene.frame_set(2)
    obj.data.points[0].co.x += 1
    edited_positions = get_positions(obj)
    scene.frame_set(3)
    np.testing.assert_array_equal(get_positions(obj), edited_positions)


def import_sequence(sequence_directory):
    bpy.context.scene.snapsplat.refine = 0
    bpy.ops.snapsplat.import_sequence(filepath=str(sequence_directory))


def test_frames_load_as_they_are_written_and_a_pending_frame_is_no_error(sequence_directory, tmp_path):
    import_sequence(sequence_directory)
    scene = bpy.context.scene
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path))
        obj = bpy.context.object
        scene.frame_set(2)
        assert not obj.data.points and not status.messages
        scene.frame_set(1)
        wait_for_jobs(until=lambda: obj.data.points)
        assert jobs.get_visible_jobs()
    np.testing.assert_array_equal(get_positions(obj), read_splats(next(tmp_path.glob("*/0008.ply"))).means)


def test_changing_the_offset_loads_another_frame(sequence_directory, tmp_path):
    import_sequence(sequence_directory)
    bpy.context.scene.frame_end = 2
    bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path))
    obj = bpy.context.object
    obj.snapsplat_take.offset += 1
    np.testing.assert_array_equal(get_positions(obj), read_splats(next(tmp_path.glob("*/0009.ply"))).means)


def test_a_sequence_of_sog_files_plays_while_the_engine_is_busy(sequence_directory, tmp_path):
    import_sequence(sequence_directory)
    scene = bpy.context.scene
    scene.frame_end = 2
    bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path))
    obj, paths = bpy.context.object, sorted(tmp_path.glob("*/*.ply"))
    for path in paths:
        jobs.run_task(WriteSplatsRequest(read_splats(path), path.with_suffix(".sog")))
    scene.snapsplat.refine = 1_000_000
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path))
        obj.snapsplat_take.path = str(paths[0].with_name("####.sog"))
        for frame, path in ((2, paths[1]), (1, paths[0])):
            scene.frame_set(frame)  # SOG reorders the splats
            np.testing.assert_allclose(np.sort(get_positions(obj), 0), np.sort(read_splats(path).means, 0), atol=2e-3)
        assert jobs.get_visible_jobs() and not status.messages


def test_canceling_before_the_first_frame_leaves_nothing(sequence_directory, tmp_path):
    import_sequence(sequence_directory)
    bpy.context.scene.snapsplat.refine = 1_000_000
    with nonblocking_jobs():
        bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path))
        bpy.ops.snapsplat.cancel()
    assert not bpy.data.pointclouds and not list(tmp_path.iterdir())


def test_an_invalid_frame_is_reported_and_the_others_are_processed(sequence_directory, tmp_path):
    (shutil.copytree(sequence_directory, tmp_path / "footage") / "frame_9/images/01.png").unlink()
    import_sequence(tmp_path / "footage")
    with pytest.raises(RuntimeError, match=r"1 of 3 frames failed \(9\).*01.png"):
        bpy.ops.snapsplat.reconstruct_frames(directory=str(tmp_path / "splats"))
    assert sorted(file.name for file in tmp_path.glob("splats/*/*")) == ["0008.ply", "0010.ply"]
    assert bpy.context.object.data.points
    with pytest.raises(RuntimeError, match=r"1 of 3 frames failed \(2\)"):
        bpy.ops.snapsplat.render_views(filepath=str(tmp_path / "views"))
    assert sorted(file.name for file in tmp_path.glob("views/*")) == ["0001.png", "0003.png"]


def test_the_sequence_path_is_remapped_by_save_as_save_copy_and_append(sequence_directory, tmp_path):
    def is_path_valid():
        root = bpy.data.objects[sequence_directory.name]
        return root.snapsplat_take.path.startswith("//") and timeline.get_sequence_path(root) == sequence_directory

    (tmp_path / "b/c").mkdir(parents=True)
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "first.blend"))
    import_sequence(sequence_directory)
    for name, copy in (("b/moved.blend", False), ("b/c/copy.blend", True)):
        bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / name), copy=copy)
        assert is_path_valid()
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "b/c/copy.blend"))
    assert is_path_valid()
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "first.blend"))
    bpy.ops.wm.append(directory=str(tmp_path / "b/moved.blend/Collection"), filename=sequence_directory.name)
    assert is_path_valid()


@pytest.mark.parametrize("is_sequence", [True, False])
def test_the_animated_camera_is_rendered_with_the_gaussian_plane(sequence_directory, tmp_path, is_sequence):
    if is_sequence:
        bpy.ops.snapsplat.import_sequence(filepath=str(sequence_directory))
    else:
        import_cameras(sequence_directory / "frame_8")
    root, camera_path = bpy.context.object.parent, [synthetic.create_camera(degrees, IMAGE_SIZE) for degrees in (-3, 3)]
    root.matrix_world = Matrix.LocRotScale((5, -3, 2), Euler((0.4, 1.0, 2.0)), (3, 3, 3))
    add_animated_camera(root, camera_path)
    bpy.context.scene.frame_end = 2
    bpy.ops.snapsplat.render_views(filepath=str(tmp_path))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0001.png", "0002.png"]
    for index, camera in enumerate(camera_path):
        expected = render_frame(camera, 8 + is_sequence * index)
        assert compute_cropped_psnr(read_pixels(tmp_path / f"{index + 1:04}.png"), expected) > 25
