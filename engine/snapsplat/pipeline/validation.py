"""Validation of a job's input files from their headers, before any computation."""

from pathlib import Path

from snapsplat.capture.prior_paths import validate_prior
from snapsplat.core.errors import InputError
from snapsplat.core.settings import NO_WEIGHTS
from snapsplat.core.system.output_validation import list_capture_files
from snapsplat.core.views import Capture


def validate_weights(weights: str | None) -> None:
    if weights not in (None, NO_WEIGHTS) and not Path(str(weights)).is_file():
        raise InputError(f"{weights}: the weights file is missing", parameter="weights")


def validate_inputs(capture: Capture, prior: str | None) -> list[Path]:
    """Raise InputError for an invalid image, mask or prior. Return the input files, which no output may overwrite."""
    from snapsplat.capture.preprocess import validate_image

    for view in capture.views:
        validate_image(view)
    return list_capture_files(capture) + validate_prior(prior, capture.views)
