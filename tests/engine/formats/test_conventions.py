"""Every header field and flag of a splat file is applied, carried or reported."""

import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from progress_recorder import ProgressRecorder
from snapsplat import Camera, read_splats, render, write_splats
from snapsplat.core.format_catalog import READABLE_SUFFIXES
from snapsplat.core.splats import SH_DC
from splat_factories import FORMAT_TOLERANCES, assert_splats_close, compute_colors, create_random_splats

SPLAT_COUNT = 200


@pytest.fixture
def read_modified_ply(tmp_path):
    """A function that writes a PLY with other comments and columns (None removes one), and returns (splats, notes)."""

    def write_and_read(splats, *comments, **columns):
        write_splats(splats, path := tmp_path / "in.ply")
        rows = PlyData.read(path, mmap=False)["vertex"].data
        columns = {name: rows[name] for name in rows.dtype.names} | columns
        columns = {name: values for name, values in columns.items() if values is not None}
        table = np.rec.fromarrays(list(columns.values()), names=list(columns))
        PlyData([PlyElement.describe(table, "vertex")], comments=list(comments)).write(path)
        return read_splats(path, progress=(recorder := ProgressRecorder())), recorder.text

    return write_and_read


def test_3d_filter_is_fused_into_scales_and_opacities(read_modified_ply):
    splats = create_random_splats(1, scales=np.float32([[3, 3, 7.5]]), opacities=np.float32([0.5]))
    actual, notes = read_modified_ply(splats, filter_3D=np.float32([4]))
    np.testing.assert_allclose(actual.scales, [[5, 5, 8.5]], rtol=1e-6)
    assert actual.opacities[0] == pytest.approx(0.5 * 0.6 * 0.6 * 7.5 / 8.5)
    assert actual.antialiased and not notes


@pytest.mark.parametrize(("dtype", "full_scale"), [("u1", 255), ("u2", 65535), ("f4", 1), ("f4", 255)])
def test_rgb_properties_give_the_base_color(read_modified_ply, dtype, full_scale):
    colors = np.array([[0, 0.2, 1], [0.4, 0.6, 0.8]])
    columns = dict(zip(("red", "green", "blue"), (full_scale * colors).astype(dtype).T, strict=True))
    actual, _ = read_modified_ply(create_random_splats(2, 0), f_dc_0=None, f_dc_1=None, f_dc_2=None, **columns)
    np.testing.assert_allclose(0.5 + SH_DC * actual.sh[0], colors, atol=1e-6)


def test_linear_opacity_above_1_enlarges_the_splat(read_modified_ply):
    splats = create_random_splats(2)
    actual, _ = read_modified_ply(splats, opacity=None, opacity_linear=np.float32([0.3, 1.44]))
    np.testing.assert_allclose(actual.opacities, [0.3, 1])
    np.testing.assert_allclose(actual.scales, splats.scales * [[1], [1.2]], rtol=1e-5)


def test_2dgs_comment_flattens_the_third_scale(read_modified_ply):
    actual, _ = read_modified_ply(splats := create_random_splats(), "SplatRenderMode: 2dgs")
    assert_splats_close(actual, replace(splats, scales=splats.scales * np.float32([1, 1, 0])))


def test_ply_of_sh_degree_4_keeps_the_lower_degrees(read_modified_ply):
    splats = create_random_splats()
    coefficients = np.pad(splats.sh[1:], ((0, 9), (0, 0), (0, 0)), constant_values=7).transpose(2, 0, 1).reshape(72, -1)
    actual, notes = read_modified_ply(splats, **{f"f_rest_{index}": row for index, row in enumerate(coefficients)})
    np.testing.assert_array_equal(actual.sh, splats.sh)
    assert "degree 4" in notes


@pytest.mark.parametrize(
    ("comments", "expected_up"),
    [
        (["Vertical Axis: z"], (0, 0, 1)),
        (["Vertical axis: y"], (0, -1, 0)),
        (["Vertical axis: 0 -0.6 0.8"], (0, -0.6, -0.8)),
        (["Vertical axis: unknown"], (0, -1, 0)),
        (["epsg 32651"], (0, 0, 1)),
        (["epsg 0"], (0, -1, 0)),
        (["snapsplat axes y-up", "Vertical Axis: z"], (0, 1, 0)),
    ],
)
def test_up_vector_of_other_tools_is_applied(read_modified_ply, comments, expected_up):
    np.testing.assert_allclose(read_modified_ply(create_random_splats(), *comments)[0].up, expected_up)


