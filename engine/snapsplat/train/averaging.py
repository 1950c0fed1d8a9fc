"""Average fine-tuned weights with those that they started from."""

from pathlib import Path

from snapsplat.core.errors import InputError
from snapsplat.networks import weights
from snapsplat.train.loop import TASK_FACTORIES


def average_weights(start_path: Path, tuned_path: Path, output_path: Path) -> None:
    """Write the network of `tuned_path`, with each tensor averaged with its counterpart in `start_path`.

    The mean keeps what both learned, and weakens what only suits the scenes of one run.
    """
    start_metadata, start = weights.read_weights(start_path)
    metadata, tuned = weights.read_weights(tuned_path)
    if metadata.get("after") != start_metadata:
        raise InputError(f"{tuned_path}: was not trained with `--start {start_path}`")
    part, options = metadata.pop("part"), metadata.pop("options")
    network = TASK_FACTORIES[part]().create_network(**options)
    network.load_state_dict({key: (tensor + start.get(key, tensor)) / 2 for key, tensor in tuned.items()})
    del metadata["version"]
    weights.save_weights(output_path, network, part, options, **metadata, averaged=True)
