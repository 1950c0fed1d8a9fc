"""The particulars of Record3D, Polycam, RealityScan's CSV, 3DGS cameras and Meshroom's file versions."""

import json
import re

import cv2
import lzfse
import numpy as np
import OpenEXR
import pytest

import camera_files
import synthetic
from camera_files import assert_cameras_equal, create_cameras
from snapsplat.capture.depth_io import read_prior_map
from snapsplat.capture.loader import read_cameras, read_capture
from snapsplat.capture.preprocess import load_image
from snapsplat.capture.prior_paths import validate_prior
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.errors import InputError

DEPTH_M = np.linspace(1, 3, 12 * 16, dtype=np.float32).reshape(12, 16)
IS_CONFIDENT = np.indices(DEPTH_M.shape)[1] > 3


def read_camera_list(path):
    return [view.camera for view in read_capture(path).views]


def test_r3d_depth_is_decompressed_and_filtered_by_confidence(tmp_path):
    camera_files.write_record3d(tmp_path, is_r3d=True)
    (tmp_path / "rgbd/1.depth").write_bytes(lzfse.compress(DEPTH_M.tobytes()))
    (tmp_path / "rgbd/1.conf").write_bytes(lzfse.compress((IS_CONFIDENT * np.uint8(2)).tobytes()))
    assert_cameras_equal(read_camera_list(tmp_path / "metadata"), create_cameras())
    views = read_capture(tmp_path).views
    assert validate_prior(None, views) == [tmp_path / "rgbd/1.depth"] and validate_prior("none", views) == []
    np.testing.assert_array_equal(
        read_prior_map(views[1].depth, 4 / 3)[..., 0], np.where(IS_CONFIDENT, DEPTH_M, np.nan)
    )
    views[1].depth.write_bytes(views[1].depth.read_bytes()[:40])
    with pytest.raises(InputError, match=r"1\.depth: cannot be read"):
        read_prior_map(views[1].depth, 4 / 3)


def test_record3d_sequence_has_per_frame_intrinsics_and_exr_depth(tmp_path):
    path = camera_files.write_record3d(tmp_path)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"perFrameIntrinsicCoeffs": [[70 + i, 71, 31, 25] for i in range(3)]}))
    (tmp_path / "depth").mkdir()
    OpenEXR.File({}, {"R": DEPTH_M}).write(str(tmp_path / "depth/2.exr"))
    view = read_capture(tmp_path).views[2]
    assert (view.camera.fx, view.camera.fy, view.camera.cx, view.camera.cy) == (72, 71, 31, 25)
    np.testing.assert_array_equal(read_prior_map(view.depth)[..., 0], DEPTH_M)
    path.write_text(json.dumps(document | {"poses": [[0, 0, 0, 1, 0, 0, 0]] * 3}))
    with pytest.raises(InputError, match="no camera motion"):
        read_capture(tmp_path)
    with pytest.raises(InputError, match="unzip"):
        read_capture(path.rename(tmp_path / "scan.r3d"))


def test_polycam_prefers_corrected_cameras_and_keeps_its_depth_through_export(tmp_path):
    camera_files.write_polycam(tmp_path, create_cameras()[::-1])
    camera_files.write_polycam(tmp_path, prefix="corrected_")
    for name, values in (("depth", np.uint16(1000 * DEPTH_M)), ("confidence", IS_CONFIDENT * np.uint8(127))):
        (tmp_path / "keyframes" / name).mkdir()
        cv2.imwrite(str(tmp_path / f"keyframes/{name}/99.png"), values)
    write_transforms(read_capture(tmp_path), tmp_path / "out/transforms.json")
    for path in (tmp_path, tmp_path / "keyframes", tmp_path / "out"):
        capture = read_capture(path)
        assert_cameras_equal([view.camera for view in capture.views], create_cameras())
        assert capture.up.tolist() == [0, 1, 0]
        expected = np.where(IS_CONFIDENT, 1000 * DEPTH_M, np.nan)
        np.testing.assert_allclose(read_prior_map(capture.views[0].depth)[..., 0], expected, atol=1)
        mask = load_image(capture.views[0], 64).mask
        assert mask[1:-1, 1:-1].all() and not mask[0].any() and not mask[:, -1].any()


