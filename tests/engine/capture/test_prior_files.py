"""Reading of depth and point map files, and their assignment to views."""

from dataclasses import replace

import cv2
import numpy as np
import OpenEXR
import pytest
import torch
from PIL import Image

import synthetic
from snapsplat import InputError, Settings
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.execution import validate_task
from snapsplat.batch.tasks import plan_tasks
from snapsplat.capture.depth_io import read_prior_map
from snapsplat.capture.prior_paths import find_prior_files, resolve_frame_prior, validate_prior
from snapsplat.core.views import Distortion, View
from snapsplat.interface.batch_file import read_shots
from snapsplat.splat_sap.point_map.sources import resample_prior

DEPTH = np.arange(1, 25, dtype=np.float32).reshape(4, 6) * 10
POINTS = np.dstack([DEPTH, -DEPTH, DEPTH + 1])
CAMERA = synthetic.create_camera(0, (60, 40))


def write_exr(path, channels, **header):
    OpenEXR.File(header, {name: np.ascontiguousarray(values) for name, values in channels.items()}).write(str(path))


def write_image(path, pixels):
    assert cv2.imwrite(str(path), pixels)


COMBINED_PASS = {f"ViewLayer.Combined.{name}": DEPTH * 0 + 0.5 for name in "RGBA"}
MAP_CASES = {
    "plain.npy": (lambda path: np.save(path, DEPTH), DEPTH),
    "batched.npy": (lambda path: np.save(path, DEPTH[None, ..., None].astype(">f8")), DEPTH),
    "half.npy": (lambda path: np.save(path, DEPTH.astype(np.float16)), DEPTH),
    "points.npy": (lambda path: np.save(path, POINTS), POINTS),
    "channels_first.npy": (lambda path: np.save(path, POINTS.transpose(2, 0, 1)), POINTS),
    "single.npz": (lambda path: np.savez(path, DEPTH), DEPTH),
    "several.npz": (lambda path: np.savez(path, conf=DEPTH * 0, depth=DEPTH), DEPTH),
    "millimeters.png": (lambda path: write_image(path, DEPTH.astype(np.uint16)), DEPTH),
    "gray_rgba.png": (lambda path: write_image(path, np.dstack([DEPTH] * 3 + [DEPTH * 0 + 255]).astype("u1")), DEPTH),
    "float.tif": (lambda path: Image.fromarray(DEPTH).save(path), DEPTH),
    "bottom_up.pfm": (lambda path: path.write_bytes(b"Pf\n6 4\n-1\n" + DEPTH[::-1].astype("<f4").tobytes()), DEPTH),
    "z.exr": (lambda path: write_exr(path, {"R": DEPTH * 0, "G": DEPTH * 0, "B": DEPTH * 0, "Z": DEPTH}), DEPTH),
    "gray.exr": (lambda path: write_exr(path, dict.fromkeys("RGB", DEPTH)), DEPTH),
    "lowercase.exr": (lambda path: write_exr(path, {name: POINTS[..., i] for i, name in enumerate("rgb")}), POINTS),
    "value.exr": (lambda path: write_exr(path, {"V": DEPTH}), DEPTH),
    "layers.exr": (lambda path: write_exr(path, COMBINED_PASS | {"ViewLayer.Depth.Z": DEPTH}), DEPTH),
    "position.exr": (
        lambda path: write_exr(
            path, COMBINED_PASS | {f"ViewLayer.Position.{axis}": POINTS[..., i] for i, axis in enumerate("XYZ")}
        ),
        POINTS,
    ),
}


@pytest.mark.parametrize("name", MAP_CASES)
def test_every_file_format_gives_the_same_map(tmp_path, name):
    write_map, expected = MAP_CASES[name]
    write_map(tmp_path / name)
    np.testing.assert_array_equal(read_prior_map(tmp_path / name), np.atleast_3d(expected))


def test_zero_nonfinite_and_background_values_become_nan(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[0, np.nan, np.inf], [1e10, 2, -3]]))
    assert np.isnan(read_prior_map(tmp_path / "a.npy"))[..., 0].tolist() == [[True] * 3, [True, False, False]]


def test_exr_data_window_is_padded_to_the_display_window(tmp_path):
    windows = {"displayWindow": ((0, 0), (9, 7)), "dataWindow": ((3, 1), (8, 4))}
    write_exr(
        tmp_path / "a.exr", {"Z": DEPTH}, **{name: tuple(np.array(box, np.int32)) for name, box in windows.items()}
    )
    expected = np.pad(DEPTH, ((1, 3), (3, 1)), constant_values=np.nan)
    np.testing.assert_array_equal(read_prior_map(tmp_path / "a.exr")[..., 0], expected)


