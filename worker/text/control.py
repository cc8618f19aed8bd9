"""Keeps what users and tools wrote from being read as control tokens, with which a quoted page could forge a turn.

Before the template sees a text, a mark is put inside each control token in it. The vocabulary reads what is so marked
as ordinary text. Only the template's own control tokens are left whole.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

from worker.text.vocabulary import ESCAPE, any_of

_BRACKETED = re.compile(r"<[^\s].*>|\[[^\s].*\]", re.DOTALL)
_BARRED = re.compile(r"<[|｜].*[|｜]>")  # noqa: RUF001
_JSON_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\.", re.DOTALL)


def control_tokens(added: dict[str, bool], template: str) -> set[str]:
    """`added` says of each added token whether it is special. Many that mark a turn or a call are not."""
    return {
        text
        for text, is_special in added.items()
        if len(text.strip()) > 1
        and (is_special or _BARRED.fullmatch(text) or (_BRACKETED.fullmatch(text) and text in template))
    }


class Escaper:
    def __init__(self, control: Collection[str], own: Collection[str] = ()) -> None:
        """`own` are the markers of calls and thoughts, which a system prompt may show and the model itself wrote."""
        self.control = frozenset(control)
        self._any, self._foreign = _starts_of(self.control), _starts_of(self.control - set(own))

    def text(self, text: str) -> str:
        return _marked(text, self._any)

    def data(self, value: Any) -> Any:
        """With every text in it escaped, keys too."""
        return _walk(value, self._any)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        pattern = self._any if message["role"] in ("user", "tool") else self._foreign
        if isinstance(message["content"], list):
            message = message | {"content": _without_split_tokens(message["content"], pattern)}
        escaped: dict[str, Any] = _walk(message | {"tool_calls": None} if "tool_calls" in message else message, pattern)
        if "tool_calls" in message:
            escaped["tool_calls"] = _walk(list(map(self._unescaped, message["tool_calls"])), self._any)
        return escaped

    def _unescaped(self, call: dict[str, Any]) -> dict[str, Any]:
        """Arguments are JSON text, in which `\\u003c` becomes `<` once it is parsed."""
        plain = _JSON_ESCAPE.sub(_as_itself, call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": plain}} if self._any.search(plain) else call


def _starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches a token's first character, so that tokens which overlap are all found."""
    firsts = "".join(map(re.escape, sorted({token.strip()[0] for token in tokens})))
    return re.compile(f"[{firsts}](?<=(?={any_of(token.strip() for token in tokens)}).)" if tokens else "(?!)")


def _marked(text: str, pattern: re.Pattern[str]) -> str:
    return pattern.sub(rf"\g<0>{ESCAPE}", text)


def _walk(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return _marked(value, pattern)
    if isinstance(value, dict):
        return {_marked(name, pattern): _walk(one, pattern) for name, one in value.items()}
    return [_walk(one, pattern) for one in value] if isinstance(value, list) else value


def _without_split_tokens(parts: list[dict[str, str]], pattern: re.Pattern[str]) -> list[dict[str, str]]:
    """Templates trim texts and join them, so two parts could each hold half of a token."""
    kept = []
    for is_text, group in groupby(parts, key=lambda part: part["type"] == "text"):
        run = list(group)
        if is_text and len(run) > 1 and pattern.search("".join(part["text"].strip() for part in run)):
            run = [{"type": "text", "text": "".join(part["text"] for part in run)}]
        kept += run
    return kept


def _as_itself(escape: re.Match[str]) -> str:
    letter = chr(int(escape[0][2:], 16)) if len(escape[0]) > 2 else "/" if escape[0] == "\\/" else "\\"
    return letter if letter.isprintable() and letter not in '"\\' else escape[0]