def test_lidar_depth_is_the_default_prior(tmp_path):
    from snapsplat.core.settings import Settings
    from snapsplat.pipeline.reconstruction import solve_geometry

    cameras = [synthetic.create_camera(degrees, (96, 72)) for degrees in (-6, 6)]
    camera_files.write_record3d(tmp_path, cameras, is_r3d=True)
    for index, camera in enumerate(cameras):
        synthetic.write_png(tmp_path / f"rgbd/{index}.jpg", synthetic.trace_scene(camera)[0])
        depth = synthetic.trace_scene(camera.with_size(48, 36))[1].astype(np.float32)
        (tmp_path / f"rgbd/{index}.depth").write_bytes(lzfse.compress(depth.tobytes()))

    def compute_depth_error(prior):
        geometry = solve_geometry(read_capture(tmp_path), Settings(prior=prior, device="cpu"))
        depth = geometry.unit / geometry.views[0].inverse_depth.numpy()
        return np.abs(depth / synthetic.trace_scene(cameras[0])[1] - 1).mean()

    assert compute_depth_error(None) < compute_depth_error("none")


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("heading", "yaw").replace("f,px,py", "f_35mm,px_norm,py_norm"),
        lambda text: "#cameras 3\n" + text + ",,,,\n",
        lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";")),
        lambda text: text.replace(",", "\t"),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
        lambda text: re.sub(r"(?m)^(.*?),(.*)$", r"\2, \1", text),
        lambda text: text.replace(".png", ".DNG"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    ],
    ids=["realityscan header", "comment", "decimal comma", "tabs", "quoted", "reordered", "raw names", "nbsp"],
)
def test_csv_dialects_give_the_same_cameras(tmp_path, reformat):
    path = camera_files.write_realitycapture_csv(tmp_path)
    path.write_text(reformat(path.read_text(encoding="utf-8")), encoding="utf-8")
    assert_cameras_equal(read_camera_list(tmp_path), create_cameras())


def test_csv_angles_and_intrinsics_follow_realitycapture(tmp_path):
    attributes = 'x:PrincipalPointU="0.01" x:PrincipalPointV="-0.02" x:DistortionCoeficients=".1 .2 .3 0 .01 .02"'
    expected = read_cameras(camera_files.write_realitycapture(tmp_path, attributes)).views[0]
    header = "#name,x,y,alt,heading,pitch,roll,f,px,py,k1,k2,k3,k4,t1,t2\n"
    (path := tmp_path / "a.csv").write_text(
        f"{header}café 1.png,1,2,3,90,90,0,39.6,0.01,-0.02,.1,.2,.3,0,.01,.02", "utf-8"
    )
    (view,) = read_cameras(path).views
    assert view.lens == expected.lens
    np.testing.assert_allclose(view.camera.intrinsics, expected.camera.intrinsics)
    # A level camera that faces east: its x axis points south, and its y axis down.
    np.testing.assert_allclose(view.camera.pose[:3], [[0, 0, 1, 1], [-1, 0, 0, 2], [0, -1, 0, 3]], atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a,-34.8287,7.1633,86.9,0,0,0,24,0\nb,-34.8281,7.1639,88.1,0,0,0,24,0", "longitude and latitude"),
        (",1,2,3,0,0,0,24,0", "empty image name"),
        ("a,1,2,,0,0,0,24,0", "line 2 has '' as alt"),
        ("a,1,5,2,3,0,0,0,24,0", "line 2 has 10 values"),
        ("a,1,2,3,0,0,0,24,-0.1", "division model"),
    ],
)
def test_ambiguous_csv_is_rejected_with_the_cause(tmp_path, rows, cause):
    camera_files.write_images(tmp_path, ["a.png", "b.png"])
    (tmp_path / "a.csv").write_text(f"#name,x,y,alt,yaw,pitch,roll,f,k1\n{rows}")
    with pytest.raises(InputError, match=cause):
        read_cameras(tmp_path)


def test_inria_cameras_find_their_images_through_cfg_args(tmp_path):
    (tmp_path / "output").mkdir()
    camera_files.write_inria_cameras(tmp_path / "data").rename(tmp_path / "output/cameras.json")
    (tmp_path / "output/cfg_args").write_text(f"Namespace(eval=False, source_path={str(tmp_path / 'data')!r})", "utf-8")
    assert read_capture(tmp_path / "output").views[2].photo == tmp_path / "data/images/café 10.png"


@pytest.mark.parametrize(("patch_version", "sensor_width_px"), [("6", 48), ("10", 48), ("11", 64), ("12", 64)])
def test_meshroom_portrait_focal_length_depends_on_the_version(tmp_path, patch_version, sensor_width_px):
    fields = {"width": "48", "height": "64", "focalLength": str(60 * 32 / sensor_width_px)}
    camera = read_cameras(camera_files.write_meshroom(tmp_path, ("1", "2", patch_version), **fields)).views[0].camera
    assert (camera.fx, camera.fy) == pytest.approx((60, 60))
