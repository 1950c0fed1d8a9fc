"""The callback interface for a job's progress, warnings and previews."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats


class Progress:
    """Discards all reports. Subclass it to display them, or to raise `Cancelled` from `step`."""

    accepts_previews = False  # `preview` is called only if this is set, because a preview costs time

    def step(self, stage: str, done: int, total: int) -> None:
        """Report that `done` of the `total` work items of `stage` are finished."""

    def note(self, message: str) -> None:
        """Report a warning for the user, such as an excluded image."""

    def inform(self, message: str) -> None:
        """Report a routine decision, such as which frames are used. By default it goes to `note`."""
        self.note(message)

    def update_estimate(self, remaining_seconds: float, psnr: float | None) -> None:
        """Report a dense optimization's time left, and its PSNR in dB on the recent training images."""

    def preview(self, splats: "Splats") -> None:
        """Receive the draft, then a dense optimization's state: at SH degree 0, unless it continues a result."""


NULL_PROGRESS = Progress()
