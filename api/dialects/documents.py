"""Files in a chat, such as PDFs and source code. The model is shown their text."""

import asyncio
import codecs
import hashlib
import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import NamedTuple
from urllib.parse import unquote_to_bytes
from weakref import WeakKeyDictionary

import msgspec
from pydantic import PrivateAttr

from api.dialects.base import Context, GenerationRequest, Schema, refusal
from api.http.budget import SMALL_BYTES
from api.http.images import from_base64, stand_in
from shared.jobs import Job, PromptJob
from shared.system.pdf_text import UnreadableError, pdf_text

# For all the PDFs of one request.
READ_SECONDS = 60
_PDFS_AT_ONCE = 2
_CACHED_CHARACTERS = 2**24
_CACHED_FILES = 1024
_PLAIN_DATA_URL = re.compile(r"\s*+data:[^,]{0,200}(?<!;base64),", re.IGNORECASE)
_NOT_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")


class Document(Schema, ABC):
    """A part of a message that holds a file."""

    _body: str = PrivateAttr("")

    @property
    def heading(self) -> str:
        """What goes before its text, such as its name."""
        return ""

    @property
    @abstractmethod
    def encoded(self) -> str | None:
        """A data URL, or bare base64. None if the request only says where the file is."""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.heading, self._body)))


class FileFields(Document):
    """As OpenAI's APIs have a file."""

    filename: str = ""
    """It is shown to the model before the file's text."""
    file_data: str | None = None
    """A PDF or a text file, as a data URL or in base64. A file's id or URL is not supported."""

    @property
    def heading(self) -> str:
        return self.filename

    @property
    def encoded(self) -> str | None:
        return self.file_data


class Unsupported(Document):
    """A kind of file that no model here reads, such as audio."""

    type: str

    @property
    def encoded(self) -> str:
        raise UnreadableError(f"Baton takes no {self.type}")


class Attached(NamedTuple):
    field: str
    document: Document
    # It is in the user's own last message. Refusing any other would refuse every later turn of the chat too.
    is_new: bool


async def with_documents(job: Job, request: GenerationRequest, attached: list[Attached], context: Context) -> Job:
    """Reads the request's files, and makes the job's messages again with their text."""
    deadline, room = asyncio.get_running_loop().time() + READ_SECONDS, context.settings.max_body_bytes
    # The newest go first, in case time or room runs out.
    for field, document, is_new in reversed(attached):
        try:
            text = await _read(document.encoded, deadline, context)
            if len(text) > room:
                raise UnreadableError(f"The request's files have over {context.settings.max_body_bytes} characters")
            room -= len(text)
        except UnreadableError as error:
            if is_new:
                raise refusal(field, str(error)) from None
            text = stand_in("A file", error)
        document._body = text
    # A PDF is compressed, so its text may be larger than the request that brought it.
    if (growth := context.settings.max_body_bytes - room - context.share.size) > SMALL_BYTES:
        await context.share.take(growth)
    again = await context.share.run(request.to_job, job.dialect)
    assert isinstance(again, PromptJob)
    return msgspec.structs.replace(job, messages=again.messages)


async def _read(encoded: str | None, deadline: float, context: Context) -> str:
    if encoded is None:
        raise UnreadableError("Baton takes a file's data, in base64, and neither its id nor its URL")
    content = await context.share.run(_decode, encoded)
    if not re.match(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-", content):
        return await context.share.run(_plain_text, content)
    # With the API key in it, the time that a read takes tells nobody what others have sent.
    name = context.api_key.id + (await context.share.run(hashlib.sha256, content)).hexdigest()
    try:
        async with asyncio.timeout_at(deadline):
            return await _PDFS.read(name, content)
    except TimeoutError:
        raise UnreadableError(f"The request's PDFs were not read within {READ_SECONDS} s") from None


def _decode(encoded: str) -> bytes:
    if header := _PLAIN_DATA_URL.match(encoded):
        return unquote_to_bytes(encoded[header.end() :])
    try:
        return from_base64(encoded)
    except ValueError:
        raise UnreadableError("It must be base64, or a data URL as in data:application/pdf;base64,…") from None


def _plain_text(content: bytes) -> str:
    """Clients often give a wrong media type or none, so the bytes decide."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    if _NOT_IN_TEXT.search(content, 0, SMALL_BYTES):
        raise UnreadableError("It is neither a PDF nor plain text")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


class _PdfCache:
    """A client sends a chat's files again with every turn."""

    def __init__(self) -> None:
        # Each file's text, and why it has none.
        self._known: OrderedDict[str, tuple[str, str]] = OrderedDict()
        self._turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def read(self, name: str, content: bytes) -> str:
        if name not in self._known:
            async with self._turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_PDFS_AT_ONCE)):
                try:
                    self._known[name] = (await pdf_text(content), "")
                except UnreadableError as error:
                    self._known[name] = ("", str(error))
        self._known.move_to_end(name)
        text, problem = self._known[name]
        self._trim()
        if problem:
            raise UnreadableError(problem)
        return text

    def _trim(self) -> None:
        size = sum(len(text) for text, _ in self._known.values())
        while size > _CACHED_CHARACTERS or len(self._known) > _CACHED_FILES:
            size -= len(self._known.popitem(last=False)[1][0])


_PDFS = _PdfCache()
