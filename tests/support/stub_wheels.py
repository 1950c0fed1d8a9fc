"""Stub wheels of the engine and of a dependency, so that an install with the real uv takes a second."""

import zipfile

# With STUB_SELF_TEST=fail it raises. With STUB_SELF_TEST=PATH it writes its process id to PATH and hangs.
SELF_TEST_SOURCE = """
import os, pathlib, sys, time
import dependency

behavior = os.environ.get("STUB_SELF_TEST")
if behavior == "fail":
    raise ImportError("libfoo.so: cannot open shared object file")
if behavior:
    pathlib.Path(behavior + ".part").write_text(str(os.getpid()))
    os.replace(behavior + ".part", behavior)
    time.sleep(300)
assert sys.flags.utf8_mode and os.environ["PYTHONUTF8"] == "1"  # an ANSI code page cannot encode every path
pathlib.Path(sys.argv[1], "device.txt").write_text("Stub Device")
"""


def write_wheel(directory, name, version, files, requires=()):
    directory.mkdir(parents=True, exist_ok=True)
    dist_info = f"{name}-{version}.dist-info"
    requirement_lines = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = files | {
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement_lines}",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{dist_info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{dist_info}/RECORD"])
    path = directory / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


def write_library(directory, name="dependency"):
    return write_wheel(directory, name, "1.0", {f"{name}.py": ""})


def write_engine(directory, version, requires=("dependency",)):
    for old_wheel in directory.glob("snapsplat-*.whl"):
        old_wheel.unlink()
    files = {"snapsplat/__init__.py": f"version = {version!r}", "snapsplat/cli/self_test.py": SELF_TEST_SOURCE}
    return write_wheel(directory, "snapsplat", version, files, requires)
