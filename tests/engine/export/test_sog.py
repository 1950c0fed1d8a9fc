import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from snapsplat import InputError, read_splats, write_splats
from snapsplat.cli.entry_point import run_command
from snapsplat.export.sog.codebooks import quantize_scalars
from snapsplat.formats import dispatch
from splat_factories import assert_splats_close, create_random_splats

TOLERANCES = {"position": 3e-5, "covariance": 0.04, "color": 0.01, "opacity": 0.002}


@pytest.fixture
def sog_path(tmp_path):
    write_splats(create_random_splats(200), tmp_path / "a.sog")
    return tmp_path / "a.sog"


def rewrite_archive(path, metadata_changes=None, **file_changes):
    """Update the keys of meta.json, and replace WebP files by stem. None removes a file."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["meta.json"] = json.dumps(json.loads(files["meta.json"]) | (metadata_changes or {}))
    files |= {f"{stem}.webp": data for stem, data in file_changes.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            if data is not None:
                archive.writestr(name, data)


def encode_pixel(*rgba):
    buffer = io.BytesIO()
    Image.new("RGBA", (1, 1), rgba).save(buffer, "WEBP", lossless=True, exact=True)
    return buffer.getvalue()


@pytest.mark.parametrize(("count", "degree"), [(1, 3), (2, 0), (200, 1), (256, 2), (255, 3)])
def test_round_trip(tmp_path, count, degree):
    splats = create_random_splats(count, degree)
    splats.opacities[0] = 0  # WebP encoders discard the color of transparent pixels by default
    write_splats(splats, path := tmp_path / "Straße 雲.SOG")
    assert_splats_close(read_splats(path), splats, **TOLERANCES)


def test_palette_recovers_clustered_sh_in_a_twelfth_of_the_ply_size(tmp_path):
    splats, rng = create_random_splats(20_000), np.random.default_rng(1)
    splats.means[:, 0] = np.linspace(-1, 1, len(splats))  # identifies each splat after the reordering
    splats.sh[1:] = splats.sh[1:, rng.integers(100, size=len(splats))] + rng.normal(0, 0.005, splats.sh[1:].shape)
    write_splats(splats, tmp_path / "a.ply")
    assert run_command(["convert", str(tmp_path / "a.ply"), str(tmp_path / "a.sog")]) == 0
    actual = read_splats(tmp_path / "a.sog")
    assert np.std(actual.sh[1:, actual.means[:, 0].argsort()] - splats.sh[1:]) < 0.01
    assert (tmp_path / "a.ply").stat().st_size > 12 * (tmp_path / "a.sog").stat().st_size


def test_constant_sh_is_exact(tmp_path):
    write_splats(create_random_splats(1000, sh=np.zeros((16, 1000, 3), np.float32)), tmp_path / "a.sog")
    assert not read_splats(tmp_path / "a.sog").sh.any()


def test_outlier_does_not_coarsen_the_codebook():
    values = np.r_[np.random.default_rng(0).normal(size=50_000), 1e9].astype(np.float32)
    codebook, indices = quantize_scalars(values)
    assert np.median(np.abs(np.take(codebook, indices) - values)) < 0.01


def test_unbundled_and_rezipped_files_equal_the_archive(sog_path, tmp_path):
    with zipfile.ZipFile(sog_path) as archive:
        archive.extractall(tmp_path / "scene")
    zipfile.main(["-c", str(tmp_path / "b.sog"), str(tmp_path / "scene")])
    for name in ("scene/meta.json", "b.sog"):
        assert_splats_close(read_splats(tmp_path / name), read_splats(sog_path))
    (tmp_path / "scene/quats.webp").unlink()
    with pytest.raises(InputError, match=r"quats\.webp is missing"):
        read_splats(tmp_path / "scene/meta.json")


@pytest.mark.parametrize("version", [1, 3])
def test_version_1_and_version_3_with_rotations_in_alpha(tmp_path, version):
    """One splat at (e - 1, 0, 1 - e), with a half turn about x and an opacity of 1/4."""
    metadata = {
        "means": {"shape": [1, 3], "mins": [-1, 0, -1], "maxs": [1, 1, 1], "files": ["low.webp", "high.webp"]},
        "scales": {"mins": [-3] * 3, "maxs": [2.1] * 3, "files": ["scales.webp"]},
        "sh0": {"mins": [0, 0, 0, -np.log(3) - 1.02], "maxs": [2.55] * 3 + [1.53 - np.log(3)], "files": ["sh0.webp"]},
    }
    if version == 1:
        metadata["quats"] = {"files": ["quats.webp"]}
    else:
        metadata |= {"version": 3, "count": 1}
        metadata["scales"]["codebook"] = np.linspace(-3, 2.1, 256).tolist()
        metadata["sh0"]["codebook"] = np.linspace(0, 2.55, 256).tolist()
    pixels = {"low": (255, 0, 0, 255), "high": (255, 0, 0, 128), "scales": (0, 50, 100, 128), "sh0": (10, 20, 30, 102)}
    for stem, rgba in (pixels | {"quats": (128, 128, 128, 253)}).items():
        (tmp_path / f"{stem}.webp").write_bytes(encode_pixel(*rgba))
    (tmp_path / "meta.json").write_text(json.dumps(metadata))
    splats = read_splats(tmp_path / "meta.json")
    np.testing.assert_allclose(splats.means, [[np.e - 1, 0, 1 - np.e]], rtol=1e-6)
    np.testing.assert_allclose(np.log(splats.scales), [[-3, -2, -1]], rtol=1e-5)
    np.testing.assert_allclose(splats.rotations, [[0, 1, 0, 0]], atol=0.005)
    np.testing.assert_allclose([*splats.sh[0, 0], *splats.opacities], [0.1, 0.2, 0.3, 0.25], rtol=1e-5)


@pytest.mark.parametrize(
    ("metadata_changes", "file_changes", "expected_message"),
    [
        ({"version": 4}, {}, "version 4"),
        ({"count": 4 * 10**9}, {}, "4,000,000,000 splats"),
        ({"count": 0}, {}, "no splats"),
        ({"scales": {"files": ["scales.webp"], "codebook": [0]}}, {}, r"meta\.json is invalid"),
        ({"means": None}, {}, r"meta\.json is invalid"),
        ({}, {"sh0": None}, r"lacks sh0\.webp"),
        ({}, {"sh0": b"RIFF"}, "not a valid WebP"),
        ({}, {"shN_centroids": encode_pixel(0, 0, 0, 0)}, "1 pixels wide"),
    ],
)
def test_invalid_file_error_names_the_cause(sog_path, metadata_changes, file_changes, expected_message):
    rewrite_archive(sog_path, metadata_changes, **file_changes)
    with pytest.raises(InputError, match=expected_message):
        read_splats(sog_path)


def test_truncated_archive_is_rejected(sog_path):
    sog_path.write_bytes(sog_path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        read_splats(sog_path)


def test_positions_coarser_than_the_splats_are_rejected(tmp_path):
    splats = create_random_splats()
    with pytest.raises(InputError, match="16-bit positions"):
        write_splats(replace(splats, means=splats.means * 1e5), tmp_path / "a.sog")


def test_reader_without_the_engine_names_the_cause(sog_path):
    with pytest.raises(InputError, match="needs the engine"):
        dispatch.read_splats(sog_path)
