"""An LRU cache of reconstructions, so that changing the sparsity or the sub-pixel factor does not repeat stereo."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from snapsplat.core.background_image import BackgroundPlacement
from snapsplat.core.splats import Splats
from snapsplat.core.system.file_signature import FileSignature

if TYPE_CHECKING:
    from snapsplat.pipeline.dense_optimization import DenseOptimization
    from snapsplat.pipeline.reconstruction import Reconstruction

CAPACITY_BYTES = 2 << 30  # the most recently used entry is kept even if it alone is larger
MAX_REFINEMENTS_PER_ENTRY = 3  # so that an undo does not repeat the optimization
MAX_OPTIMIZATION_COUNT = 2  # dense optimizations are evicted only by newer ones


@dataclass(eq=False)
class CacheEntry:
    reconstruction: "Reconstruction"
    file_signatures: dict[Path, FileSignature]  # of the images and masks, when they were read
    rotated_placements: dict[str, BackgroundPlacement]
    refinements: dict[Hashable, Splats] = field(default_factory=dict)
    is_checked: bool = False  # whether a draft has been compared with the input images
    optimization: "DenseOptimization | None" = None

    def add_refinement(self, key: Hashable, splats: Splats) -> None:
        self.refinements = dict([*self.refinements.items(), (key, splats)][-MAX_REFINEMENTS_PER_ENTRY:])

    @property
    def nbytes(self) -> int:
        values = (value for splats in self.refinements.values() for value in vars(splats).values())
        return self.reconstruction.nbytes + sum(value.nbytes for value in values if isinstance(value, np.ndarray))


class ReconstructionCache:
    def __init__(self, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self.capacity_bytes = capacity_bytes
        self._entries: dict[Hashable, CacheEntry] = {}  # least recently used first

    def get_entry(self, key: Hashable, file_signatures: dict[Path, FileSignature]) -> CacheEntry | None:
        """Return the entry for `key`, unless one of `file_signatures` differs. A deleted file keeps it valid."""
        entry = self._entries.pop(key, None)
        if entry is None or not file_signatures.items() <= entry.file_signatures.items():
            return None
        self.put_entry(key, entry)
        return entry

    def put_entry(self, key: Hashable, entry: CacheEntry) -> None:
        self._entries[key] = entry
        self.evict_entries()

    def evict_entries(self) -> None:
        """Evict entries until the total size fits `capacity_bytes`. Call this whenever an entry has grown.

        Entries with an optimization are limited by their count instead, so that no draft displaces minutes of work.
        """
        for key in [key for key, entry in self._entries.items() if entry.optimization][:-MAX_OPTIMIZATION_COUNT]:
            del self._entries[key]
        keys = [key for key, entry in self._entries.items() if not entry.optimization]
        while len(keys) > 1 and sum(self._entries[key].nbytes for key in keys) > self.capacity_bytes:
            del self._entries[keys.pop(0)]

    def clear_entries(self) -> None:
        self._entries.clear()
