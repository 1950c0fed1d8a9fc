"""The keyframes of a dense capture, whose stereo depth starts and regularizes the optimization of all its views."""

from dataclasses import replace

from snapsplat.core.progress import Progress
from snapsplat.core.settings import MAX_WORKING_PIXELS, RESOLUTIONS, Settings
from snapsplat.optimize.dense.schedule import KEYFRAME_COUNT, KEYFRAME_RESOLUTION
from snapsplat.stereo.view_graph import NO_OVERLAP, NO_PARALLAX

# Keyframes that stereo leaves out for these reasons lack a partner among the keyframes only, so they still train.
UNPAIRED_REASONS = (NO_OVERLAP, NO_PARALLAX)


class KeyframeProgress(Progress):
    """Forwards to `progress`, except for the notes about keyframes that are left out of stereo but still train."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def step(self, stage: str, done: int, total: int) -> None:
        self._progress.step(stage, done, total)

    def inform(self, message: str) -> None:
        self._progress.inform(message)

    def note(self, message: str) -> None:
        if not message.endswith(UNPAIRED_REASONS):
            self._progress.note(message)


def get_keyframe_settings(settings: Settings) -> Settings:
    """Return `settings` with the lower working resolution that suffices for the start of an optimization."""
    resolution = settings.resolution * KEYFRAME_RESOLUTION // Settings().resolution
    max_resolution = int((MAX_WORKING_PIXELS / KEYFRAME_COUNT) ** 0.5)
    return replace(settings, resolution=min(max(resolution, RESOLUTIONS[0]), max_resolution))
