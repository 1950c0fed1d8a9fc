"""The latest optimized results, kept outside Blender's undo stack, whose steps may hold a draft or no points at all.

The arrays are memory-mapped, and stay valid after the engine has exited.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import bpy

from .cache_key import PendingRequest, compute_cache_key

if TYPE_CHECKING:
    from snapsplat.interface.protocol import ReconstructionResult

MAX_RESULT_COUNT = 4

_results: "list[tuple[PendingRequest, ReconstructionResult]]" = []  # oldest first


def retain_result(request: PendingRequest, result: "ReconstructionResult") -> None:
    """Keep `result` in place of an earlier one for the same object and cache key."""
    others = [entry for entry in _results if (entry[0].uid, entry[0].cache_key) != (request.uid, request.cache_key)]
    _results[:] = [*others, (replace(request, overwritten_edits=None), result)][-MAX_RESULT_COUNT:]


def find_result(obj: bpy.types.Object) -> "tuple[PendingRequest, ReconstructionResult] | None":
    """Return the result for the current settings of `obj`, or else its latest one, or None."""
    entries, cache_key = (
        [entry for entry in reversed(_results) if entry[0].uid == obj.session_uid],
        compute_cache_key(obj),
    )
    return max(entries, key=lambda entry: entry[0].cache_key == cache_key, default=None)


@bpy.app.handlers.persistent
def _clear_results(*_: object) -> None:
    _results.clear()


handlers = {"load_pre": _clear_results}
unregister = _clear_results
