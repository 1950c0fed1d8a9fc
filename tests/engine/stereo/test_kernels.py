"""Each implementation of each stereo kernel against its torch reference, on odd sizes and empty input."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from progress_recorder import ProgressRecorder
from snapsplat.ops.devices import CPU
from snapsplat.ops.kernel import report_kernel_fallbacks
from snapsplat.stereo.kernels.registry import STEREO_KERNELS
from triton_support import record_launches

CASES = [
    pytest.param(kernel, backend, id=f"{kernel.name}-{backend}")
    for kernel in STEREO_KERNELS
    for backend in ("numba", "interpreted", "cuda")
    if backend != "numba" or kernel.cpu_impl
]
INTERPRETER_PROGRAM = """
import json, torch
from snapsplat.stereo.kernels.registry import STEREO_KERNELS
print(json.dumps({kernel.name: kernel.backend.get_failure(torch.device("cpu")) for kernel in STEREO_KERNELS}))
"""


@pytest.fixture(scope="module")
def interpreter_failures():
    """Triton selects its interpreter at import, so the probes run in another process."""
    pytest.importorskip("triton")
    command, environment = [sys.executable, "-c", INTERPRETER_PROGRAM], os.environ | {"TRITON_INTERPRET": "1"}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(("kernel", "backend"), CASES)
def test_the_implementation_matches_the_reference(kernel, backend, request):
    if backend == "numba":
        kernel.check_implementation(kernel.cpu_impl, CPU)
    elif backend == "interpreted":
        assert request.getfixturevalue("interpreter_failures")[kernel.name] is None
    elif torch.cuda.is_available():
        pytest.importorskip("triton")
        kernel.check_triton_impl(torch.device("cuda"))
    else:
        pytest.skip("needs an NVIDIA GPU")


@pytest.mark.parametrize("kernel", STEREO_KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    "corrupt",
    [torch.zeros_like, lambda result: result.roll(1), lambda result: result * torch.nan],
    ids=["0", "roll", "nan"],
)
def test_a_wrong_result_fails_the_probe(kernel, corrupt):
    broken = replace(kernel, load_triton_impl=lambda: lambda *arguments: corrupt(kernel.reference(*arguments)))
    assert f"{kernel.name} differs from its reference" in broken.backend.get_failure(CPU)


def test_a_failure_that_affects_all_kernels_is_reported_once(monkeypatch):
    progress = ProgressRecorder()
    for kernel in STEREO_KERNELS:
        monkeypatch.setattr(kernel.backend, "get_failure", lambda _: "RuntimeError: no C compiler")
    report_kernel_fallbacks(STEREO_KERNELS, torch.device("cuda"), progress)
    expected = "Triton is unavailable (RuntimeError: no C compiler), so semi-global matching runs on the CPU"
    assert progress.text.splitlines() == [expected]


@pytest.fixture(scope="module")
def launched_kernels():
    """Return the source and the options of each Triton kernel variant that the samples launch."""
    with record_launches() as variants:
        for kernel in STEREO_KERNELS:
            for arguments in kernel.create_samples(CPU):
                kernel.run_triton_impl(*arguments)
    return list(variants.values())


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
def test_the_triton_kernels_compile(launched_kernels, capability):
    """Triton's cache makes each run after the first quick."""
    triton = pytest.importorskip("triton")
    assert len(launched_kernels) >= len(STEREO_KERNELS)
    for source, options in launched_kernels:
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        assert triton.compile(source, target, options).asm["cubin"].startswith(b"\x7fELF")
