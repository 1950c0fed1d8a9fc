"""Video decoding and frame selection."""

import inspect

import cv2
import numpy as np
import pytest

import synthetic
from snapsplat.capture import video
from snapsplat.capture.frame_selection import select_frames
from snapsplat.capture.loader import read_capture
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from video_files import save_video

IMAGE_SIZE = (320, 240)


@pytest.fixture(scope="module")
def images():
    return [synthetic.trace_scene(synthetic.create_camera(degrees, IMAGE_SIZE))[0] for degrees in (-18, -6, 6, 18)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_read_frame_returns_the_requested_frame(tmp_path, name):
    path = save_video(tmp_path / name, [np.full((48, 64, 3), 10 * index, np.uint8) for index in range(25)])
    assert video.get_frame_count(path) == 25
    assert [round(video.read_frame(path, index, (32, 24)).mean() / 10) for index in range(25)] == list(range(25))


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_display_rotation_is_applied(tmp_path, images, rotation):
    path = save_video(tmp_path / "a.mp4", images, rotation)
    assert video.get_frame_size(path) == IMAGE_SIZE
    assert np.abs(video.read_frame(path, 2, IMAGE_SIZE) - images[2].astype(int)).mean() < 3


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_gray_card_keeps_its_brightness(tmp_path, transfer):
    """ITU-R BT.2408: a gray card has a 38% HLG or PQ signal, and 26 nits with white at 203; that is 100 in sRGB."""
    tags = {"x264-params": f"colorprim=bt2020:transfer={transfer}"}
    path = save_video(tmp_path / "a.mp4", [np.full((48, 64, 3), round(255 * 0.38), np.uint8)], **tags)
    assert video.read_frame(path, 0, (64, 48)).mean() == pytest.approx(100, abs=3)


def test_frames_are_selected_by_motion_and_sharpness(tmp_path, images):
    offsets = [0] * 30 + list(range(0, 120, 3))  # a pause, then a pan
    frames = [images[0][:120, offset : offset + 160] for offset in offsets]
    frames = [frame if index % 3 == 0 else cv2.blur(frame, (5, 5)) for index, frame in enumerate(frames)]
    selected = select_frames(save_video(tmp_path / "a.mp4", frames), range(len(frames)), NULL_PROGRESS)
    assert all(index % 3 == 0 for index in selected)
    assert sum(index < 30 for index in selected) <= 1
    assert np.diff([offsets[index] for index in selected]).max() <= 36
    assert offsets[selected[-1]] > 100


def test_variable_frame_rate_is_numbered_by_time(tmp_path):
    """Blender shows these stored frames, and counts 20."""
    times = [0, 1, 2, 3, 4, 5, 6, 9, 10, 11, 13, 14, 15, 16, 17, 18, 19]  # in 1/30 seconds
    frames = [np.full((48, 64, 3), 10 * index, np.uint8) for index in range(len(times))]
    path = save_video(tmp_path / "a.mp4", frames, timestamps=times)
    expected_indices = [0, 1, 2, 3, 4, 5, 6, 6, 6, 7, 8, 9, 9, 10, 11, 12, 13, 14, 15, 16]
    assert video.get_frame_count(path) == 20
    with video.DecoderPool() as pool:
        for decoders in (None, pool):
            values = [video.read_frame(path, index, (32, 24), decoders).mean() for index in range(20)]
            assert [round(value / 10) for value in values] == expected_indices
    assert [video.find_frame_index(path, index) for index in range(len(times))] == times


def test_video_above_the_duration_limit_needs_a_frame_range(tmp_path, images):
    path = save_video(tmp_path / "a.mp4", [images[0]] * 5, timestamps=[0, 1, 2, 3, 21 * 60 * 30], bf="0")
    with pytest.raises(InputError, match=r"21:0\d minutes exceeds the limit of 20"):
        read_capture(path)
    with pytest.raises(InputError, match="does not move"):
        read_capture(path, frames=range(4))


def test_static_or_truncated_video_and_invalid_range_are_rejected(tmp_path, images):
    path = save_video(tmp_path / "a.mp4", [images[0]] * 6)
    with pytest.raises(InputError, match="does not move"):
        read_capture(path)
    with pytest.raises(InputError, match="between 0 and 5"):
        read_capture(path, frames=range(2, 9))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"a\.mp4: .*truncated"):
        read_capture(path)


def test_decoder_pool_opens_a_decoder_only_for_backward_reads(tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4", [np.full((48, 64, 3), 10 * index, np.uint8) for index in range(12)])
    decode_frames, opened_decoders = video.decode_frames, []

    def record_decoder(path, frame_indices):
        opened_decoders.append(decode_frames(path, frame_indices))
        return opened_decoders[-1]

    monkeypatch.setattr(video, "decode_frames", record_decoder)
    indices = [3, 4, 5, 1, 2, 10, 11]
    with video.DecoderPool() as decoders:
        assert [round(video.read_frame(path, index, (32, 24), decoders).mean() / 10) for index in indices] == indices
        assert len(opened_decoders) == 2
        with pytest.raises(InputError, match="no frame 12"):
            video.read_frame(path, 12, (32, 24), decoders)
    assert {inspect.getgeneratorstate(decoder) for decoder in opened_decoders} == {inspect.GEN_CLOSED}
