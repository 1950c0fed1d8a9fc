"""Install Engine, with the zip's real uv and stub wheels. Every address that uv is given is on 127.0.0.1."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import bpy
import pytest
from bl_ext.user_default.snapsplat.addon.client import install_job, jobs
from bl_ext.user_default.snapsplat.addon.common import preferences
from bl_ext.user_default.snapsplat.addon.installer import install_directory, plan, steps, watchdog
from bl_ext.user_default.snapsplat.addon.installer.install_directory import InstallState
from bl_ext.user_default.snapsplat.addon.installer.install_thread import InstallThread
from bl_ext.user_default.snapsplat.operators import engine_install
from packaging.specifiers import SpecifierSet

from stub_wheels import write_engine, write_library

SPECIAL_CHARACTER_NAME = "Zoë's disk #2, 100% [new] 引擎"
requires_posix = pytest.mark.skipif(os.name == "nt", reason="uses signals and links")


@pytest.fixture
def package_index(tmp_path, monkeypatch):
    """Serve a package repository with `dependency` and no Python builds. Yield the list of requested paths."""
    write_library(tmp_path / "index/simple/dependency")
    requested_paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "index"))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    for name in [name for name in os.environ if name.upper().startswith("UV_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}/simple")
    monkeypatch.setenv("UV_PYTHON_INSTALL_MIRROR", f"http://127.0.0.1:{server.server_port}/pythons")
    yield requested_paths
    server.shutdown()
    server.server_close()


@pytest.fixture
def setup(tmp_path, monkeypatch, package_index):
    """An add-on with a stub engine wheel, set to install from an offline directory."""
    bundle, wheels, parent = (
        tmp_path / SPECIAL_CHARACTER_NAME / "bundle",
        tmp_path / SPECIAL_CHARACTER_NAME / "wheels",
        tmp_path / SPECIAL_CHARACTER_NAME / "apps",
    )
    write_engine(bundle, "1.0")
    shutil.copy(install_directory.find_bundled_wheel("uv"), bundle)
    write_library(wheels)
    monkeypatch.setattr(install_directory, "WHEEL_DIRECTORY", bundle)
    monkeypatch.setattr(plan, "CPU_INSTALL_BYTES", 1e6)
    monkeypatch.delenv("SNAPSPLAT_PYTHON")
    settings = preferences.get_preferences()
    settings.folder, settings.wheels, settings.device = str(parent), str(wheels), "cpu"
    yield SimpleNamespace(
        bundle=bundle, wheels=wheels, parent=parent, settings=settings, directory=preferences.get_install_directory()
    )
    if bpy.app.timers.is_registered(install_job._poll_thread):
        bpy.app.timers.unregister(install_job._poll_thread)
    install_job.unregister()
    install_job.register()
    settings.folder, settings.wheels, settings.python, settings.device = "", "", "", "auto"
    bpy.context.preferences.system.use_online_access = False
    shutil.rmtree(tmp_path / SPECIAL_CHARACTER_NAME)


def evaluate_in_engine(expression):
    command = [preferences.get_engine_python(), "-I", "-c", f"import sys, snapsplat; print({expression})"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.strip()


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def start_hanging_install(setup, monkeypatch):
    """Start a nonblocking install that hangs in its self-test, and return that process's id."""
    pid_path = setup.bundle / "pid"
    with monkeypatch.context() as patch:
        patch.setenv("STUB_SELF_TEST", str(pid_path))
        patch.setattr(jobs, "is_blocking", False)
        bpy.ops.snapsplat.install_engine()
        wait_until(lambda: pid_path.exists() or not install_job.active_thread.is_alive())
    return int(pid_path.read_text())


def test_offline_install_creates_an_engine_and_uninstall_removes_nothing_else(setup, package_index):
    setup.parent.mkdir()
    (setup.parent / "user_file.jpg").write_text("user data")
    assert preferences.get_engine_python() is None

    bpy.context.preferences.system.use_online_access = True
    bpy.ops.snapsplat.install_engine()
    assert Path(evaluate_in_engine("snapsplat.__file__")).is_relative_to(setup.parent)
    assert setup.directory.read_record()["device"] == "Stub Device"
    assert "dependency==1.0" in setup.directory.log.read_text("utf-8")
    assert not setup.directory.downloads.exists()
    assert package_index == []
    assert subprocess.run([sys.executable, "-c", "import dependency"], capture_output=True).returncode == 1

    bpy.ops.snapsplat.uninstall_engine()
    assert preferences.get_engine_python() is None
    assert [path.name for path in setup.parent.iterdir()] == ["user_file.jpg"]


