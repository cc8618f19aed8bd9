"""Go's text/template, as far as LocalAI's model files use it. Whatever else a template uses is refused by name."""

import json
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

_ACTION = re.compile(r"""\{\{(-\s)?((?:/\*.*?\*/|"(?:\\.|[^"\\])*"|`[^`]*`|[^"`])*?)(\s-)?\}\}""", re.DOTALL)
_WORD = re.compile(r""""(?:\\.|[^"\\])*"|`[^`]*`|:=|[|(,=]|\)(?:\.\w+)*|[^\s|(),=:]+|\S""")
_CONSTANTS = {"true": True, "false": False, "nil": None}


class TemplateError(ValueError):
    pass


class Struct(dict[str, Any]):
    """A Go struct. Its keys are its names in JSON; a template reads them whatever their case."""


def to_json(value: Any, indent: int | None = None) -> str:
    """As Go writes it: the keys of a map sorted, those of a struct in order, and HTML's brackets escaped."""

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: ordered(value[name]) for name in (value if isinstance(value, Struct) else sorted(value))}
        return list(map(ordered, value)) if isinstance(value, list) else value

    text = json.dumps(ordered(value), ensure_ascii=False, indent=indent, separators=(",", ": " if indent else ":"))
    return re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _shown(value: Any) -> str:
    if isinstance(value, Struct):
        return "{" + " ".join(map(_shown, value.values())) + "}"
    if isinstance(value, dict):
        return "map[" + " ".join(f"{name}:{_shown(value[name])}" for name in sorted(value)) + "]"
    if isinstance(value, list):
        return "[" + " ".join(map(_shown, value)) + "]"
    return "<no value>" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _printf(pattern: str, *values: Any) -> str:
    remaining = iter(values)

    def fill(verb: re.Match[str]) -> str:
        value = "%" if verb[1] == "%" else next(remaining, None)
        return json.dumps(value, ensure_ascii=False) if verb[1] == "q" else _shown(value)

    return re.sub(r"%([svdq%])", fill, pattern)


def _index(value: Any, *steps: Any) -> Any:
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else value[step]
    return value


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge", "add", "sub")},
    "eq": lambda first, *others: first in others,
    "not": operator.not_,
    "len": len,
    "index": _index,
    "print": lambda *values: "".join(map(_shown, values)),
    "printf": _printf,
    "toJson": to_json,
    "toPrettyJson": lambda value: to_json(value, 2),
    "default": lambda fallback, value=None: value or fallback,
    "trim": str.strip,
    "upper": str.upper,
    "lower": str.lower,
    "contains": lambda part, text: part in text,
    "hasPrefix": lambda prefix, text: text.startswith(prefix),
    "hasSuffix": lambda suffix, text: text.endswith(suffix),
    "trimPrefix": lambda prefix, text: text.removeprefix(prefix),
    "trimSuffix": lambda suffix, text: text.removesuffix(suffix),
    "replace": lambda old, new, text: text.replace(old, new),
}


@dataclass(frozen=True)
class _Scope:
    dot: Any
    # Each variable is a list of one value, so that an inner scope can assign to an outer one's.
    variables: dict[str, list[Any]]

    def inner(self, dot: Any) -> "_Scope":
        return _Scope(dot, dict(self.variables))


_Value = Callable[[_Scope], Any]
_Node = Callable[[_Scope], str]


