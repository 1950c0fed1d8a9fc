"""Assigns a capture's views to their roles: held out, training, and the keyframes that get a depth map."""

from dataclasses import replace

from snapsplat.capture.selection import sample_farthest_points
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress
from snapsplat.core.settings import MAX_DRAFT_VIEWS, MAX_VIEWS
from snapsplat.core.views import Capture, View


def validate_view_count(capture: Capture) -> None:
    view_count = len(capture.views)
    if not 2 <= view_count <= MAX_VIEWS:
        raise InputError(f"{capture.source}: it has {view_count} view{'s' * (view_count != 1)}; use 2 to {MAX_VIEWS}")


def split_holdout(capture: Capture, interval: int | None) -> tuple[Capture, tuple[View, ...]]:
    """Return the capture of the training views, and the held-out views: those whose index `interval` divides."""
    if interval is None:
        return capture, ()
    training_views = tuple(view for index, view in enumerate(capture.views) if index % interval)
    if len(training_views) < 2:
        raise InputError(
            f"{capture.source}: holdout={interval} leaves {len(training_views)} of {len(capture.views)} views, "
            "and a reconstruction needs 2",
            parameter="holdout",
        )
    return replace(capture, views=training_views), capture.views[::interval]


def select_keyframes(capture: Capture, count: int = MAX_DRAFT_VIEWS, progress: Progress = NULL_PROGRESS) -> Capture:
    """Return the capture of at most `count` views, and tell `progress` if that leaves any out."""
    validate_view_count(capture)
    if len(capture.views) <= count:
        return capture
    progress.inform(f"Using {count} of the {len(capture.views)} views, evenly distributed in position and direction.")
    indices = sample_farthest_points([view.camera for view in capture.views], count)
    return replace(capture, views=tuple(capture.views[index] for index in indices))
