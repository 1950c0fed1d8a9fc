"""Import, export and Apply Transform."""

import json
import subprocess
from operator import attrgetter

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import captures
from bl_ext.user_default.snapsplat.addon.common import attributes, status
from bl_ext.user_default.snapsplat.addon.common.attributes import HAS_NATIVE_SPLATS
from bl_ext.user_default.snapsplat.addon.splats import edit_tracking, point_cloud
from mathutils import Matrix

import synthetic
from blender_session import (
    MAX_SURFACE_ERROR,
    compute_surface_error,
    get_world_positions,
    import_cameras,
    reconstruct_capture,
    select_objects,
)
from snapsplat.core.transform import select_splats
from snapsplat.formats.dispatch import read_splats, write_splats
from splat_factories import FORMAT_TOLERANCES, assert_splats_close, create_random_splats
from splat_scenes import (
    MIRRORED_MATRIX,
    STRETCHED_MATRIX,
    add_cloud,
    compute_psnr,
    export_and_read,
    get_splats_and_matrix,
    render_scene,
    requires_native_splats,
)


def import_splats(path, **options):
    assert bpy.ops.snapsplat.import_splats(filepath=str(path), **options) == {"FINISHED"}
    return bpy.context.object


def test_rewriting_a_cloud_removes_stale_attributes_and_keeps_the_values():
    obj = add_cloud(create_random_splats(50, 3, levels=np.ones(50, np.float32)))
    point_cloud.write_cloud(obj, splats := create_random_splats(20, 1, seed=1))
    assert_splats_close(actual := point_cloud.read_cloud(obj), splats)
    assert actual.sh_degree == 1 and actual.levels is None


@pytest.mark.parametrize("suffix", FORMAT_TOLERANCES)
def test_the_default_export_is_y_down_and_round_trips(tmp_path, suffix):
    splats = create_random_splats(degree=0 if suffix == ".splat" else 3)
    add_cloud(splats, object_matrix := Matrix.Translation((1, 2, 3)) @ Matrix.Rotation(np.pi / 2, 4, "Z"))
    bpy.ops.snapsplat.export_splats(filepath=str(path := tmp_path / f"Zoë 雲{suffix}"))
    assert read_splats(path).means[:, 1].mean() == pytest.approx(-3, abs=0.1)
    actual, matrix = get_splats_and_matrix(obj := import_splats(path))
    assert obj.name == "Zoë 雲"
    assert_splats_close(actual, splats, np.linalg.inv(matrix) @ np.array(object_matrix), **FORMAT_TOLERANCES[suffix])


@pytest.mark.parametrize("axes", ["y-up", "z-up", "capture"])
def test_every_preset_round_trips(tmp_path, axes):
    add_cloud(splats := create_random_splats(), MIRRORED_MATRIX)
    export_and_read(tmp_path, axes=axes)
    actual, matrix = get_splats_and_matrix(import_splats(tmp_path / "out.ply"))
    assert_splats_close(actual, splats, np.linalg.inv(matrix) @ np.array(MIRRORED_MATRIX))


def test_export_merges_the_selection_with_its_instances_and_nonuniform_scales(tmp_path):
    first, second = create_random_splats(30, 0), create_random_splats(40, 2, seed=1)
    diffuse, view_dependent = add_cloud(first, STRETCHED_MATRIX), add_cloud(second)
    add_cloud(create_random_splats(9), name="Not selected")
    instancer = bpy.data.objects.new("Instancer", None)
    instancer.instance_type, instancer.instance_collection = "COLLECTION", bpy.data.collections.new("Asset")
    instancer.instance_collection.objects.link(view_dependent)
    instancer.matrix_world = MIRRORED_MATRIX
    bpy.context.scene.collection.objects.link(instancer)
    select_objects(diffuse, instancer)
    actual = export_and_read(tmp_path)
    assert len(actual) == 70
    has_higher_sh = np.abs(actual.sh[1:]).sum((0, 2)) > 0
    assert_splats_close(select_splats(actual, ~has_higher_sh), first, STRETCHED_MATRIX)
    assert_splats_close(select_splats(actual, has_higher_sh), second, MIRRORED_MATRIX)


# Non-uniform scaling warps view directions, which SH of degree 3 can only approximate.
@pytest.mark.parametrize(
    ("matrix", "min_psnr"), [(MIRRORED_MATRIX, 40), (STRETCHED_MATRIX, 35)], ids=["mirrored", "stretched"]
)
def test_an_exported_cloud_renders_as_the_original(tmp_path, matrix, min_psnr):
    quality = {
        "size": 20,
        "samples": 8192 if HAS_NATIVE_SPLATS else 512,
    }  # enough for the sampling noise to lie near 47 dB
    original = add_cloud(create_random_splats(60, size=0.15), matrix)
    expected = render_scene(tmp_path, **quality)
    export_and_read(tmp_path, axes="y-down")
    bpy.data.objects.remove(original)
    import_splats(tmp_path / "out.ply")
    assert expected.std() > 0.1
    assert compute_psnr(render_scene(tmp_path, **quality), expected) > min_psnr


