"""The components of the Gaussian plane. pipeline/test_novel_views.py covers the rendered images."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import synthetic
from progress_recorder import ProgressRecorder
from snapsplat import Settings, read_capture
from snapsplat.ops.backend import CPU_FALLBACK_WARNING
from snapsplat.ops.losses import compute_ssim_loss
from snapsplat.ops.posed_image import PosedImage
from snapsplat.pipeline.reconstruction import solve_geometry
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlaneNetwork, create_untrained_network
from snapsplat.splat_sap.gaussian_plane.renderer import PlaneRenderer, create_plane_renderer
from snapsplat.splat_sap.gaussian_plane.sources import SourceView, select_source_views
from snapsplat.splat_sap.gaussian_plane.splatting import NOMINAL_UPSCALE_FACTOR, splat_plane
from snapsplat.splat_sap.gaussian_plane.warping import create_depth_layers
from snapsplat.train.dataset import TrainingScene
from snapsplat.train.plane import GaussianPlaneTask
from synthetic_sequence import IMAGE_SIZE

CPU = torch.device("cpu")
SETTINGS = Settings(device="cpu")
NOVEL_CAMERA = synthetic.create_camera(5, IMAGE_SIZE)


@pytest.fixture(scope="module")
def geometry(tmp_path_factory):
    capture_path = synthetic.write_capture(tmp_path_factory.mktemp("capture"), size=IMAGE_SIZE)
    return solve_geometry(read_capture(capture_path), SETTINGS)


def test_camera_facing_away_from_the_scene_renders_finite_values(geometry):
    reversed_camera = replace(NOVEL_CAMERA, pose=NOVEL_CAMERA.pose @ np.diag([-1.0, 1, -1, 1]))
    assert PlaneRenderer(geometry, create_untrained_network(CPU)).render_image(reversed_camera).isfinite().all()


def test_view_weights_are_continuous_where_the_selection_changes(geometry):
    def create_local_camera(degrees):
        return geometry.to_local_camera(synthetic.create_camera(degrees, IMAGE_SIZE))

    view = geometry.views[0]
    sources = [
        SourceView(replace(view, posed_image=replace(view.posed_image, camera=create_local_camera(degrees))))
        for degrees in range(-30, 31, 10)
    ]
    before, after = (select_source_views(sources, create_local_camera(degrees)) for degrees in (-1.01, 1.01))
    assert before.keys() != after.keys()
    assert max(abs(before.get(i, 0) - after.get(i, 0)) for i in before.keys() ^ after.keys()) < 0.01


def test_cost_volume_halves_a_small_depth_error(geometry):
    sources = [SourceView(view) for view in geometry.views[1:]]
    layers = create_depth_layers(sources, [0.5, 0.5], geometry.to_local_camera(NOVEL_CAMERA))
    expected = torch.tensor(geometry.unit / synthetic.trace_scene(NOVEL_CAMERA)[1], dtype=torch.float32)
    perturbed = expected + 1.2 / layers.disparity_scale
    perturbed_layers = replace(layers, merged_inverse_depth=perturbed, inverse_depths=perturbed.expand(2, -1, -1))
    plane = create_untrained_network(CPU)(perturbed_layers)
    assert ((plane.inverse_depths[0] - expected) * layers.disparity_scale).abs().median() < 0.6


def test_gaussian_footprint_follows_its_major_axis(geometry):
    view = geometry.views[0]
    plane = create_untrained_network(CPU)(create_depth_layers([SourceView(view)], [1], view.camera))
    impulse, ones = torch.zeros_like(view.posed_image.image), torch.ones_like(plane.opacity)
    impulse[:, 30, 40] = 1
    scales = NOMINAL_UPSCALE_FACTOR * torch.stack([ones, 0.1 * ones])
    diagonal_plane = replace(plane, rotation=ones * np.pi / 4, scales=scales, opacity=ones)
    footprint = splat_plane(diagonal_plane, [replace(view.posed_image, image=impulse)], view.camera)[0, 29:32, 39:42]
    expected = np.diag([np.exp(-1), 1, np.exp(-1)])
    np.testing.assert_allclose(footprint, expected / expected.sum(), atol=0.01)


def test_every_tensor_is_created_on_the_device_of_the_views(geometry):
    with torch.device("meta"):
        assert PlaneRenderer(geometry, create_untrained_network(CPU)).render_uint8(NOVEL_CAMERA).any()


def test_out_of_memory_fallback_warns_once_and_renders_the_same_image(geometry):
    expected, progress = create_plane_renderer(geometry, SETTINGS).render_uint8(NOVEL_CAMERA), ProgressRecorder()
    renderer = create_plane_renderer(geometry, SETTINGS, progress=progress)

    def raise_out_of_memory_once(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = renderer.network.register_forward_pre_hook(raise_out_of_memory_once)
    for _ in range(2):
        np.testing.assert_array_equal(renderer.render_uint8(NOVEL_CAMERA), expected)
    assert progress.text.splitlines() == [CPU_FALLBACK_WARNING]


def test_training_reaches_every_layer_and_improves_psnr(geometry):
    camera = NOVEL_CAMERA.with_size(2 * IMAGE_SIZE[0], 2 * IMAGE_SIZE[1])
    image = torch.tensor(synthetic.trace_scene(camera)[0]).permute(2, 0, 1) / 255
    target = PosedImage(geometry.to_local_camera(camera), image, torch.ones(image.shape[1:], dtype=bool))
    torch.manual_seed(0)
    rng, network, task = np.random.default_rng(0), GaussianPlaneNetwork(), GaussianPlaneTask()
    prepared = task.prepare_scene(TrainingScene(geometry, [target], None), rng)
    optimizer = torch.optim.Adam(network.parameters(), task.learning_rate)
    for _ in range(12):
        optimizer.zero_grad()
        task.compute_loss(network, prepared, 0, compute_ssim_loss, rng).backward()
        optimizer.step()
    assert all(parameter.grad.abs().sum() > 0 for name, parameter in network.named_parameters() if "weight" in name)
    assert (network.attribute_head.weight.grad.flatten(1).abs().sum(1) > 0).all()
    with torch.no_grad():
        assert task.compute_psnr_gain(network, prepared) > 0.02
