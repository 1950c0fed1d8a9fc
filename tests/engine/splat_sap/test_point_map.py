"""Prior alignment, prior verification and the point map network, on a scene with ground-truth depth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import synthetic
from progress_recorder import ProgressRecorder
from snapsplat import InputError, Settings, read_capture
from snapsplat.capture.preprocess import load_image
from snapsplat.cli.entry_point import run_command
from snapsplat.core.settings import PRIOR_MODELS
from snapsplat.networks import weights
from snapsplat.ops.losses import compute_ssim_loss
from snapsplat.ops.posed_image import PosedImage
from snapsplat.pipeline.reconstruction import solve_geometry
from snapsplat.procedural.priors import sample_smooth_noise, simulate_monocular_disparity
from snapsplat.splat_sap.point_map.alignment import align_prior
from snapsplat.splat_sap.point_map.network import PointMapNetwork
from snapsplat.splat_sap.point_map.refinement import complete_geometry, refine_point_maps
from snapsplat.splat_sap.point_map.sources import resample_prior
from snapsplat.train.dataset import TrainingScene
from snapsplat.train.points import PointMapTask

CPU, IMAGE_SIZE = torch.device("cpu"), (128, 96)
ANALYTIC_SETTINGS = Settings(device="cpu", weights="none")


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    cameras = [synthetic.create_camera(degrees, IMAGE_SIZE) for degrees in (-8, 8)]
    images = [synthetic.trace_scene(camera)[0] for camera in cameras]
    return read_capture(synthetic.write_views(tmp_path_factory.mktemp("capture"), cameras, images))


@pytest.fixture(scope="module")
def geometry(capture):
    return solve_geometry(capture, ANALYTIC_SETTINGS)


@pytest.fixture(scope="module")
def true_depths(capture):
    return [synthetic.trace_scene(view.camera)[1].astype(np.float32) for view in capture.views]


def compute_relative_errors(inverse_depth, geometry, true_depth):
    return np.abs(geometry.unit / inverse_depth.numpy() / true_depth - 1)


def apply_prior_maps(directory, maps, geometry, capture, progress=None):
    for index, values in enumerate(maps):
        np.save(directory / f"{index:02}.npy", values)
    return complete_geometry(
        geometry, capture, replace(ANALYTIC_SETTINGS, prior=directory), progress or ProgressRecorder()
    )


def align_to_first_view(values, geometry):
    view = geometry.views[0]
    return align_prior(view, geometry.depth_ranges[0], resample_prior(values, view.camera, None, CPU))


def unproject_depth(camera, depth):
    u, v = np.meshgrid(np.arange(0.5, camera.width), np.arange(0.5, camera.height))
    return np.dstack([u, v, np.ones_like(u)]) @ np.linalg.inv(camera.intrinsics).T * depth[..., None]


PRIOR_ENCODINGS = {
    "millimeters": lambda camera, depth: 1000 * depth,
    "affine depth": lambda camera, depth: 0.2 * depth + 7,
    "affine disparity": lambda camera, depth: 40 / depth + 3,
    "negated depth": lambda camera, depth: 255 - 20 * depth,
    "half size": lambda camera, depth: synthetic.trace_scene(camera.with_size(64, 48))[1],
    "anisotropic points": lambda camera, depth: unproject_depth(camera, depth) * [0.33, 0.33, 0.3],
    "georeferenced points": lambda camera, depth: unproject_depth(camera, depth) @ camera.pose[:3, :3].T + 4e6,
}


@pytest.mark.parametrize("encoding", PRIOR_ENCODINGS)
def test_scale_fit_recovers_true_depth_despite_outliers(capture, geometry, true_depths, encoding):
    values = np.atleast_3d(PRIOR_ENCODINGS[encoding](capture.views[0].camera, true_depths[0])).copy()
    is_outlier = np.random.default_rng(0).random(values.shape[:2]) < 0.1
    values[is_outlier] = np.random.default_rng(1).permutation(values[is_outlier])
    prior = align_to_first_view(values, geometry)
    assert np.median(compute_relative_errors(prior.compute_inverse_depth(), geometry, true_depths[0])) < 0.01


def test_spline_correction_halves_low_frequency_error(geometry, true_depths):
    values = simulate_monocular_disparity(true_depths[0], np.random.default_rng(0))
    prior = align_to_first_view(values[..., None], geometry)
    scaled_error, corrected_error = (
        compute_relative_errors(inverse_depth, geometry, true_depths[0]).mean()
        for inverse_depth in (prior.compute_inverse_depth(), prior.create_initial_map().planes[0])
    )
    assert corrected_error < 0.5 * scaled_error


def test_accurate_prior_corrects_unverified_stereo_depth(tmp_path, capture, geometry, true_depths):
    result = apply_prior_maps(tmp_path, [40 / depth + 3 for depth in true_depths], geometry, capture)
    for stereo_view, refined_view, depth in zip(geometry.views, result.views, true_depths, strict=True):
        stereo_errors, refined_errors = (
            compute_relative_errors(view.inverse_depth, geometry, depth) for view in (stereo_view, refined_view)
        )
        is_unverified = stereo_view.confidence == 0
        assert refined_errors[is_unverified].mean() < 0.5 * stereo_errors[is_unverified].mean()
        assert refined_errors.mean() < stereo_errors.mean()


def test_verification_rejects_a_wrong_patch_of_a_prior(tmp_path, capture, geometry, true_depths):
    patch, corrupted_depth, progress = np.s_[8:28, 24:44], true_depths[0].copy(), ProgressRecorder()
    corrupted_depth[patch] *= 0.7
    result = apply_prior_maps(tmp_path, [corrupted_depth, true_depths[1]], geometry, capture, progress)
    assert not progress.text
    errors = compute_relative_errors(result.views[0].inverse_depth, geometry, true_depths[0])
    assert (errors[patch] < 0.03).mean() > 0.9


def test_noise_and_constant_maps_are_ignored_with_a_warning(tmp_path, capture, geometry):
    rng, shape = np.random.default_rng(0), IMAGE_SIZE[::-1]
    for values in rng.random(shape), sample_smooth_noise(shape, 8, rng), np.ones(shape), np.zeros(shape):
        progress = ProgressRecorder()
        result = apply_prior_maps(tmp_path, [values], geometry, capture, progress)
        for actual, expected in zip(result.views, geometry.views, strict=True):
            assert torch.equal(actual.planes, expected.planes)
        warnings = [line.split(":")[0] for line in progress.text.splitlines()]
        assert warnings == [f"0{index}.png uses stereo depth only" for index in range(2)]


def test_cropped_map_is_rejected(tmp_path, capture, geometry, true_depths):
    with pytest.raises(InputError, match=r"00\.npy: the map is 96 x 96"):
        apply_prior_maps(tmp_path, [true_depths[0][:, 16:-16]], geometry, capture)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, -1), (3, 2)])
def test_map_may_have_the_exif_orientation_applied(
    tmp_path, capture, geometry, true_depths, orientation, quarter_turns
):
    exif, view = Image.Exif(), capture.views[0]
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(view.photo) as image:
        image.save(tmp_path / "rotated.jpg", exif=exif)
    rotated_capture = replace(capture, views=(replace(view, photo=tmp_path / "rotated.jpg"), capture.views[1]))
    result = apply_prior_maps(tmp_path, [np.rot90(true_depths[0], quarter_turns)], geometry, rotated_capture)
    expected = apply_prior_maps(tmp_path, true_depths[:1], geometry, capture)
    assert torch.equal(result.views[0].planes, expected.views[0].planes)


def test_reconstruct_command_accepts_a_prior_directory(tmp_path, capture, true_depths, capsys):
    np.save(tmp_path / "00.npy", true_depths[0])
    arguments = ["reconstruct", str(capture.source), "-o", str(tmp_path / "a.ply"), "--refine", "0", "--prior"]
    assert run_command([*arguments, str(tmp_path / "missing")]) == 2
    assert run_command([*arguments, str(tmp_path)]) == 0
    stderr = capsys.readouterr().err
    assert "01.png uses stereo depth only: it has no prior" in stderr
    assert "00.png" not in stderr


def test_monocular_model_is_loaded_and_run(tmp_path, monkeypatch, capture, geometry):
    transformers = pytest.importorskip("transformers")
    from snapsplat.splat_sap.point_map import monocular

    backbone = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=1, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 8, "neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 4, "head_hidden_size": 4}
    torch.manual_seed(0)
    model = transformers.DepthAnythingForDepthEstimation(
        transformers.DepthAnythingConfig(backbone_config=backbone, **sizes)
    )
    torch.nn.init.ones_(model.head.conv3.bias)
    model.save_pretrained(tmp_path)
    monkeypatch.setitem(PRIOR_MODELS, "depth-anything-v2", str(tmp_path))
    monkeypatch.setattr(monocular, "MODEL_INPUT_SIZE_PX", 98)

    disparity = monocular.predict_disparity(monocular.load_model(str(tmp_path), CPU), load_image(capture.views[0], 128))
    assert disparity.shape == (84, 112)
    np.testing.assert_allclose(disparity, 1, atol=0.01)
    progress = ProgressRecorder()
    result = complete_geometry(geometry, capture, replace(ANALYTIC_SETTINGS, prior="depth-anything-v2"), progress)
    assert torch.equal(result.views[0].planes, geometry.views[0].planes)
    warnings = progress.text.splitlines()
    assert all("does not match" in warning for warning in warnings) and len(warnings) == 2


def test_only_custom_weights_translate_stereo_points(tmp_path, capture, geometry):
    assert weights.load_network("points", PointMapNetwork, None, CPU) is not None
    assert complete_geometry(geometry, capture, Settings()) is geometry
    weights.save_weights(tmp_path / "custom.safetensors", PointMapNetwork(), "points", {})
    result = complete_geometry(geometry, capture, Settings(weights=str(tmp_path / "custom.safetensors")))
    assert not torch.equal(result.views[0].planes, geometry.views[0].planes)


def test_every_tensor_is_created_on_the_device_of_the_views(geometry, true_depths):
    network = PointMapNetwork().requires_grad_(False)
    depth_by_view = dict(zip(geometry.views, true_depths, strict=True))

    def get_priors(view):
        return [resample_prior(depth_by_view[view][..., None], view.camera, None, CPU)]

    with torch.device("meta"):
        result = refine_point_maps(geometry, get_priors, network)
    assert compute_relative_errors(result.views[0].inverse_depth, geometry, true_depths[0]).mean() < 0.02


def test_training_works_without_ground_truth_depth(geometry):
    camera, task = synthetic.create_camera(0, IMAGE_SIZE), PointMapTask()
    image = torch.tensor(synthetic.trace_scene(camera)[0]).permute(2, 0, 1) / 255
    target = PosedImage(geometry.to_local_camera(camera), image, torch.ones(IMAGE_SIZE[::-1], dtype=torch.bool))
    prepared = task.prepare_scene(TrainingScene(geometry, [target], None), np.random.default_rng(0))
    torch.manual_seed(0)
    network = task.create_network()
    optimizer = torch.optim.Adam(network.parameters(), task.learning_rate)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        rngs = map(np.random.default_rng, (1, 2, 3))
        loss = sum(task.compute_loss(network, prepared, 0, compute_ssim_loss, rng) for rng in rngs)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()] == []
