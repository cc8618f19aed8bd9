"""A large reply is rendered while it is sent, a piece at a time, with the event loop free between pieces."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

import msgspec
from starlette.responses import Response, StreamingResponse

from shared.blobs import encode_blob
from shared.chunks import encode

T = TypeVar("T")
U = TypeVar("U")

_PIECE_BYTES = 128 * 1024


class LazyList(Generic[T]):
    """Stands in for a list that is too large to build. Its items are made anew each time that it is read."""

    def __init__(self, items: Callable[[], Iterator[T]]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[T]:
        return self._items()


def lazily(items: Callable[[], Iterator[T]]) -> list[T]:
    """Typed as the list that a client will see. It can only be iterated, and sent by this module."""
    return cast(list[T], LazyList(items))


def each(render: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map`, which is as lazy as its items are."""
    return lazily(lambda: map(render, items)) if isinstance(items, LazyList) else list(map(render, items))


def reply_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    texts, lists = _outline(body)
    if not lists:
        return Response(texts[0], status, headers, "application/json")
    return StreamingResponse(_pieces(texts, lists), status, headers, "application/json")


async def encodable(body: object) -> object:
    """The body as something that `encode` takes at once."""
    texts, lists = _outline(body)
    if not lists:
        return body
    whole = bytearray()
    async for piece in _pieces(texts, lists):
        whole += piece
    return msgspec.Raw(whole)


def _outline(body: object) -> tuple[list[bytes], list[LazyList[Any]]]:
    """Its lazy lists, and the JSON around them."""
    lists: list[LazyList[Any]] = []
    mark = b""

    def hook(value: object) -> object:
        nonlocal mark
        if not isinstance(value, LazyList):
            return encode_blob(value)
        lists.append(value)
        mark = mark or secrets.token_hex(16).encode()
        return msgspec.Raw(mark)

    text = msgspec.json.encode(body, enc_hook=hook)
    return text.split(mark) if lists else [text], lists


async def _pieces(texts: list[bytes], lists: list[LazyList[Any]]) -> AsyncIterator[bytes]:
    piece = bytearray(texts[0])
    for items, text_after in zip(lists, texts[1:], strict=True):
        piece += b"["
        for number, item in enumerate(items):
            piece += b"," + encode(item) if number else encode(item)
            # A long run of short items takes as long to make as a large piece does.
            if len(piece) > _PIECE_BYTES or number % 512 == 511:
                yield bytes(piece)
                piece.clear()
                await asyncio.sleep(0)
        piece += b"]" + text_after
    yield bytes(piece)
