"""The JSON stored in a view's `optics` property and a calibration's `lens` property.

The cache key that a .blend stores is a hash of this text, so the keys, their order and the formatting are part of the
file format. They are written out here and do not follow the engine's dataclasses.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snapsplat.core.background_image import BackgroundPlacement
    from snapsplat.core.cameras import Camera
    from snapsplat.core.views import Distortion


@dataclass(frozen=True)
class Optics:
    """Everything but the files that defines a view."""

    camera: "Camera"  # describes the render frame if there is a `placement`, and otherwise the image itself
    distortion: "Distortion | None"
    placement: "BackgroundPlacement | None" = None
    upright: bool = False  # without a `placement`: whether `camera` describes the image after its EXIF rotation


def serialize_optics(optics: Optics) -> str:
    camera, placement = optics.camera, optics.placement
    document: dict[str, Any] = {
        "camera": {
            "width": camera.width,
            "height": camera.height,
            "fx": camera.fx,
            "fy": camera.fy,
            "cx": camera.cx,
            "cy": camera.cy,
            "pose": camera.pose.tolist(),
        },
        "lens": _encode_distortion(optics.distortion),
    }
    if placement is None:
        document["upright"] = optics.upright
    else:
        document["layout"] = {
            "method": placement.method,
            "scale": placement.scale,
            "offset": placement.offset,
            "rotation": placement.rotation,
        }
    return json.dumps(document)


def parse_optics(text: str) -> Optics:
    import numpy as np

    from snapsplat.core.background_image import BackgroundPlacement
    from snapsplat.core.cameras import Camera

    document = json.loads(text)
    fields = document["camera"]
    camera = Camera(
        width=fields["width"],
        height=fields["height"],
        fx=fields["fx"],
        fy=fields["fy"],
        cx=fields["cx"],
        cy=fields["cy"],
        pose=np.array(fields["pose"]),
    )
    placement = None
    if layout := document.get("layout"):
        placement = BackgroundPlacement(
            method=layout["method"], scale=layout["scale"], offset=tuple(layout["offset"]), rotation=layout["rotation"]
        )
    return Optics(camera, _decode_distortion(document["lens"]), placement, document.get("upright", False))


def serialize_distortion(distortion: "Distortion | None") -> str:
    return json.dumps(_encode_distortion(distortion))


def parse_distortion(text: str) -> "Distortion | None":
    return _decode_distortion(json.loads(text))


def _encode_distortion(distortion: "Distortion | None") -> dict[str, Any] | None:
    return {"model": distortion.model, "coefficients": distortion.coefficients} if distortion else None


def _decode_distortion(fields: dict[str, Any] | None) -> "Distortion | None":
    from snapsplat.core.views import Distortion

    return Distortion(model=fields["model"], coefficients=tuple(fields["coefficients"])) if fields else None