def test_nothing_is_downloaded_until_online_access_is_allowed(setup, package_index):
    setup.settings.wheels = ""
    with pytest.raises(RuntimeError, match="online access is off"):
        bpy.ops.snapsplat.install_engine()
    assert package_index == []
    assert not setup.parent.exists()

    bpy.context.preferences.system.use_online_access = True
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("snapsplat.version") == "1.0"
    assert any(path.startswith("/pythons/") for path in package_index)
    assert "/simple/dependency/dependency-1.0-py3-none-any.whl" in package_index


def test_an_add_on_update_needs_no_source_unless_it_needs_new_libraries(setup, package_index):
    bpy.ops.snapsplat.install_engine()
    shutil.rmtree(setup.wheels)
    write_engine(setup.bundle, "1.1")
    assert setup.directory.get_state() == InstallState.OUTDATED
    assert preferences.get_engine_python() is None
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("snapsplat.version") == "1.1"

    setup.settings.wheels = ""
    write_engine(setup.bundle, "2.0", requires=("dependency", "extra_dependency"))
    with pytest.raises(RuntimeError, match="needs newer libraries"):
        bpy.ops.snapsplat.install_engine()
    assert setup.directory.get_state() == InstallState.OUTDATED
    setup.settings.wheels = str(write_library(setup.parent / "more", "extra_dependency").parent)
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("snapsplat.version") == "2.0"
    assert package_index == []


def test_the_kernel_compiler_is_installed_whenever_a_source_has_it(setup, package_index, monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "select_compiler_requirement", lambda _: "compiler")
    bpy.ops.snapsplat.install_engine()  # the offline directory lacks it
    assert setup.directory.get_state() == InstallState.READY

    setup.settings.wheels = ""
    write_library(tmp_path / "index/simple/compiler", "compiler")
    write_engine(setup.bundle, "1.1")
    bpy.ops.snapsplat.install_engine()  # online access is off
    assert "compiler is not installed" in setup.directory.log.read_text("utf-8")
    assert package_index == []

    bpy.context.preferences.system.use_online_access = True
    write_engine(setup.bundle, "1.2")
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("__import__('compiler').__name__") == "compiler"


def test_an_update_replaces_an_environment_whose_python_is_unsupported(setup):
    bpy.ops.snapsplat.install_engine()
    # Version 0.1.0 downloaded Python 3.11 into the runtime directory.
    config_path, old_runtime = setup.directory.environment / "pyvenv.cfg", setup.directory.runtime / "cpython-3.11"
    config_path.write_text(
        config_path.read_text("utf-8").replace("version_info = 3.13", "version_info = 3.11"), "utf-8"
    )
    old_runtime.mkdir(parents=True)
    write_engine(setup.bundle, "2.0")
    old_wheel = setup.wheels / "library-1.0-cp311-cp311-linux_x86_64.whl"
    old_wheel.touch()
    with pytest.raises(RuntimeError, match=r"wheels are for Python 3\.11, but the engine needs 3\.13 or 3\.14"):
        bpy.ops.snapsplat.install_engine()
    assert setup.directory.get_state() == InstallState.OUTDATED and old_runtime.exists()

    old_wheel.unlink()
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("snapsplat.version") == "2.0"
    assert setup.directory.read_python_version() == "3.13"
    assert not old_runtime.exists()


def test_the_installers_python_versions_are_the_projects():
    root = Path(__file__).parents[3]
    specifier = SpecifierSet(tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]["requires-python"])
    assert tuple(specifier.filter(f"3.{minor}" for minor in range(30))) == plan.SUPPORTED_PYTHON_VERSIONS
    assert (root / ".python-version").read_text().strip() == plan.DOWNLOADED_PYTHON_VERSION


@requires_posix
def test_the_engine_runs_after_blenders_python_is_deleted(setup, monkeypatch, tmp_path):
    old_blender = tmp_path / SPECIAL_CHARACTER_NAME / "blender/python"
    ignored = shutil.ignore_patterns("site-packages", "__pycache__", "test", "*.a", "include", "share")
    if Path(sys.base_prefix) in (Path("/usr"), Path("/usr/local")):
        pytest.skip("this Python has no separate directory to copy")
    shutil.copytree(sys.base_prefix, old_blender, ignore=ignored)
    monkeypatch.setattr(sys, "executable", str(old_blender / f"bin/python{plan.BLENDER_PYTHON_VERSION}"))
    monkeypatch.setattr(install_job, "get_bundled_python", lambda: old_blender)
    bpy.ops.snapsplat.install_engine()
    shutil.rmtree(old_blender)
    assert Path(evaluate_in_engine("sys.base_prefix")).is_relative_to(setup.directory.path)

    shutil.rmtree(setup.directory.runtime)
    assert setup.directory.get_state() == InstallState.UNFINISHED


