"""Run ruff on all code, mypy on the source, and the import rules of pyproject.toml."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import ROOT, ensure_engine_environment, get_executable

CONFIG = ROOT / "pyproject.toml"
CHECKS: dict[str, list[tuple[str | Path, ...]]] = {
    "ruff": [("ruff", "check", ROOT), ("ruff", "format", "--check", ROOT)],
    "mypy": [
        ("mypy", "--config-file", CONFIG, "--cache-dir", ROOT / ".mypy_cache", "-p", "snapsplat", "-p", "extension"),
        ("mypy", "--config-file", CONFIG, "--cache-dir", ROOT / ".mypy_cache", "scripts", "build.py"),
    ],
    "imports": [("lint-imports", CONFIG, "--no-cache", "--no-logo")],
}


def stage(folder: Path) -> None:
    """Copy the add-on in as the package `extension`, which the checkout, whatever its folder is called, is not."""
    for part in ("addon", "operators", "ui"):
        shutil.copytree(ROOT / part, folder / "extension" / part)
    shutil.copy(ROOT / "__init__.py", folder / "extension")
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    shutil.copy(ROOT / "build.py", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="?", choices=CHECKS, help="run one check instead of all")
    only = parser.parse_args().check
    ensure_engine_environment(dev=True)
    failed = set()
    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder))
        variables = os.environ | {"MYPYPATH": str(ROOT / "engine")}
        for check in [only] if only else CHECKS:
            for tool, *arguments in CHECKS[check]:
                command = [get_executable("engine", str(tool)), *arguments]
                if subprocess.run(command, cwd=folder, env=variables).returncode:
                    failed.add(check)
    if failed:
        sys.exit(f"Failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