@requires_native_splats
@pytest.mark.parametrize(
    ("name", "axes", "importer"),
    [
        ("a.ply", "z-up", "wm.ply_import"),
        ("a.spz", "auto", "wm.spz_import"),
        ("a.spz", "z-up", "wm.spz_import"),
        ("a.glb", "y-down", "import_scene.gltf"),
        ("a.gltf", "z-up", "import_scene.gltf"),
        ("a.usda", "y-down", "wm.usd_import"),
        ("a.usdc", "y-up", "wm.usd_import"),
        ("a.usdz", "z-up", "wm.usd_import"),
    ],
)
def test_blenders_own_importers_read_our_files(tmp_path, name, axes, importer):
    original = add_cloud(splats := create_random_splats(), MIRRORED_MATRIX)
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / name), axes=axes)
    bpy.data.objects.remove(original)
    attrgetter(importer)(bpy.ops)(filepath=str(tmp_path / name))
    (obj,) = filter(attributes.is_splat_cloud, bpy.data.objects)
    actual, matrix = get_splats_and_matrix(obj)
    assert obj.data.type == "GAUSSIAN_SPLAT"
    assert_splats_close(
        actual, splats, np.linalg.inv(matrix) @ np.array(MIRRORED_MATRIX), **FORMAT_TOLERANCES.get(name[1:], {})
    )


def test_a_command_line_ply_is_parented_to_its_transformed_capture(tmp_path, engine_python):
    source = synthetic.write_capture(tmp_path / "capture", view_count=4, size=(96, 72))
    document = json.loads(source.read_text())
    to_survey = np.array(Matrix.Rotation(1, 4, (1, 2, 3)), float)
    to_survey[:3, 3] = 512_345, 5_432_109, 300
    for frame in document["frames"]:
        frame["transform_matrix"] = (to_survey @ frame["transform_matrix"]).tolist()
    source.write_text(json.dumps(document))
    command = [
        "-m",
        "snapsplat",
        "reconstruct",
        source,
        "-o",
        tmp_path / "cli.ply",
        "--refine",
        "0",
        "--views",
        "1,2,3",
    ]
    subprocess.run([engine_python, *command], check=True)
    root = import_cameras(source)[0].parent
    root.matrix_world = STRETCHED_MATRIX @ root.matrix_world
    import_cameras()

    obj = import_splats(tmp_path / "cli.ply")
    assert obj.parent == root
    from_world = np.array(root.matrix_world.inverted())
    survey_points = get_world_positions(obj) @ from_world[:3, :3].T + from_world[:3, 3] + captures.get_origin(root)
    assert compute_surface_error((survey_points - to_survey[:3, 3]) @ to_survey[:3, :3]) < MAX_SURFACE_ERROR
    assert_splats_close(export_and_read(tmp_path, axes="capture"), read_splats(tmp_path / "cli.ply"), covariance=1e-3)
    assert import_splats(tmp_path / "out.ply").parent == root


def test_sog_is_exported_and_imported_through_the_engine(tmp_path, engine_python):
    add_cloud(splats := create_random_splats(200))
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "a.sog"))
    actual, matrix = get_splats_and_matrix(import_splats(tmp_path / "a.sog"))
    assert_splats_close(
        actual, splats, np.linalg.inv(matrix), position=1e-4, covariance=0.04, color=0.01, opacity=0.002
    )


def test_flags_comments_and_the_captures_frame_survive_an_import_and_an_export(tmp_path):
    origin = np.array([5e5, 4e6, 9.0])
    splats = create_random_splats(origin=origin, anchor=origin + 1, antialiased=True, comments=("Postshot v1", "x=1"))
    write_splats(splats, tmp_path / "a.ply", axes="y-up")
    obj = import_splats(tmp_path / "a.ply")
    obj.matrix_world = Matrix.Translation((1, 2, 3)) @ Matrix.Scale(2, 4) @ obj.matrix_world
    for axes in ("z-up", "capture"):
        actual = export_and_read(tmp_path, axes=axes)
        assert actual.antialiased and actual.comments == splats.comments
        np.testing.assert_array_equal(actual.capture_anchor, splats.anchor)
        assert_splats_close(actual, splats, actual.capture_transform)


