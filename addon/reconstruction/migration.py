"""Upgrade the reconstructions of data format 1 when a file is opened or appended from."""

import bpy

from ..common.properties import AUTOMATIC, FORMAT_VERSION, get_reconstructions, suppress_updates

FORMAT_1_DEFAULTS = (100, 1)  # `refine` and `sh_degree`, which format 1 stored even if the user did not set them


@bpy.app.handlers.persistent
def _migrate_reconstructions(*_: object) -> None:
    """Let default values follow the quality. They resolve to the same few-view values, so the cache key is kept."""
    for obj in get_reconstructions():
        properties = obj.snapsplat
        if properties.format == 1 and obj.is_editable:
            with suppress_updates():
                if (properties.refine, properties.sh_degree) == FORMAT_1_DEFAULTS:
                    properties.refine = properties.sh_degree = AUTOMATIC
                properties.quality, properties.format = "standard", FORMAT_VERSION


handlers = {"load_post": _migrate_reconstructions, "blend_import_post": _migrate_reconstructions}
