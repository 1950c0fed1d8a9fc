import base64
import gzip
import json
import os
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.recfunctions import repack_fields
from plyfile import PlyData, PlyElement

from progress_recorder import ProgressRecorder
from snapsplat import read_splats, write_splats
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import FORMATS, READABLE_SUFFIXES, estimate_file_size
from snapsplat.core.transform import select_splats
from snapsplat.formats.dispatch import load_readers, load_writers
from splat_factories import FORMAT_TOLERANCES, assert_splats_close, create_random_splats

SAMPLE_DIRECTORY = Path(__file__).parents[4] / "shared" / "formats" / "splats"
requires_samples = pytest.mark.skipif(not SAMPLE_DIRECTORY.is_dir(), reason="needs ../shared")
GEOREFERENCED_ORIGIN = np.array([512_345.0, 5_432_109.0, 300.5])


@pytest.fixture
def ply_path(tmp_path):
    write_splats(create_random_splats(40), tmp_path / "cloud.ply")
    return tmp_path / "cloud.ply"


def rewrite_ply(path, modify=lambda rows: rows, **options):
    rows = modify(PlyData.read(path, mmap=False)["vertex"].data)
    PlyData([PlyElement.describe(repack_fields(rows), "vertex")], **options).write(path)


def get_read_error(path):
    with pytest.raises(InputError) as error_info:
        read_splats(path)
    assert str(error_info.value).startswith(f"{path}: ") and "\n" not in str(error_info.value)
    return str(error_info.value).removeprefix(str(path))


def test_dispatch_tables_match_format_catalog():
    engine_suffixes = {suffix for suffix, splat_format in FORMATS.items() if splat_format.needs_engine}
    assert set(load_readers()) == set(READABLE_SUFFIXES) - engine_suffixes
    assert set(load_writers(print)) == set(FORMATS) - engine_suffixes


@pytest.mark.parametrize("suffix", FORMAT_TOLERANCES)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(count=st.sampled_from([1, 2, 255, 256, 257, 600]), degree=st.integers(0, 3), seed=st.integers(0, 1000))
def test_round_trip(tmp_path_factory, suffix, count, degree, seed):
    splats = create_random_splats(count, 0 if suffix == ".splat" else degree, seed)
    path = tmp_path_factory.mktemp("round_trip") / f"Straße 雲{suffix.upper()}"
    write_splats(splats, path)
    assert_splats_close(read_splats(path), splats, **FORMAT_TOLERANCES[suffix])


