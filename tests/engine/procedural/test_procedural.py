import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import torch

from snapsplat.core.errors import InputError
from snapsplat.core.views import LoadedImage
from snapsplat.ops.posed_image import PosedImage
from snapsplat.procedural import photographs
from snapsplat.procedural.capture_errors import add_capture_errors
from snapsplat.procedural.scenes import SCENE_KINDS, generate_scene
from snapsplat.stereo.view_graph import build_view_graph
from synthetic import create_camera

CPU = torch.device("cpu")


@pytest.mark.parametrize("realistic", [False, True])
def test_seed_determines_the_scene(realistic):
    scene, repeated, different = (generate_scene(seed, 48, realistic=realistic) for seed in (1, 1, 2))
    for image, repeated_image in zip(scene.inputs + scene.targets, repeated.inputs + repeated.targets, strict=True):
        assert np.array_equal(image.pixels, repeated_image.pixels)
        assert image.pixels.shape == (image.camera.height, image.camera.width, 3)
    assert not np.array_equal(scene.inputs[0].pixels, different.inputs[0].pixels)


@pytest.mark.parametrize("kind", SCENE_KINDS)
def test_depth_reprojects_one_view_onto_the_next(kind):
    # At a lower resolution, most of a plant's pixels mix leaf and ground.
    scene = generate_scene(3, 320, kind=kind)
    (reference, source), (reference_depth, source_depth) = scene.inputs[:2], scene.depths[:2]
    y, x = np.argwhere(np.isfinite(reference_depth))[::5].T
    coords = np.column_stack([x + 0.5, y + 0.5, np.ones(len(x)), 1 / reference_depth[y, x]])
    projected = coords @ reference.camera.compute_transfer_matrix(source.camera).T
    u, v = (projected[:, :2] / projected[:, 2:]).T
    is_inside = (u > 0) & (u < source.camera.width) & (v > 0) & (v < source.camera.height)
    x, y, u, v, z = (values[is_inside] for values in (x, y, u, v, projected[:, 2] * reference_depth[y, x]))
    is_consistent = abs(source_depth[v.astype(int), u.astype(int)] / z - 1) < 0.015
    assert is_consistent.mean() > 0.5
    reference_gray, source_gray = (cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY) for image in (reference, source))

    def compute_correlation(dx, dy):
        warped = cv2.remap(source_gray, np.float32([u - 0.5 + dx]), np.float32([v - 0.5 + dy]), cv2.INTER_LINEAR)[0]
        return np.corrcoef(reference_gray[y, x][is_consistent], warped[is_consistent])[0, 1]

    shifted_correlations = [compute_correlation(*shift) for shift in [(1, 0), (-1, 0), (0, 1), (0, -1)]]
    assert compute_correlation(0, 0) > max(0.85, *shifted_correlations)


def test_time_moves_only_the_figure():
    before, after = (generate_scene(4, 96, kind="figure", time=time) for time in (0.0, 0.5))
    assert np.array_equal(before.inputs[0].camera.projection, after.inputs[0].camera.projection)
    assert 0.005 < (before.depths[0] != after.depths[0]).mean() < 0.3
    assert np.median(cv2.absdiff(before.inputs[0].pixels, after.inputs[0].pixels)) == 0


def test_view_graph_connects_all_views_of_most_scenes():
    def is_connected(seed):
        images = [
            PosedImage.from_loaded_image(image, image.camera.width, image.camera.height, CPU)
            for image in generate_scene(seed, 256).inputs
        ]
        return not build_view_graph(images).left_out

    assert sum(map(is_connected, range(12))) >= 11


@pytest.mark.parametrize("name", photographs.PHOTOGRAPH_NAMES)
def test_photograph_is_installed_has_a_free_license_and_gives_a_texture(name, monkeypatch):
    assert (Path(skimage.data.__file__).parent / f"{name}.{'jpg' if name == 'rocket' else 'png'}").is_file()
    assert re.search("CC0|public domain", getattr(skimage.data, name).__doc__)
    monkeypatch.setattr(photographs, "PHOTOGRAPH_NAMES", (name,))
    texture = photographs.generate_photograph(np.random.default_rng(0))
    assert texture.shape == (256, 256, 3) and texture[..., 0].std() == pytest.approx(1, abs=0.01)
    assert (texture[..., 1:].std() > 1e-6) == (name in ("astronaut", "chelsea", "coffee", "rocket"))


def test_capture_errors_displace_and_brighten_each_image_slightly_and_differently():
    pixels = np.full((48, 64, 3), 60, np.uint8)
    pixels[:, 32:] = 180
    image = LoadedImage("edge", create_camera(0, (64, 48)), pixels)
    first, second = (
        result.pixels.astype(float) for result in add_capture_errors(np.random.default_rng(4), [image] * 2)
    )
    for result in first, second:
        edge_positions = 36 - ((result[:, 28:36] - result[:, 28:29]) / (result[:, 35:36] - result[:, 28:29])).sum(1)
        assert 0.1 < abs(edge_positions - 32).max() < 2
        assert 0.01 < abs(result[:, 40:] / 180 - 1).max() < 0.15
    assert abs(first - second).mean() > 0.5


def test_unknown_kind_is_rejected():
    with pytest.raises(InputError, match="room"):
        generate_scene(0, kind="kitchen")
