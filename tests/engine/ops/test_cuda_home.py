import shlex
import shutil
import sys
from pathlib import Path

import pytest

from snapsplat.ops.toolchain import resolve_cuda_home


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("nvcc"), reason="needs nvcc and a POSIX shell")
def test_a_wrapper_script_resolves_to_the_toolkit(tmp_path):
    wrapper = tmp_path / "bin/nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(shutil.which("nvcc"))} "$@"\n')
    wrapper.chmod(0o755)
    cuda_home = resolve_cuda_home(str(tmp_path))
    assert Path(cuda_home, "bin/nvcc").exists() and cuda_home != str(tmp_path)
    assert resolve_cuda_home(cuda_home) == cuda_home
