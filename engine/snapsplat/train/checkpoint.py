"""Save and restore an interrupted training run."""

import io
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snapsplat.core.errors import InputError
from snapsplat.core.system.atomic_write import write_atomically
from snapsplat.networks.weight_migration import migrate_state_dict
from snapsplat.networks.weights import FORMAT_VERSION, check_format_version


@dataclass
class TrainingState:
    command: str  # identifies the run; see TrainConfig.format_command
    step: int = 0
    elapsed_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # per step
    scores: list[tuple[int, float]] = field(default_factory=list)  # per evaluation: the step and the PSNR gain in dB


def save_checkpoint(path: Path, state: TrainingState, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    checkpoint = {
        "version": FORMAT_VERSION,
        "command": state.command,
        "step": state.step,
        "seconds": state.elapsed_seconds,
        "losses": state.losses,
        "scores": state.scores,
        "network": network.state_dict(),
        "optimiser": optimizer.state_dict(),
    }
    buffer = io.BytesIO()  # torch reports a full disk as a RuntimeError without its cause
    torch.save(checkpoint, buffer)
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(buffer.getvalue())


def read_checkpoint_variant(path: Path) -> str:
    """Return the `--variant` of the command that wrote `path`."""
    arguments = shlex.split(_read_checkpoint(path, torch.device("cpu"))["command"])
    return arguments[arguments.index("--variant") + 1]


def _read_checkpoint(path: Path, device: torch.device) -> dict[str, Any]:
    checkpoint = {"version": 1} | torch.load(path, device, weights_only=True)  # version 1 stored no version number
    check_format_version(path, checkpoint["version"])
    return checkpoint


def load_checkpoint(
    path: Path, command: str, part: str, network: nn.Module, optimizer: torch.optim.Optimizer
) -> TrainingState:
    """Restore `network` (of `part`) and `optimizer` in place. Raise InputError if another `command` wrote `path`."""
    checkpoint = _read_checkpoint(path, next(network.parameters()).device)
    version = checkpoint["version"]
    if checkpoint["command"] != command:
        raise InputError(f"{path}: written by `{checkpoint['command']}`; delete it, or choose another output path")
    network.load_state_dict(migrate_state_dict(part, checkpoint["network"]) if version == 1 else checkpoint["network"])
    # The optimizer state is indexed by parameter order, which is the same in both versions.
    optimizer.load_state_dict(checkpoint["optimiser"])
    return TrainingState(command, checkpoint["step"], checkpoint["seconds"], checkpoint["losses"], checkpoint["scores"])
