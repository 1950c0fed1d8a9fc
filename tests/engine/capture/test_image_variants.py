"""Color spaces that are declared without an ICC profile, floating-point TIFF, inverted masks and size limits."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, TiffImagePlugin

import synthetic
from snapsplat.capture.image_io import read_image_header
from snapsplat.capture.preprocess import load_image, validate_image
from snapsplat.core.errors import InputError
from snapsplat.core.views import View

CAMERA = synthetic.create_camera(0, (32, 24))
PIXELS = synthetic.trace_scene(CAMERA)[0]
LINEAR = np.where(PIXELS <= 10, PIXELS / 255 / 12.92, ((PIXELS / 255 + 0.055) / 1.055) ** 2.4)
SRGB_RED, ADOBE_RGB_RED, DISPLAY_P3_RED = (255, 0, 0), (219, 0, 0), (234, 51, 35)  # by CSS Color 4
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def compute_max_error(path, expected, **fields):
    return np.abs(load_image(View("a", CAMERA, path, **fields), 32).pixels.astype(int) - expected).max()


def save_float_tiff(path, values, **tags):
    (height, width, count), directory = values.shape, TiffImagePlugin.ImageFileDirectory_v2()
    tags |= {"ImageWidth": width, "ImageLength": height, "RowsPerStrip": height, "SamplesPerPixel": count}
    tags |= {"BitsPerSample": (8 * values.itemsize,) * count, "SampleFormat": (3,) * count, "Compression": 1}
    tags |= {"PhotometricInterpretation": 1 + (count > 2), "StripOffsets": 0, "StripByteCounts": values.nbytes}
    if tags.get("PlanarConfiguration") == 2:
        values, plane_bytes = values.transpose(2, 0, 1), values.nbytes // count
        tags |= {"StripOffsets": tuple(range(0, values.nbytes, plane_bytes)), "StripByteCounts": (plane_bytes,) * count}
    directory.update({ExifTags.Base[name]: value for name, value in tags.items()})
    with path.open("wb") as file:
        directory.save(file)
        file.write(values.tobytes())
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize(
    ("color_space", "index", "icc_profile", "expected"),
    [
        (65535, "R03", None, SRGB_RED),
        (2, "R98", None, SRGB_RED),
        (1, "R03", None, ADOBE_RGB_RED),
        (65535, "R98", None, ADOBE_RGB_RED),
        (65535, "R03", SRGB_PROFILE, ADOBE_RGB_RED),
    ],
    ids=["dcf", "color space 2", "converted to srgb", "uncalibrated", "profile wins"],
)
def test_adobe_rgb_in_exif_is_converted(tmp_path, suffix, color_space, index, icc_profile, expected):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    interop = {ExifTags.Interop.InteropIndex: index}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: color_space, ExifTags.IFD.Interop: interop}
    Image.new("RGB", (32, 24), ADOBE_RGB_RED).save(path, exif=exif, quality=100, icc_profile=icc_profile)
    assert compute_max_error(path, expected) <= 2


def test_png_chromaticity_chunks_are_converted(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 45471))
    chunks.add(b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000))
    Image.new("RGB", (32, 24), ADOBE_RGB_RED).save(tmp_path / "a.png", pnginfo=chunks)
    assert compute_max_error(tmp_path / "a.png", SRGB_RED) <= 1


def test_avif_orientation_and_code_points_are_applied(tmp_path):
    exif, path = Image.Exif(), tmp_path / "a.avif"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif, quality=100, subsampling="4:4:4", speed=10)
    assert compute_max_error(path, PIXELS) <= 3
    Image.new("RGB", (32, 24), DISPLAY_P3_RED).save(path, quality=100, speed=10)
    path.write_bytes(path.read_bytes().replace(b"colrnclx\0\1", b"colrnclx\0\x0c"))
    assert compute_max_error(path, SRGB_RED) <= 8


@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8"])
def test_float_tiff_is_linear_in_every_layout(tmp_path, dtype):
    path = tmp_path / "a.tif"
    assert compute_max_error(save_float_tiff(path, LINEAR[..., :1].astype(dtype)), PIXELS[..., :1]) == 0
    alpha = np.where(np.indices((24, 32, 1))[1] < 16, 0.75, 0.25)
    save_float_tiff(path, np.dstack([LINEAR * alpha, alpha]).astype(dtype), ExtraSamples=1)
    assert compute_max_error(path, PIXELS) <= 1
    assert (load_image(View("a", CAMERA, path), 32).mask == (alpha[..., 0] > 0.5)).all()
    for orientation in range(1, 9):
        index_image = Image.fromarray(np.arange(24 * 32, dtype=np.int32).reshape(24, 32))
        index_image.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
        stored = LINEAR.reshape(-1, 3)[np.asarray(ImageOps.exif_transpose(index_image))].astype(dtype)
        assert compute_max_error(save_float_tiff(path, stored, Orientation=orientation), PIXELS, upright=True) == 0
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match=r"a\.tif: .*corrupt"):
        compute_max_error(path, PIXELS)


def test_planar_float_tiff_is_read_and_tiled_half_floats_are_rejected(tmp_path):
    for count in (1, 3):
        path = save_float_tiff(tmp_path / "a.tif", np.float32(LINEAR[..., :count]), PlanarConfiguration=2)
        assert compute_max_error(path, PIXELS[..., :count]) == 0
    with pytest.raises(InputError, match="unsupported with tiles"):
        compute_max_error(save_float_tiff(path, np.float16(LINEAR), TileWidth=16), PIXELS)


def test_float_tiff_follows_its_icc_profile(tmp_path):
    path = save_float_tiff(tmp_path / "a.tif", np.float32(PIXELS / 255), InterColorProfile=SRGB_PROFILE)
    assert compute_max_error(path, PIXELS) == 0
    # A linear profile with red and green exchanged: a parametric curve of type 0 and gamma 1.
    profile = bytearray(SRGB_PROFILE.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ"))
    struct.pack_into(">HHi", profile, profile.index(b"para") + 8, 0, 0, 65536)
    save_float_tiff(path, np.float32(LINEAR[..., [1, 0, 2]]), InterColorProfile=bytes(profile))
    assert compute_max_error(path, PIXELS) <= 1


def test_white_is_excluded_in_an_instant_ngp_mask(tmp_path):
    is_dynamic, path, mask_path = np.indices((24, 32))[1] < 8, tmp_path / "a.png", tmp_path / "dynamic_mask_a.png"
    synthetic.write_png(path, PIXELS)
    Image.fromarray(is_dynamic).save(mask_path)
    assert (load_image(View("a", CAMERA, path, mask=mask_path), 32).mask == ~is_dynamic).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "padding", "expected"),
    [
        (100_000, 0, "states 10,000 megapixels, above the limit of 256, .* corrupt"),
        (20_000, 0, "states 400 megapixels, above the limit of 256, .* corrupt"),
        (20_000, 50_000, "has 400 megapixels, above the limit of 256; downscale"),
    ],
)
def test_oversized_image_is_distinguished_from_a_corrupt_header(tmp_path, side, padding, expected):
    synthetic.write_png(path := tmp_path / "a.png", PIXELS)
    data = bytearray(path.read_bytes() + bytes(padding))
    struct.pack_into(">II", data, 16, side, side)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match=expected):
        read_image_header(path)


def test_tiny_image_and_oversized_render_name_their_limits(tmp_path):
    from snapsplat import render

    synthetic.write_png(tmp_path / "a.png", PIXELS[:3, :4])
    with pytest.raises(InputError, match="4 x 3, below the minimum of 16"):
        validate_image(View("a", CAMERA, tmp_path / "a.png"))
    with pytest.raises(InputError, match="60000 x 45000, above the limit of 128 megapixels; set size"):
        render(None, CAMERA.with_size(60_000, 45_000))