@pytest.mark.parametrize("suffix", [".ply", ".spz"])
def test_multi_chunk_cloud_keeps_splat_order(tmp_path, suffix):
    splats = create_random_splats(20_001)
    write_splats(splats, tmp_path / f"a{suffix}")
    actual = read_splats(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(actual.means, splats.means, atol=1e-6)
    np.testing.assert_allclose(actual.sh, splats.sh, atol=0.04 if suffix == ".spz" else 0)


def test_multi_chunk_compressed_ply_reorders_all_attributes_consistently(tmp_path):
    count = 20_001
    splats = create_random_splats(
        count, 1, means=np.float32(np.random.default_rng(0).permutation(count)[:, None] * [1, 0, 0])
    )
    write_splats(splats, tmp_path / "a.compressed.ply")
    expected = select_splats(splats, splats.means[:, 0].argsort())
    assert_splats_close(
        read_splats(tmp_path / "a.compressed.ply"), expected, **FORMAT_TOLERANCES[".compressed.ply"] | {"position": 0.1}
    )


def test_embedded_gltf_buffer_equals_glb_buffer(tmp_path):
    splats = create_random_splats(100_001, 0)  # arrays of several chunks, whose lengths are not multiples of three
    for name in ("a.gltf", "a.glb"):
        write_splats(splats, tmp_path / name)
    (buffer,) = json.loads((tmp_path / "a.gltf").read_bytes())["buffers"]
    data = base64.b64decode(buffer["uri"].partition(",")[2], validate=True)
    assert data == (tmp_path / "a.glb").read_bytes()[-buffer["byteLength"] :]
    assert data.startswith((splats.means * np.float32([1, -1, -1])).tobytes())  # y-down converted to y-up


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
def test_overwrite_preserves_permissions(ply_path):
    ply_path.chmod(0o600)
    write_splats(create_random_splats(), ply_path)
    assert ply_path.stat().st_mode & 0o777 == 0o600


def test_ply_stores_log_scales_logits_and_channel_major_sh(ply_path):
    splats, rows = create_random_splats(40), PlyData.read(ply_path)["vertex"]
    np.testing.assert_allclose(np.exp(rows["scale_1"]), splats.scales[:, 1], rtol=1e-5)
    np.testing.assert_allclose(1 / (1 + np.exp(-rows["opacity"])), splats.opacities, rtol=1e-5)
    np.testing.assert_array_equal(rows["f_rest_17"], splats.sh[3, :, 1])
    np.testing.assert_array_equal(rows["rot_0"], splats.rotations[:, 0])


def test_extreme_opacities_and_zero_scales_are_written_as_finite_values(tmp_path):
    splats = create_random_splats(2, opacities=np.float32([0, 1]), scales=np.float32([[0, 1, 1], [1, 1, 0]]))
    write_splats(splats, tmp_path / "a.ply")
    assert np.isfinite(PlyData.read(tmp_path / "a.ply")["vertex"].data.tolist()).all()
    assert_splats_close(read_splats(tmp_path / "a.ply"), splats)


@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_properties_are_found_by_name_in_any_order_type_and_encoding(ply_path, options, dtype):
    def reorder_properties(rows):
        extra_properties = [("nx", "f4"), ("red", "u1")] if dtype == "f8" else []
        table = np.zeros(len(rows), extra_properties + [(name, dtype) for name in sorted(rows.dtype.names)])
        table[list(rows.dtype.names)] = rows
        return table

    rewrite_ply(ply_path, reorder_properties, **options)
    assert_splats_close(read_splats(ply_path), create_random_splats(40))


@pytest.mark.parametrize(
    "modify",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \n").replace(b" ", b"\t"),
        lambda text: b"\xef\xbb\xbf" + text + b"\n\n",
        lambda text: text.rstrip(),
        lambda text: text.replace(b"element", "comment Zoë's café\nelement".encode()),
        lambda text: text.replace(b"end_header\n", b"element face 0\nproperty list uchar int i\nend_header\n\n"),
    ],
)
def test_ascii_ply_is_read_with_any_line_ending_whitespace_or_bom(ply_path, modify):
    rewrite_ply(ply_path, text=True)
    ply_path.write_bytes(modify(ply_path.read_bytes()))
    assert_splats_close(read_splats(ply_path), create_random_splats(40))


def test_2d_gaussians_become_thin_disks(ply_path):
    rewrite_ply(ply_path, lambda rows: rows[[name for name in rows.dtype.names if name != "scale_2"]])
    splats = create_random_splats(40)
    assert_splats_close(read_splats(ply_path), replace(splats, scales=splats.scales * np.float32([1, 1, 0])))


def test_float64_georeferenced_coordinates_keep_precision(ply_path):
    def add_georeferenced_offset(rows):
        rows = rows.astype([(name, "f8") for name in rows.dtype.names])
        for axis, offset in zip("xyz", GEOREFERENCED_ORIGIN, strict=True):
            rows[axis] += offset
        return rows

    rewrite_ply(ply_path, add_georeferenced_offset)
    assert_splats_close(read_splats(ply_path), create_random_splats(40, origin=GEOREFERENCED_ORIGIN))


