"""The interface between the training loop and a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from snapsplat.train.dataset import TrainingScene

PerceptualLoss = Callable[[Tensor, Tensor], Tensor]


class TrainingTask(ABC):
    learning_rate: float  # the peak of the schedule
    uses_realistic_scenes = False  # the `realistic` argument of `generate_scene`

    @abstractmethod
    def create_network(self, **options: Any) -> nn.Module:
        """Return an untrained network with the constructor arguments `options`."""

    @abstractmethod
    def prepare_scene(self, scene: TrainingScene, rng: np.random.Generator) -> Any:
        """Precompute the data that all steps on `scene` share. The caller disables gradients."""

    @abstractmethod
    def compute_loss(
        self,
        network: Any,
        prepared: Any,
        completed_fraction: float,
        perceptual_loss: PerceptualLoss,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return the loss of one step on a `prepared` scene. `completed_fraction` runs from 0 to 1 over the run."""

    @abstractmethod
    def compute_psnr_gain(self, network: Any, prepared: Any) -> float:
        """Return the PSNR of `network` minus that of the analytic result, in dB, on a `prepared` validation scene."""
