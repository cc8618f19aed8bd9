"""Small files for the examples that send one."""

import io
import math
import struct
import wave
import zlib
from collections.abc import Callable
from functools import cache

_SIDE = 256
_RATE = 8000


@cache
def picture() -> bytes:
    """A yellow sun in a blue sky, over a green field."""
    return _png(lambda x, y: b"\xfa\xcc\x15" if _is_sun(x, y) else b"\x7d\xd3\xfc" if y < 180 else b"\x16\xa3\x4a")


@cache
def mask() -> bytes:
    """White where the picture has its sun."""
    return _png(lambda x, y: b"\xff\xff\xff" if _is_sun(x, y) else b"\0\0\0")


@cache
def tone() -> bytes:
    """Half a second, as WAV."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, _RATE, 0, "NONE", ""))
        sound.writeframes(bytes(128 + round(40 * math.sin(math.tau * 440 * at / _RATE)) for at in range(_RATE // 2)))
    return file.getvalue()


def _is_sun(x: int, y: int) -> bool:
    return math.hypot(x - 128, y - 90) < 48


def _png(colour_at: Callable[[int, int], bytes]) -> bytes:
    """By hand, since a gateway may be installed without Pillow."""
    rows = b"".join(b"\0" + b"".join(colour_at(x, y) for x in range(_SIDE)) for y in range(_SIDE))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
