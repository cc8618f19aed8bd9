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
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")\s*\)""")
_WRITES_TAGS = re.compile(r"""</(?:\{\{-?|['"]\s*[~+])\s*\w+\s*(?:-?\}\}|[~+]\s*['"])>""")
_LOOKUP = re.compile(r"""\w(?:\.get\(['"]|\[['"]|\.)(\w+)""")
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
    def __init__(
        self,
        control: Collection[str],
        own: Collection[str] = (),
        template: str = "",
        thought: tuple[str, str] | None = None,
    ) -> None:
        """`own` are the markers of calls and thoughts, which a system prompt may show and the model itself wrote."""
        self.control, self._thought = frozenset(control), thought
        deleted = {found[2] for found in _DELETION.finditer(template)}
        self._any, self._foreign = _Marker(self.control, (), deleted), _Marker(self.control, own, deleted)
        names = _tag_names(self.control, template)
        self._in_tags = _Marker(self.control, (), deleted, names) if names else self._any

    def text(self, text: str) -> str:
        return self._any(text)

    def data(self, value: Any) -> Any:
        """With every text in it escaped, keys too."""
        return _walk(value, self._any)

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        escaped: dict[str, Any] = self.data(tool | {"function": tool["function"] | {"parameters": None}})
        escaped["function"]["parameters"] = _walk(tool["function"]["parameters"], self._in_tags)
        return escaped

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = self._any if message["role"] in ("user", "tool") else self._foreign
        if isinstance(message["content"], list):
            message = message | {"content": _without_split_tokens(message["content"], marked)}
        elif message["role"] == "assistant":
            message = message | {"content": self._without_false_end(message["content"])}
        escaped: dict[str, Any] = _walk(message | {"tool_calls": None} if "tool_calls" in message else message, marked)
        if "tool_calls" in message:
            escaped["tool_calls"] = list(map(self._call, message["tool_calls"]))
        return escaped

    def _without_false_end(self, text: str) -> str:
        """Templates drop what precedes the end of a thought. In mid-sentence, a reply only speaks of that marker."""
        if not self._thought or text.lstrip().startswith(self._thought[0].strip()):
            return text
        return re.sub(rf"""[ `'"](?={re.escape(self._thought[1])}).""", rf"\g<0>{ESCAPE}", text)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Arguments are JSON text, in which `\\u003c` becomes `<` once it is parsed."""
        plain = _JSON_ESCAPE.sub(_as_itself, call["function"]["arguments"])
        escaped: dict[str, Any] = self.data(call)
        if (arguments := self._in_tags(plain)) != plain:
            escaped["function"]["arguments"] = arguments
        return escaped


class _Marker:
    """Marks the control tokens in a text, and what a template could turn into one."""

    def __init__(
        self, control: Collection[str], kept: Collection[str], deleted: Collection[str], words: Collection[str] = ()
    ) -> None:
        """`deleted` are the texts that the template removes from messages, such as `/no_think`. `words` are marked
        where one is a whole text or key."""
        tokens, self._deleted = {token.strip() for token in control if token not in kept}, deleted
        forms = tokens | {form for token in tokens for form in _without_brackets(token)}
        forms |= {f'"{word}"' for word in words}
        # Only the first character is matched, so that tokens which overlap are all found.
        self._starts = re.compile(f"{_first_of(forms)}(?<=(?={any_of(forms)}).)")
        self._all_starts = re.compile(f"{self._starts.pattern}|(?!{any_of(kept) or '(?!)'}){_first_of(tokens)}")

    def __call__(self, text: str) -> str:
        # A deletion joins what stood around it, so any start of a token might become a whole one.
        pattern = self._all_starts if any(one in text for one in self._deleted) else self._starts
        return pattern.sub(rf"\g<0>{ESCAPE}", f'"{text}"')[1:-1]


def _first_of(texts: Collection[str]) -> str:
    return f"[{''.join(map(re.escape, sorted({text[0] for text in texts})))}]" if texts else "(?!)"


def _without_brackets(token: str) -> list[str]:
    """A template that writes `<name>` supplies a token's brackets. A quote stands for the edge of a text or a key."""
    if not _BRACKETED.fullmatch(token):
        return []
    # A plain word is left alone, as templates look up keys such as `function`.
    return [f'{token[:-1]}"', f'"{token[1:]}', *([] if token[1:-1].isidentifier() else [f'"{token[1:-1]}"'])]


def _tag_names(control: Collection[str], template: str) -> set[str]:
    """The plain words that become a control token if the template writes keys as tags, less those that it looks up."""
    if not _WRITES_TAGS.search(template):
        return set()
    names = {found[1] for token in control if (found := re.fullmatch(r"</?(\w+)>", token))}
    return names - set(_LOOKUP.findall(template))


def _walk(value: Any, marked: _Marker) -> Any:
    if isinstance(value, str):
        return marked(value)
    if isinstance(value, dict):
        return {marked(name): _walk(one, marked) for name, one in value.items()}
    return [_walk(one, marked) for one in value] if isinstance(value, list) else value


def _without_split_tokens(parts: list[dict[str, str]], marked: _Marker) -> list[dict[str, str]]:
    """Templates trim texts and join them, so two parts could each hold half of a token."""
    kept = []
    for is_text, group in groupby(parts, key=lambda part: part["type"] == "text"):
        run = list(group)
        if is_text and len(run) > 1 and ESCAPE in marked("".join(part["text"].strip() for part in run)):
            run = [{"type": "text", "text": "".join(part["text"] for part in run)}]
        kept += run
    return kept


def _as_itself(escape: re.Match[str]) -> str:
    letter = chr(int(escape[0][2:], 16)) if len(escape[0]) > 2 else "/" if escape[0] == "\\/" else "\\"
    return letter if letter.isprintable() and letter not in '"\\' else escape[0]