def test_nonfinite_splats_are_removed_and_counted(ply_path):
    def insert_nonfinite_values(rows):
        rows["x"][3], rows["f_rest_8"][5], rows["rot_1"][6], rows["opacity"][7] = np.nan, np.inf, np.nan, np.inf
        return rows

    rewrite_ply(ply_path, insert_nonfinite_values)
    actual = read_splats(ply_path, progress=(recorder := ProgressRecorder()))
    np.testing.assert_array_equal(actual.means, np.delete(create_random_splats(40).means, [3, 5, 6], 0))
    assert actual.opacities[4] == 1
    assert "3 of 40" in recorder.text


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply"])
def test_coordinate_frame_round_trips(tmp_path, suffix):
    splats = create_random_splats(
        origin=GEOREFERENCED_ORIGIN, up=np.array([0.6, 0, 0.8]), anchor=GEOREFERENCED_ORIGIN + 0.123456789
    )
    write_splats(splats, path := tmp_path / f"a{suffix}", progress=(recorder := ProgressRecorder()))
    actual = read_splats(path)
    assert "snapsplat axes capture" in PlyData.read(path).comments
    assert "512345 5432109 300.5" in recorder.text
    for name in ("origin", "up", "anchor"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(splats, name))
    assert_splats_close(actual, splats, **FORMAT_TOLERANCES[suffix])


@pytest.mark.parametrize(
    ("axes", "matrix"),
    [("z-up", np.eye(3)), ("y-up", [[1, 0, 0], [0, 0, 1], [0, -1, 0]]), ("y-down", [[1, 0, 0], [0, 0, -1], [0, 1, 0]])],
)
def test_axis_presets_rotate_cloud_and_are_recorded_in_header(tmp_path, axes, matrix):
    splats = create_random_splats(up=np.array([0.0, 0, 1]), anchor=np.zeros(3))
    write_splats(splats, tmp_path / "a.ply", axes=axes)
    assert PlyData.read(tmp_path / "a.ply").comments[0] == f"snapsplat axes {axes}"
    assert_splats_close(read_splats(tmp_path / "a.ply"), splats, matrix)
    write_splats(read_splats(tmp_path / "a.ply"), tmp_path / "b.ply", axes="z-up")
    assert_splats_close(read_splats(tmp_path / "b.ply"), splats)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("degree", [0, 3])
def test_output_is_deterministic_and_matches_size_estimate(tmp_path, suffix, degree):
    paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
    count = 20_000 if suffix == ".sog" else 3000  # SOG's codebooks and smallest palette take 20 KB
    for path in paths:
        write_splats(create_random_splats(count, degree), path)
    assert paths[0].stat().st_size == pytest.approx(
        estimate_file_size(count, degree, suffix), rel=0.3 if suffix in (".spz", ".sog") else 0.1
    )
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_dropping_view_dependent_color_warns(tmp_path):
    write_splats(create_random_splats(), tmp_path / "a.splat", progress=(recorder := ProgressRecorder()))
    assert "view-dependent" in recorder.text


@pytest.mark.parametrize("unit", [0.01, 1000])
def test_spz_adapts_fractional_bits_to_scene_scale(tmp_path, unit):
    splats = create_random_splats(size=0.05 * unit)
    splats.means[:] *= unit
    write_splats(splats, tmp_path / "a.spz")
    assert_splats_close(read_splats(tmp_path / "a.spz"), splats, **FORMAT_TOLERANCES[".spz"], position=1e-4 * unit)


