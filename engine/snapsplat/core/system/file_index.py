"""Locate images and masks on disk, whatever case, Unicode form or path separator a camera file uses."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from snapsplat.core.system.image_names import (
    AUXILIARY_DIRECTORY_PATTERN,
    DOWNSCALED_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    IMAGE_SUFFIXES,
    MASK_DIRECTORY_NAMES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    filter_input_images,
    get_stem,
    parse_mask_name,
)

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
MAX_SUBDIRECTORY_DEPTH = 3  # below an image directory; it also ends symlink cycles


def normalize_name(name: str) -> str:
    """Remove the differences that Windows and macOS ignore in `name`: case and Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


def get_natural_sort_key(name: str) -> list[str]:
    """Return a sort key that orders "frame2" before "frame10"."""
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", normalize_name(name))]


def parse_portable_path(text: str) -> PurePosixPath:
    """Parse a path with POSIX or Windows separators."""
    return PurePosixPath(text.replace("\\", "/"))


def format_name_list(names: Iterable[str], max_count: int = 6) -> str:
    """Join the first `max_count` of `names` for a one-line message, and count the rest."""
    names = list(names)
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


class FileIndex:
    """Case-insensitive file lookup that lists each directory once, so that each lookup takes constant time."""

    def __init__(self) -> None:
        self._get_entries = cache(_scan_directory)
        self._get_listing = cache(self._build_listing)
        self._get_mask_table = cache(self._build_mask_table)
        self._get_image_table = cache(self._build_image_table)
        self.list_mask_directories = cache(self._find_mask_directories)
        self.list_directory_images = cache(self._find_directory_images)

    def list_files(self, directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
        """Return the non-hidden files of `directory` that end with one of `suffixes`, in natural order."""
        return [directory / name for name in self._list_file_names(directory, suffixes)]

    def list_subdirectories(self, directory: Path) -> list[Path]:
        """Return the subdirectories that may contain input images, in natural order."""
        names = (name for name, is_directory in self._get_entries(directory).items() if is_directory)
        names = (name for name in names if not AUXILIARY_DIRECTORY_PATTERN.fullmatch(name.lower()))
        return [directory / name for name in sorted(names, key=get_natural_sort_key)]

    def list_directory_tree(self, directory: Path, max_depth: int = MAX_SUBDIRECTORY_DEPTH) -> list[Path]:
        """Return `directory`, followed by its `list_subdirectories` down to `max_depth`."""
        subdirectories = self.list_subdirectories(directory) if max_depth else []
        return [
            directory,
            *(path for child in subdirectories for path in self.list_directory_tree(child, max_depth - 1)),
        ]

    def list_image_sets(self, directory: Path) -> dict[Path, list[Path]]:
        """Return the images of each of IMAGE_DIRECTORY_NAMES in `directory` that has any.

        A directory with one of those names includes its subdirectories.
        """
        image_sets = {}
        for root in filter(None, (self.find_path(directory, name) for name in IMAGE_DIRECTORY_NAMES)):
            has_image_name = root.name.lower() in IMAGE_DIRECTORY_NAMES
            # A project that is itself named "photos" may still contain `images`, which is a set of its own.
            is_tree = has_image_name and not any(self.find_path(root, name) for name in IMAGE_DIRECTORY_NAMES if name)
            members = self.list_directory_tree(root) if is_tree else [root]
            if images := [path for member in members for path in self.list_directory_images(member)]:
                image_sets[root] = images
        return image_sets

    def list_images(self, directory: Path) -> list[Path]:
        """Return the largest of `list_image_sets`, or the first of equally large ones."""
        return max(self.list_image_sets(directory).values(), key=len, default=[])

    def find_path(self, directory: Path, relative_path: str) -> Path | None:
        """Return `directory / relative_path` with its spelling on disk, or None if it does not exist."""
        path = directory
        for part in relative_path.replace("\\", "/").split("/"):
            if part in ("", "."):
                continue
            listing = self._get_listing(path)
            name = part if part == ".." else listing.get(part) or listing.get(normalize_name(part))
            if name is None:
                return None
            path = path / name
        return path

    def resolve_image_path(self, root: Path, stored_path: str) -> Path | None:
        """Return the file that a camera file in `root` refers to as `stored_path`, which may lack its suffix."""
        path = parse_portable_path(stored_path)
        if PureWindowsPath(stored_path).root:
            if Path(path).is_file():
                return Path(path)
            # An absolute path from another machine: its trailing components may be valid relative to `root`.
            tails = ("/".join(path.parts[start:]) for start in range(1, len(path.parts)))
            return next(filter(None, (self.resolve_image_path(root, tail) for tail in tails)), None)
        if (directory := self.find_path(root, str(path.parent))) is None:
            return None
        suffixes = ("",) if path.suffix.lower() in IMAGE_SUFFIXES else (*IMAGE_SUFFIXES, "")
        return next(filter(None, (self.find_path(directory, path.name + suffix) for suffix in suffixes)), None)

    def find_image(self, roots: Iterable[Path], stored_path: str) -> Path | None:
        """Resolve `stored_path` against the IMAGE_DIRECTORY_NAMES of each of `roots`, and return the first match."""
        directories = filter(None, (self.find_path(root, name) for root in roots for name in IMAGE_DIRECTORY_NAMES))
        return next(filter(None, (self.resolve_image_path(directory, stored_path) for directory in directories)), None)

    def search_images(self, root: Path, label: str) -> list[Path]:
        """Return the matches for a camera `label` that has no directory.

        If `find_image` finds none, these are the images of any format with that stem in the subdirectories of `root`.
        """
        if path := self.find_image([root], label):
            return [path]
        table, name = self._get_image_table(root), normalize_name(parse_portable_path(label).name)
        has_suffix = name.endswith((*IMAGE_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES))
        return table.get(name) or (table.get(get_stem(name), []) if has_suffix else [])

    def find_mask(self, image: Path) -> Path | None:
        """Return the mask of `image`: a file beside it that is named as a mask, or its file in a mask directory."""
        name, parent = normalize_name(image.name), image.parent
        for directory in (parent, *self.list_mask_directories(parent)):
            table = self._get_mask_table(directory, directory != parent)
            if mask_name := table.get(name) or table.get(get_stem(name)):
                return directory / mask_name
        return None

    def _find_directory_images(self, directory: Path) -> list[Path]:
        """Return the images of `directory` itself, without masks and other per-image files, in natural order."""
        names = self._list_file_names(directory, IMAGE_SUFFIXES)
        keys = list(map(normalize_name, names))
        input_keys = set(filter_input_images(keys))
        return [directory / name for name, key in zip(names, keys, strict=True) if key in input_keys]

    def _find_mask_directories(self, image_directory: Path) -> list[Path]:
        """Return the children and siblings of `image_directory` that hold masks, and their mirrored subdirectories."""
        parts, locations = image_directory.parts, [(image_directory, "", "")]
        for depth, root in enumerate(image_directory.parents[: MAX_SUBDIRECTORY_DEPTH + 1], 1):
            child, *subdirectories = parts[-depth:]  # as in images/left, which masks/left or masks/images/left mirrors
            locations += [(root, child, "/".join(path)) for path in ([child, *subdirectories], subdirectories)]
        locations.sort(key=lambda location: location[0] != image_directory and not location[2])  # mirrors are specific
        directories = (
            self.find_path(root, f"{name}/{subdirectory}")
            for root, child, subdirectory in locations
            for name in (*MASK_DIRECTORY_NAMES, f"{child}_masks", f"{child}_mask")
        )
        return [directory for directory in dict.fromkeys(directories) if directory and directory != image_directory]

    def _build_mask_table(self, directory: Path, is_mask_directory: bool) -> dict[str, str]:
        """Map the normalized name or stem of an image to the name of its mask in `directory`. PNG takes precedence."""
        names = sorted(self._list_file_names(directory, IMAGE_SUFFIXES), key=lambda name: name.lower().endswith(".png"))
        keys = {normalize_name(name): name for name in names}
        table = {mask_name.image_key: name for key, name in keys.items() if (mask_name := parse_mask_name(key))}
        if is_mask_directory:
            return keys | table | {get_stem(key): name for key, name in keys.items()}
        return table

    def _build_image_table(self, root: Path) -> dict[str, list[Path]]:
        """Map each normalized stem to its images below `root`, one per directory, without downscaled copies."""
        table: dict[str, list[Path]] = {}
        for directory in self.list_directory_tree(root):
            if {part.lower() for part in directory.relative_to(root).parts}.isdisjoint(DOWNSCALED_DIRECTORY_NAMES):
                images = {normalize_name(path.stem): path for path in self.list_directory_images(directory)}
                for stem, path in images.items():
                    table.setdefault(stem, []).append(path)
        return table

    def _list_file_names(self, directory: Path, suffixes: tuple[str, ...]) -> list[str]:
        names = (name for name, is_directory in self._get_entries(directory).items() if not is_directory)
        names = (name for name in names if name.lower().endswith(suffixes) and not name.startswith("."))
        return sorted(names, key=get_natural_sort_key)

    def _build_listing(self, directory: Path) -> dict[str, str]:
        """Map both the exact and the normalized name of each entry to its exact name."""
        names = self._get_entries(directory)
        return {normalize_name(name): name for name in names} | {name: name for name in names}


def _scan_directory(directory: Path) -> dict[str, bool]:
    """Return whether each entry is a directory, by sorted name. An unreadable `directory` has no entries."""
    try:
        with os.scandir(directory) as entries:
            # DirEntry.is_dir raises for a symlink cycle, but needs no system call for other entries.
            items = [(entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) for entry in entries]  # noqa: PTH112
    except OSError:
        return {}
    return dict(sorted(items))
