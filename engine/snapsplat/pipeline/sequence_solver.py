"""Solves the geometry of a sequence's frames in constant memory, by caching only the latest keyframe.

torch and PyAV are imported on first use, so that a job can create its solver before it validates its inputs.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from snapsplat.capture.prior_paths import has_prior, validate_prior
from snapsplat.core.errors import InputError
from snapsplat.core.progress import Progress
from snapsplat.core.settings import Settings
from snapsplat.core.system.file_signature import get_file_signature
from snapsplat.core.system.output_validation import list_capture_files
from snapsplat.core.views import Capture, serialize_view

if TYPE_CHECKING:
    from snapsplat.capture.video import DecoderPool
    from snapsplat.stereo.solve import Geometry


class SequenceSolver:
    """Owns the keyframe cache and the open video decoders. Earlier calls affect only the run time, never a result."""

    def __init__(self) -> None:
        self._cached_keyframe: tuple[Hashable, Geometry] | None = None
        self._decoders: DecoderPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the cached keyframe and the decoders. The solver remains usable."""
        self._cached_keyframe = None
        self.close_decoders()

    def close_decoders(self) -> None:
        if self._decoders is not None:
            self._decoders.close()

    def solve_keyframe(self, capture: Capture, settings: Settings, progress: Progress) -> "Geometry":
        """Solve `capture` from scratch, or return the cached geometry if its views, files and settings are the same."""
        from snapsplat.pipeline.reconstruction import solve_geometry

        # The first capture file is the camera file, whose content `serialize_view` already covers.
        paths = [*list_capture_files(capture)[1:], *validate_prior(settings.prior, capture.views)]
        file_signatures = [get_file_signature(path) for path in paths if path.exists()]
        cache_key = settings, tuple(map(serialize_view, capture.views)), tuple(file_signatures)
        if self._cached_keyframe is None or self._cached_keyframe[0] != cache_key:
            self._cached_keyframe = None  # free the previous geometry before allocating the next
            self._cached_keyframe = cache_key, solve_geometry(capture, settings, progress, self._get_decoders())
        return self._cached_keyframe[1]

    def solve_from_keyframe(
        self,
        keyframe_capture: Capture,
        keyframe_prior: str | None,
        capture: Capture,
        settings: Settings,
        progress: Progress,
    ) -> "Geometry":
        """Propagate the keyframe's geometry to `capture`.

        Solve `capture` from scratch if the keyframe is unreadable, has other cameras, or shows too different a scene.
        """
        from snapsplat.pipeline.reconstruction import load_images, solve_geometry
        from snapsplat.pipeline.temporal import propagate_keyframe_geometry, restore_static_depth
        from snapsplat.splat_sap.point_map.refinement import complete_geometry

        validate_prior(settings.prior, capture.views)
        decoders = self._get_decoders()
        images = load_images(capture, settings.resolution, decoders)
        try:
            keyframe = self.solve_keyframe(keyframe_capture, replace(settings, prior=keyframe_prior), progress)
        except InputError as error:
            progress.note(f"{capture.source}: solved without its keyframe, so static regions may flicker ({error})")
            keyframe = None
        if keyframe is None or len(keyframe_capture.views) != len(images):
            return solve_geometry(capture, settings, progress, decoders)

        # Pair the views by name if possible, else by index: per-frame directories may put the frame number in names.
        keyframe_names, frame_names = [view.name for view in keyframe_capture.views], [image.name for image in images]
        if set(keyframe_names) == set(frame_names):
            keyframe_names = frame_names
        geometry = propagate_keyframe_geometry(keyframe, dict(zip(keyframe_names, images, strict=True)), progress)
        if geometry is None:
            return solve_geometry(capture, settings, progress, decoders)
        frame_name_by_keyframe_name = dict(zip(keyframe_names, frame_names, strict=True))
        left_out = {frame_name_by_keyframe_name[name]: reason for name, reason in keyframe.left_out.items()}
        geometry = replace(geometry, left_out=left_out)
        if not has_prior(settings.prior, capture.views):
            return geometry
        return restore_static_depth(keyframe, complete_geometry(geometry, capture, settings, progress))

    def _get_decoders(self) -> "DecoderPool":
        from snapsplat.capture.video import DecoderPool

        if self._decoders is None:
            self._decoders = DecoderPool()
        return self._decoders
