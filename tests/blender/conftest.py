"""Build the extension zip, install it in bpy, and give each test an empty scene.

The zip is installed before the test modules are imported, so they can import `snapsplat` (from the bundled wheel) and
`bl_ext.user_default.snapsplat` at module level. All files go into one temporary directory.
"""

import atexit
import importlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
EXTENSION_ID = "bl_ext.user_default.snapsplat"
ENGINE_PYTHON = Path(
    os.environ.get("SNAPSPLAT_PYTHON")
    or REPOSITORY_ROOT / ".venv/engine" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
)


def install_extension(temp_directory):
    assert importlib.util.find_spec("torch") is None, "Blender's tests need an environment without torch"
    (temp_directory / "blender").mkdir()
    os.environ["BLENDER_USER_RESOURCES"] = str(temp_directory / "blender")
    os.environ["SNAPSPLAT_PYTHON"] = str(ENGINE_PYTHON)
    subprocess.run(
        [ENGINE_PYTHON, REPOSITORY_ROOT / "build.py", "--platform", "host", "--out", temp_directory], check=True
    )
    (zip_path,) = temp_directory.glob("*.zip")

    import bpy  # imported late, because it reads BLENDER_USER_RESOURCES on import

    bpy.ops.extensions.package_install_files(filepath=str(zip_path), repo="user_default", enable_on_install=True)
    assert EXTENSION_ID in bpy.context.preferences.addons, "the extension was not enabled: see the traceback above"
    return zip_path


if importlib.util.find_spec("bpy") is None:
    collect_ignore_glob = ["*"]
else:
    TEMP_DIRECTORY = Path(tempfile.mkdtemp(prefix="snapsplat-tests-"))
    atexit.register(shutil.rmtree, TEMP_DIRECTORY, ignore_errors=True)
    EXTENSION_ZIP = install_extension(TEMP_DIRECTORY)


@pytest.fixture(autouse=True)
def empty_scene():
    import bpy

    # Not read_factory_settings, which would disable the extension.
    bpy.ops.wm.read_homefile(use_empty=True)


@pytest.fixture(scope="session")
def import_extension_module():
    """A function that imports a module of the installed extension, such as "addon.client.jobs"; by default its root."""
    return lambda name="": importlib.import_module(f"{EXTENSION_ID}.{name}".rstrip("."))


@pytest.fixture(scope="session")
def extension_zip():
    return EXTENSION_ZIP


@pytest.fixture(scope="session")
def engine_python():
    """The interpreter of the real engine, for running `python -m snapsplat` beside Blender."""
    return ENGINE_PYTHON
