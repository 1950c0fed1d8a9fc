"""On real images, the Cycles render of a reconstruction matches a standard 3DGS render of its exported file."""

import json
import subprocess
from pathlib import Path

import bpy
import pytest
from bl_ext.user_default.snapsplat.addon.cameras import captures
from bl_ext.user_default.snapsplat.addon.common import attributes

from blender_session import select_objects

SHARED_DIRECTORY = Path(__file__).resolve().parents[4] / "shared"
SCENE_DIRECTORY = SHARED_DIRECTORY / "scenes/fountain"


@pytest.mark.skipif(not SCENE_DIRECTORY.exists(), reason="needs the fountain scene beside the checkout")
@pytest.mark.skipif(not attributes.HAS_NATIVE_SPLATS, reason="needs Blender's native splats")
def test_cycles_is_within_a_decibel_of_the_scorer(tmp_path, engine_python):
    def run_scorer(subcommand, path):
        command = [engine_python, SHARED_DIRECTORY / "tools/score.py", subcommand, SCENE_DIRECTORY, "pair", path]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["psnr"]

    case, scene = json.loads((SCENE_DIRECTORY / "cases.json").read_text())["pair"], bpy.context.scene
    bpy.ops.snapsplat.import_cameras(filepath=str(SCENE_DIRECTORY / "transforms.json"))
    cameras = sorted(captures.get_cameras(bpy.context.object.parent), key=lambda camera: camera.name)
    select_objects(*(cameras[index] for index in case["inputs"]))
    bpy.ops.snapsplat.reconstruct()
    obj = bpy.context.object
    splat_counts = [len(obj.data.points)]
    for name, value in [("subpixel", "1"), ("subpixel", "2"), ("sparsity", obj.snapsplat.sparsity + 0.02)]:
        setattr(obj.snapsplat, name, value)
        splat_counts.append(len(obj.data.points))
    assert splat_counts[1] < splat_counts[2] > splat_counts[3]
    bpy.ops.snapsplat.refine()
    bpy.ops.snapsplat.export_splats(filepath=str(tmp_path / "out.ply"), axes="capture")

    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 16, False
    scene.view_settings.view_transform = "Standard"
    for number, index in enumerate(case["targets"]):
        bpy.ops.snapsplat.look_through(camera=cameras[index].name)
        scene.render.filepath = str(tmp_path / f"{number:04}.png")
        bpy.ops.render.render(write_still=True)
    cycles_psnr, standard_psnr = run_scorer("images", tmp_path), run_scorer("score", tmp_path / "out.ply")
    print(f"Cycles {cycles_psnr} dB, scorer {standard_psnr} dB")
    assert standard_psnr > 27 and cycles_psnr > standard_psnr - 1
