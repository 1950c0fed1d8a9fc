"""Image loading: file formats, EXIF orientation, color spaces, masks and undistortion."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import OpenEXR
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

import synthetic
from camera_files import create_points_in_view, project_points
from snapsplat.capture.loader import read_capture
from snapsplat.capture.preprocess import load_image, validate_image
from snapsplat.capture.transforms_writer import write_transforms
from snapsplat.core.errors import InputError
from snapsplat.core.views import Capture, Distortion, View

CAMERA = synthetic.create_camera(0)
PIXELS = synthetic.trace_scene(CAMERA)[0]
LEFT_HALF = np.indices((120, 160))[1] < 80
# One color in three color spaces, converted with the matrices of CSS Color 4 and of the ACES documents.
SRGB_RED, DISPLAY_P3_RED, ACESCG_RED = (255, 0, 0), (234, 51, 35), (0.6131, 0.0702, 0.0206)

pillow_heif.register_heif_opener()


def load_test_image(path, max_size=1000, camera=CAMERA, **fields):
    return load_image(View(path.name, camera, path, **fields), max_size)


def compute_mean_error(image, expected=PIXELS):
    """Return the mean absolute error of the unmasked pixels, in 8-bit levels."""
    return np.abs(image.pixels.astype(int) - expected)[image.mask if image.mask is not None else ...].mean()


def save_image(path, pixels=PIXELS, orientation=1, **options):
    """Save an image with the EXIF `orientation` that equals `pixels` once that orientation is applied."""
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(exist_ok=True, parents=True)
    quality = {"quality": 98} if path.suffix.lower() in (".jpg", ".webp", ".heic") else {}
    Image.fromarray(np.array(ImageOps.exif_transpose(image))).save(path, exif=exif.tobytes(), **quality, **options)
    return path


def save_exr(path, channels, **header):
    OpenEXR.File(header, {name: np.array(plane, np.float32, order="C") for name, plane in channels.items()}).write(
        str(path)
    )
    return path


def create_display_p3_profile():
    """Return the sRGB profile with the colorants of Display P3, which has the same transfer function."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    colorants = {
        b"rXYZ": (0.51512, 0.2412, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.1571, 0.06657, 0.78407),
    }
    for tag, xyz in colorants.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.tif", "a.webp", "a.HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_and_orientation_matches_its_camera(tmp_path, name, orientation):
    path = save_image(tmp_path / name, orientation=orientation)
    assert compute_mean_error(load_test_image(path, upright=True)) < 2.5
    stored = np.array(
        cv2.imread(str(save_image(tmp_path / "b.png", orientation=orientation)), cv2.IMREAD_UNCHANGED)[..., ::-1]
    )
    assert compute_mean_error(load_test_image(path, camera=CAMERA.with_size(*stored.shape[1::-1])), stored) < 2.5


def test_heic_with_a_jpg_suffix_is_read(tmp_path):
    assert compute_mean_error(load_test_image(save_image(tmp_path / "a.heic").rename(tmp_path / "a.jpg"))) < 2.5


