"""Read and write network weights as safetensors files. Each file holds one part: `splats`, `points` or `plane`."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from safetensors.torch import save as serialize_tensors
from torch import nn

from snapsplat.core.errors import InputError
from snapsplat.core.settings import NO_WEIGHTS
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.core.system.file_signature import FileSignature, get_file_signature
from snapsplat.networks.weight_migration import migrate_state_dict

PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")
FORMAT_VERSION = 2
METADATA_KEY = "snapsplat"
MAX_CACHED_NETWORKS = 8


def load_network[NetworkT: nn.Module](
    part: str, network_factory: Callable[..., NetworkT], weights_setting: str | None, device: torch.device
) -> NetworkT | None:
    """Build the network of `part` and load its weights for inference. Return None for NO_WEIGHTS.

    `weights_setting` is `Settings.weights`. A file that it names replaces the pretrained weights of its own part only.
    Callers share the network while the file is unchanged, so they must not modify or move it.
    """
    if weights_setting == NO_WEIGHTS:
        return None
    use_custom_weights = weights_setting and read_weights(Path(weights_setting))[0]["part"] == part
    path = Path(str(weights_setting)) if use_custom_weights else get_pretrained_path(part)
    return cast(NetworkT, _build_network(part, network_factory, path, get_file_signature(path), device))


@lru_cache(MAX_CACHED_NETWORKS)
def _build_network(
    part: str, network_factory: Callable[..., nn.Module], path: Path, _signature: FileSignature, device: torch.device
) -> nn.Module:
    metadata, state_dict = read_weights(path)
    try:
        # Parameter initialization must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            network = network_factory(**metadata["options"])
        network.load_state_dict(state_dict)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{path}: the tensor names, shapes or options do not match the {part} network") from error
    return network.to(device).eval().requires_grad_(False)


def get_pretrained_path(part: str) -> Path:
    """Return the path of the weights that the package ships for `part`. Raise InputError if the file is missing."""
    path = PRETRAINED_DIRECTORY / f"{part}.safetensors"
    if not path.is_file():
        raise InputError(f"{path}: the pretrained weights of the {part} network are missing; reinstall SnapSplat")
    return path


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the metadata as stored in `path`, and the state dict with the keys of FORMAT_VERSION."""
    try:
        with safe_open(path, "pt") as file:
            metadata_json, state_dict = (file.metadata() or {}).get(METADATA_KEY), load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read as a safetensors file ({error})") from error
    if metadata_json is None:
        raise InputError(f"{path}: not a SnapSplat weights file; create one with `snapsplat train`")
    metadata = json.loads(metadata_json)
    check_format_version(path, metadata["version"])
    return metadata, migrate_state_dict(metadata["part"], state_dict) if metadata["version"] == 1 else state_dict


def check_format_version(path: Path, version: int) -> None:
    """Raise InputError if the weights or checkpoint file at `path` has a `version` above FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version} is newer than the supported version {FORMAT_VERSION}; update SnapSplat"
        )


def save_weights(path: Path, network: nn.Module, part: str, options: dict[str, Any], **provenance: Any) -> None:
    """Write `network` to `path`. `options` are its constructor arguments; `provenance` describes the training run."""
    metadata_json = json.dumps({"version": FORMAT_VERSION, "part": part, "options": options, **provenance})
    state_dict = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    with write_atomically(path) as temp_path:
        # safetensors.torch.save_file would create a file that only its owner can read.
        temp_path.write_bytes(serialize_tensors(state_dict, {METADATA_KEY: metadata_json}))
