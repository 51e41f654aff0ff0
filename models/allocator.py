"""glibc hands large freed blocks back to the kernel, and the next layer then pays a page fault for every 4 KB."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT = 32 * 2**20  # the most that glibc allows


@cache
def keep_freed_memory() -> None:
    """As CUDA's caching allocator does. The user's own MALLOC_TRIM_THRESHOLD_ wins."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(M_TRIM_THRESHOLD, -1)
