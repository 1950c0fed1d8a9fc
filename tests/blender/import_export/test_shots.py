"""Add shots to a batch file, and `blender -c snapsplat`."""

import json
import shutil
import subprocess
import tomllib

import bpy
import numpy as np
import pytest
from bl_ext.user_default.snapsplat.addon import command

import synthetic
from snapsplat.formats.dispatch import read_splats

SURVEY_OFFSET = np.array([500_000.0, 4_000_000.0, 100.0])


@pytest.fixture
def source(tmp_path):
    """An imported capture that lies far from the origin, as georeferenced ones do."""
    path = synthetic.write_capture(tmp_path / "court yard", size=(96, 72))
    document = json.loads(path.read_text())
    for frame in document["frames"]:
        for row, offset in zip(frame["transform_matrix"], SURVEY_OFFSET, strict=False):
            row[3] += offset
    path.write_text(json.dumps(document))
    bpy.ops.snapsplat.import_cameras(filepath=str(path))
    bpy.context.scene.snapsplat.refine = 0
    return path


def read_poses(path):
    return np.array([frame["transform_matrix"] for frame in json.loads(path.read_text())["frames"]])


def read_shots(batch_path):
    return tomllib.loads(batch_path.read_text(encoding="utf-8"))["shot"]


def test_an_added_cloud_runs_without_blender_or_the_original_images(source, tmp_path, engine_python):
    bpy.ops.snapsplat.reconstruct()
    cloud = bpy.context.object
    cloud.snapsplat.subpixel, cloud.snapsplat.sparsity = "1", 0.2
    bpy.ops.file.pack_all()
    expected = read_poses(source)
    shutil.rmtree(source.parent)
    batch_path = tmp_path / "farm/shots.toml"
    bpy.ops.snapsplat.add_shot(filepath=str(batch_path), name="yard")
    moved_directory = batch_path.parent.rename(tmp_path / "moved")
    np.testing.assert_allclose(
        read_poses(moved_directory / read_shots(moved_directory / "shots.toml")[0]["input"] / "transforms.json"),
        expected,
        atol=1e-4,
        rtol=0,
    )
    subprocess.run([engine_python, "-m", "snapsplat", "batch", moved_directory / "shots.toml"], check=True)
    assert len(read_splats(moved_directory / "out/yard.ply")) == pytest.approx(len(cloud.data.points), rel=0.02)


def test_adding_a_shot_preserves_the_existing_text_and_names(source, tmp_path):
    batch_path = tmp_path / "shots.toml"
    original_text = '# ours\r\n[defaults]\r\nviews = [7, 9]\r\n[[shot]]\r\ninput = "x"\r\noutput = "out/A_b.ply"\r\n'
    batch_path.write_bytes(original_text.encode())
    for _ in range(2):
        bpy.ops.snapsplat.add_shot(filepath=str(batch_path), name='../a "b"')
    assert batch_path.read_bytes().startswith(original_text.encode())
    added = [(shot["name"], shot["views"], shot["refine"]) for shot in read_shots(batch_path)[1:]]
    assert added == [("a_b_2", "0-2", 0), ("a_b_3", "0-2", 0)]


@pytest.mark.parametrize("text", ["[project]\nname = 'another tool'\n", "version = 2\n"])
def test_a_foreign_or_newer_toml_file_is_not_modified(source, tmp_path, text):
    batch_path = tmp_path / "other.toml"
    batch_path.write_text(text)
    with pytest.raises(RuntimeError, match=r"other\.toml"):
        bpy.ops.snapsplat.add_shot(filepath=str(batch_path))
    assert batch_path.read_text() == text
    assert not batch_path.with_suffix(".cameras").exists()


def test_the_command_reconstructs_a_saved_file_in_the_captures_frame(source, tmp_path, capsys):
    bpy.ops.object.select_all(action="DESELECT")
    bpy.ops.object.camera_add()  # a render camera, without a background image
    bpy.ops.wm.save_as_mainfile(filepath=str(tmp_path / "shot.blend"))
    bpy.ops.wm.open_mainfile(filepath=str(tmp_path / "shot.blend"))
    assert command.run_command(["reconstruct", "-o", "//out/a.ply", "--max-splats", "5000"]) == 0
    splats = read_splats(tmp_path / "out/a.ply")
    assert 2500 < len(splats) <= 5000
    assert np.linalg.norm(np.median(splats.means, axis=0) + splats.origin - SURVEY_OFFSET) < 5
    captured = capsys.readouterr()
    assert f"{len(splats):,} splats" in captured.out
    assert captured.err.count("\n") >= 1  # progress


def test_the_command_requires_object_if_there_are_two_captures(source, tmp_path, capsys):
    other_source = synthetic.write_capture(tmp_path / "other", view_count=2, size=(96, 72))
    bpy.ops.snapsplat.import_cameras(filepath=str(other_source))
    batch_path = tmp_path / "shots.toml"
    assert command.run_command(["add-shot", str(batch_path)]) == 2
    assert "court yard, other" in capsys.readouterr().err
    assert command.run_command(["add-shot", str(batch_path), "--object", "other", "--subpixel", "4"]) == 0
    (shot,) = read_shots(batch_path)
    assert shot["subpixel"] == 4
    np.testing.assert_allclose(
        read_poses(tmp_path / shot["input"] / "transforms.json"), read_poses(other_source), atol=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [("reconstruct -o a.ply", "no camera"), ("reconstruct -o a.ply --object Nobody", "Nobody"), ("reconstruct", "-o")],
)
def test_invalid_input_reports_one_line(arguments, expected_text, capsys):
    assert command.run_command(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line
