"""Build the Blender extension: dist/snapsplat-VERSION-PLATFORM.zip. Needs Python 3.13 or later, with pip."""

import argparse
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MANIFEST = ROOT / "blender_manifest.toml"
DOWNLOADS = ROOT / "wheels"  # other people's wheels, kept between builds
SOURCES = ("__init__.py", "LICENSE", "addon/**/*.py", "operators/**/*.py", "ui/**/*.py")
UV = "uv==0.14.1"
# Blender's name for each platform, and the tag of uv's wheel for it.
PLATFORMS = {
    "linux-x64": "manylinux2014_x86_64",
    "macos-arm64": "macosx_11_0_arm64",
    "windows-x64": "win_amd64",
}
HOSTS = {"Linux": "linux-x64", "Darwin": "macos-arm64", "Windows": "windows-x64"}


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def download(requirement: str, tag: str = "any") -> Path:
    """The wheel of a pinned requirement for one platform tag."""
    pattern = f"{requirement.replace('==', '-')}-*{tag}*.whl"
    if not any(DOWNLOADS.glob(pattern)):
        DOWNLOADS.mkdir(exist_ok=True)
        # Renamed into place, so that a build running beside this one never sees half a wheel.
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as folder:
            pip("download", requirement, "--no-deps", "--only-binary=:all:", "--platform", tag, "--dest", folder)
            (wheel,) = Path(folder).iterdir()
            wheel.replace(DOWNLOADS / wheel.name)
    return next(DOWNLOADS.glob(pattern))


def build_mark() -> str:
    """A local version for the engine's wheel. Blender does not unpack a wheel whose version it already has."""
    digest = hashlib.sha256()
    for path in [ROOT / "pyproject.toml", *sorted((ROOT / "engine").rglob("*"))]:
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    return f"+h{digest.hexdigest()[:8]}"


def manifest_wheels(names: list[str], folder: Path) -> dict[str, Path]:
    """The file for each wheel that the manifest names. The engine's is built into `folder`."""
    mark = os.environ["SNAPSPLAT_BUILD"] = build_mark()
    if importlib.util.find_spec("hatchling"):  # several seconds faster than pip's isolated build
        command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(folder)]
        subprocess.run(command, cwd=ROOT, check=True)
    else:
        # The wheel is pure Python, so a Python that the engine does not support can build it.
        pip("wheel", ROOT, "--no-deps", "--ignore-requires-python", "--wheel-dir", folder)
    (engine,) = folder.glob("*.whl")
    plain = engine.name.replace(mark, "")
    if plain not in names:
        sys.exit(f"{MANIFEST.name} does not list {plain}: give it the engine's version")
    return {name: engine if name == plain else download("==".join(name.split("-")[:2])) for name in names}


def write_zip(path: Path, target: str, wheels: dict[str, Path]) -> None:
    manifest = f'platforms = ["{target}"]\n{MANIFEST.read_text("utf-8")}'
    for name, wheel in wheels.items():
        manifest = manifest.replace(name, wheel.name)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST.name, manifest)
        for source in sorted(source for pattern in SOURCES for source in ROOT.glob(pattern)):
            archive.write(source, source.relative_to(ROOT))
        # uv is not among the manifest's wheels: Blender has no use for it, and would unpack it without its x bit.
        for wheel in [*wheels.values(), download(UV, PLATFORMS[target])]:
            archive.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the zips (default: dist)")
    parser.add_argument("--platform", choices=[*PLATFORMS, "host"], help="build one zip instead of all")
    options = parser.parse_args()
    only = HOSTS[platform.system()] if options.platform == "host" else options.platform

    manifest = tomllib.loads(MANIFEST.read_text("utf-8"))
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        wheels = manifest_wheels([Path(wheel).name for wheel in manifest["wheels"]], Path(folder))
        for target in [only] if only else PLATFORMS:
            built = Path(folder, f"{manifest['id']}-{manifest['version']}-{target}.zip")
            write_zip(built, target, wheels)
            print(shutil.move(built, options.out / built.name))


if __name__ == "__main__":
    main()
