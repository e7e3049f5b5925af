"""Tune glibc's malloc for large arrays."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
TRIM_THRESHOLD_BYTES = 384 * 2**20


def configure_allocator() -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel, which avoids repeated page faults."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        mallopt(M_MMAP_THRESHOLD, TRIM_THRESHOLD_BYTES // 2)
        mallopt(M_ARENA_MAX, 1)
