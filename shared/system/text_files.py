"""Text files as people save them."""

import codecs
from pathlib import Path

from shared.errors import FatalError


def encoding_of(file: Path) -> str:
    """Windows tools save a byte order mark, UTF-16, or their code page."""
    try:
        content = file.read_bytes()
        content.decode()
    except OSError as error:
        raise FatalError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        return "latin-1" if set(content) & {0x81, 0x8D, 0x8F, 0x90, 0x9D} else "cp1252"
    return "utf-8-sig"


def read_text(file: Path) -> str:
    """Whatever its line endings were, they are now newlines."""
    return file.read_text(encoding_of(file), errors="replace")
