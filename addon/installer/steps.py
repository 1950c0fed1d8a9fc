"""The steps of an install. Each can be interrupted, and the next attempt repeats whatever is incomplete."""

import os
import shutil
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from snapsplat.core.errors import InputError

from .install_directory import InstallState, find_bundled_wheel, remove_tree
from .install_thread import CommandError, InstallThread
from .kernel_compiler import select_compiler_requirement
from .plan import BLENDER_PYTHON_VERSION, SUPPORTED_PYTHON_VERSIONS, InstallPlan

# Fractions of the progress bar.
DEPENDENCIES_START, DEPENDENCIES_END, CLEANUP_START = 0.05, 0.75, 0.98
OFFLINE_MESSAGE = "Blender's online access is off: allow it in Preferences > System > Network, or set Offline Wheels"


def install_engine(
    thread: InstallThread, planner: Callable[[], InstallPlan], *, allow_download: bool, bundled_python: Path | None
) -> None:
    """Install or update the engine. `bundled_python` is the directory of Blender's own Python, if it has one."""

    def create_plan() -> InstallPlan:
        plan = planner()
        if plan.wheel_directory is None and not allow_download:
            raise InputError(OFFLINE_MESSAGE)
        return plan

    directory, wheel = thread.directory, find_bundled_wheel("snapsplat")
    # An update is planned only if it needs a package source: the offline directory may no longer exist.
    plan = create_plan() if directory.get_state() in (InstallState.MISSING, InstallState.UNFINISHED) else None
    with directory.acquire_lock():
        directory.log.write_text("")
        directory.temp_directory.mkdir(exist_ok=True)
        try:
            unpack_uv(thread)
            if plan:
                check_disk_space(thread, plan)
                create_environment(thread, plan, bundled_python)
                install_with_dependencies(thread, plan, wheel)
            elif not try_replace_wheel(thread, wheel):
                try:
                    plan = create_plan()
                except InputError as error:
                    raise InputError(f"This update needs newer libraries. {error}") from error
                if directory.read_python_version() == plan.python_version:
                    directory.invalidate_install()
                else:
                    check_disk_space(thread, plan)
                    directory.invalidate_install(directory.runtime)
                    create_environment(thread, plan, bundled_python)
                install_with_dependencies(thread, plan, wheel)
            install_kernel_compiler(thread, create_plan)
            thread.begin_stage("Compiling and testing", DEPENDENCIES_END)
            self_test_arguments = "-I", "-X", "utf8", "-m", "snapsplat.cli.self_test", directory.temp_directory
            thread.run_command(directory.python, *self_test_arguments)
            directory.write_record(wheel.name, (directory.temp_directory / "device.txt").read_text("utf-8"))
            thread.begin_stage("Deleting downloads", CLEANUP_START)
            remove_tree(directory.downloads, ignore_errors=True)
        finally:
            remove_tree(directory.temp_directory, ignore_errors=True)


def unpack_uv(thread: InstallThread) -> None:
    with zipfile.ZipFile(find_bundled_wheel("uv")) as archive:
        member = next(entry for entry in archive.infolist() if Path(entry.filename).name in ("uv", "uv.exe"))
        member.filename = Path(member.filename).name
        Path(archive.extract(member, thread.directory.uv)).chmod(0o755)


def run_uv(thread: InstallThread, *arguments: str | Path, on_poll: Callable[[], None] = lambda: None) -> None:
    """Run uv with its cache and Pythons in the install directory. Proxy and mirror variables are inherited."""
    thread.run_command(
        thread.directory.uv / ("uv.exe" if sys.platform == "win32" else "uv"),
        *arguments,
        on_poll=on_poll,
        UV_NO_CONFIG="1",
        UV_SYSTEM_CERTS="1",
        UV_CACHE_DIR=str(thread.directory.downloads),
        UV_PYTHON_INSTALL_DIR=str(thread.directory.runtime),
        NO_COLOR="1",
    )


def compute_directory_size(directory: Path) -> int:
    size_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):  # uv renames files concurrently
                size_bytes += Path(parent, name).lstat().st_size
    return size_bytes


def check_disk_space(thread: InstallThread, plan: InstallPlan) -> None:
    directory = thread.directory
    free_bytes = shutil.disk_usage(directory.path).free
    if free_bytes >= plan.size_bytes:
        return
    # Downloads are reused, and the previous environment is deleted first.
    reclaimable_bytes = compute_directory_size(directory.downloads) + compute_directory_size(directory.environment)
    if free_bytes + reclaimable_bytes < plan.size_bytes:
        raise InputError(
            f"{directory.path}: the engine needs about {plan.size_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB "
            "are free; free some disk space, or set Install In to another drive"
        )