@pytest.mark.parametrize(
    ("splats", "name", "expected_message"),
    [
        (create_random_splats(size=1e-6), "a.spz", "rescale"),
        (create_random_splats(2, means=np.float32([[0, 0, 0], [4e6, 0, 0]])), "a.spz", "crop"),
        (create_random_splats(0), "a.ply", "no splats"),
        (create_random_splats(), "a.obj", "end it with"),
    ],
)
def test_rejected_write_preserves_existing_file(tmp_path, splats, name, expected_message):
    (tmp_path / name).write_text("old")
    with pytest.raises(InputError, match=expected_message):
        write_splats(splats, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_y_down_spz_has_the_coordinate_extension_and_a_warning(tmp_path):
    splats, path = create_random_splats(), tmp_path / "a.spz"
    write_splats(splats, path, axes="y-down", progress=(recorder := ProgressRecorder()))
    assert gzip.decompress(path.read_bytes()).endswith(struct.pack("<III", 0xADBE0003, 4, 6))
    assert "need y-up" in recorder.text
    assert_splats_close(read_splats(path), splats, **FORMAT_TOLERANCES[".spz"])


@pytest.mark.parametrize("suffix", FORMAT_TOLERANCES)
def test_truncated_empty_missing_and_wrong_format_files_are_rejected(tmp_path, suffix):
    write_splats(create_random_splats(), path := tmp_path / f"a{suffix}")
    data = path.read_bytes()
    for length in (100, len(data) // 2 + 1, len(data) - 1):
        path.write_bytes(data[:length])
        assert "truncated" in get_read_error(path)
    for content in (b"", b"version https://git-lfs.github.com/spec/v1\n".ljust(64) * 4):
        path.write_bytes(content)
        assert get_read_error(path)
    path.unlink()
    assert "No such file" in get_read_error(path)


@pytest.mark.parametrize("encoding", ["binary", "text", "spz"])
def test_oversized_row_count_is_rejected_before_allocation(ply_path, encoding):
    rewrite_ply(ply_path, text=encoding == "text")
    ply_path.write_bytes(ply_path.read_bytes().replace(b"vertex 40", b"vertex 4000000000"))
    if encoding == "spz":
        (ply_path := ply_path.with_suffix(".spz")).write_bytes(
            gzip.compress(b"NGSP" + struct.pack("<III", 3, 4 * 10**9, 3))
        )
    tracemalloc.start()
    assert "truncated" in get_read_error(ply_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (b"vertex 40", b"vertex -1", "invalid row count"),
        (b"vertex 40", b"vertex 0", "no splats"),
        (b"float opacity", b"float alpha", "lacks the splat properties opacity"),
        (b"float f_rest_44", b"float other", "44 f_rest"),
        (b"float x", b"half x", "header is invalid"),
        (b"axes y-down", b"axes x-up", "update SnapSplat"),
        (b"axes y-down", b"origin 1 2", "snapsplat origin"),
        (b"axes y-down", b"capture_transform" + b" 0" * 12, "snapsplat capture_transform"),
    ],
)
def test_invalid_header_error_names_cause(ply_path, old, new, expected_message):
    ply_path.write_bytes(ply_path.read_bytes().replace(old, new))
    assert expected_message in get_read_error(ply_path)


def test_plain_point_cloud_is_rejected(ply_path):
    rewrite_ply(ply_path, lambda rows: rows[["x", "y", "z"]])
    assert "plain point cloud" in get_read_error(ply_path)


@requires_samples
def test_third_party_splat_files_are_read_and_point_clouds_rejected():
    for path in SAMPLE_DIRECTORY.iterdir():
        if path.name.startswith("not_a_splat"):
            assert "plain point cloud" in get_read_error(path)
        else:
            np.testing.assert_allclose(np.linalg.norm(read_splats(path).rotations, axis=1), 1, atol=1e-5)


@requires_samples
def test_third_party_ply_spz_and_splat_of_one_cloud_agree():
    source = read_splats(SAMPLE_DIRECTORY / "train3.ply")
    spz, splat = read_splats(SAMPLE_DIRECTORY / "train3.spz"), read_splats(SAMPLE_DIRECTORY / "train3.splat")
    assert_splats_close(spz, source, position=2e-4, covariance=0.07, color=0.2, opacity=0.004)
    np.testing.assert_allclose(spz.sh, source.sh, atol=0.067)  # half of the format's coarsest step
    assert_splats_close(splat, replace(source, sh=source.sh[:1]), covariance=0.05, color=0.01, opacity=0.004)