def test_another_tools_file_can_be_put_in_the_active_capture(tmp_path):
    write_splats(create_random_splats(), tmp_path / "a.ply")
    with pytest.raises(RuntimeError, match="Select one of the imported cameras"):
        import_splats(tmp_path / "a.ply", axes="capture")
    root = import_cameras()[0].parent
    assert import_splats(tmp_path / "a.ply", axes="capture").parent == root


@pytest.mark.parametrize("suffix", [".splat", ".spz"])
def test_the_axes_option_overrides_the_file(tmp_path, suffix):
    write_splats(splats := create_random_splats(), tmp_path / f"a{suffix}", axes="y-up")
    upside_down = get_world_positions(import_splats(tmp_path / f"a{suffix}", axes="y-down"))
    np.testing.assert_allclose(upside_down[:, 2], splats.means[:, 1], atol=1e-5)


def test_a_moved_and_applied_import_still_exports_in_its_own_frame(tmp_path):
    splats = create_random_splats(
        origin=np.array([5e5, 4e6, 9.0]), up=np.array([0.6, 0, 0.8]), anchor=np.array([5e5, 4e6, 0])
    )
    write_splats(splats, tmp_path / "a.ply")
    obj = import_splats(tmp_path / "a.ply")
    np.testing.assert_allclose(get_world_positions(obj)[:, 2], splats.means @ splats.up, atol=1e-5)
    obj.matrix_world = MIRRORED_MATRIX
    bpy.ops.snapsplat.apply_transform()
    assert_splats_close(actual := export_and_read(tmp_path, axes="capture"), splats)
    np.testing.assert_array_equal(actual.anchor, splats.anchor)


def test_exporting_a_draft_warns(tmp_path):
    obj = reconstruct_capture()
    export_and_read(tmp_path)
    assert not status.messages
    obj.snapsplat.sparsity = 0.2
    select_objects(obj.parent)
    assert len(export_and_read(tmp_path)) == len(obj.data.points)
    assert "unrefined draft" in status.messages[0][0]
    obj.matrix_basis = MIRRORED_MATRIX
    select_objects(obj)
    bpy.ops.snapsplat.apply_transform()
    assert not edit_tracking.is_edited(obj)


def test_apply_transform_preserves_the_splats_the_children_and_other_users(tmp_path):
    obj = add_cloud(splats := create_random_splats(degree=0), STRETCHED_MATRIX)
    obj.delta_location = 0, 0, 1
    bpy.context.scene.collection.objects.link(duplicate := obj.copy())
    select_objects(obj)
    bpy.ops.snapsplat.add_erase_volume()
    bpy.context.object.location, bpy.context.object.scale = (0, 0, 1), (0.7, 0.7, 0.7)
    expected = export_and_read(tmp_path)
    bpy.ops.snapsplat.apply_transform()
    assert len(expected) < len(splats)
    assert_splats_close(export_and_read(tmp_path), expected)
    assert obj.matrix_world == Matrix()
    assert_splats_close(point_cloud.read_cloud(duplicate), splats)


def test_importing_several_files_skips_an_invalid_one(tmp_path):
    for name in ("a.ply", "c.splat"):
        write_splats(create_random_splats(), tmp_path / name)
    (tmp_path / "b.ply").write_bytes((tmp_path / "a.ply").read_bytes()[:5000])
    bpy.ops.snapsplat.import_splats(
        directory=str(tmp_path), files=[{"name": name} for name in ("a.ply", "b.ply", "c.splat")]
    )
    assert sorted(obj.name for obj in bpy.context.selected_objects) == ["a", "c"]
    assert "b.ply" in status.messages[0][0]


def test_rejected_operations_change_nothing(tmp_path):
    (path := tmp_path / "old.ply").write_text("old")
    with pytest.raises(RuntimeError, match="not a PLY"):
        import_splats(path)
    assert not bpy.data.objects
    with pytest.raises(RuntimeError, match="Select the splats"):
        export_and_read(tmp_path, path.name)
    obj = add_cloud(create_random_splats())
    obj.scale.z = 0
    for operator in (lambda: export_and_read(tmp_path, path.name), bpy.ops.snapsplat.apply_transform):
        with pytest.raises(RuntimeError, match="scale of zero"):
            operator()
    obj.scale.z, obj.snapsplat_display.min_opacity = 1, 1
    with pytest.raises(RuntimeError, match="shows no splats"):
        export_and_read(tmp_path, path.name)
    assert path.read_text() == "old" and all(modifier.show_viewport for modifier in obj.modifiers)


def test_paths_may_be_relative_and_lack_an_extension(tmp_path):
    add_cloud(create_random_splats())
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    bpy.ops.snapsplat.export_splats(filepath="//out/cloud")
    assert len(import_splats("//out/cloud.ply").data.points) == 300
