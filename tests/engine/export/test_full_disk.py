"""Every writer keeps the old file, and names it, if the disk fails at the first, a middle or the last byte."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import synthetic
from snapsplat import InputError, read_capture, write_splats, write_transforms
from snapsplat.batch.report import write_report
from snapsplat.capture.video import save_frame_as_jpeg
from snapsplat.core.format_catalog import FORMATS
from snapsplat.core.system.output_validation import is_disk_full
from snapsplat.export.image_sequence import open_video_writer, write_png
from snapsplat.networks.weights import save_weights
from snapsplat.train.checkpoint import TrainingState, save_checkpoint
from snapsplat.train.plots import plot_training_curves
from splat_factories import create_random_splats

resource = pytest.importorskip("resource", reason="RLIMIT_FSIZE simulates the full disk")

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)


@contextmanager
def limit_file_size(size):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def assert_full_disk_is_safe(path, write_file):
    write_file(path)
    size = path.stat().st_size
    path.write_bytes(b"old")
    expected_entries = set(path.parent.iterdir())
    for limit in (0, size // 2, size - 1):
        with pytest.raises((InputError, OSError)) as error_info, limit_file_size(limit):
            write_file(path)
        assert str(error_info.value) == f"{path}: cannot be written: File too large"
        assert is_disk_full(error_info.value)
        assert path.read_bytes() == b"old" and set(path.parent.iterdir()) == expected_entries


def write_video(path):
    with open_video_writer(path, 24) as append_frame:
        for _ in range(3):
            append_frame(PIXELS)


@pytest.mark.parametrize("suffix", FORMATS)
def test_splat_file(tmp_path, suffix):
    assert_full_disk_is_safe(tmp_path / f"a{suffix}", lambda path: write_splats(create_random_splats(), path))


def test_png(tmp_path):
    assert_full_disk_is_safe(tmp_path / "a.png", lambda path: write_png(path, PIXELS))


def test_video_and_its_jpeg_frame(tmp_path):
    assert_full_disk_is_safe(tmp_path / "a.mp4", write_video)
    write_video(tmp_path / "b.mp4")
    assert_full_disk_is_safe(tmp_path / "a.jpg", lambda path: save_frame_as_jpeg(tmp_path / "b.mp4", 0, path))


def test_camera_file(tmp_path):
    capture = read_capture(synthetic.write_capture(tmp_path / "scene", view_count=2, size=(32, 24)))
    assert_full_disk_is_safe(tmp_path / "a.json", lambda path: write_transforms(capture, path))


def test_batch_report(tmp_path):
    assert_full_disk_is_safe(tmp_path / "a.json", lambda path: write_report(path, {}, 1, path, tmp_path / "a.html"))


def test_weights_checkpoint_and_training_plot(tmp_path):
    network = torch.nn.Linear(8, 8)
    optimizer, state = torch.optim.SGD(network.parameters()), TrainingState("train")
    assert_full_disk_is_safe(tmp_path / "a.safetensors", lambda path: save_weights(path, network, "splats", {}))
    assert_full_disk_is_safe(tmp_path / "a.checkpoint", lambda path: save_checkpoint(path, state, network, optimizer))
    assert_full_disk_is_safe(tmp_path / "a.png", lambda path: plot_training_curves(path, [2, 1], [(1, 0.5)]))
