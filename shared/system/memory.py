"""Has glibc return freed memory to the system. With any other C library this does nothing."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK = 2**20


def map_large_blocks() -> None:
    """Left alone, glibc moves blocks of up to 32 MB into its heaps once one has been freed, and there they stay."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        glibc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGE_BLOCK)


def trim_heap() -> None:
    """Return what was freed in the middle of the heap."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
