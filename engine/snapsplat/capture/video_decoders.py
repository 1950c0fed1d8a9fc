"""Open video decoders only for views that are video frames, so that image captures do not import PyAV."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from snapsplat.core.views import View

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool


def open_decoder_pool(views: Iterable[View]) -> "AbstractContextManager[DecoderPool | None]":
    """Return a context manager for the `decoders` argument with which `views` are loaded."""
    if all(view.frame is None for view in views):
        return nullcontext()
    from snapsplat.capture.video import DecoderPool

    return DecoderPool()
