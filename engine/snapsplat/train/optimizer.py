"""Muon for hidden weight matrices and convolution kernels, and AdamW for the rest. torch.optim.Muon accepts 2D only."""

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM, WEIGHT_DECAY = 0.95, 0.01
# Jordan et al.'s quintic Newton-Schulz iteration, which maps all singular values to about 1.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATION_COUNT = (3.4445, -4.7750, 2.0315), 5
ADAM_UPDATE_RMS = 0.2  # Muon updates are scaled to Adam's typical RMS, so that both share one learning rate
MIN_MUON_DIM = 12  # a matrix with fewer inputs or outputs uses AdamW


class MuonAdamW(torch.optim.AdamW):
    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        # Each row of an output layer has its own meaning and scale, which orthogonalization would equalize.
        output_layers = [layer for layer in network.modules() if getattr(layer, "is_output_layer", False)]
        output_parameters = {parameter for layer in output_layers for parameter in layer.parameters()}
        self.muon_parameters = [
            parameter
            for parameter in network.parameters()
            if parameter.ndim > 1 and min(parameter.flatten(1).shape) >= MIN_MUON_DIM
            if parameter not in output_parameters
        ]
        muon_parameter_set = set(self.muon_parameters)
        adam_parameters = [parameter for parameter in network.parameters() if parameter not in muon_parameter_set]
        super().__init__(adam_parameters, learning_rate, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True)
        self.momenta = [torch.zeros_like(parameter) for parameter in self.muon_parameters]

    @torch.no_grad()
    def update_parameters(self, learning_rate: float) -> None:
        """Take one AdamW step and one Muon step with Nesterov momentum, both at `learning_rate`."""
        self.param_groups[0]["lr"] = learning_rate
        self.step()
        for parameter, momentum in zip(self.muon_parameters, self.momenta, strict=True):
            if (gradient := parameter.grad) is not None:
                nesterov_gradient = gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
                update = _orthogonalize_matrix(nesterov_gradient.flatten(1))
                update_scale = ADAM_UPDATE_RMS * max(update.shape) ** 0.5
                parameter.mul_(1 - learning_rate * WEIGHT_DECAY)
                parameter.sub_(update.reshape_as(parameter), alpha=learning_rate * update_scale)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"momenta": self.momenta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.momenta = state_dict["momenta"]


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate U V^T for `matrix` = U S V^T."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    (a, b, c), matrix = NEWTON_SCHULZ_COEFFICIENTS, matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
