"""Locate the pixels of an image or a movie clip: in a file, an image sequence, a video, or packed in the .blend."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpy

from ..client import jobs
from ..common import paths
from ..common.properties import NO_FRAME

# Marks a video whose solved views use Blender's frame numbers. Those of version 0.1 count its stored frames.
FRAME_NUMBERING_KEY = "snapsplat_frame_numbering"
LAST_NUMBER_PATTERN = re.compile(r"\d+(?=\D*$)")


@dataclass(frozen=True)
class ImageSource:
    """One frame of an image or movie clip data-block."""

    datablock: Any
    frame_number: int = NO_FRAME  # the file number in an image sequence, or the 0-based frame of a video

    @property
    def path(self) -> Path:
        path = paths.to_absolute_path(self.datablock.filepath, self.datablock.library)
        if self.datablock.source != "SEQUENCE" or self.frame_number == NO_FRAME:
            return path
        stem = LAST_NUMBER_PATTERN.sub(lambda digits: str(self.frame_number).zfill(len(digits[0])), path.stem)
        return path.with_stem(stem)

    @property
    def video_frame(self) -> int | None:
        """The 0-based frame within the file, or None if the file is not a video."""
        return None if self.frame_number == NO_FRAME or self.datablock.source == "SEQUENCE" else self.frame_number

    @property
    def packed_file(self) -> Any:
        return getattr(self.datablock, "packed_file", None)

    @property
    def error_message(self) -> str:
        """Why the pixels are unavailable, or an empty string."""
        if self.packed_file:
            return ""
        if not self.datablock.filepath:
            return f"the image {self.datablock.name} has never been saved: save or pack it"
        return "" if self.path.is_file() else f"{self.path} is missing"

    def get_readable_path(self) -> Path:
        """Return a path that the engine can read. A packed image is written to the engine's temporary directory."""
        if not self.packed_file:
            return self.path
        file_name = bpy.path.basename(self.datablock.filepath) or "image.png"
        name = f"{self.datablock.session_uid}-{self.packed_file.size}/{file_name}"
        return jobs.ensure_engine().write_packed_file(name, self.packed_file)


def is_animated(datablock: Any) -> bool:
    """Return whether an image or movie clip is an image sequence or a video."""
    return datablock.source in {"SEQUENCE", "MOVIE"}


def get_clip_frame(clip: bpy.types.MovieClip, scene_frame: int) -> ImageSource | None:
    """Return the frame of `clip` at `scene_frame`, or None outside the clip's range."""
    index = scene_frame - clip.frame_start + clip.frame_offset
    if not 0 <= index < max(1, clip.frame_duration):
        return None
    if clip.source != "SEQUENCE":
        return ImageSource(clip, index)
    first_number = LAST_NUMBER_PATTERN.search(Path(clip.filepath).stem)
    return ImageSource(clip, int(first_number[0]) + index) if first_number else ImageSource(clip)


def get_image_frame(image: bpy.types.Image, image_user: bpy.types.ImageUser, scene_frame: int) -> ImageSource | None:
    """Return the frame of `image` at `scene_frame`, or None outside the range of `image_user`."""
    if not is_animated(image):
        return ImageSource(image)
    index = scene_frame - image_user.frame_start
    if image_user.use_cyclic and image_user.frame_duration:
        index %= image_user.frame_duration
    if not 0 <= index < image_user.frame_duration:
        return None
    return ImageSource(image, index + image_user.frame_offset + (image.source == "SEQUENCE"))


def load_video(path: Path) -> bpy.types.Image:
    """Return the image data-block that the views of the video `path` share, so that Blender opens the video once."""
    for image in bpy.data.images:
        if FRAME_NUMBERING_KEY in image and ImageSource(image).path == path:
            return image
    image = load_image(path)
    image[FRAME_NUMBERING_KEY] = "time"
    return image


def load_image(path: Path) -> bpy.types.Image:
    """Create an image data-block that refers to `path`, even if the file is missing, without decoding it."""
    try:
        image = bpy.data.images.load(str(path))
    except RuntimeError:
        image = bpy.data.images.new(path.name, 1, 1)
        image.source = "FILE"
    image.filepath_raw = paths.to_stored_path(path)
    return image


def create_packed_image(name: str, data: bytes) -> bpy.types.Image:
    """Create an image data-block with the encoded file `data` packed into the .blend."""
    image = bpy.data.images.new(name, 1, 1)
    image.pack(data=data, data_len=len(data))
    image.source = "FILE"
    image.filepath_raw = f"//{name}"
    return image
