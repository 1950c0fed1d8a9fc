"""Count the operations that a GPU would launch, and its host synchronizations. A Triton launch is one operation.

On the CPU, `simulate_gpu` selects the Triton backends, so the counts are those of the GPU's code path.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from gpu_simulation import simulate_gpu
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from snapsplat.ops.kernel import Kernel

# The tensor methods that wait for a GPU. On a GPU, torch itself reports synchronizations.
SYNCHRONIZING_METHODS = {"item", "tolist", "cpu", "nonzero", "unique", "__int__", "__float__", "__bool__", "__index__"}


class OperationCounter(TorchDispatchMode):
    """Counts torch operations other than views, and Triton launches, on the calling thread."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.operation_count, self.synchronization_count = device, 0, 0
        self._is_paused = self._skips_launches = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operation_count += not (function.is_view or self._is_paused)
        return function(*args, **kwargs or {})

    @contextmanager
    def count_operations(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # other threads would go uncounted
            if self.device.type == "cpu":
                stack.enter_context(simulate_gpu())
                self._replace_stereo_kernels(stack)
                stack.enter_context(_MethodObserver(self._observe_method))
            else:
                self._observe_cuda_synchronizations(stack)
            self._count_launches(stack)
            stack.enter_context(self)
            yield

    def _run_uncounted(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with patch.object(self, "_is_paused", True):
            return function(*args, **kwargs)

    def _count_launches(self, stack: ExitStack) -> None:
        from triton.runtime.jit import KernelInterface

        def launch_kernel(launcher: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.operation_count += not self._is_paused
            return None if self._skips_launches else self._run_uncounted(launcher, *args, **kwargs)

        get_launcher = KernelInterface.__getitem__
        stack.enter_context(
            patch.object(KernelInterface, "__getitem__", lambda *args: partial(launch_kernel, get_launcher(*args)))
        )

    def _replace_stereo_kernels(self, stack: ExitStack) -> None:
        """Take each stereo kernel's result from its CPU form: the interpreter would need hours for whole images."""

        def run_both(kernel: Kernel, *arguments: Any) -> Any:
            with patch.object(self, "_skips_launches", True):
                kernel.load_triton_impl()(*arguments)
            return self._run_uncounted(kernel.cpu_impl or kernel.reference, *arguments)

        stack.enter_context(patch.object(Kernel, "run_triton_impl", run_both))

    def _observe_method(self, name: str, options: dict[str, Any]) -> None:
        # A copy between the host and the device is an operation on a GPU, but the CPU skips it.
        self.operation_count += (name == "cpu" or "non_blocking" in options) and not self._is_paused
        self.synchronization_count += name in SYNCHRONIZING_METHODS and not self._is_paused

    def _observe_cuda_synchronizations(self, stack: ExitStack) -> None:
        def count_warning(message: Warning | str, *_: Any) -> None:
            self.synchronization_count += "synchronizing CUDA operation" in str(message)

        stack.enter_context(warnings.catch_warnings(action="always"))
        warnings.showwarning = count_warning  # type: ignore[assignment]
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")


class _MethodObserver(TorchFunctionMode):
    def __init__(self, observe_method: Callable[[str, dict[str, Any]], None]) -> None:
        super().__init__()
        self._observe_method = observe_method

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observe_method(function.__name__, kwargs or {})
        return function(*args, **kwargs or {})
