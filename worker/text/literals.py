"""Turns values that are written as in Python or JavaScript into JSON, as they arrive."""

import json
import re
from typing import Any

from worker.text.scanner import Parsing, Scanner, Sink, parsed

_WORD = re.compile(r"[^,:=(){}\[\]\n]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""} | {one: one for one in "\\'\"/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(into: Sink) -> Sink:
    """Takes the text of a string, and passes it on as JSON has it."""
    return lambda text: into(json.dumps(text, ensure_ascii=False)[1:-1])


def literal(text: str, otherwise: Any) -> Any:
    """The value that a whole text spells, in JSON or as Python prints it."""
    text = text.strip()
    value = parsed(_WORDS.get(text, text), ...)
    if value is ... and text.startswith(("{", "[")):
        reply, pieces = Scanner(), list[str]()
        reply.feed(text[1:], is_last=True)
        next(transcribe(reply, pieces.append, text[0], takes_words=False), None)
        value = ... if reply.read(1) else parsed("".join(pieces), ...)
    return otherwise if value is ... else value


def transcribe(
    reply: Scanner, into: Sink, bracket: str, *, quote: str = '"', takes_words: bool = True
) -> Parsing[None]:
    """Pass on an object or a list whose `bracket` has been read. If it `takes_words`, a bare word is a string."""
    into(bracket)
    # A comma waits for the next item, since JSON allows none after the last.
    brackets, comma, is_key = [bracket], "", bracket == "{"
    while brackets and (letter := (yield from reply.peek())):
        yield from reply.skip_space()
        if letter in ")]}":
            reply.read(1)
            into("}" if brackets.pop() == "{" else "]")
            comma, is_key = "", False
        elif letter in ",:=":
            reply.read(1)
            comma, is_key = (", ", brackets[-1] == "{") if letter == "," else (": ", False)
        else:
            into(comma)
            comma = ""
            if letter in "([{":
                reply.read(1)
                brackets.append("{" if letter == "{" else "[")
                into(brackets[-1])
                is_key = letter == "{"
            elif not (yield from _string(reply, into, quote, ":=" if is_key else ",)]}")):
                word = (yield from reply.run(_WORD)).strip()
                value = word if is_key else parsed(_WORDS.get(word, word), word)
                into(json.dumps(value, ensure_ascii=False) if takes_words or is_key or value != word else word)


def _string(reply: Scanner, into: Sink, own_quote: str, followers: str) -> Parsing[bool]:
    if not (found := (yield from reply.match(own_quote, '"', "'"))):
        return False
    quote, text = found[0], escaped(into)
    into('"')
    # A quote that is a token of its own needs no escapes.
    while marker := (yield from reply.until(quote, *["\\"] * (len(quote) == 1), into=text)):
        if marker == "\\":
            text((yield from _escape(reply)))
        elif len(quote) > 1 or (yield from reply.peek()) in followers:
            into('"')
            break
        else:  # Templates do not escape the quote in "it's", so their models may not.
            text(quote)
    return True


def _escape(reply: Scanner) -> Parsing[str]:
    yield from reply.peek()
    letter = reply.read(1)
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + letter)
    digits = yield from reply.run(_HEX, most=_HEX_DIGITS[letter])
    if len(digits) < _HEX_DIGITS[letter] or (code := int(digits, 16)) > 0x10FFFF:
        return f"\\{letter}{digits}"
    if 0xD800 <= code < 0xDC00 and (yield from reply.take("\\u", skips_space=False)):
        digits += "\\u" + (yield from reply.run(_HEX, most=4))
    return str(parsed(f'"\\u{digits}"', "\ufffd")) if 0xD800 <= code < 0xE000 else chr(code)
