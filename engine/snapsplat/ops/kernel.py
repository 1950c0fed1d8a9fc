"""A function with a torch reference and faster implementations, and the selection among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.batching import list_views
from snapsplat.ops.devices import CPU

type Implementation = Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Kernel:
    """All implementations have one signature. A GPU uses Triton if it reproduces `reference` on the samples."""

    name: str
    reference: Implementation  # plain torch, for any device
    load_triton_impl: Callable[[], Implementation]  # imports late, because Triton may be missing
    create_samples: Callable[[torch.device], Sequence[tuple[Any, ...]]]  # small arguments, equal on every device
    cpu_impl: Implementation | None = None  # default: `reference`
    falls_back_to_cpu: bool = False  # `cpu_impl` accepts GPU tensors, and is faster than `reference` on a GPU
    tolerance: float = 1e-4  # absolute, and relative to the expected value
    max_outlier_fraction: float = 0.0  # for a result with discontinuities, at which rounding selects either side

    @cached_property
    def backend(self) -> OptionalBackend:
        fallback = "on the CPU" if self.falls_back_to_cpu else "in plain torch, which is slower"
        return OptionalBackend("Triton", f"{self.name} runs {fallback}", self.check_triton_impl)

    def run(self, device: torch.device, *arguments: Any) -> Tensor:
        """Call the fastest implementation that works on `device`."""
        if self.backend.is_available(device):
            return self.run_triton_impl(*arguments)
        uses_cpu = device.type == "cpu" or self.falls_back_to_cpu
        return (self.cpu_impl if self.cpu_impl and uses_cpu else self.reference)(*arguments)

    def run_triton_impl(self, *arguments: Any) -> Tensor:
        return self.load_triton_impl()(*arguments)

    def check_triton_impl(self, device: torch.device) -> None:
        self.check_implementation(self.load_triton_impl(), device)

    def check_implementation(self, implementation: Implementation, device: torch.device) -> None:
        """Raise unless `implementation` on `device` matches `reference` on the CPU for each sample."""
        for arguments, cpu_arguments in zip(self.create_samples(device), self.create_samples(CPU), strict=True):
            actual, expected = implementation(*arguments).cpu().float(), self.reference(*cpu_arguments).float()
            outlier_count = expected.numel() + 1
            if actual.shape == expected.shape:
                outlier_count = int((~actual.isclose(expected, self.tolerance, self.tolerance)).sum())
            if outlier_count > self.max_outlier_fraction * expected.numel():
                raise RuntimeError(f"{self.name} differs from its reference in {outlier_count} values")


def report_kernel_fallbacks(kernels: Sequence[Kernel], device: torch.device, progress: Progress) -> None:
    """Warn about the `kernels` that fail on `device`, once per cause: a missing Triton affects them all."""
    if device.type != "cpu":
        for kernel in {kernel.backend.get_failure(device): kernel for kernel in reversed(kernels)}.values():
            kernel.backend.report_fallback(device, progress)


def loop_over_views(function: Implementation, batch_axes: Sequence[int | None], result_axis: int = 0) -> Implementation:
    """Extend `function` from one view to a batch, by one call per view.

    `batch_axes` has each argument's batch axis, or None if the views share it. For stacked views, and for a list of
    them, the axis is 0.
    """

    def split_argument(value: Any, axis: int) -> Sequence[Any]:
        if isinstance(value, Tensor):
            return [tensor.contiguous() for tensor in value.unbind(axis)]
        if isinstance(value, np.ndarray):
            return list(np.moveaxis(value, axis, 0))
        return list(zip(*map(list_views, value), strict=True)) if isinstance(value, list) else list_views(value)

    def run_per_view(*arguments: Any) -> Tensor:
        columns = {k: split_argument(arguments[k], axis) for k, axis in enumerate(batch_axes) if axis is not None}
        results = [
            function(*(columns[k][view] if k in columns else argument for k, argument in enumerate(arguments)))
            for view in range(len(columns[0]))
        ]
        return torch.stack(results, result_axis) if len(results) > 1 else results[0].unsqueeze(result_axis)

    return run_per_view
