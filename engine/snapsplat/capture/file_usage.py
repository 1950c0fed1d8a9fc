"""Reports of the files in a project that a capture does not use, and removal of views whose image is missing."""

from collections.abc import Sequence
from pathlib import Path

from snapsplat.capture.readers.common import CameraFile
from snapsplat.core.progress import Progress
from snapsplat.core.system.file_index import MAX_SUBDIRECTORY_DEPTH, FileIndex, format_name_list, normalize_name
from snapsplat.core.system.image_names import (
    DOWNSCALED_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
)
from snapsplat.core.views import View

MIN_VIEW_COUNT = 2


def drop_missing_images(views: Sequence[View], progress: Progress) -> list[View]:
    """Return the `views` whose image exists, and name the others.

    If fewer than MIN_VIEW_COUNT exist, return all: cameras convert without images, and a reconstruction then reports
    the first missing file.
    """
    is_present = [view.photo.exists() for view in views]
    if sum(is_present) < MIN_VIEW_COUNT:
        return list(views)
    report_missing_images([view.name for view, exists in zip(views, is_present, strict=True) if not exists], progress)
    return [view for view, exists in zip(views, is_present, strict=True) if exists]


def report_missing_images(names: Sequence[str], progress: Progress) -> None:
    if names:
        progress.note(f"Skipped cameras whose image is missing: {format_name_list(names)}.")


def report_images_without_cameras(
    source: Path, camera_file: CameraFile, file_index: FileIndex, progress: Progress
) -> None:
    """Name the images beside those of `camera_file`, which was read from `source`, that have no camera in it."""
    report_missing_images(camera_file.missing_names, progress)
    if camera_file.unregistered_names:
        name_list = format_name_list(camera_file.unregistered_names)
        progress.note(f"Skipped images that the camera file does not align with the others: {name_list}.")
    used_paths = {path for view in camera_file.views for path in (view.photo, view.mask, view.depth) if path}
    used_stems = {(path.parent, normalize_name(path.stem)) for path in used_paths}  # a.png is a copy of a.jpg
    reported_names = set(map(normalize_name, camera_file.unregistered_names))
    roots = dict.fromkeys(map(_find_image_root, {view.photo.parent: None for view in camera_file.views}))
    names = [
        path.relative_to(root).as_posix()
        for root in roots
        for directory in (file_index.list_directory_tree(root) if _is_image_directory(root) else [root])
        for path in file_index.list_directory_images(directory)
        if (directory, normalize_name(path.stem)) not in used_stems
        and reported_names.isdisjoint(map(normalize_name, (path.name, path.stem)))
    ]
    if names:
        progress.note(
            f"Skipped images that have no camera in {source}: {format_name_list(names)}. "
            "To solve the cameras of all images, give their directory, without a camera file in it."
        )


def report_unused_images(
    directory: Path, image_paths: Sequence[Path], file_index: FileIndex, progress: Progress
) -> None:
    """Name the images in and below `directory` that are not among `image_paths`, its largest image set."""
    used_directories = dict.fromkeys(path.parent for path in image_paths)
    used_stems = {normalize_name(path.stem) for path in image_paths}
    other_names, unsupported_names = [], []
    for member in dict.fromkeys([*used_directories, *file_index.list_directory_tree(directory)]):
        relative_path = member.relative_to(directory)
        if member in used_directories:
            paths = file_index.list_files(member, UNSUPPORTED_IMAGE_SUFFIXES)
            unsupported_names += [path.name for path in paths if normalize_name(path.stem) not in used_stems]
        elif {part.lower() for part in relative_path.parts}.isdisjoint(DOWNSCALED_DIRECTORY_NAMES):
            other_names += [(relative_path / path.name).as_posix() for path in file_index.list_directory_images(member)]
    if other_names:
        progress.note(
            f"Using the {len(image_paths)} images in {_find_image_root(image_paths[0].parent)}, and not "
            f"{format_name_list(other_names)}. To use all, put them in or below a directory named images."
        )
    if unsupported_names:
        progress.note(
            f"Skipped images of an unsupported format: {format_name_list(unsupported_names)}. "
            "Convert them to JPEG, PNG or TIFF."
        )


def report_unmatched_masks(image_paths: Sequence[Path], file_index: FileIndex, progress: Progress) -> None:
    """Name the files of each mask directory that has no mask for any of `image_paths`."""
    used_directories = {mask.parent for path in image_paths if (mask := file_index.find_mask(path))}
    for image_directory in dict.fromkeys(path.parent for path in image_paths):
        directories = file_index.list_mask_directories(image_directory)
        if image_directory in used_directories or not used_directories.isdisjoint(directories):
            continue
        masks = [path for directory in directories for path in file_index.list_files(directory, IMAGE_SUFFIXES)]
        if masks := masks or list(filter(None, [file_index.find_path(image_directory, "mask.png")])):
            example = next(path for path in image_paths if path.parent == image_directory)
            progress.note(
                f"Ignored masks in {masks[0].parent} that match no image: {format_name_list(p.name for p in masks)}. "
                f"Name each after its image, such as masks/{example.stem}.png for {example.name}."
            )
            return


def describe_unusable_images(directory: Path, file_index: FileIndex) -> str | None:
    """Return why the images in or directly below `directory`, which has no image set, are not used. None if none."""
    members = file_index.list_directory_tree(directory, 1)
    if paths := [path for member in members for path in file_index.list_files(member, UNSUPPORTED_IMAGE_SUFFIXES)]:
        return f"the format of {format_name_list(path.name for path in paths)} is unsupported; convert to JPEG or TIFF"
    if names := [member.name for member in members if file_index.list_directory_images(member)]:
        return (
            f"has images only in its subdirectories ({format_name_list(names)}); "
            "give one of them, or move them into a directory named images to use all"
        )
    return None


def _is_image_directory(directory: Path) -> bool:
    return directory.name != "" and directory.name.lower() in IMAGE_DIRECTORY_NAMES


def _find_image_root(directory: Path) -> Path:
    """Return the nearest of `directory` and its parents that is named as an image directory, or else `directory`."""
    return next(filter(_is_image_directory, [directory, *directory.parents[:MAX_SUBDIRECTORY_DEPTH]]), directory)