def test_inferred_orientation_applies_to_ambiguous_views(tmp_path):
    synthetic.write_views(tmp_path, [CAMERA] * 2, [PIXELS] * 2)
    save_image(tmp_path / "images/00.png", orientation=3)
    assert compute_mean_error(load_image(read_capture(tmp_path).views[0], 160), PIXELS[::-1, ::-1]) == 0
    save_image(tmp_path / "images/01.png", orientation=6)
    assert [compute_mean_error(load_image(view, 160)) for view in read_capture(tmp_path).views] == [0, 0]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_exported_cameras_describe_images_before_exif_rotation(tmp_path, orientation):
    camera, distortion = replace(CAMERA, fy=180, cx=70, cy=65), Distortion("opencv", (0.1, 0.05, 0.01, -0.02))
    view = View("a", camera, save_image(tmp_path / "a.png", orientation=orientation), distortion, upright=True)
    write_transforms(Capture(tmp_path, (view,)), tmp_path / "transforms.json")
    assert "upright" not in json.loads((tmp_path / "transforms.json").read_text())["frames"][0]
    points = create_points_in_view(CAMERA, 0.3)
    u, v = project_points(view, points).astype(int).T
    x, y = project_points(read_capture(tmp_path).views[0], points).astype(int).T
    assert np.abs(np.array(Image.open(view.photo))[y, x] - PIXELS[v, u].astype(int)).mean() < 0.5


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_and_grayscale_images_are_read(tmp_path, suffix):
    path, gray = tmp_path / f"a{suffix}", PIXELS[..., 1:2]
    for stored, expected in ((PIXELS[..., ::-1] * np.uint16(257), PIXELS), (gray * np.uint16(257), gray), (gray, gray)):
        cv2.imwrite(str(path), stored)
        assert compute_mean_error(load_test_image(path), expected) == 0
        assert load_test_image(path, 80).pixels.shape == (60, 80, 3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.heic"])
def test_display_p3_is_converted_to_srgb(tmp_path, name):
    path = save_image(tmp_path / name, np.full_like(PIXELS, DISPLAY_P3_RED), icc_profile=create_display_p3_profile())
    assert compute_mean_error(load_test_image(path, 80), SRGB_RED) < 4


def test_heic_with_nclx_primaries_is_converted_to_srgb(tmp_path):
    code_points = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    assert (
        compute_mean_error(
            load_test_image(save_image(tmp_path / "a.heic", np.full_like(PIXELS, DISPLAY_P3_RED), **code_points)),
            SRGB_RED,
        )
        < 4
    )


def test_exr_is_linear_premultiplied_and_clipped_at_one(tmp_path):
    alpha = np.where(LEFT_HALF, 0.8, 0)
    channels = {
        f"ViewLayer.Combined.{name}": alpha * value for name, value in zip("RGBA", (0.18, 40, -1, 1), strict=True)
    }
    image = load_test_image(save_exr(tmp_path / "a.exr", channels | {"ViewLayer.Depth.Z": alpha}))
    assert compute_mean_error(image, (118, 255, 0)) == 0
    assert (image.mask == LEFT_HALF).all()


@pytest.mark.parametrize(
    "header",
    [
        {"chromaticities": (0.713, 0.293, 0.165, 0.830, 0.128, 0.044, 0.32168, 0.33767)},
        {"colorInteropID": "lin_ap1_scene"},
    ],
)
def test_acescg_is_converted_to_srgb(tmp_path, header):
    assert (
        compute_mean_error(
            load_test_image(save_exr(tmp_path / "a.exr", {"RGB": np.full(PIXELS.shape, ACESCG_RED)}, **header)),
            SRGB_RED,
        )
        < 1
    )


def test_exr_is_masked_outside_its_data_window(tmp_path):
    windows = {"displayWindow": ((0, 0), (159, 119)), "dataWindow": ((80, 0), (159, 119))}
    windows = {name: tuple(np.array(corner, np.int32) for corner in box) for name, box in windows.items()}
    assert (
        load_test_image(save_exr(tmp_path / "a.exr", {"RGB": np.ones((120, 80, 3))}, **windows)).mask == ~LEFT_HALF
    ).all()


def test_exr_overscan_is_cropped(tmp_path):
    windows = {"displayWindow": ((0, 0), (159, 119)), "dataWindow": ((-5, -3), (164, 122))}
    windows = {name: tuple(np.array(corner, np.int32) for corner in box) for name, box in windows.items()}
    linear = np.pad(np.dstack([LEFT_HALF] * 3), ((3, 3), (5, 5), (0, 0)))
    assert (
        compute_mean_error(
            load_test_image(save_exr(tmp_path / "a.exr", {"RGB": linear}, **windows)), 255 * LEFT_HALF[..., None]
        )
        == 0
    )


def test_exr_without_a_blue_channel_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a\.exr: .*no channel B"):
        load_test_image(save_exr(tmp_path / "a.exr", dict.fromkeys("RG", LEFT_HALF)))


def test_alpha_is_a_mask_and_transparent_colors_do_not_bleed(tmp_path):
    pixels = np.where(LEFT_HALF[..., None], (90, 90, 90, 255), (255, 0, 255, 0)).astype(np.uint8)
    image = load_test_image(save_image(tmp_path / "a.png", pixels), 80)
    assert (image.mask == LEFT_HALF[::2, ::2]).all()
    assert np.ptp(image.pixels[image.mask], axis=1).max() == 0
    assert load_test_image(save_image(tmp_path / "b.png", np.full_like(pixels, 255))).mask is None


@pytest.mark.parametrize(
    "name",
    [
        "masks/00.png.png",
        "Masks/00.PNG",
        "mask/00.jpg",
        "images/masks/00.png",
        "images/00_mask.png",
        "images/00.png.mask.png",
    ],
)
@pytest.mark.parametrize("max_value", [1, 255])
def test_masks_are_found_by_third_party_naming_conventions(tmp_path, name, max_value):
    synthetic.write_views(tmp_path, [CAMERA] * 2, [PIXELS] * 2)
    save_image(tmp_path / name, (LEFT_HALF[::2, ::2] * max_value).astype(np.uint8))
    masked, unmasked = (load_image(view, 160) for view in read_capture(tmp_path).views)
    assert (masked.mask == LEFT_HALF).all()
    assert unmasked.mask is None


def test_mask_may_match_the_image_before_exif_rotation(tmp_path):
    mask = save_image(tmp_path / "m.png", np.rot90(LEFT_HALF * np.uint8(255)))
    assert (load_test_image(save_image(tmp_path / "a.jpg", orientation=6), mask=mask).mask == LEFT_HALF).all()


def test_invalid_mask_is_rejected(tmp_path):
    image_path = save_image(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"m\.png: the mask is 120 x 120"):
        load_test_image(image_path, mask=save_image(tmp_path / "m.png", PIXELS[:, :120]))
    with pytest.raises(InputError, match=r"m\.png: .*not black and white"):
        load_test_image(image_path, mask=save_image(tmp_path / "m.png"))
    with pytest.raises(InputError, match=r"m\.png: every pixel is masked out"):
        load_test_image(image_path, mask=save_image(tmp_path / "m.png", PIXELS * 0))


@pytest.mark.parametrize(
    "distortion", [Distortion("opencv", (0.3, 0.1, 0.01, -0.02)), Distortion("fisheye", (0.05, 0.1, 0, 0))]
)
def test_undistortion_restores_the_image_and_masks_pixels_without_a_source(tmp_path, distortion):
    wide_camera = replace(CAMERA, width=480, height=360, fx=2 * CAMERA.fx, fy=2 * CAMERA.fy, cx=240, cy=180)
    grid = np.indices((120, 160))[::-1].reshape(2, -1).T[:, None] + 0.5
    undistort = cv2.fisheye.undistortPoints if distortion.model == "fisheye" else cv2.undistortPoints
    source_coords = (
        undistort(grid, CAMERA.intrinsics, np.array(distortion.coefficients), P=wide_camera.intrinsics).reshape(
            120, 160, 2
        )
        - 0.5
    )
    distorted = cv2.remap(
        synthetic.trace_scene(wide_camera)[0], source_coords.astype(np.float32), None, cv2.INTER_CUBIC
    )
    image = load_test_image(save_image(tmp_path / "a.png", distorted), lens=distortion)
    assert compute_mean_error(image) < 1 < np.abs(distorted - PIXELS.astype(int)).mean()
    if distortion.model == "opencv":
        assert image.mask[10:-10, 10:-10].all()
        assert not image.mask[[0, 0, -1, -1], [0, -1, 0, -1]].any()


def test_undistortion_of_a_large_image_matches_opencv(tmp_path):
    camera, distortion = CAMERA.with_size(1040, 780), Distortion("opencv", (-0.3, 0.1, 0.01, -0.02))
    stripes = np.uint8(128 + 100 * np.sin(np.indices((780, 1040, 3)).sum(0) / 3))
    intrinsics = camera.intrinsics - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    expected = cv2.undistort(stripes, intrinsics, np.array(distortion.coefficients))
    assert (
        compute_mean_error(load_test_image(save_image(tmp_path / "a.tif", stripes), 1040, lens=distortion), expected)
        < 2
    )


def test_pixels_beyond_the_monotonic_distortion_range_are_masked(tmp_path):
    image = load_test_image(save_image(tmp_path / "a.png"), lens=Distortion("opencv", (-2, 0, 0, 0)))
    assert image.mask[60, 80]
    assert not image.mask[0, 0]


@pytest.mark.parametrize("size", [(80, 60), (53, 40), (643, 482)])
def test_scaled_image_stays_aligned_with_its_camera(tmp_path, size):
    image = load_test_image(
        save_image(tmp_path / "a.jpg", synthetic.trace_scene(CAMERA.with_size(*size))[0], subsampling=0), 160
    )
    assert image.pixels.shape[1::-1] == (image.camera.width, image.camera.height) == min(size, (160, 120))
    assert compute_mean_error(image, synthetic.trace_scene(image.camera)[0]) < 2.5


@pytest.mark.parametrize("pixels", [PIXELS[:116], PIXELS.transpose(1, 0, 2)], ids=["cropped", "rotated"])
def test_image_with_another_aspect_ratio_is_rejected(tmp_path, pixels):
    with pytest.raises(InputError, match=r"a\.png: the image is .* its camera is 160 x 120"):
        validate_image(View("a", CAMERA, save_image(tmp_path / "a.png", pixels)))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.heic", "a.exr"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_missing_or_truncated_image_raises_a_one_line_error(tmp_path, capfd, name, kept_fraction):
    path = tmp_path / name
    with pytest.raises(InputError, match=f"{name}: the file is missing"):
        load_test_image(path)
    data = (save_exr(path, {"RGB": PIXELS / 255}) if name == "a.exr" else save_image(path)).read_bytes()
    path.write_bytes(data[: int(kept_fraction * len(data))])
    with pytest.raises(InputError, match=rf"{name}: the file is .*corrupt[^\n]*$"):
        load_test_image(path, 40)
    assert capfd.readouterr() == ("", "") or name == "a.exr"  # OpenEXR also prints an error itself


def test_concurrent_loads_give_the_same_image(tmp_path):
    path = save_image(tmp_path / "a.jpg", icc_profile=create_display_p3_profile())
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda _: load_test_image(path, lens=Distortion("opencv", (0.1, 0, 0, 0))), range(16)))
    assert all(compute_mean_error(image, images[0].pixels) == 0 for image in images)
