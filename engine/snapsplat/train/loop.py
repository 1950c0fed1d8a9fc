"""The training loop of `snapsplat train`, shared by all networks and devices."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from snapsplat.core.errors import Cancelled, InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.views import Capture
from snapsplat.networks import weights
from snapsplat.ops.devices import select_device
from snapsplat.ops.losses import compute_ssim_loss, create_lpips_loss
from snapsplat.rasterizer.dispatch import select_rasterizer_backend
from snapsplat.subsplat.attention import ATTENTION_KEY_PREFIXES
from snapsplat.train.checkpoint import TrainingState, load_checkpoint, read_checkpoint_variant, save_checkpoint
from snapsplat.train.config import VARIANTS, TrainConfig
from snapsplat.train.dataset import create_scene_sampler, create_training_scene
from snapsplat.train.optimizer import MuonAdamW
from snapsplat.train.plane import GaussianPlaneTask
from snapsplat.train.points import PointMapTask
from snapsplat.train.splats import SplatTask
from snapsplat.train.task import TrainingTask

TASK_FACTORIES: dict[str, Callable[[], TrainingTask]] = {
    "splats": SplatTask,
    "points": PointMapTask,
    "plane": GaussianPlaneTask,
}
WARMUP_FRACTION, DECAY_FRACTION = 0.02, 0.8  # of the run: the learning rate rises, and later falls, linearly
FINETUNE_LR_SCALE = 0.4
EVAL_COUNT = 20  # per run; each evaluation also saves the weights, the plot and the checkpoint
VALIDATION_SCENE_COUNT = 12
FIRST_VALIDATION_SEED = 1 << 62  # above every training seed
SEEDS_PER_RUN = 1 << 32


def train_network(
    output_path: Path, config: TrainConfig, captures: Sequence[Capture] = (), progress: Progress = NULL_PROGRESS
) -> float:
    """Train on `captures`, or on procedural scenes if there are none. Return the validation PSNR gain in dB.

    Write the weights to `output_path`, with a .checkpoint and an .svg plot beside them. If that checkpoint exists,
    resume from it.
    """
    try:
        from snapsplat.train.plots import plot_training_curves
    except ImportError as error:
        raise InputError("training needs matplotlib; install SnapSplat with its `train` extra") from error
    checkpoint_path = output_path.with_suffix(".checkpoint")
    config = replace(config, variant=config.variant or _infer_variant(config, checkpoint_path))
    task, device = TASK_FACTORIES[config.part](), select_device(config.device)
    if config.part != "plane":  # the Gaussian plane does not use the rasterizer
        select_rasterizer_backend(device, progress)
    perceptual_loss = create_lpips_loss(device) if config.perceptual == "lpips" else compute_ssim_loss
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        network = task.create_network(**config.network_options).to(device)
    provenance, peak_lr = {}, task.learning_rate
    if config.start is not None:
        provenance = {"after": _load_initial_weights(network, config.part, config.start)}
        peak_lr *= FINETUNE_LR_SCALE
    optimizer = MuonAdamW(network, peak_lr)

    @torch.no_grad()
    def prepare_scene(seed: int) -> Any:
        scene = create_training_scene(captures, seed, config.resolution, device, task.uses_realistic_scenes)
        return task.prepare_scene(scene, np.random.default_rng(seed))

    state = TrainingState(config.format_command([capture.source for capture in captures]))
    if checkpoint_path.exists():
        state = load_checkpoint(checkpoint_path, state.command, config.part, network, optimizer)
        progress.note(f"resuming from step {state.step}")
    sample_scene = create_scene_sampler(lambda index: prepare_scene(config.seed * SEEDS_PER_RUN + index))
    validation_scenes: list[Any] = []

    def write_weights() -> None:
        options = config.network_options
        weights.save_weights(
            output_path, network, config.part, options, command=state.command, steps=state.step, **provenance
        )

    def get_completed_fraction() -> float:
        return min(1.0, max(state.step / config.steps, state.elapsed_seconds / (60 * (config.minutes or math.inf))))

    while (completed_fraction := get_completed_fraction()) < 1:
        try:
            progress.step("Training", int(1000 * completed_fraction), 1000)
        except (Cancelled, KeyboardInterrupt):
            save_checkpoint(checkpoint_path, state, network, optimizer)
            raise
        start_time, rng = time.monotonic(), np.random.default_rng([config.seed, state.step])
        loss = task.compute_loss(network, sample_scene(state.step, rng), completed_fraction, perceptual_loss, rng)
        network.zero_grad()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            optimizer.update_parameters(peak_lr * _compute_lr_scale(completed_fraction))
        state.losses.append(loss.item())
        state.step += 1
        state.elapsed_seconds += time.monotonic() - start_time
        if int(EVAL_COUNT * get_completed_fraction()) > int(EVAL_COUNT * completed_fraction):
            validation_scenes = validation_scenes or [
                prepare_scene(FIRST_VALIDATION_SEED + i) for i in range(min(VALIDATION_SCENE_COUNT, config.steps))
            ]
            with torch.no_grad():
                psnr_gain = float(np.mean([task.compute_psnr_gain(network, scene) for scene in validation_scenes]))
            state.scores.append((state.step, psnr_gain))
            progress.note(f"step {state.step}: {psnr_gain:+.2f} dB on validation scenes")
            write_weights()
            plot_training_curves(output_path.with_suffix(".svg"), state.losses, state.scores)
            save_checkpoint(checkpoint_path, state, network, optimizer)
    if not output_path.exists():
        write_weights()
    return state.scores[-1][1]


def _infer_variant(config: TrainConfig, checkpoint_path: Path) -> str:
    """Return the variant of the run at `checkpoint_path`, or else of the weights `config.start`, or the default."""
    if config.part == "splats" and checkpoint_path.exists():
        return read_checkpoint_variant(checkpoint_path)
    if config.part == "splats" and config.start is not None:
        options = weights.read_weights(_resolve_start_path(config.part, config.start))[0]["options"]
        return next((name for name in VARIANTS if VARIANTS[name] == options), config.default_variant)
    return config.default_variant


def _resolve_start_path(part: str, start: str) -> Path:
    return weights.get_pretrained_path(part) if start == "shipped" else Path(start)


def _load_initial_weights(network: nn.Module, part: str, start: str) -> dict[str, Any]:
    """Load the weights that `start` names (a path, or "shipped") into `network`, and return their metadata.

    Attention stages that only the file has are dropped, and those that only `network` has stay untrained.
    """
    path = _resolve_start_path(part, start)
    metadata, state_dict = weights.read_weights(path)
    if metadata["part"] != part:
        raise InputError(f"{path}: holds weights of part {metadata['part']!r}, but part is {part!r}")
    initial = network.state_dict()
    for key in initial.keys() ^ state_dict.keys():
        if key.startswith(ATTENTION_KEY_PREFIXES) and state_dict.pop(key, None) is None:
            state_dict[key] = initial[key]
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(
            f"{path}: the tensor names or shapes do not match this variant of the {part} network"
        ) from error
    return metadata


def _compute_lr_scale(completed_fraction: float) -> float:
    """Return the factor (0.01 to 1) on the peak learning rate: linear warmup, a plateau, then linear decay."""
    return min(0.01 + completed_fraction / WARMUP_FRACTION, 1, 0.01 + (1 - completed_fraction) / DECAY_FRACTION)