@pytest.mark.parametrize("primaries", ["Rec709", "ACEScg"])
def test_linear_colors_are_converted_to_srgb(read_modified_ply, primaries):
    sh = np.zeros((4, 1, 3), np.float32)
    sh[0], sh[2] = (0.18 - 0.5) / SH_DC, 0.02
    comments = f"postshot.color.primaries={primaries}", "postshot.color.eotf=Linear"
    actual, notes = read_modified_ply(splats := create_random_splats(1, sh=sh), *comments)
    for direction in np.eye(3):
        expected = 1.055 * compute_colors(splats, direction) ** (1 / 2.4) - 0.055
        np.testing.assert_allclose(compute_colors(actual, direction), expected, atol=5e-4)
    assert not notes and not actual.comments


def test_unknown_color_spaces_and_properties_are_reported(read_modified_ply):
    actual, notes = read_modified_ply(create_random_splats(1), "postshot.color.eotf=PQ", label=np.uint8([1]))
    assert "(pq) is unknown" in notes and "not read: label" in notes
    assert actual.comments == ("postshot.color.eotf=PQ",)


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
@pytest.mark.parametrize("flag_comment", ["SplatRenderMode: mip", "postshot.anti_aliasing=1"])
def test_antialiasing_and_comments_are_carried(read_modified_ply, tmp_path, suffix, flag_comment):
    comments = "Postshot v1.1.69", "Offset: 609424.34 5678598.16 264.02"
    splats, _ = read_modified_ply(create_random_splats(SPLAT_COUNT), *comments, flag_comment)
    write_splats(splats, path := tmp_path / f"a{suffix}")
    actual = read_splats(path)
    assert actual.antialiased and actual.comments == comments


def test_coordinate_comments_are_hidden_from_other_tools_while_the_cloud_is_rotated(tmp_path):
    write_splats(create_random_splats(comments=("offsetx 5", "Zoë\nend_header")), tmp_path / "a.ply", axes="z-up")
    assert PlyData.read(tmp_path / "a.ply").comments[-2:] == ["snapsplat source offsetx 5", r"Zo\xeb end_header"]
    write_splats(read_splats(tmp_path / "a.ply"), tmp_path / "b.ply", axes="y-down")
    assert "offsetx 5" in PlyData.read(tmp_path / "b.ply").comments


def test_spz_of_sh_degree_4_keeps_the_lower_degrees(tmp_path):
    write_splats(splats := create_random_splats(SPLAT_COUNT), path := tmp_path / "a.spz")
    data = bytearray(gzip.decompress(path.read_bytes()))
    shN = np.frombuffer(bytes(data[-45 * SPLAT_COUNT :]), np.uint8).reshape(-1, 45)
    data[12], data[-45 * SPLAT_COUNT :] = 4, np.pad(shN, ((0, 0), (0, 27))).tobytes()
    path.write_bytes(gzip.compress(data))
    assert_splats_close(
        read_splats(path, progress=(recorder := ProgressRecorder())), splats, **FORMAT_TOLERANCES[".spz"]
    )
    assert "degree 4" in recorder.text


def test_spz_flags_and_extensions_are_carried_or_reported(tmp_path):
    write_splats(create_random_splats(), path := tmp_path / "a.spz")
    data = bytearray(gzip.decompress(path.read_bytes()))
    data[14] = 0b11  # antialiased, with extensions
    safe_orbit_record = struct.pack("<IIfff", 0xADBE0002, 12, -0.5, 0.5, 1)
    path.write_bytes(gzip.compress(data + struct.pack("<III", 0x4E530003, 4, 0) + safe_orbit_record))
    write_splats(read_splats(path, progress=(recorder := ProgressRecorder())), tmp_path / "b.ply")
    write_splats(read_splats(tmp_path / "b.ply"), tmp_path / "c.spz")
    actual = gzip.decompress((tmp_path / "c.spz").read_bytes())
    assert actual[14] == 0b11 and actual[len(data) :] == safe_orbit_record
    assert "not read: animation" in recorder.text


@pytest.mark.parametrize("suffix", [".splat", ".glb", ".usdc"])
def test_format_without_an_antialiasing_flag_warns(tmp_path, suffix):
    splats = create_random_splats(antialiased=True)
    write_splats(splats, tmp_path / f"a{suffix}", progress=(recorder := ProgressRecorder()))
    assert "antialiasing" in recorder.text


def test_antialiased_splat_is_rendered_with_its_undilated_integral():
    camera = Camera(9, 9, 100, 100, 4.5, 4.5, np.eye(4))
    splats = create_random_splats(
        1,
        means=np.float32([[0, 0, 1]]),
        scales=np.float32([[0.004, 0.5, 0.002]]),
        rotations=np.float32([[0.5**0.5, 0.5**0.5, 0, 0]]),  # the long axis points at the camera
        opacities=np.float32([0.9]),
        sh=np.full((1, 1, 3), 0.5 / SH_DC, np.float32),
        antialiased=True,
    )
    expected_alpha = 0.9 * 0.4 * 0.2 / np.sqrt((0.4**2 + 0.1) * (0.2**2 + 0.1))
    assert render(splats, camera, device="cpu")[4, 4, 0] == pytest.approx(255 * expected_alpha, abs=1)
