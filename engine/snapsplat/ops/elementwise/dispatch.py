"""The decorator that runs an elementwise torch function as one Triton kernel on a GPU.

The function is its own reference, its CPU implementation, and its implementation when gradients are required.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.elementwise.arguments import flatten_argument, map_leaves
from snapsplat.ops.kernel import Kernel

MAX_CHANNEL_COUNT = 48  # of one argument; channels are unrolled, so more would compile slowly
TOLERANCE = 1e-3  # relative to the expected value, plus its median
MAX_OUTLIER_FRACTION = 0.01  # rounding selects either side of a comparison

_is_nested = ContextVar("is_nested", default=False)
_current_arguments: ContextVar[Sequence[Any]] = ContextVar("current_arguments")
_variants: dict[Hashable, "_Variant"] = {}


def fuse_elementwise[Function: Callable[..., Any]](**channel_axis_counts: int) -> Callable[[Function], Function]:
    """Declare a function of positional arguments, whose named tensor arguments have that many leading channel axes.

    Arguments are tensors, numbers, cameras, booleans, None, and tuples or lists of these. The other axes of those that
    it uses broadcast to the shape of every result, except those that the samplers of `ops.image` read. It may use the
    operations that `tracing` lists, and branch on None and booleans. It must return any argument that it modifies.
    """

    def decorate_function(function: Any) -> Any:
        counts = [channel_axis_counts.get(name, 0) for name in inspect.signature(function).parameters]

        @wraps(function)
        def run_function(*arguments: Any) -> Any:
            tensor = next((value for value in arguments if isinstance(value, Tensor)), None)
            if tensor is None or _is_nested.get() or not ELEMENTWISE_FUSION.backend.is_available(tensor.device):
                return function(*arguments)
            return _run_on_device(function, arguments, counts[: len(arguments)], tensor.device)

        return run_function

    return decorate_function


def report_fusion_fallbacks(device: torch.device, progress: Progress) -> None:
    """Warn about each generated kernel that has failed its probe on `device`."""
    for variant in list(_variants.values()):
        if device in variant.failed_devices:
            variant.backend.report_fallback(device, progress)


def _run_on_device(function: Any, arguments: Sequence[Any], counts: Sequence[int], device: torch.device) -> Any:
    leaves: list[Any] = []
    signature = tuple(flatten_argument(value, count, leaves) for value, count in zip(arguments, counts, strict=True))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # Empty arguments need no launch, and would pass any probe.
    if not needs_gradient and all(tensor.numel() for tensor in tensors):
        if (variant := _variants.get((function, signature))) is None:
            variant = _variants[function, signature] = _Variant(function, signature, arguments, counts)
        if kernel := variant.select_kernel(device, arguments):
            return kernel.launch(leaves)
    return _call_unfused(function, *arguments)


def _call_unfused(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, in which fused functions are plain ones."""
    token = _is_nested.set(True)
    try:
        return function(*arguments)
    finally:
        _is_nested.reset(token)


class _Variant:
    """The kernel of `function` for one `signature`. Its probe uses the arguments of its first call on a machine."""

    def __init__(self, function: Any, signature: Hashable, arguments: Sequence[Any], counts: Sequence[int]) -> None:
        self._function, self._counts = function, counts
        self._kernel: Any = None
        self._has_many_channels = any(
            isinstance(value, Tensor) and value.shape[:count].numel() > MAX_CHANNEL_COUNT
            for value, count in zip(arguments, counts, strict=True)
        )
        self.failed_devices: set[torch.device] = set()
        consequence = f"{function.__name__.strip('_')} runs in plain torch, which is slower"
        self.backend = OptionalBackend("Triton", consequence, self._check_kernel, f"{function.__module__} {signature}")

    def select_kernel(self, device: torch.device, arguments: Sequence[Any]) -> Any:
        """Return the kernel, or None if the function must run in torch."""
        if self._has_many_channels:
            return None
        token = _current_arguments.set(arguments)
        try:
            if self.backend.is_available(device):
                return self._get_kernel(arguments)
        finally:
            _current_arguments.reset(token)
        self.failed_devices.add(device)
        return None

    def _get_kernel(self, arguments: Sequence[Any]) -> Any:
        self._kernel = self._kernel or _generate_kernel(self._function, arguments, self._counts)
        return self._kernel

    @torch.no_grad()
    def _check_kernel(self, device: torch.device) -> None:
        arguments, leaves = _current_arguments.get(), list[Any]()
        flatten_argument(arguments, 0, leaves)
        copies = map_leaves(lambda leaf, _: leaf.clone() if isinstance(leaf, Tensor) else leaf, arguments)
        check_results(self._get_kernel(arguments).launch(leaves), _call_unfused(self._function, *copies))


def check_results(actual_results: Any, expected_results: Any) -> None:
    """Raise unless the nested tensors are equal within TOLERANCE, apart from MAX_OUTLIER_FRACTION of each."""
    actual_leaves: list[Tensor] = []
    expected_leaves: list[Tensor] = []
    flatten_argument(actual_results, 0, actual_leaves)
    flatten_argument(expected_results, 0, expected_leaves)
    for index, (actual, expected) in enumerate(zip(actual_leaves, expected_leaves, strict=True)):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise RuntimeError(f"result {index} has the wrong type or shape: {actual.dtype}, {actual.shape}")
        is_close = actual == expected
        if expected.is_floating_point():
            median = float(expected.abs().nanmedian().nan_to_num(0, 0))
            is_close = actual.isclose(expected, TOLERANCE, TOLERANCE * median + 1e-7, equal_nan=True)
        if (outlier_count := int((~is_close).sum())) > MAX_OUTLIER_FRACTION * expected.numel() + 1:
            raise RuntimeError(f"result {index} differs from its reference in {outlier_count} values")


def _generate_kernel(function: Any, arguments: Sequence[Any], counts: Sequence[int]) -> Any:
    from snapsplat.ops.elementwise.triton_impl import GeneratedKernel

    return _call_unfused(GeneratedKernel, function, arguments, counts)


def _evaluate_probe(vectors: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.where(mask, vectors * vectors.square().sum(0).rsqrt(), (vectors * scale).exp())


def _run_probe_kernel(*arguments: Any) -> Tensor:
    return cast(Tensor, _generate_kernel(_evaluate_probe, arguments, (1, 0, 0)).launch(arguments))


def _create_samples(device: torch.device) -> list[tuple[Any, ...]]:
    values = torch.rand(2, 7, 9, 3, generator=torch.Generator().manual_seed(0), device="cpu").to(device).movedim(-1, 0)
    return [(values, values[0, 0] > 0.5, 0.7), (values[:, :0], values[0, 0] > 0.5, 0.7)]


# If this fails, no other kernel is generated.
ELEMENTWISE_FUSION = Kernel("elementwise math", _evaluate_probe, lambda: _run_probe_kernel, _create_samples)
