"""Third-party readers and validators accept the files that SnapSplat writes."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from snapsplat import read_splats, write_splats
from snapsplat.core.splats import Splats
from splat_factories import FORMAT_TOLERANCES, assert_splats_close, create_random_splats

NODE_MODULES = Path(os.environ.get("SNAPSPLAT_NODE_MODULES", "absent")).resolve()
requires_node = pytest.mark.skipif(
    not NODE_MODULES.is_dir(),
    reason="SNAPSPLAT_NODE_MODULES does not name a directory with @playcanvas/splat-transform and gltf-validator",
)
Y_DOWN_TO = {"Z": np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]), "Y": np.diag([1, -1, -1])}


def run_splat_transform(*arguments):
    subprocess.run(["node", NODE_MODULES / "@playcanvas/splat-transform/bin/cli.mjs", *arguments], check=True)


@requires_node
@pytest.mark.parametrize("suffix", FORMAT_TOLERANCES)
def test_splat_transform_reads_file(tmp_path, suffix):
    splats = create_random_splats(600)
    # splat-transform reads SPZ as y-down, like a PLY, although the format specifies y-up.
    write_splats(splats, tmp_path / f"a{suffix}", axes="y-down")
    run_splat_transform(tmp_path / f"a{suffix}", tmp_path / "back.ply")
    expected = replace(splats, sh=splats.sh[:1]) if suffix == ".splat" else splats
    assert_splats_close(read_splats(tmp_path / "back.ply"), expected, **FORMAT_TOLERANCES[suffix])


@requires_node
def test_splat_transform_decodes_our_sog_as_we_do(tmp_path):
    write_splats(create_random_splats(600, antialiased=True), tmp_path / "a.sog")
    run_splat_transform(tmp_path / "a.sog", tmp_path / "back.ply")
    assert_splats_close(actual := read_splats(tmp_path / "back.ply"), read_splats(tmp_path / "a.sog"))
    assert actual.antialiased


@requires_node
@pytest.mark.parametrize(("name", "version"), [("a.sog", "3"), ("meta.json", "2")])
def test_sog_of_splat_transform_is_decoded_as_it_does(tmp_path, name, version):
    write_splats(splats := create_random_splats(100, 2, antialiased=True), tmp_path / "a.ply")
    run_splat_transform(
        "-g", "cpu", "--max-workers", "0", "--sog-version", version, tmp_path / "a.ply", tmp_path / name
    )
    run_splat_transform(tmp_path / name, tmp_path / "back.ply")
    assert_splats_close(actual := read_splats(tmp_path / name), read_splats(tmp_path / "back.ply"))
    assert_splats_close(actual, splats, position=1e-4, covariance=0.05, color=0.3, opacity=0.005)
    assert actual.antialiased


@requires_node
@pytest.mark.parametrize("suffix", [".glb", ".gltf"])
def test_khronos_validator_accepts_gltf(tmp_path, suffix):
    """The validator predates the extension and rejects its attribute names, so they are renamed to custom ones."""
    write_splats(create_random_splats(origin=np.array([5e5, 4e6, 0])), path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes().replace(b"KHR_gaussian_splatting:", b"_HR_gaussian_splatting:"))
    script = """require(process.argv[1]).validateBytes(new Uint8Array(require("fs").readFileSync(process.argv[2])))
        .then(report => console.log(JSON.stringify(report.issues)))"""
    issues = json.loads(subprocess.check_output(["node", "-e", script, NODE_MODULES / "gltf-validator", path]))
    assert issues["numErrors"] == issues["numWarnings"] == 0, issues


@pytest.mark.parametrize(
    ("suffix", "axes"), [(".usda", "capture"), (".usdc", "y-up"), (".usd", "z-up"), (".usdz", "y-down")]
)
def test_openusd_reads_file(tmp_path, suffix, axes):
    from pxr import Usd, UsdGeom, UsdVol

    write_splats(splats := create_random_splats(), path := tmp_path / f"a{suffix}", axes=axes)
    stage = Usd.Stage.Open(str(path))
    field = UsdVol.ParticleField3DGaussianSplat(stage.GetDefaultPrim())
    means, scales, opacities, sh = (
        np.array(getattr(field, f"Get{name}Attr")().Get())
        for name in ("Positions", "Scales", "Opacities", "RadianceSphericalHarmonicsCoefficients")
    )
    rotations = np.array([(quaternion.real, *quaternion.imaginary) for quaternion in field.GetOrientationsAttr().Get()])
    assert field.GetRadianceSphericalHarmonicsDegreeAttr().Get() == 3
    actual = Splats(means, scales, rotations, opacities, sh.reshape(-1, 16, 3).transpose(1, 0, 2))
    to_local = np.array(field.GetLocalTransformation())[:3, :3]
    assert_splats_close(actual, splats, to_local @ Y_DOWN_TO[UsdGeom.GetStageUpAxis(stage)])
    low, high = np.array(field.GetExtentAttr().Get())
    assert (low < means).all() and (means < high).all()


def test_usdz_layer_is_uncompressed_and_aligned_to_64_bytes(tmp_path):
    from pxr import Sdf

    write_splats(create_random_splats(), path := tmp_path / "a.usdz")
    info = Sdf.ZipFile.Open(str(path)).GetFileInfo("splats.usdc")
    assert (info.dataOffset % 64, info.compressionMethod) == (0, 0)
