import json

import pytest
import torch
from safetensors.torch import save_file

from snapsplat import InputError
from snapsplat.decode.network import SplatNetwork
from snapsplat.networks import weights
from snapsplat.splat_sap.gaussian_plane.network import GaussianPlaneNetwork
from snapsplat.splat_sap.point_map.network import PointMapNetwork

CPU = torch.device("cpu")
NETWORK_FACTORIES = {"splats": SplatNetwork, "points": PointMapNetwork, "plane": GaussianPlaneNetwork}


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        (None, "not a SnapSplat weights file"),
        ({"version": 99}, "version 99 is newer"),
        ({"version": 1, "part": "splats", "options": {}}, "do not match the splats network"),
        ({"version": 2, "part": "splats", "options": {}}, "do not match the splats network"),
        ("text", "cannot be read"),
    ],
)
def test_invalid_weights_are_rejected_with_the_path_and_cause(tmp_path, metadata, expected_message):
    path = tmp_path / "invalid.safetensors"
    save_file({"x": torch.zeros(1)}, path, metadata and {"snapsplat": json.dumps(metadata)})
    if metadata == "text":
        path.write_text(metadata)
    with pytest.raises(InputError, match=rf"invalid\.safetensors.*{expected_message}"):
        weights.load_network("splats", SplatNetwork, str(path), CPU)


@pytest.mark.parametrize("part", NETWORK_FACTORIES)
def test_pretrained_weights_load_and_record_their_command(part):
    metadata, state_dict = weights.read_weights(weights.get_pretrained_path(part))
    assert metadata["version"] == weights.FORMAT_VERSION
    assert metadata["command"].startswith(f"snapsplat train --part {part} ")
    network = weights.load_network(part, NETWORK_FACTORIES[part], None, CPU)
    torch.testing.assert_close(network.state_dict(), state_dict, rtol=0, atol=0)


def test_pretrained_weights_total_less_than_8_mb():
    assert sum(path.stat().st_size for path in weights.PRETRAINED_DIRECTORY.glob("*.safetensors")) < 8e6


def test_missing_pretrained_weights_raise_only_if_they_are_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "PRETRAINED_DIRECTORY", tmp_path)
    custom_path = tmp_path / "custom.safetensors"
    weights.save_weights(custom_path, GaussianPlaneNetwork(), "plane", {})
    for weights_setting in None, str(custom_path):
        with pytest.raises(InputError, match=r"splats\.safetensors.*missing; reinstall"):
            weights.load_network("splats", SplatNetwork, weights_setting, CPU)
    assert weights.load_network("splats", SplatNetwork, "none", CPU) is None
    assert weights.load_network("plane", GaussianPlaneNetwork, str(custom_path), CPU) is not None


def test_a_network_is_shared_until_its_file_changes(tmp_path):
    path, original = tmp_path / "custom.safetensors", GaussianPlaneNetwork()
    weights.save_weights(path, original, "plane", {})
    first, second = (weights.load_network("plane", GaussianPlaneNetwork, str(path), CPU) for _ in range(2))
    assert first is second
    weights.save_weights(path, retrained := GaussianPlaneNetwork(), "plane", {}, steps=1)
    reloaded = weights.load_network("plane", GaussianPlaneNetwork, str(path), CPU)
    torch.testing.assert_close(reloaded.state_dict(), retrained.state_dict())
