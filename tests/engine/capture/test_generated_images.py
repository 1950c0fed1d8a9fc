"""The cache of panorama crops and masks, and the copies that outlive it."""

import os
import time

import numpy as np
import pytest

import synthetic
from snapsplat.capture import generated_images, loader
from snapsplat.capture.generated_images import prune_cache, save_generated_image
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import Capture, View
from snapsplat.interface.protocol import ReadCaptureRequest
from snapsplat.server import capture_tasks

DAY_SECONDS = 24 * 3600


@pytest.fixture(autouse=True)
def redirect_directories(tmp_path, monkeypatch):
    name = generated_images.DIRECTORY_NAME
    monkeypatch.setattr(generated_images, "get_cache_directory", lambda: tmp_path / "cache" / name)
    monkeypatch.setattr(capture_tasks, "get_persistent_directory", lambda: tmp_path / "data" / name)


def create_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)


def save_old_image(pixels, age_days):
    path = save_generated_image(pixels)
    os.utime(path, (time.time() - age_days * DAY_SECONDS,) * 2)
    return path


def test_the_least_recently_used_images_are_deleted_down_to_the_limit(monkeypatch):
    paths = [save_old_image(create_pixels(seed), 10 + seed) for seed in range(4)]
    save_generated_image(create_pixels(3))
    monkeypatch.setattr(generated_images, "MAX_CACHE_BYTES", paths[0].stat().st_size + paths[3].stat().st_size)
    prune_cache()
    assert [path.exists() for path in paths] == [True, False, False, True]


def test_images_that_a_running_job_may_need_are_kept_above_the_limit(monkeypatch):
    path = save_old_image(create_pixels(0), 1.5)
    monkeypatch.setattr(generated_images, "MAX_CACHE_BYTES", 0)
    prune_cache()
    assert path.exists()


def test_the_images_that_blender_gets_survive_pruning(tmp_path, monkeypatch):
    paths = save_old_image(create_pixels(0), 10), save_old_image(create_pixels(0)[..., 0] > 99, 10)
    expected = [path.read_bytes() for path in paths]
    capture = Capture(tmp_path, (View("crop", synthetic.create_camera(0, (16, 16)), paths[0], mask=paths[1]),))
    monkeypatch.setattr(loader, "read_capture", lambda *_, **__: capture)
    view = capture_tasks.read_capture(ReadCaptureRequest(paths=[tmp_path]), NULL_PROGRESS).previews[0].view
    monkeypatch.setattr(generated_images, "MAX_CACHE_BYTES", 0)
    prune_cache()
    assert not any(path.exists() for path in paths)
    assert [view.photo.read_bytes(), view.mask.read_bytes()] == expected
