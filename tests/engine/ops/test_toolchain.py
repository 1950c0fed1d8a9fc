"""The C compiler for Triton's launcher, on a machine without gcc."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from snapsplat.ops.toolchain import configure_c_compiler

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (find_spec("triton") and find_spec("ziglang")), reason="needs Triton and ziglang"
)
LAUNCHER_PROGRAM = "from triton.backends.nvidia.driver import CudaUtils; print(CudaUtils().load_binary)"


@pytest.fixture
def without_gcc(tmp_path, monkeypatch):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    # zig's own cache keeps its runtime libraries, which take seconds to build.
    environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(Path.home() / ".cache/zig"))
    environment |= {"PATH": str(tmp_path / "empty"), "XDG_CACHE_HOME": str(tmp_path / "Zoë's cache")}
    monkeypatch.setattr(os, "environ", environment)


def test_triton_builds_and_loads_its_launcher_without_gcc(without_gcc, tmp_path):
    os.environ |= dict.fromkeys(("TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH"), str(tmp_path))

    def build_launcher():
        return subprocess.run([sys.executable, "-c", LAUNCHER_PROGRAM], env=os.environ, capture_output=True, text=True)

    assert "Failed to find C compiler" in build_launcher().stderr
    configure_c_compiler()
    # A stub of the driver's library, which defines every function of Triton's cuda.h.
    header = Path(find_spec("triton").origin).with_name("backends") / "nvidia/include/cuda.h"
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    symbols = names | {f"{name}_v2" for name in names}
    (tmp_path / "stub.c").write_text("".join(f"void {symbol}(void) {{}}\n" for symbol in symbols))
    command = [os.environ["CC"], "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "stub.c", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=tmp_path, env=os.environ, check=True)
    result = build_launcher()
    assert result.stdout.strip() == "<built-in function load_binary>", result.stderr


def test_the_users_compiler_is_kept(without_gcc):
    os.environ["CC"] = "studio-cc"
    configure_c_compiler()
    assert os.environ["CC"] == "studio-cc"
