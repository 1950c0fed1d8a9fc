"""The zip that users install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import bpy

import snapsplat


def test_blenders_own_validator_accepts_the_zip(extension_zip):
    validator = Path(bpy.utils.system_resource("SCRIPTS"), "addons_core/bl_pkg/cli/blender_ext.py")
    result = subprocess.run([sys.executable, validator, "validate", extension_zip], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_engine_package_comes_from_the_bundled_wheel(extension_zip):
    assert Path(snapsplat.__file__).is_relative_to(extension_zip.parent)
    assert f"-{snapsplat.__version__}-" in extension_zip.name


def test_every_module_with_something_to_register_is_listed(import_extension_module):
    root = import_extension_module("addon").EXTENSION_ROOT
    hooks = {"classes", "handlers", "timers", "register", "unregister"}
    for directory in [root / "operators", root / "ui", *(root / "addon").rglob("[a-z]*/")]:
        package = ".".join(directory.relative_to(root).parts)
        names = [path.stem for path in directory.glob("[a-z]*.py")]
        expected = {name for name in names if hooks & vars(import_extension_module(f"{package}.{name}")).keys()}
        assert set(getattr(import_extension_module(package), "REGISTERED_MODULES", ())) == expected, package


def test_disabling_leaves_no_handler_or_timer(import_extension_module):
    def get_extension_handlers():
        events = (value for value in bpy.app.handlers if isinstance(value, list))
        return [handler for event in events for handler in event if "snapsplat" in handler.__module__]

    handler_count, timer = (
        len(get_extension_handlers()),
        import_extension_module("addon.reconstruction.controller").run_scheduled_refinements,
    )
    bpy.app.timers.register(timer)
    bpy.ops.preferences.addon_disable(module=import_extension_module().__name__)
    remaining = get_extension_handlers(), bpy.app.timers.is_registered(timer)
    bpy.ops.preferences.addon_enable(module=import_extension_module().__name__)
    assert remaining == ([], False) and len(get_extension_handlers()) == handler_count > 0


UPDATE_SCRIPT = """
import sys, bpy
for zip_path in sys.argv[1:]:
    bpy.ops.extensions.package_install_files(filepath=zip_path, repo="user_default", enable_on_install=True)
    from bl_ext.user_default.snapsplat.addon.client import install_job
    print("rebuilt:", getattr(install_job.InputError, "rebuilt", False))
"""


def test_a_rebuilt_zip_of_the_same_version_takes_effect_without_a_restart(extension_zip, engine_python, tmp_path):
    checkout = shutil.copytree(
        Path(__file__).parents[2],
        tmp_path / "checkout",
        ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs", "dist"),
    )
    with (checkout / "engine/snapsplat/core/errors.py").open("a") as errors:
        errors.write("InputError.rebuilt = True\n")
    subprocess.run([engine_python, checkout / "build.py", "--platform", "host", "--out", tmp_path], check=True)

    (tmp_path / "user").mkdir()
    command = [sys.executable, "-c", UPDATE_SCRIPT, extension_zip, tmp_path / extension_zip.name]
    variables = os.environ | {"BLENDER_USER_RESOURCES": str(tmp_path / "user")}
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [line for line in output.splitlines() if line.startswith("rebuilt:")] == ["rebuilt: False", "rebuilt: True"]
