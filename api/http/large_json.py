"""Parses a large JSON text a slice at a time. One call of a native parser would hold the GIL for seconds."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, get_args, get_origin

from pydantic import AliasChoices, BaseModel
from pydantic_core import from_json

MAX_NESTING = 200  # The native parser's own limit.
SLICE_BYTES = 64 * 1024
_MOST_SHARED_INTEGERS = 2**19
_SLICE_NESTING = 12

# These only find where values end. The native parser judges every byte between.
_STRING_BODY = rb'(?>(?:[^"\\]++|\\.)*)'
_STRING = b'"%b"' % _STRING_BODY
_CONTAINER = b"(?!)"
for _ in range(_SLICE_NESTING):
    _CONTAINER = rb'[\[{](?>(?:[^"\[\]{}]++|%b|%b)*)[\]}]' % (_STRING, _CONTAINER)
_MEMBERS = re.compile(rb'(?>(?:(?>(?:[^"\[\]{},]++|%b|%b)*),)*)' % (_STRING, _CONTAINER), re.DOTALL)
_WHOLE_CONTAINER = re.compile(_CONTAINER, re.DOTALL)
_IN_STRING = re.compile(_STRING_BODY, re.DOTALL)
_SCALAR = re.compile(rb"[^,\]}]*+")
_SPACE = re.compile(rb"[ \t\r\n]*+")

# The annotations that a value will be validated against. With none, nothing will read it.
Types = tuple[Any, ...]


def parse_in_slices(content: bytes, schema: Any = Any) -> Any:
    """As `from_json`, but a large array or object in a field that `schema` ignores is replaced by its digest."""
    parser = _Parser(content)
    parsed = parser.value((schema,), 0)
    if parser.peek():
        raise parser.error("trailing characters")
    return parsed


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0
        self._integers: dict[int, int] = {}

    def peek(self) -> bytes:
        self._at = self._end_of(_SPACE, self._at, len(self._content))
        return self._content[self._at : self._at + 1]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{problem} near byte {self._at}")

    def value(self, types: Types, depth: int) -> Any:
        first, start = self.peek(), self._at
        if depth > MAX_NESTING:
            raise self.error("recursion limit exceeded")
        if first == b'"':
            return self._parse(self._end_of_string())
        if first not in (b"[", b"{"):
            return self._parse(self._end_of(_SCALAR, start, len(self._content)))
        if self._may_slice(depth) and (whole := _WHOLE_CONTAINER.match(self._content, start, start + SLICE_BYTES)):
            return self._parse(whole.end())
        container = self._container(first, types, depth + 1)
        return container if types else hashlib.sha256(memoryview(self._content)[start : self._at]).hexdigest()

    def _container(self, opening: bytes, types: Types, depth: int) -> Any:
        closing = b"]" if opening == b"[" else b"}"
        found: Any = [] if opening == b"[" else {}
        self._at += 1
        if self.peek() != closing:
            while True:
                for members in self._slices(opening, closing, depth):
                    if types:
                        found.extend(self._shared(members)) if opening == b"[" else found.update(members)
                if opening == b"[":
                    found.append(self.value(types, depth))
                else:
                    name = self._name()
                    found[name] = self.value(_types_of_field(types, name), depth)
                if not types:
                    found.clear()
                if self.peek() != b",":
                    break
                self._at += 1
        if self.peek() != closing:
            raise self.error(f"expected `,` or `{closing.decode()}`")
        self._at += 1
        return found

    def _slices(self, opening: bytes, closing: bytes, depth: int) -> Iterator[Any]:
        """Runs of whole members, up to one that is the last, or too large or too deep for a slice."""
        while self._may_slice(depth) and (end := self._end_of(_MEMBERS, self._at, self._at + SLICE_BYTES)) > self._at:
            if not (members := self._parse(end - 1, opening, closing)):
                raise self.error("expected value")
            self._at = end
            yield members

    def _name(self) -> str:
        if self.peek() != b'"':
            raise self.error("key must be a string")
        name: str = self._parse(self._end_of_string())
        if self.peek() != b":":
            raise self.error("expected `:`")
        self._at += 1
        return name

    def _shared(self, members: list[Any]) -> Any:
        """Token ids repeat, and an integer of its own takes four times the memory of a reference."""
        if len(self._integers) < _MOST_SHARED_INTEGERS and set(map(type, members)) == {int}:
            return map(self._integers.setdefault, members, members)
        return members

    def _end_of_string(self) -> int:
        at = self._at + 1
        while (end := self._end_of(_IN_STRING, at, at + SLICE_BYTES)) > at:
            at = end
        return at + 1

    def _end_of(self, pattern: re.Pattern[bytes], start: int, limit: int) -> int:
        return found.end() if (found := pattern.match(self._content, start, limit)) else start

    def _parse(self, end: int, opening: bytes = b"", closing: bytes = b"") -> Any:
        try:
            parsed = from_json(opening + self._content[self._at : end] + closing, allow_inf_nan=False)
        except ValueError as error:
            raise self.error(str(error).partition(" at line")[0]) from None
        self._at = end
        return parsed

    @staticmethod
    def _may_slice(depth: int) -> bool:
        return depth + _SLICE_NESTING <= MAX_NESTING


def _types_of_field(types: Types, name: str) -> Types:
    fields = _fields_of(types)
    return (Any,) if fields is None else fields.get(name, ())


@cache
def _fields_of(types: Types) -> dict[str, Types] | None:
    """By every name that they go by. None if an object here is not one of our models, and so may have any field."""
    leaves = [leaf for one in types for leaf in _leaves(one)]
    models = [leaf for leaf in leaves if isinstance(leaf, type) and issubclass(leaf, BaseModel)]
    if types and (Any in leaves or not models):
        return None
    fields: dict[str, Types] = {}
    for name, field in (pair for model in models for pair in model.model_fields.items()):
        alias = field.validation_alias
        for known_as in {name, *map(str, alias.choices if isinstance(alias, AliasChoices) else [alias or name])}:
            fields[known_as] = (*fields.get(known_as, ()), *_leaves(field.annotation))
    return fields


def _leaves(annotation: Any) -> Iterator[Any]:
    """What is left of it without its lists and unions."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if dict in (origin, annotation):
        yield Any
    elif not arguments:
        yield annotation
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _leaves(argument)
