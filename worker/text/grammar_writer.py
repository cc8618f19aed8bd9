"""Writes a job's grammar for any `Format`, in llguidance's form of Lark."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from shared.jobs import Constraint, GenerateJob, Tool
from worker.text.formats import Format, Tags
from worker.text.scanner import ID, KEY, LETTERS, NAME, SLOTS, TAG
from worker.text.schemas import Expected, followed, type_of

MAX_GRAMMAR_BYTES = 256 * 1024
# GBNF is translated in Python, in time that is quadratic in this.
_MAX_GBNF_RULES = 2000
# Each argument in tags has its own copy of the schema's definitions.
_MAX_TAGGED = 64
# With free white space, a small model can fill its whole reply with it.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOTES = {"description", "title", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_ANYTHING = "(?s:.*)"


class _NotInTagsError(Exception):
    """A schema that says more than a grammar of tags can hold."""


def write_grammar(job: GenerateJob, own: Format, special_ids: dict[str, int], *, is_thinking: bool) -> str:
    """Raises ValueError if it is too large. Tags take more room than JSON, so they are given up first."""
    if own.calls[0].tags and len(json.dumps([tool.parameters for tool in job.tools])) <= MAX_GRAMMAR_BYTES:
        source = _Writer(own, special_ids, own.calls[0].tags).write(job, is_thinking)
        if len(source) <= MAX_GRAMMAR_BYTES:
            return source
    if len(source := _Writer(own, special_ids, None).write(job, is_thinking)) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it takes {len(source)} bytes, over the limit of {MAX_GRAMMAR_BYTES}")
    return source


class _Writer:
    """llguidance's lexer takes the longest match and never goes back. So a text that may come where another begins
    alike is either one lexeme (`_literal`), or cut into words, none of which can run on into another (`_words`)."""

    def __init__(self, own: Format, special_ids: dict[str, int], tags: Tags | None) -> None:
        self._own, self._syntax, self._special_ids, self._tags = own, own.calls[0], special_ids, tags
        tokens = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join([*map(re.escape, tokens), ID])})")
        self._names: dict[str, str] = {}
        self._rules = [f"ANY: /{_ANYTHING}/", "ID: /[A-Za-z0-9_-]{1,32}/"]

    def write(self, job: GenerateJob, is_thinking: bool) -> str:
        own, options = self._own, []
        answer_start = self._literal(own.answer_start)
        if job.tool_choice != "required":
            end = f"({self._literal(own.answer_end)})?" if own.answer_end else ""
            options.append(f"{answer_start} {self._answer(job)} {end}")
        if job.tools:
            options += self._with_calls(job)
        thought = ""
        if own.thought:
            thought = self._up_to(own.thought[1]) + ("" if own.answer_start else r" /\n{1,2}/?")
            thought = thought if is_thinking else f"({self._literal(own.thought[0])} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _answer(self, job: GenerateJob) -> str:
        if job.constraint:
            return self._constrained(job.constraint)
        syntax = self._syntax
        if not (job.tools and syntax.is_anchored) or self._own.answer_start:
            return "ANY"
        # No marker leads into a call, so the answer must not begin as one.
        names = "|".join(_regex(tool.name) for tool in job.tools)
        head = _regex((syntax.opening + syntax.head).lstrip()).replace(NAME, f"(?:{names})")
        if syntax.as_object:
            head = rf'[;\[\s]*\{{{_ANYTHING}"{syntax.as_object[1]}"\s*:\s*"(?:{names})"'
        return self._named(rf"ANY & ~/\s*{head}{_ANYTHING}/", "TEXT")

    def _constrained(self, constraint: Constraint) -> str:
        if constraint.kind == "json":
            return self._json(constraint.value, is_lenient=False)
        if constraint.kind == "choice":
            return self._named(" | ".join(map(_quoted, constraint.value)), "TEXT")
        if constraint.kind == "grammar":
            return self._named(f"%lark {{\n{_as_lark(constraint.value)}\n}}")
        unanchored = re.sub(r"^\^|(?<!\\)\$$", "", constraint.value)  # It has to match the whole reply in any case.
        return f"/{regex_to_lark(unanchored, 'd')}/"

    def _with_calls(self, job: GenerateJob) -> list[str]:
        """The ways in which a reply may come to calls: at once, or after some text."""
        own, syntax = self._own, self._syntax
        tools = [tool for tool in job.tools if job.forced_tool in (None, tool.name)]
        arguments = {tool.name: self._arguments(tool) for tool in tools}

        def call(head: str, lexemes: Callable[[str], str] = self._literal) -> str:
            options = " | ".join(f"{lexemes(head.replace(NAME, name))} {rule}" for name, rule in arguments.items())
            return self._named(f"({options}) {self._words(syntax.tail)}")

        if syntax.is_anchored:
            marker, first, later = own.bridge, call(syntax.opening + syntax.head), call(syntax.head, self._words)
        else:
            before, _, after = syntax.head.partition(NAME)
            lead = (syntax.opening + before).lstrip()
            marker = re.split(rf"[\s{''.join(SLOTS)}]", lead)[0]
            if (tag := TAG.match(marker)) and not own.always_answers:
                marker = tag[0]
            named = call(NAME + after)
            first, later = f"{self._words(lead.removeprefix(marker))} {named}", f"{self._words(before)} {named}"
        is_repeated = syntax.between is not None and job.parallel_calls and not job.forced_tool
        more = f"({self._words(syntax.between or '')} {later})*" if is_repeated else ""
        calls = self._named(f"{first} {more} {self._words(syntax.closing)}")

        answer_start = self._literal(own.answer_start)
        at_once = "" if syntax.is_anchored else f"{answer_start * own.always_answers} {self._literal(marker)}"
        if job.is_bound or not marker:
            return [f"{at_once} {calls}"]
        end = f"| {self._words(own.answer_end.removeprefix(marker))}" if own.answer_end.startswith(marker) else ""
        after_text = f"{answer_start} {self._up_to(marker, self._answer(job))} ({calls} {end})"
        return [after_text, f"{at_once} {calls}"] if own.answer_start or syntax.is_anchored else [after_text]

    def _arguments(self, tool: Tool) -> str:
        """In JSON, which is read in every format, unless the format has tags that can hold the schema."""
        schema = _arguments_schema(tool)
        if self._tags:
            with suppress(_NotInTagsError):
                return self._tagged(self._tags, schema, is_lenient=not tool.strict)
        return self._json(schema, is_lenient=not tool.strict)

    def _tagged(self, tags: Tags, schema: dict[str, Any], *, is_lenient: bool) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_plain = (
            schema.keys() <= {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
            and (schema["type"], schema.get("additionalProperties")) == ("object", False)
            and isinstance(properties, dict)
            and len(properties) <= _MAX_TAGGED
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and all(key == key.strip().lstrip("/") != "" and LETTERS[KEY].fullmatch(key) for key in properties)
            and (tags.closing or all(re.fullmatch(r"[\w.$-]+", key) for key in properties))
        )
        if not is_plain:
            raise _NotInTagsError
        keys = sorted(properties, key=str.lower) if tags.is_sorted else properties
        values = {key: self._argument(tags, key, properties[key], schema, is_lenient) for key in keys}
        if not tags.between:
            return " ".join(value + "?" * (key not in required) for key, value in values.items())
        # From the last back: the arguments from here on where none has come yet, and where one has.
        first = later = '""'
        for key, value in reversed(values.items()):
            first = self._named(f"{value} {later}" + f" | {first}" * (key not in required))
            later = self._named(f"({self._words(tags.between)} {value}){'?' * (key not in required)} {later}")
        return first

    def _argument(self, tags: Tags, key: str, schema: Any, root: dict[str, Any], is_lenient: bool) -> str:
        def opening(kind: str) -> str:
            return self._words(dict(tags.typed).get(kind, tags.opening).replace(KEY, key))

        closing, types = tags.closing.replace(KEY, key), Expected.of([schema], root).types
        if "string" in types and (closing or len(tags.quote) > 1):
            try:
                text, is_nullable = _text_of(schema, root)
            except _NotInTagsError:
                if closing:
                    raise
            else:
                options = [f"{opening('string')} {self._words(tags.quote)} {self._text(text, closing or tags.quote)}"]
                if is_nullable:
                    options.append(f"{opening('null')} {self._ending_with(_quoted('null'), closing)}")
                return self._named(" | ".join(options))
        kinds = {"number" if kind == "integer" else kind for kind in types} or {"object"}
        value = self._json(_standing_alone(schema, root), is_lenient=is_lenient)
        return self._named(f"({' | '.join(sorted(set(map(opening, kinds))))}) {value} {self._words(closing)}")

    def _text(self, text: str, closing: str) -> str:
        """A `text` that does not hold `closing`, and then that."""
        return self._ending_with(f"({text}) & ~/{_ANYTHING}{_regex(closing.strip())}{_ANYTHING}/", closing)

    def _ending_with(self, terminal: str, closing: str) -> str:
        """One lexeme with the plain start of `closing`, or it would run on into that."""
        plain = self._special.split(closing)[0]
        lexeme = self._named(f"({terminal}) {_quoted(plain) * bool(plain)}", "TEXT")
        return f"{lexeme} {self._words(closing.removeprefix(plain))}"

    def _json(self, schema: dict[str, Any], *, is_lenient: bool) -> str:
        options = _ON_ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        return self._named(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _up_to(self, ending: str, text: str = "ANY") -> str:
        """A `text`, and then `ending`."""
        plain = self._special.split(ending)[0]
        start = self._named(f"{text} {_quoted(plain)}", attributes="[lazy]") if plain else text
        return f"{start} {self._literal(ending.removeprefix(plain))}"

    def _literal(self, text: str) -> str:
        return " ".join(map(self._lexeme, filter(None, self._special.split(text))))

    def _words(self, text: str) -> str:
        pieces = self._special.split(text)
        words = [
            word
            for number, piece in enumerate(pieces)
            for word in ([piece] if number % 2 else re.findall(r"\w+|.", piece, re.DOTALL))
        ]
        return " ".join(map(self._lexeme, words))

    def _lexeme(self, text: str) -> str:
        if text in self._special_ids:  # A special token can be matched only by its id.
            return f"<[{self._special_ids[text]}]>"
        return "ID" if text == ID else _quoted(text)

    def _named(self, body: str, kind: str = "rule", attributes: str = "") -> str:
        """The name of a rule, or in capitals of a terminal. Each is written once."""
        if (key := kind + attributes + body) not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self._rules.append(f"{self._names[key]}{attributes}: {body}")
        return self._names[key]


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """A function takes the arguments that it lists, unless it says that it takes others."""
    is_listed = "properties" in tool.parameters or not tool.parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
    return {"type": "object"} | ({"additionalProperties": False} if is_listed else {}) | tool.parameters


def _standing_alone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """An argument's schema, with the definitions that it may refer to."""
    if not isinstance(schema, dict):
        raise _NotInTagsError
    bare = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    if '"$ref"' not in json.dumps(bare):
        return bare
    whole = {"allOf": [bare]} | {name: root[name] for name in _DEFINITIONS if name in root}
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(whole)):
        raise _NotInTagsError
    return whole


