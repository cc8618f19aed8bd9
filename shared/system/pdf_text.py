"""A PDF's text. A small file can keep a parser busy for hours, so a child process reads it, within limits."""

import asyncio
import io
import logging
import resource
import sys
from contextlib import suppress

CPU_SECONDS = 20
MAX_TEXT_BYTES = 2**22
_MEMORY_BYTES = 2**30
_REFUSED = 3


class UnreadableError(Exception):
    """Its message says why, as a sentence without its full stop."""


async def pdf_text(content: bytes) -> str:
    pipe = asyncio.subprocess.PIPE
    # -P keeps this folder's modules from hiding the standard library's.
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", __file__, str(CPU_SECONDS), stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        output, _ = await child.communicate(content)
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.kill()
    if child.returncode == _REFUSED:
        raise UnreadableError(output.decode())
    if child.returncode:
        raise UnreadableError("The PDF takes too much time or memory to read")
    return output.decode()


def _extract(content: bytes) -> bytes:
    import pypdf  # Only the child needs it.

    text = bytearray()
    try:
        for page in pypdf.PdfReader(io.BytesIO(content)).pages:
            text += page.extract_text().encode(errors="replace") + b"\n\n"
            if len(text) > MAX_TEXT_BYTES:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadableError("The PDF needs a password") from None
    except pypdf.errors.DependencyError:
        raise UnreadableError("The PDF is encrypted, and the gateway lacks the package cryptography") from None
    except MemoryError:
        raise
    except Exception:  # pypdf raises all kinds on a damaged file.
        raise UnreadableError("The PDF is damaged") from None
    if len(text) > MAX_TEXT_BYTES:
        raise UnreadableError(f"The PDF has over {MAX_TEXT_BYTES} bytes of text")
    if not text.strip():
        raise UnreadableError("The PDF has no text; send the pages of a scan as images")
    return bytes(text.strip())


def _main(cpu_seconds: int) -> int:
    for kind, limit in ((resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with suppress(ValueError):  # The limit is lower already, or this system has none.
            resource.setrlimit(kind, (limit, limit))
    logging.disable()
    try:
        sys.stdout.buffer.write(_extract(sys.stdin.buffer.read()))
    except UnreadableError as error:
        sys.stdout.write(str(error))
        return _REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1])))