def create_environment(thread: InstallThread, plan: InstallPlan, bundled_python: Path | None) -> None:
    """Create an empty virtual environment whose base Python still exists after this Blender is removed."""
    directory = thread.directory
    thread.begin_stage("Setting up Python", 0.0)
    directory.invalidate_install(directory.environment)
    venv_arguments = ("venv", "--no-project", "--no-python-downloads", directory.environment, "--python")
    python_version = plan.python_version
    if plan.wheel_directory is None:
        try:
            run_uv(thread, "python", "install", "--no-bin", "--no-registry", python_version)
            return run_uv(thread, *venv_arguments, python_version, "--managed-python")
        except CommandError:  # many studios mirror the package index, but not uv's Python builds
            thread.write_log(f"Python {python_version} could not be downloaded; using Blender's Python.")
            python_version = BLENDER_PYTHON_VERSION
    if python_version != BLENDER_PYTHON_VERSION:
        return run_uv(thread, *venv_arguments, python_version)
    python = Path(sys.executable)
    if bundled_python:
        python_copy = directory.runtime / "copied"
        directory.invalidate_install(python_copy)
        ignored = shutil.ignore_patterns("site-packages", "__pycache__", "test")
        shutil.copytree(bundled_python, python_copy, ignore=ignored)
        python = python_copy / python.relative_to(bundled_python)
    run_uv(thread, *venv_arguments, python)


def install_wheel(
    thread: InstallThread, wheel: Path, *options: str, on_poll: Callable[[], None] = lambda: None
) -> None:
    # Hard links avoid a second copy of the downloads. The self-test compiles the bytecode that jobs need.
    options = ("--only-binary=:all:", "--link-mode=hardlink", "--reinstall-package=snapsplat", *options)
    shutil.copyfile(wheel, thread.directory.temp_directory / wheel.name)  # uv truncates a full path at a #
    run_uv(thread, "pip", "install", "--python", thread.directory.python, *options, f"./{wheel.name}", on_poll=on_poll)


def install_with_dependencies(thread: InstallThread, plan: InstallPlan, wheel: Path) -> None:
    def update_progress() -> None:
        size_bytes = compute_directory_size(thread.directory.downloads)
        downloaded_fraction = min(1.0, size_bytes / plan.size_bytes)
        thread.fraction = DEPENDENCIES_START + (DEPENDENCIES_END - DEPENDENCIES_START) * downloaded_fraction
        thread.detail = f"{size_bytes / 1e9:.2f} of about {max(size_bytes, plan.size_bytes) / 1e9:.1f} GB"

    thread.begin_stage("Unpacking libraries" if plan.wheel_directory else "Downloading libraries", DEPENDENCIES_START)
    if plan.wheel_directory:
        options = get_offline_options(plan.wheel_directory)
    else:
        (thread.directory.temp_directory / "constraints.txt").write_text(f"{plan.torch_build.requirement}\n")
        options = [f"--torch-backend={plan.torch_build.backend}", "--constraints=constraints.txt"]
    install_wheel(thread, wheel, *options, on_poll=update_progress)


def get_offline_options(wheel_directory: Path) -> list[str]:
    return ["--offline", "--no-index", f"--find-links={wheel_directory.as_uri()}"]


def install_kernel_compiler(thread: InstallThread, create_plan: Callable[[], InstallPlan]) -> None:
    """Install what Triton lacks on this machine. Without a source for it, the self-test reports the fallback."""
    if (requirement := select_compiler_requirement(thread.directory.environment)) is None:
        return
    thread.begin_stage("Installing the kernel compiler", DEPENDENCIES_END)
    arguments = "pip", "install", "--python", thread.directory.python, "--only-binary=:all:", requirement
    try:
        wheel_directory = create_plan().wheel_directory
    except InputError as error:  # an update needs no package source
        return thread.write_log(f"{requirement} is not installed or updated: {error}")
    if wheel_directory is None:
        return run_uv(thread, *arguments)
    with suppress(CommandError):  # the wheel is optional in an offline directory, and uv has logged its absence
        run_uv(thread, *arguments, *get_offline_options(wheel_directory))


def try_replace_wheel(thread: InstallThread, wheel: Path) -> bool:
    """Install `wheel` without a package source. Return False if it needs another Python or other dependencies."""
    thread.begin_stage("Updating the engine", DEPENDENCIES_START)
    if thread.directory.read_python_version() not in SUPPORTED_PYTHON_VERSIONS:
        return False
    thread.directory.write_record("", "")  # matches no wheel, so an interrupted update is offered again
    try:
        install_wheel(thread, wheel, "--offline", "--no-index")
    except CommandError:
        return False
    return True
