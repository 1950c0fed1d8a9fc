"""Backend selection, and the reporting of each fallback with its cause."""

import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import torch

from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.ops.probe_cache import ProbeResultFile
from snapsplat.ops.toolchain import configure_c_compiler

CPU_FALLBACK_WARNING = "the GPU ran out of memory, so the CPU does the work; lower the resolution to stay on the GPU"
# A missing package, header or disk space is detected quickly and may be fixed at any time, so it is not cached.
UNCACHED_ERRORS = (ImportError, OSError, subprocess.SubprocessError)
MAX_CAUSE_LENGTH = 300  # characters; a compiler's error includes its whole command line


def run_with_cpu_fallback[Result](
    run_on_device: Callable[[], Result], run_on_cpu: Callable[[], Result], progress: Progress
) -> Result:
    """Return `run_on_device()`. If the GPU runs out of memory, warn through `progress` and return `run_on_cpu()`."""
    # The fallback runs outside an `except` block, whose traceback would keep the GPU tensors alive.
    with suppress(torch.OutOfMemoryError):
        return run_on_device()
    progress.note(CPU_FALLBACK_WARNING)
    return run_on_cpu()


class OptionalBackend:
    """A GPU implementation that may be missing or broken on the user's machine.

    `probe(device)` raises unless the backend reproduces its reference on a small input. It runs once per GPU model,
    driver and set of versions. `consequence` completes the warning "`name` is unavailable (cause), so ...". `variant`
    distinguishes the stored results of backends that are otherwise equal.
    """

    def __init__(self, name: str, consequence: str, probe: Callable[[torch.device], None], variant: str = "") -> None:
        self.name, self.consequence, self._probe, self._variant = name, consequence, probe, variant
        self._failures: dict[torch.device, str | None] = {}
        # Keyed by `id`, because a user's Progress subclass need not be hashable.
        self._warned_listeners: WeakValueDictionary[int, Progress] = WeakValueDictionary()
        self._probe_lock = threading.RLock()

    def get_failure(self, device: torch.device) -> str | None:
        """Return the cause of the probe's failure on `device`, or None if the backend works."""
        device = _resolve_index(device)
        with self._probe_lock:
            if device not in self._failures:
                self._failures[device] = self._load_or_probe(device)
            return self._failures[device]

    def discard_probe_result(self, device: torch.device) -> None:
        """Discard the probe result in memory and on disk, so that the next query runs the probe."""
        with self._probe_lock:
            self._failures.pop(_resolve_index(device), None)
            if result_file := self._get_result_file(device):
                result_file.delete_result()

    def is_available(self, device: torch.device) -> bool:
        """Return whether `device` is a GPU on which the backend works."""
        return device.type != "cpu" and self.get_failure(device) is None

    def report_fallback(self, device: torch.device, progress: Progress, consequence: str | None = None) -> None:
        """Warn if `device` is a GPU on which the backend fails. Each `progress` is warned once."""
        if device.type == "cpu" or id(progress) in self._warned_listeners:
            return
        if (failure := self.get_failure(device)) is not None:
            self._warned_listeners[id(progress)] = progress
            progress.note(f"{self.name} is unavailable ({failure}), so {consequence or self.consequence}")

    def _get_result_file(self, device: torch.device) -> ProbeResultFile | None:
        is_gpu = device.type == "cuda" and torch.cuda.is_available()
        probe_id = [getattr(self._probe, name, "") for name in ("__module__", "__qualname__")]
        return ProbeResultFile(repr([self.name, self.consequence, probe_id, self._variant]), device) if is_gpu else None

    def _load_or_probe(self, device: torch.device) -> str | None:
        if result_file := self._get_result_file(device):
            with suppress(OSError):  # the probe then reports that there is no compiler
                configure_c_compiler()
            with suppress(LookupError):
                return result_file.read_failure()
            torch.cuda.synchronize(device)  # an earlier asynchronous error must not be attributed to this backend
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self._probe(device)
            failure = None
        except (torch.OutOfMemoryError, MemoryError):
            raise  # transient; `run_with_cpu_fallback` handles the former
        except UNCACHED_ERRORS as error:
            return describe_exception(error)
        except Exception as error:  # JIT builds fail with arbitrary exception types
            failure = describe_exception(error)
        if result_file:
            self._store_result(result_file, failure, device)
        return failure

    def _store_result(self, result_file: ProbeResultFile, failure: str | None, device: torch.device) -> None:
        """Store `failure`. Raise if the probe has left the CUDA context unusable, as an illegal memory access does."""
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            failure = describe_exception(error)
            raise RuntimeError(f"{self.name} crashed ({failure}) and is now disabled; restart the engine") from error
        finally:
            result_file.write_failure(failure)


def select_backend(
    candidates: Sequence[OptionalBackend], device: torch.device, progress: Progress = NULL_PROGRESS
) -> OptionalBackend | None:
    """Return the first of `candidates` that works on `device`, or None. Warn about each failure that precedes it."""
    selected = next((backend for backend in candidates if backend.is_available(device)), None)
    for backend in candidates[: candidates.index(selected)] if selected else candidates:
        backend.report_fallback(device, progress, f"{selected.name} replaces it" if selected else None)
    return selected


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and one line of its message: the first compiler diagnostic, or else the first line."""
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines() or [""]  # Triton's attribute
    line = next((line for line in lines if "error:" in line or "fatal " in line), lines[0])
    return f"{type(error).__name__}: {line.strip()}"[:MAX_CAUSE_LENGTH]


def _resolve_index(device: torch.device) -> torch.device:
    """Return `device` with an explicit index, so that "cuda" and a tensor's "cuda:0" share one probe result."""
    has_implicit_index = device.type == "cuda" and device.index is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_implicit_index else device