@requires_posix
def test_cancel_ends_the_running_step_and_the_next_attempt_succeeds(setup, monkeypatch):
    pid = start_hanging_install(setup, monkeypatch)
    assert install_job.active_thread.stage == "Compiling and testing"
    assert not bpy.ops.snapsplat.install_engine.poll()
    other_thread = InstallThread(setup.directory, lambda thread: thread.directory.remove_install())
    other_thread.run()
    assert "another Blender is installing" in other_thread.error

    bpy.ops.snapsplat.cancel_install()
    wait_until(lambda: install_job._poll_thread() is None)
    assert not is_running(pid)
    assert install_job.last_error.startswith("Canceled")
    assert preferences.get_engine_python() is None

    next(setup.directory.environment.rglob("dependency.py")).unlink()  # simulate an interruption during unpacking
    bpy.ops.snapsplat.install_engine()
    assert evaluate_in_engine("__import__('dependency').__name__") == "dependency"


@requires_posix
def test_switching_online_access_off_stops_a_download(setup, monkeypatch):
    setup.settings.wheels = ""
    bpy.context.preferences.system.use_online_access = True
    pid = start_hanging_install(setup, monkeypatch)
    bpy.context.preferences.system.use_online_access = False
    wait_until(lambda: install_job._poll_thread() is None)
    assert not is_running(pid)


@requires_posix
def test_a_step_ends_when_its_parent_is_killed():
    command = [sys.executable, str(watchdog.__file__), "sh", "-c", "echo $$; exec sleep 300"]
    code = f"import subprocess; subprocess.Popen({command!r}, stdin=subprocess.PIPE).wait()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        assert is_running(pid)
        parent.kill()
    wait_until(lambda: not is_running(pid))


def test_an_engine_that_fails_its_self_test_is_not_used(setup, monkeypatch):
    monkeypatch.setenv("STUB_SELF_TEST", "fail")
    with pytest.raises(RuntimeError, match=r"Compiling and testing failed: ImportError: libfoo\.so"):
        bpy.ops.snapsplat.install_engine()
    assert preferences.get_engine_python() is None


def test_a_missing_wheel_is_named(setup):
    write_engine(setup.bundle, "1.0", requires=("dependency", "absent"))
    with pytest.raises(RuntimeError, match=r"Unpacking libraries failed: .*absent was not found"):
        bpy.ops.snapsplat.install_engine()


def test_a_full_disk_is_refused_before_anything_is_fetched(setup, monkeypatch, package_index):
    setup.settings.wheels = ""
    bpy.context.preferences.system.use_online_access = True
    monkeypatch.setattr(plan, "CPU_INSTALL_BYTES", 1e18)
    with pytest.raises(RuntimeError, match="GB are free; free some disk space"):
        bpy.ops.snapsplat.install_engine()
    assert package_index == []


def test_a_directory_with_user_files_is_refused(setup):
    setup.directory.downloads.mkdir(parents=True)
    (setup.directory.downloads / "film.mov").write_text("user data")
    for operator in (bpy.ops.snapsplat.install_engine, bpy.ops.snapsplat.uninstall_engine):
        with pytest.raises(RuntimeError, match="files that SnapSplat did not create"):
            operator()
    assert (setup.directory.downloads / "film.mov").read_text() == "user data"


def test_errors_name_the_invalid_directory(setup):
    setup.parent.write_text("a file")
    with pytest.raises(RuntimeError, match="apps"):
        bpy.ops.snapsplat.install_engine()
    setup.settings.wheels = str(setup.parent / "nowhere")
    with pytest.raises(RuntimeError, match="nowhere: there are no wheels"):
        bpy.ops.snapsplat.install_engine()


@pytest.mark.parametrize(
    ("tags", "python"),
    [(["cp314-cp314", "cp37-abi3"], "3.14"), (["cp311-cp311", "cp313-cp313"], "3.13"), (["cp310-abi3"], "3.13")],
)
def test_offline_wheel_tags_select_the_python_version(tmp_path, tags, python):
    for tag in tags:
        (tmp_path / f"library-1.0-{tag}-linux_x86_64.whl").touch()
    assert plan.plan_offline_install(tmp_path).python_version == python


def test_the_environment_variable_overrides_the_preference(setup, monkeypatch, tmp_path):
    setup.settings.python = f' "{tmp_path / "preferred"}" '
    assert preferences.get_engine_python() == tmp_path / "preferred"
    monkeypatch.setenv("SNAPSPLAT_PYTHON", str(tmp_path / "studio"))
    assert preferences.get_engine_python() == tmp_path / "studio"


def test_check_engine_reports_the_real_engines_diagnostics():
    bpy.ops.snapsplat.check_engine()
    assert {check.name: check.ok for check in engine_install.check_results}["Reconstruction"]
