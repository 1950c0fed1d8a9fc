"""Create the checkout's virtual environments under .venv/ with uv, and update them when their requirements change.

The user's Python only runs this module and installs uv, which finds or downloads the Python of each environment.
"""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - runs under any Python; tomllib needs 3.11
    sys.exit(f"SnapSplat needs Python 3.13 or later, and this is {sys.version.split()[0]}")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
ENGINE_PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
TORCH_VERSION = runpy.run_path(str(ROOT / "engine/snapsplat/drivers.py"))["TESTED_TORCH_VERSION"]
UV_REQUIREMENT = "uv>=0.14.1"
BLENDER_VERSIONS = ("5.3", "5.2")
BLENDER_PYTHON_VERSION = "3.13"
# Debian package names: the libraries that bpy links, then those that EEVEE and Workbench need to render headless.
BLENDER_SYSTEM_PACKAGES = (
    *("libgl1", "libsm6", "libice6", "libx11-6", "libxext6", "libxfixes3", "libxi6", "libxrender1", "libxkbcommon0"),
    *("libegl1", "libegl-mesa0", "libgl1-mesa-dri"),
)


def get_executable(environment: str, name: str = "python") -> Path:
    return ROOT / ".venv" / environment / (f"Scripts/{name}.exe" if os.name == "nt" else f"bin/{name}")


def run_command(*command: str | Path, **variables: str) -> None:
    """Run `command`, and exit if it fails. Its output goes to stderr, so that stdout holds only the user's results."""
    if subprocess.run(command, env=os.environ | variables, stdout=sys.stderr).returncode:
        sys.exit(f"Setup failed at: {' '.join(map(str, command))}")


def install_if_stale(environment: str, stamp_name: str, specification: str, install: Callable[[], None]) -> Path:
    """Call `install` unless it has already succeeded for `specification`. Return the environment's interpreter."""
    stamp_path = ROOT / ".venv" / environment / f"{stamp_name}.stamp"
    digest = hashlib.sha256(f"{ROOT} {specification}".encode()).hexdigest()
    if not (get_executable(environment).exists() and stamp_path.exists() and stamp_path.read_text() == digest):
        print(f"Setting up .venv/{environment}", file=sys.stderr, flush=True)
        install()
        stamp_path.write_text(digest)
    return get_executable(environment)


def run_uv(*arguments: str | Path, **variables: str) -> None:
    """Run the checkout's own uv, installing it first if necessary."""

    def install() -> None:
        run_command(sys.executable, "-m", "venv", "--clear", ROOT / ".venv/uv")
        run_command(get_executable("uv"), "-m", "pip", "install", "--quiet", UV_REQUIREMENT)

    install_if_stale("uv", "uv", UV_REQUIREMENT, install)
    run_command(get_executable("uv", "uv"), *arguments, UV_SYSTEM_CERTS="1", **variables)


def has_python_version(environment: str, python_version: str) -> bool:
    python = get_executable(environment)
    if not python.exists():
        return False
    output = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
    return output.startswith(f"Python {python_version}.")


def ensure_environment(
    environment: str, python_version: str, pip_arguments: list[str], stamp_name: str, metadata: object = ""
) -> Path:
    """Install `pip_arguments` in .venv/`environment`, and again when they or `metadata` change.

    An environment with another `python_version` is replaced. Return the interpreter.
    """

    def install() -> None:
        if not has_python_version(environment, python_version):
            venv_arguments = "--no-project", "--clear", "--python", python_version, ROOT / ".venv" / environment
            # PYENV_VERSION makes pyenv's shims resolve this version, if pyenv has it.
            run_uv("venv", *venv_arguments, PYENV_VERSION=python_version)
        run_uv("pip", "install", "--python", get_executable(environment), *pip_arguments)

    return install_if_stale(environment, stamp_name, f"{python_version} {pip_arguments} {metadata}", install)


def ensure_engine_environment(*, dev: bool = False) -> Path:
    """Return the interpreter of an editable install of the engine; with `dev`, it has the test and lint tools."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    # build.py needs pip, and users add extras with it.
    pip_arguments = ["pip", f"torch=={TORCH_VERSION}.*", "--editable", ROOT.as_uri() + ("[dev]" if dev else "")]
    return ensure_environment("engine", ENGINE_PYTHON_VERSION, pip_arguments, "dev" if dev else "run", project)


def ensure_blender_environment(version: str) -> Path:
    """Return an interpreter with bpy `version` and pytest. Like Blender's own, it has no torch."""
    ensure_blender_system_packages()
    return ensure_environment(f"bpy-{version}", BLENDER_PYTHON_VERSION, [f"bpy=={version}.*", "pytest>=9.2"], "bpy")


def ensure_blender_system_packages() -> None:
    """Install BLENDER_SYSTEM_PACKAGES on Debian and Ubuntu, where a server or container may lack them."""
    if not shutil.which("apt-get"):
        return
    if subprocess.run(["dpkg", "--status", *BLENDER_SYSTEM_PACKAGES], capture_output=True).returncode == 0:
        return
    if os.geteuid() != 0:
        sys.exit(f"bpy needs system libraries. Run: sudo apt-get install {' '.join(BLENDER_SYSTEM_PACKAGES)}")
    run_command("apt-get", "update")
    install_arguments = "install", "--yes", "--no-install-recommends", *BLENDER_SYSTEM_PACKAGES
    run_command("apt-get", *install_arguments, DEBIAN_FRONTEND="noninteractive")
