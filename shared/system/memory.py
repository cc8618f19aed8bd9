"""Returns freed memory to the system."""

import ctypes
from functools import cache
from typing import Any


def trim_heap() -> None:
    """glibc keeps what was freed in the middle of its heap until it is asked. Other C libraries have no such call."""
    if trim := _malloc_trim():
        trim(0)


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)