def _text_of(schema: Any, root: dict[str, Any], depth: int = 0) -> tuple[str, bool]:
    """The terminal for a string that is written without quotes, and whether null may stand in its place."""
    if not isinstance(schema, dict) or depth > 8:
        raise _NotInTagsError
    keywords = schema.keys() - _NOTES
    if keywords == {"$ref"}:
        return _text_of(followed(schema["$ref"], root), root, depth + 1)
    if keywords == {"anyOf"} and isinstance(options := schema["anyOf"], list):
        if len(texts := [one for one in options if one != {"type": "null"}]) != 1:
            raise _NotInTagsError
        text, is_nullable = _text_of(texts[0], root, depth + 1)
        return text, is_nullable or len(options) > 1
    if (kind := schema.get("type", "string")) not in ("string", ["string"], ["string", "null"], ["null", "string"]):
        raise _NotInTagsError
    if keywords - {"type"} in ({"enum"}, {"const"}):
        values = Expected([schema], root).constants
        if not {"string"} <= set(map(type_of, values)) <= {"string", "null"}:
            raise _NotInTagsError
        return " | ".join(_quoted(one) for one in values if one is not None), None in values and "null" in kind
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not (keywords <= {"type", "minLength", "maxLength"} and re.fullmatch(r"\d+,\d*", f"{least},{most}")):
        raise _NotInTagsError
    return f"/(?s:.{{{least},{most}}})/", "null" in kind


def _as_lark(grammar: str) -> str:
    """From GBNF, as llama.cpp takes it, or from Lark."""
    if len(grammar) > MAX_GRAMMAR_BYTES or grammar.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes or {_MAX_GBNF_RULES} rules")
    try:
        return any_to_lark(grammar)
    except RecursionError:
        raise
    except Exception as error:  # The translator raises no class of its own.
        raise ValueError(f"it is neither GBNF nor Lark: {str(error).splitlines()[0][:200]}") from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(text: str) -> str:
    """Matches just `text`. Slots are left as they are."""
    return "".join(one if one.isalnum() or one in SLOTS else f"\\x{{{ord(one):x}}}" for one in text)
