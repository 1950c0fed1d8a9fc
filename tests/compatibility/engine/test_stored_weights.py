"""Weights and training checkpoints of format 1. ../README.md describes the values in their tensors."""

import lzma
from pathlib import Path

import pytest
import torch

from snapsplat import Cancelled, Progress
from snapsplat.decode.network import SplatNetwork
from snapsplat.networks import weights
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlaneNetwork
from snapsplat.splat_sap.point_map.network import PointMapNetwork
from snapsplat.train import loop
from snapsplat.train.config import TrainConfig

TRAINING_DIRECTORY = Path(__file__).parents[1] / "data" / "training"
NETWORKS = {"splats": SplatNetwork, "points": PointMapNetwork, "plane": GaussianPlaneNetwork}
TENSOR_COUNTS = {"splats": 83, "points": 76, "plane": 50}
CPU = torch.device("cpu")


class CancelingProgress(Progress):
    def step(self, stage, done=0, total=0):
        raise Cancelled


def extract_file(name, directory):
    path = directory / name
    path.write_bytes(lzma.decompress((TRAINING_DIRECTORY / f"{name}.xz").read_bytes()))
    return path


def get_stored_indices(tensors):
    """Return the index that each constant tensor had when it was stored."""
    return [tensor.unique().item() * 2**14 - 1 for tensor in tensors]


def create_config(part):
    return TrainConfig(part=part, steps=2, resolution=64, device="cpu")


@pytest.mark.parametrize("part", NETWORKS)
def test_every_tensor_loads_into_its_parameter(part, tmp_path):
    path = extract_file(f"{part}.safetensors", tmp_path)
    network = weights.load_network(part, NETWORKS[part], str(path), CPU)
    assert get_stored_indices(network.parameters()) == list(range(TENSOR_COUNTS[part]))
    metadata, _ = weights.read_weights(path)
    assert (metadata["part"], metadata["options"], metadata["steps"]) == (part, {}, 1)


@pytest.mark.parametrize("part", NETWORKS)
def test_checkpoint_restores_the_network_and_the_optimizer(part, tmp_path):
    path = extract_file(f"{part}.checkpoint", tmp_path)
    stored = torch.load(path, weights_only=True)
    with pytest.raises(Cancelled):  # canceling saves the restored state
        loop.train_network(path.with_suffix(".safetensors"), create_config(part), progress=CancelingProgress())
    restored = torch.load(path, weights_only=True)
    network = NETWORKS[part]()
    network.load_state_dict(restored["network"])
    assert get_stored_indices(network.parameters()) == list(range(TENSOR_COUNTS[part]))
    for key in "state", "momenta":
        torch.testing.assert_close(restored["optimiser"][key], stored["optimiser"][key], rtol=0, atol=0)
    for key in "step", "seconds", "losses", "scores":
        assert restored[key] == stored[key]


def test_training_resumes_from_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "VALIDATION_SCENE_COUNT", 1)
    path = extract_file("splats.checkpoint", tmp_path)
    loop.train_network(path.with_suffix(".safetensors"), create_config("splats"))
    first_loss, second_loss = torch.load(path, weights_only=True)["losses"]
    assert first_loss == 0.2241256684064865 and 0 < second_loss < 1
    assert weights.read_weights(path.with_suffix(".safetensors"))[0]["steps"] == 2
