"""Novel views of a static capture, through `Film` and the `views` command."""

import av
import numpy as np
import pytest
from PIL import Image

import synthetic
from snapsplat import Film, InputError
from snapsplat.cli.entry_point import run_command
from synthetic_sequence import IMAGE_SIZE, compute_cropped_psnr

LUMA_WEIGHTS = np.array([0.2126, 0.7152, 0.0722])
NOVEL_CAMERA = synthetic.create_camera(5, IMAGE_SIZE)


@pytest.fixture(scope="module")
def capture_path(tmp_path_factory):
    return synthetic.write_capture(tmp_path_factory.mktemp("capture"), size=IMAGE_SIZE)


@pytest.mark.parametrize(
    "camera",
    [
        NOVEL_CAMERA,
        synthetic.create_camera(-4, (150, 101), roll=5),
        synthetic.create_camera(3, IMAGE_SIZE, distance=3.3),
    ],
    ids=["interpolated", "larger and rolled", "closer"],
)
@pytest.mark.parametrize("weights", [None, "none"])
def test_novel_view_matches_the_ground_truth(capture_path, camera, weights):
    (image,) = Film(capture_path, [camera], weights=weights)
    assert compute_cropped_psnr(image, synthetic.trace_scene(camera)[0]) > 26


def test_input_camera_reproduces_its_image_and_exposure(tmp_path):
    cameras = [synthetic.create_camera(degrees, IMAGE_SIZE) for degrees in (-6, 6)]
    images = [
        (synthetic.trace_scene(camera)[0] * gain).astype(np.uint8)
        for camera, gain in zip(cameras, (0.8, 1), strict=True)
    ]
    for rendered, expected in zip(Film(synthetic.write_views(tmp_path, cameras, images), cameras), images, strict=True):
        assert compute_cropped_psnr(rendered, expected) > 32


def test_masked_regions_render_black(tmp_path):
    cameras = [synthetic.create_camera(degrees, IMAGE_SIZE, distance=2.5) for degrees in (-6, 6, 0)]
    images = [synthetic.trace_scene(camera)[0] for camera in cameras]
    capture_path = synthetic.write_views(tmp_path, cameras[:2], images[:2])
    disk_mask = np.hypot(*(np.indices(IMAGE_SIZE[::-1]) - [[[36]], [[48]]])) < 29
    for index in range(2):
        Image.fromarray(disk_mask).save(tmp_path / f"images/{index:02}_mask.png")
    (rendered,) = Film(capture_path, cameras[2:])
    assert rendered[:, :10].mean() < 3 and rendered[:, -10:].mean() < 3
    assert compute_cropped_psnr(rendered[16:56, 24:72], images[2][16:56, 24:72]) > 26


def test_views_command_writes_images_and_video_with_the_same_colors(capture_path, tmp_path):
    arguments = ["views", str(capture_path), "--length", "3", "--size", "63", "-o"]
    assert run_command([*arguments, str(tmp_path / "out")]) == 0
    assert run_command([*arguments, str(tmp_path / "a.mp4"), "--fps", "23.976"]) == 0
    with av.open(tmp_path / "a.mp4") as video:
        assert float(video.streams.video[0].average_rate) == pytest.approx(23.976, abs=1e-3)
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    for frame, name in zip(frames, ("0000.png", "0001.png", "0002.png"), strict=True):
        image = np.array(Image.open(tmp_path / "out" / name))[:46, :62]
        assert compute_cropped_psnr(frame @ LUMA_WEIGHTS, image @ LUMA_WEIGHTS) > 30  # H.264 subsamples chroma
        np.testing.assert_allclose(frame.mean((0, 1)), image.mean((0, 1)), atol=2.5)


@pytest.mark.parametrize(
    ("options", "output_name", "expected_message"),
    [
        ({}, "a.mov", "must be an .mp4"),
        ({"freeze": 1}, "out", "needs a sequence"),
        ({"size": 8}, "out", "pixels per side"),
        ({"cameras": [NOVEL_CAMERA.with_size(40_000, 30_000)]}, "out", "megapixels"),
        ({"cameras": [NOVEL_CAMERA, NOVEL_CAMERA.with_size(48, 36)]}, "a.mp4", "differ in size"),
    ],
)
def test_invalid_options_are_rejected_without_output(capture_path, tmp_path, options, output_name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Film(capture_path, **options).write(tmp_path / output_name)
    assert not any(tmp_path.iterdir())


def test_output_never_overwrites_an_input_image(tmp_path):
    capture_path = synthetic.write_capture(tmp_path, size=IMAGE_SIZE)
    (tmp_path / "images/01.png").rename(tmp_path / "images/0001.png")
    capture_path.write_text(capture_path.read_text().replace("01.png", "0001.png"))
    with pytest.raises(InputError, match="one of the inputs"):
        Film(capture_path, capture_path).write(tmp_path / "images")
