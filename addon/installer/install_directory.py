"""The engine's install directory. It is outside Blender's directories, so that it survives a Blender upgrade."""

import json
import ntpath
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from snapsplat.core.errors import InputError
from snapsplat.core.system.atomic_write import write_atomically

from .wheel_reload import WHEEL_DIRECTORY

DIRECTORY_NAME = "snapsplat-engine"
RECORD_FORMAT_VERSION = 1  # of engine.json


class InstallState(Enum):
    MISSING = auto()
    UNFINISHED = auto()  # interrupted or failed, or its base Python no longer exists
    OUTDATED = auto()  # complete, but from another version of the add-on
    READY = auto()


def find_bundled_wheel(distribution: str) -> Path:
    for wheel in WHEEL_DIRECTORY.glob(f"{distribution}-*.whl"):
        return wheel
    raise InputError(f"{WHEEL_DIRECTORY}: the {distribution} wheel is missing; install the add-on's zip again")


def get_default_parent() -> Path:
    """Return the platform's directory for user data."""
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local")
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")


def to_extended_path(windows_path: str) -> str:
    """Return the form of an absolute Windows path that is exempt from the limit of 260 characters."""
    path = ntpath.normpath(windows_path)
    if path.startswith("\\\\?\\"):
        return path
    return f"\\\\?\\UNC{path[1:]}" if path.startswith("\\\\") else f"\\\\?\\{path}"


def remove_tree(directory: Path, *, ignore_errors: bool = False) -> None:
    """Delete `directory`. uv creates paths in torch's package that exceed the default limit of Windows."""
    shutil.rmtree(to_extended_path(str(directory)) if sys.platform == "win32" else directory, ignore_errors)


class InstallDirectory:
    """The directory DIRECTORY_NAME in `parent`. Files that the user keeps in `parent` are never modified."""

    def __init__(self, parent: Path) -> None:
        self.path = parent if parent.name == DIRECTORY_NAME else parent / DIRECTORY_NAME
        self.environment = self.path / "environment"
        self.python = self.environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        self.runtime = self.path / "runtime"  # the environment's base Python
        self.uv = self.path / "uv"
        self.downloads = self.path / "downloads"  # kept until the install has succeeded, so that a retry resumes
        self.temp_directory = self.path / "scratch"
        self.log = self.path / "install.log"
        self._record_path = self.path / "engine.json"
        self._lock_path = self.path / "install.lock"

    def read_record(self) -> dict[str, str]:
        """Return the contents of engine.json, or {} if it is absent, invalid or of another format version."""
        try:
            record = json.loads(self._record_path.read_bytes())
            return record if record["format"] == RECORD_FORMAT_VERSION else {}
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def write_record(self, wheel_name: str, device_name: str) -> None:
        """Write engine.json, which marks the environment's dependencies as completely installed."""
        base = self._read_venv_config()["home"]
        record = {"format": RECORD_FORMAT_VERSION, "wheel": wheel_name, "device": device_name, "base": base}
        with write_atomically(self._record_path) as temp_path:
            temp_path.write_text(json.dumps(record))

    def _read_venv_config(self) -> dict[str, str]:
        lines = (self.environment / "pyvenv.cfg").read_text("utf-8").splitlines()
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}

    def read_python_version(self) -> str:
        """Return the environment's Python version as MAJOR.MINOR."""
        return ".".join(self._read_venv_config()["version_info"].split(".")[:2])

    def get_state(self) -> InstallState:
        record = self.read_record()
        if record and os.path.exists(self.python) and os.path.exists(record["base"]):  # noqa: PTH110 - never raises
            is_current = record["wheel"] == find_bundled_wheel("snapsplat").name
            return InstallState.READY if is_current else InstallState.OUTDATED
        return InstallState.UNFINISHED if os.path.exists(self._lock_path) else InstallState.MISSING  # noqa: PTH110

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other Blender processes. The operating system releases the lock if this one crashes."""
        if not self._lock_path.exists() and self.path.is_dir() and any(self.path.glob("[!.]*")):
            raise InputError(
                f"{self.path}: the directory has files that SnapSplat did not create; set Install In to another one"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock_path.open("ab") as lock_file:
            try:
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(lock_file.fileno(), msvcrt.LK_NBLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise InputError(f"{self.path}: another Blender is installing here; wait until it ends") from error
            yield

    def invalidate_install(self, *subdirectories: Path) -> None:
        """Delete the record and then `subdirectories`, so that an interruption leaves the state UNFINISHED."""
        self._record_path.unlink(missing_ok=True)
        for subdirectory in subdirectories:
            if subdirectory.exists():
                remove_tree(subdirectory)

    def remove_install(self) -> None:
        with self.acquire_lock():
            self.invalidate_install(self.environment, self.runtime, self.uv, self.downloads, self.temp_directory)
            self.log.unlink(missing_ok=True)
        self._lock_path.unlink()
        with suppress(OSError):  # not empty: it has files of the user's
            self.path.rmdir()