class GoTemplate:
    def __init__(self, source: str, fields: frozenset[str]) -> None:
        """`fields` are those of the struct that it will be given. Raises TemplateError."""
        self.source = source
        self._fields, self._line = fields, 1
        # While above 0, the dot is something other than that struct.
        self._depth = 0
        self._declared = {"$"}
        self._pieces = self._split()
        try:
            self._root, ending = self._block()
        except RecursionError:
            raise self._error("it is nested too deeply") from None
        if ending:
            raise self._error(f"{{{{{ending[0]}}}}} closes nothing")

    def render(self, data: Struct) -> str:
        return self._root(_Scope(data, {"$": [data]}))

    def _error(self, problem: str) -> TemplateError:
        return TemplateError(f"in line {self._line} of the template, {problem}")

    def _split(self) -> Iterator[str | list[str]]:
        """Texts, and the words of each action."""
        position, trims = 0, False
        for action in [*_ACTION.finditer(self.source), None]:
            text = self.source[position : action.start() if action else None]
            self._line = (
                self.source.count("\n", 0, position + text.find("{{") if "{{" in text else position + len(text)) + 1
            )
            if "{{" in text:
                raise self._error("an action is not closed")
            text = text.lstrip() if trims else text
            yield text.rstrip() if action and action[1] else text
            if action:
                position, trims = action.end(), bool(action[3])
                if not action[2].lstrip().startswith("/*"):
                    yield _WORD.findall(action[2])

    def _block(self) -> tuple[_Node, list[str] | None]:
        """Up to the next `else` or `end`, whose words it returns too."""
        nodes: list[_Node] = []
        ending = None
        for piece in self._pieces:
            if isinstance(piece, str):
                nodes.append(_constant(piece))
            elif piece[:1] in (["else"], ["end"]):
                ending = piece
                break
            elif piece[:1] in (["if"], ["with"], ["range"]):
                nodes.append(self._control(piece[0], piece[1:]))
            else:
                nodes.append(self._action(piece))
        return lambda scope: "".join(node(scope) for node in nodes), ending

    def _control(self, kind: str, words: list[str]) -> _Node:
        names, _, value = self._assignment(words)
        self._depth += kind != "if"
        body, ending = self._block()
        self._depth -= kind != "if"
        otherwise: _Node = _constant("")
        if ending and ending[0] == "else" and ending[1:2] in (["if"], ["with"]):
            otherwise, ending = self._control(ending[1], ending[2:]), ["end"]
        elif ending == ["else"]:
            otherwise, ending = self._block()
        if ending != ["end"]:
            raise self._error(f"{{{{{kind}}}}} has no {{{{end}}}}")

        def run(scope: _Scope) -> str:
            found, texts = value(scope), []
            if not found:
                return otherwise(scope.inner(scope.dot))
            items = (
                [(0, found)]
                if kind != "range"
                else sorted(found.items())
                if isinstance(found, dict)
                else enumerate(found)
            )
            for key, item in items:
                inner = scope.inner(scope.dot if kind == "if" else item)
                inner.variables.update(zip(reversed(names), ([item], [key]), strict=False))
                texts.append(body(inner))
            return "".join(texts)

        return run

    def _action(self, words: list[str]) -> _Node:
        names, is_new, value = self._assignment(words)

        def run(scope: _Scope) -> str:
            if not names:
                return _shown(value(scope))
            if is_new:
                scope.variables[names[0]] = [value(scope)]
            else:
                scope.variables[names[0]][0] = value(scope)
            return ""

        return run

    def _assignment(self, words: list[str]) -> tuple[list[str], bool, _Value]:
        sign = next((index for index, word in enumerate(words) if word in (":=", "=")), -1)
        names, rest = [word for word in words[: max(sign, 0)] if word != ","], words[sign + 1 :]
        value = self._pipeline(rest)
        if rest:
            raise self._error(f"{rest[0]} is out of place")
        self._declared.update(names)
        return names, ":=" in words, value

    def _pipeline(self, words: list[str], piped: _Value | None = None) -> _Value:
        """Takes its words off the front of the list."""
        if not words:
            raise self._error("a value is missing")
        name = words.pop(0) if words[0] in (*_FUNCTIONS, "and", "or") else None
        operands = []
        while words and words[0] != "|" and not words[0].startswith(")"):
            operands.append(self._operand(words))
        operands += [piped] if piped else []
        if name is None and len(operands) != 1:
            raise self._error("only a function can be given arguments")
        value: _Value = partial(_apply, name, operands) if name else operands[0]
        if words[:1] == ["|"]:
            words.pop(0)
            return self._pipeline(words, value)
        return value

    def _operand(self, words: list[str]) -> _Value:
        word = words.pop(0)
        if word == "(":
            inner = self._pipeline(words)
            if not words:
                raise self._error("a bracket is not closed")
            path = words.pop(0).split(".")[1:]
            return lambda scope: _follow(inner(scope), path)
        if word[0] in ".$":
            name, *path = word.split(".") if word != "." else [""]
            if name not in self._declared and name:
                raise self._error(f"{name} has not been set")
            if path and (name == "$" or not (name or self._depth)) and path[0] not in self._fields:
                raise self._error(f"there is no field .{path[0]}; it has .{', .'.join(sorted(self._fields))}")
            return lambda scope: _follow(scope.variables[name][0] if name else scope.dot, path)
        if word[0] == "`" or word in _CONSTANTS:
            return _constant(_CONSTANTS.get(word, word[1:-1]))
        try:
            return _constant(json.loads(word))
        except ValueError:
            raise self._error(f"Baton's Go templates have no {word}") from None


def _apply(name: str, operands: "list[_Value]", scope: "_Scope") -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*(operand(scope) for operand in operands))
    value = None
    for operand in operands:  # `and` and `or` stop at the first operand that decides.
        if bool(value := operand(scope)) == (name == "or"):
            break
    return value


def _constant(value: Any) -> Callable[[_Scope], Any]:
    return lambda _: value


def _follow(value: Any, path: list[str]) -> Any:
    for name in path:
        if isinstance(value, Struct):
            value = {key.lower(): item for key, item in value.items()}.get(name.lower())
        else:
            value = value.get(name) if isinstance(value, dict) else None
    return value