@pytest.mark.parametrize(
    ("name", "write_map", "cause"),
    [
        ("colored.png", lambda path: write_image(path, np.abs(POINTS).astype(np.uint8)), "color image"),
        ("stack.npy", lambda path: np.save(path, np.stack([DEPTH] * 5)), "one numeric array per view"),
        ("objects.npy", lambda path: np.save(path, {"depth": DEPTH}), "cannot be read"),
        ("unnamed.npz", lambda path: np.savez(path, a=DEPTH, b=DEPTH), "is named depth"),
        ("beauty.exr", lambda path: write_exr(path, COMBINED_PASS), "no single depth"),
        *((f"empty{suffix}", lambda path: path.touch(), "cannot be read") for suffix in (".npy", ".png", ".exr")),
        ("truncated.npz", lambda path: path.write_bytes(b"PK\x03\x04"), "cannot be read"),
    ],
)
def test_invalid_map_file_raises_a_one_line_error(tmp_path, name, write_map, cause):
    write_map(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}") as exception_info:
        read_prior_map(tmp_path / name)
    assert "\n" not in str(exception_info.value)


def test_map_is_undistorted_like_its_image():
    columns = np.tile(np.arange(0.5, 240), (160, 1))[..., None]
    prior = resample_prior(columns, CAMERA, Distortion("opencv", (-0.3, 0, 0, 0)), torch.device("cpu"))
    rays = np.column_stack([(np.arange(0.5, 60) - 30) / CAMERA.fx, np.full(60, -19.5 / CAMERA.fy), np.ones(60)])
    expected = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), CAMERA.intrinsics, np.array([-0.3, 0, 0, 0]))[0]
    assert np.corrcoef(prior.values[0, 0], expected[:, 0, 0])[0, 1] > 1 - 1e-6


def test_each_view_gets_the_most_precise_file_with_its_name(tmp_path):
    for name in "A.PNG", "a.npy", "b.jpg.exr", "c_depth.png", "left/e.npy", "right/e.npy", "d.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    names = "a.jpg", "b.jpg", "c.jpg", "d.png", "left/e.jpg", "right/e.jpg"
    paths_by_view = find_prior_files(tmp_path, [View(name, CAMERA, tmp_path / name) for name in names])
    assert {name: path.relative_to(tmp_path).as_posix() for name, path in paths_by_view.items()} == {
        "a.jpg": "a.npy",
        "b.jpg": "b.jpg.exr",
        "c.jpg": "c_depth.png",
        "left/e.jpg": "left/e.npy",
        "right/e.jpg": "right/e.npy",
    }


def test_unavailable_prior_is_rejected(tmp_path):
    views = [View("a.jpg", CAMERA, tmp_path / "a.jpg")]
    with pytest.raises(InputError, match=r"no such directory.*depth-anything-v2"):
        validate_prior("depth-anything", views)
    with pytest.raises(InputError, match=r"such as a\.npy"):
        validate_prior(str(tmp_path), views)
    with pytest.raises(InputError, match="prior must be"):
        Settings(prior="")
    with pytest.raises(InputError, match="put ####"):
        resolve_frame_prior("depth", 3)
    assert [resolve_frame_prior(prior, 3) for prior in ("depth/##", "none", None)] == ["depth/03", "none", None]


def test_batch_fingerprint_depends_on_map_contents_not_paths(tmp_path):
    synthetic.write_capture(tmp_path / "in" / "hall", 2, (24, 16))
    prior_directory = tmp_path / "depth" / "hall"
    prior_directory.mkdir(parents=True)
    np.save(prior_directory / "00.npy", DEPTH)
    batch = tmp_path / "shots.toml"
    batch.write_text("[[shot]]\ninput = 'in/*'\noutput = '{name}.ply'\nprior = 'depth\\{name}'\n")
    (task,) = plan_tasks(batch, read_shots(batch))

    def compute_fingerprint(task):
        return CacheRecord(task).compute_fingerprint(validate_task(task)[0].views, [])

    original_fingerprint = compute_fingerprint(task)
    moved_directory = prior_directory.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="no such directory"):
        validate_task(task)
    task = replace(task, shot=replace(task.shot, settings=Settings(prior=moved_directory)))
    assert compute_fingerprint(task) == original_fingerprint
    np.save(moved_directory / "00.npy", DEPTH + 1)
    assert compute_fingerprint(task) != original_fingerprint
