"""Carry a splat file's flags, comments and link to its capture from the import to the export."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import bpy

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats

METADATA_PROPERTY = "snapsplat_metadata"


def store_metadata(obj: bpy.types.Object, splats: "Splats") -> None:
    arrays = {"capture_transform": splats.capture_transform, "capture_anchor": splats.capture_anchor}
    obj[METADATA_PROPERTY] = {"antialiased": splats.antialiased, "comments": "\n".join(splats.comments)} | {
        key: values.ravel().tolist() for key, values in arrays.items() if values is not None
    }


def load_metadata(objects: Sequence[bpy.types.Object]) -> dict[str, Any]:
    """Return the metadata that `objects` have in common, as fields of `Splats`."""
    import numpy as np

    stored: list[dict] = [obj[METADATA_PROPERTY].to_dict() if METADATA_PROPERTY in obj else {} for obj in objects]
    first, *others = stored
    common = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return {
        "antialiased": bool(common.get("antialiased")),
        "comments": tuple(common.get("comments", "").splitlines()),
        "capture_transform": np.reshape(common["capture_transform"], (4, 4)) if "capture_transform" in common else None,
        "capture_anchor": np.array(common["capture_anchor"]) if "capture_anchor" in common else None,
    }


def link_to_capture(splats: "Splats", capture_to_file: Any, capture_fields: dict[str, Any]) -> "Splats":
    """Record the 4 x 4 `capture_to_file`, which acts on coordinates relative to the `origin` in `capture_fields`."""
    from snapsplat.core.transform import compose_capture_transform

    matrix = capture_to_file.copy()
    matrix[:3, 3] -= matrix[:3, :3] @ capture_fields["origin"]
    return replace(splats, **compose_capture_transform(replace(splats, anchor=capture_fields["anchor"]), matrix))
