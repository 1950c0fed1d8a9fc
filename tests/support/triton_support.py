"""Running the rasterizer's and the optimizer's Triton kernels without a GPU: interpreted, or only compiled."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

ARCHITECTURES = 75, 86, 89, 90, 120
INTEGER_PARAMETERS = "width", "height", "count", "search_steps", "total", "tile_columns", "tile_count"
# All other parameters point to float32.
PARAMETER_TYPES = (
    dict.fromkeys(INTEGER_PARAMETERS, "i32")
    | dict.fromkeys(("tile_counts", "gaussian_ids", "isect_offsets", "blended_ends"), "*i32")
    | {"target": "*u8", "depth_order": "*i64", "ends": "*i64", "tile_ids": "*i16", "min_transmittance": "fp32"}
)


def get_triton_device():
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU; another test runs it interpreted")
    return "cuda"


def run_interpreted(test_file, keyword):
    """Run the tests of `test_file` that match `keyword` in a child process: Triton chooses its mode at import."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_file, "-k", keyword]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@contextmanager
def record_launches():
    """Skip Triton's launches, and yield a dict whose values are the source and the options of each kernel variant."""
    triton, variants = pytest.importorskip("triton"), {}

    def record_launch(kernel, *arguments, **options):
        pairs = list(zip(kernel.params, arguments, strict=True))
        constants = {p.name: value for p, value in pairs if p.is_constexpr}
        signature = {
            p.name: "constexpr" if p.is_constexpr else triton.runtime.jit.mangle_type(value) for p, value in pairs
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        variants[repr((kernel.src, signature, constants))] = source, options

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "__getitem__", lambda kernel, _: partial(record_launch, kernel))
        yield variants


def compile_kernel(kernel, architecture, num_warps=4, **constants):
    import triton

    types = PARAMETER_TYPES | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    compiled = triton.compile(
        source, triton.backends.compiler.GPUTarget("cuda", architecture, 32), {"num_warps": num_warps}
    )
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
