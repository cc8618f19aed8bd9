"""Reads tool calls in any `Syntax`, and passes their arguments on as JSON while they arrive."""

import json
from typing import Any

from worker.text.formats import Syntax, Tags
from worker.text.literals import escaped, transcribe
from worker.text.parts import Parts
from worker.text.scanner import KEY, Parsing, Scanner, Sink, words_of
from worker.text.schemas import Expected

_MAX_DEPTH = 32


class CallReader:
    def __init__(self, reply: Scanner, parts: Parts, breaks: tuple[str, ...]) -> None:
        self._reply, self._parts = reply, parts
        self._breaks = [words_of(one)[0] for one in breaks]
        # How far the last attempt read before it found that there was no call.
        self.reached = 0

    def read(self, syntaxes: tuple[Syntax, ...]) -> Parsing[bool]:
        """The calls that come next, in the first of `syntaxes` that fits. If none does, nothing is read."""
        reply = self._reply
        start = self.reached = reply.at
        for syntax in syntaxes:
            if (yield from reply.match(syntax.opening)) and (yield from self._call(syntax)):
                break
            self.reached, reply.at = max(self.reached, reply.at), start
        else:
            return False
        while True:
            start = reply.at
            yield from reply.take_any_of(words_of(syntax.between or ""))
            if not (yield from self._call(syntax)):
                break
        reply.at = start
        yield from reply.take_any_of(words_of(syntax.closing))
        return True

    def _call(self, syntax: Syntax) -> Parsing[bool]:
        reply, parts, tail = self._reply, self._parts, words_of(syntax.tail)
        if syntax.as_object:
            before, *keys = syntax.as_object
            if not ((yield from reply.match(before)) and (yield from self._object(syntax, *keys))):
                return False
            yield from reply.take_any_of(words_of(syntax.tail.partition("}")[2]))
            return True
        head = yield from reply.match(syntax.head)
        if not (head and self._is_name(head[1], syntax)):
            return False
        name, is_json = head[1], (yield from reply.peek()) == "{"
        if not (is_json or (yield from self._may_follow_head(syntax))):
            return False
        parts.begin_call(name)
        if is_json:
            yield from reply.json_text(parts.arguments)
        elif not syntax.tags:
            yield from reply.skip_space()
            yield from reply.find(*tail[-1:], *self._breaks, into=parts.arguments)
            parts.end_call(was_cut=not (yield from reply.peek()))
        elif syntax.tags.closing:
            schema = parts.schemas.get(name)
            yield from self._tagged(syntax.tags, Expected.of([schema], schema))
        else:
            yield from transcribe(reply, parts.arguments, "{", quote=syntax.tags.quote)
            tail = words_of(syntax.tail.lstrip()[1:])
        yield from reply.take_any_of(tail)
        return True

    def _is_name(self, name: object, syntax: Syntax) -> bool:
        return isinstance(name, str) and bool(name) and (syntax.is_marked or name in self._parts.schemas)

    def _may_follow_head(self, syntax: Syntax) -> Parsing[bool]:
        """Prose that only mentions a marker is not a call."""
        reply, tags = self._reply, syntax.tags
        if not (tags and tags.closing):
            return syntax.is_marked
        start = reply.at
        found = yield from reply.match(*_openings(tags), *words_of(syntax.tail))
        reply.at = start
        return bool(found)

    def _object(self, syntax: Syntax, name_key: str, arguments_key: str) -> Parsing[bool]:
        """`{"name": …, "arguments": {…}}`, in any order and among other fields."""
        reply, parts, name, early = self._reply, self._parts, None, None
        argument_keys = (arguments_key, "arguments", "parameters")
        is_open = yield from reply.take("{")
        while is_open and (yield from reply.peek()) == '"':
            field = yield from reply.json_value()
            yield from reply.take(":")
            if field in argument_keys and name and (yield from reply.peek()) == "{":
                yield from reply.json_text(parts.arguments)
            elif field in argument_keys:
                early = yield from reply.json_value()
            elif field == name_key and not name:
                if not self._is_name(name := (yield from reply.json_value()), syntax):
                    return False
                parts.begin_call(name)
            else:
                yield from reply.json_value()
            yield from reply.take(",")
        if not name:
            return False
        if early is not None:
            parts.arguments(early if isinstance(early, str) else _as_json(early))
        parts.end_call(was_cut=not (yield from reply.take("}")))
        return True

    def _tagged(self, tags: Tags, expected: Expected) -> Parsing[None]:
        """The arguments of a call that is cut short are left open, as those in JSON are."""
        reply, into, comma = self._reply, self._parts.arguments, ""
        into("{")
        while found := (yield from reply.match(*_openings(tags))):
            opening, key = found
            is_text = opening == tags.opening if tags.typed else None
            into(f"{comma}{_as_json(key)}: ")
            if (own := expected.field(key)).types == {"string"}:
                into('"')
                if not (yield from self._text(tags, key, escaped(into))):
                    return
                into('"')
            elif (value := (yield from self._value(tags, key, own, is_text, 0))) is not ...:
                into(_as_json(value))
            comma = ", "
            yield from reply.take_any_of(words_of(tags.between))
        if (yield from reply.peek()):
            into("}")

    def _text(self, tags: Tags, key: str, into: Sink) -> Parsing[bool]:
        """A value's text, without the line breaks that the format puts around it. False if it was cut short."""
        reply, closing = self._reply, tags.closing.replace(KEY, key)
        yield from reply.take(tags.opening[len(tags.opening.rstrip()) :], skips_space=False)
        if tags.escape and (yield from reply.take(tags.escape[0], skips_space=False)):
            yield from reply.until(tags.escape[1], into=into)
        return bool((yield from reply.until(closing, closing.lstrip(), into=into)))

    def _value(self, tags: Tags, key: str, expected: Expected, is_text: bool | None, depth: int) -> Parsing[Any]:
        """An ellipsis if it was cut short."""
        reply, pieces, fields = self._reply, list[str](), list[tuple[str, Any]]()
        may_be_list = "array" in expected.types or "object" not in expected.types
        while tags.item and depth < _MAX_DEPTH and (found := (yield from reply.match(*_openings(tags)))):
            is_item = may_be_list and found[1] == tags.item
            own = expected.item(len(fields)) if is_item else expected.field(found[1])
            fields.append((found[1], (yield from self._value(tags, found[1], own, None, depth + 1))))
        if not (yield from self._text(tags, key, pieces.append)):
            return ...
        if not fields:
            return expected.typed("".join(pieces), is_text=is_text)
        is_list = may_be_list and all(name == tags.item for name, _ in fields)
        return [value for _, value in fields] if is_list else dict(fields)


def _openings(tags: Tags) -> list[str]:
    return list(dict.fromkeys([tags.opening, *dict(tags.typed).values()]))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
