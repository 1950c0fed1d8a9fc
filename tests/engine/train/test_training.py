from dataclasses import replace

import numpy as np
import pytest
import torch

from metrics import create_capture
from snapsplat import Cancelled, InputError, Progress, Reconstruction, Settings
from snapsplat.cli.entry_point import run_command
from snapsplat.decode.network import SplatNetwork
from snapsplat.networks import weights
from snapsplat.ops.losses import compute_ssim_loss
from snapsplat.train import dataset, loop
from snapsplat.train.averaging import average_weights
from snapsplat.train.config import PARTS, TrainConfig
from snapsplat.train.splats import SplatTask
from synthetic import create_camera

CPU = torch.device("cpu")
SETTINGS = Settings(resolution=64, device="cpu")
CONFIG = TrainConfig(steps=4, resolution=64, device="cpu")


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return create_capture(tmp_path_factory.mktemp("capture"), [create_camera(degrees) for degrees in (-6, 0, 6)])


@pytest.fixture(autouse=True)
def limit_scene_counts(monkeypatch):
    monkeypatch.setattr(dataset, "INITIAL_POOL_SIZE", 1)
    monkeypatch.setattr(dataset, "INPUT_DOWNSCALE_FACTORS", (1,))
    monkeypatch.setattr(loop, "VALIDATION_SCENE_COUNT", 1)


def test_every_part_has_a_task():
    assert tuple(loop.TASK_FACTORIES) == PARTS


def test_untrained_network_reproduces_the_analytic_splats(capture, tmp_path):
    path = tmp_path / "untrained.safetensors"
    weights.save_weights(path, SplatNetwork(), "splats", {})
    analytic = Reconstruction(capture, replace(SETTINGS, weights="none"))
    untrained = Reconstruction(capture, replace(SETTINGS, weights=str(path)), geometry=analytic.geometry)
    expected, actual = analytic.decode(4, 0.02), untrained.decode(4, 0.02)
    for name in ("means", "scales", "opacities", "sh"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4, atol=1e-5)


def test_training_on_a_procedural_scene_reaches_every_parameter_and_improves_psnr():
    torch.manual_seed(0)
    network, rng, task = SplatNetwork(), np.random.default_rng(0), SplatTask()
    with torch.no_grad():
        prepared = task.prepare_scene(dataset.create_training_scene([], 1, 64, CPU, realistic=True), rng)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in range(20):
        optimizer.zero_grad()
        task.compute_loss(network, prepared, 0.5, compute_ssim_loss, rng).backward()
        optimizer.step()
    assert [name for name, parameter in network.named_parameters() if not parameter.grad.any()] == []
    assert task.compute_psnr_gain(network, prepared) > 0.1


def test_canceled_run_resumes_to_the_same_weights(capture, tmp_path):
    class CancelAtHalfway(Progress):
        def step(self, stage, done, total):
            if done >= total / 2:
                raise Cancelled

    expected_path, resumed_path = tmp_path / "expected.safetensors", tmp_path / "resumed.safetensors"
    loop.train_network(expected_path, CONFIG, [capture])
    with pytest.raises(Cancelled):
        loop.train_network(resumed_path, CONFIG, [capture], CancelAtHalfway())
    assert weights.read_weights(resumed_path)[0]["steps"] == 2
    with pytest.raises(InputError, match=r"resumed\.checkpoint.*--steps 4"):
        loop.train_network(resumed_path, replace(CONFIG, steps=5), [capture])
    loop.train_network(resumed_path, CONFIG, [capture])
    torch.testing.assert_close(weights.read_weights(resumed_path)[1], weights.read_weights(expected_path)[1])


def test_checkpoint_of_a_newer_format_is_rejected(tmp_path):
    torch.save({"version": 99}, tmp_path / "run.checkpoint")
    with pytest.raises(InputError, match=r"run\.checkpoint.*version 99 is newer"):
        loop.train_network(tmp_path / "run.safetensors", CONFIG)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"start": str(weights.get_pretrained_path("plane"))}, "part 'plane', but part is 'splats'"),
        ({"start": "shipped", "variant": "no-heads"}, "do not match this variant"),
    ],
)
def test_initial_weights_of_another_network_are_rejected(tmp_path, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        loop.train_network(tmp_path / "run.safetensors", replace(CONFIG, **overrides))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("start_options", "variant", "expected_options"),
    [
        (None, None, {"attention": False}),
        ({}, None, {}),
        ({"heads": False}, None, {"heads": False}),
        ({}, "no-attention", {"attention": False}),
        ({"attention": False}, "full", {}),
    ],
)
def test_variant_follows_the_initial_weights_unless_it_is_given(
    capture, tmp_path, start_options, variant, expected_options
):
    start_path, output_path = tmp_path / "start.safetensors", tmp_path / "run.safetensors"
    start_network = SplatNetwork(**(start_options or {}))
    weights.save_weights(start_path, start_network, "splats", start_options)
    start = None if start_options is None else str(start_path)
    loop.train_network(output_path, replace(CONFIG, steps=1, variant=variant, start=start), [capture])
    assert weights.read_weights(output_path)[0]["options"] == expected_options
    network = weights.load_network("splats", SplatNetwork, str(output_path), CPU)
    if start is not None:
        torch.testing.assert_close(network.unet.state_dict(), start_network.unet.state_dict(), rtol=0, atol=1e-3)


def test_averaging_gives_the_mean_of_the_tuned_and_the_initial_weights(tmp_path):
    start_path, tuned_path, mean_path = (tmp_path / f"{name}.safetensors" for name in ("start", "tuned", "mean"))
    start, tuned = SplatNetwork(), SplatNetwork(attention=False)
    for network, value in (start, 1), (tuned, 4):
        for parameter in network.parameters():
            parameter.data.fill_(value)
    weights.save_weights(start_path, start, "splats", {}, steps=1)
    weights.save_weights(tuned_path, tuned, "splats", {"attention": False}, after=weights.read_weights(start_path)[0])
    average_weights(start_path, tuned_path, mean_path)
    mean = weights.load_network("splats", SplatNetwork, str(mean_path), CPU)
    assert mean.state_dict().keys() == tuned.state_dict().keys()
    assert all((parameter == 2.5).all() for parameter in mean.parameters())
    with pytest.raises(InputError, match=r"start\.safetensors: was not trained with"):
        average_weights(tuned_path, start_path, mean_path)


def test_train_command_writes_weights_that_reconstruct_accepts(capture, tmp_path):
    weights_path, shared_arguments = tmp_path / "custom.safetensors", [str(capture.source), "--resolution", "64"]
    train_options = ["-o", str(weights_path), "--minutes", "1e-5", "--start", "shipped"]
    assert run_command(["train", *shared_arguments, *train_options]) == 0
    assert "--start shipped" in weights.read_weights(weights_path)[0]["command"]
    assert "<svg" in weights_path.with_suffix(".svg").read_text()
    reconstruct_options = ["-o", str(tmp_path / "out.ply"), "--refine", "0", "--weights", str(weights_path)]
    assert run_command(["reconstruct", *shared_arguments, *reconstruct_options]) == 0
