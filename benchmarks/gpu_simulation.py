"""Run the GPU's code path on CPU tensors, with the Triton kernels in Triton's interpreter."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from snapsplat.ops import devices
from snapsplat.ops.backend import OptionalBackend


@contextmanager
def simulate_gpu() -> Iterator[None]:
    """Within the block, CPU tensors are batched over views and use the Triton backends, without their probes."""
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton" in sys.modules and not sys.modules["triton"].knobs.runtime.interpret:
        raise RuntimeError("Triton was imported before TRITON_INTERPRET was set")
    with (
        patch.object(OptionalBackend, "is_available", lambda backend, _: backend.name.startswith("Triton")),
        patch.object(devices, "LAUNCH_BOUND_DEVICE_TYPES", {"cpu"}),
        _skip_redundant_interpreter_work(),
    ):
        yield


@contextmanager
def _skip_redundant_interpreter_work() -> Iterator[None]:
    """Skip two things that take most of the interpreter's time, and change no result.

    It computes an overflow test for each int32 operation, which only the debug mode reads. And it patches
    `triton.language` again for each call of a device function.
    """
    from triton.runtime import interpreter

    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_packages: set[str] = set()  # Triton's own functions refer to other modules than a kernel does

    def patch_language_once(function: Any) -> Any:
        if (package := function.__module__.partition(".")[0]) in patched_packages:
            return None
        patched_packages.add(package)
        return patch_language(function)

    def start_launch(*arguments: Any, **options: Any) -> Any:
        patched_packages.clear()
        return run_grid(*arguments, **options)

    builder = interpreter.interpreter_builder
    with (
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter, "_patch_lang", patch_language_once),
        patch.object(interpreter.GridExecutor, "__call__", start_launch),
    ):
        yield
