"""Tune the garbage collector, OpenMP, malloc and the encoding in a process that the engine owns."""

import ctypes
import gc
import os
import sys

# For generations 0 and 1. With Python's defaults, the collector traverses torch's modules hundreds of times on import.
GC_THRESHOLDS = 50_000, 100
# Spin iterations before an idle OpenMP thread sleeps. With GNU's 300,000, it occupies a core that numba kernels need.
OPENMP_SPIN_COUNT = 5000
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
MEBIBYTE = 1 << 20


def ensure_unicode_paths() -> None:
    """Restart this process in UTF-8 mode if the locale is ASCII, in which a file cannot name a non-ASCII path."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})


def tune_process() -> None:
    """Apply the process-wide settings. Call it before importing torch, which reads the OpenMP variables on load."""
    gc.set_threshold(*GC_THRESHOLDS)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    if sys.platform == "linux":
        # By default glibc unmaps each freed tensor, and the next one's page faults take up to a third of the run time.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_ARENA_MAX, 1)
        mallopt(M_TRIM_THRESHOLD, 512 * MEBIBYTE)
        if not mallopt(M_MMAP_THRESHOLD, 128 * MEBIBYTE):
            mallopt(M_MMAP_THRESHOLD, 32 * MEBIBYTE)  # the maximum of older glibc versions
