"""Locate the build tools with which Triton and gsplat compile at run time."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from snapsplat.core.system.atomic_write import write_atomically


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snapsplat"


def configure_c_compiler() -> None:
    """On Linux without gcc or clang, set CC to the compiler of the `ziglang` package, if that is installed.

    Triton compiles its kernel launcher as a C extension. triton-windows bundles a compiler for it.
    """
    if sys.platform != "linux" or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return
    if (spec := find_spec("ziglang")) is None or spec.origin is None:
        return
    # Triton runs CC as one executable, so the `cc` subcommand needs a wrapper script.
    script = f'#!/bin/sh\nexec {shlex.quote(str(Path(spec.origin).with_name("zig")))} cc "$@"\n'
    script_path = get_cache_directory() / f"cc-{hashlib.sha256(os.fsencode(script)).hexdigest()[:16]}"
    if not script_path.exists():
        with write_atomically(script_path) as temp_path:
            temp_path.write_bytes(os.fsencode(script))
            temp_path.chmod(0o755)
    os.environ["CC"] = str(script_path)


def resolve_cuda_home(cuda_home: str) -> str:
    """Return the root of the CUDA Toolkit whose nvcc is in `cuda_home`/bin.

    torch derives `cuda_home` from the nvcc on PATH, which may be a link or a wrapper script outside the toolkit.
    """
    if Path(cuda_home, "include/cuda_runtime.h").exists():
        return cuda_home
    command = [str(Path(cuda_home, "bin/nvcc")), "--dryrun", "-E", "empty.cu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    match = re.search(r"^#\$ _HERE_=(.+)$", output, re.MULTILINE)
    return str(Path(match[1], "nvcc").resolve().parents[1]) if match else cuda_home


@contextmanager
def configure_extension_build(compute_capability: tuple[int, int]) -> Iterator[None]:
    """Within the block, torch builds CUDA extensions for `compute_capability` only, with this environment's ninja."""
    variables = {
        # torch looks for ninja on PATH, which lacks the scripts of a virtual environment that is not activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*compute_capability),  # each architecture adds minutes
    }
    previous_variables = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_variables)
