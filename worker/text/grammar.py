"""Constraints on a reply, enforced token by token by llguidance."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from shared.errors import Code, RequestError
from shared.jobs import Constraint, GenerateJob, Tool
from worker.text.formats import Format
from worker.text.grammar_trial import try_apart
from worker.text.vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 256 * 1024
# Up to these sizes a grammar is quick and safe to compile. The time for patternProperties is cubic in their number.
_SMALL_BYTES = 8192
_SMALL_BYTES_WITH_PATTERNS = 1024
# With free white space, a small model can fill its whole reply with it.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher, ends: frozenset[int], field: str) -> None:
        """`field` is that of the request which asked for it."""
        self._matcher, self._ends, self._field = matcher, ends, field

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._ends, self._field)

    def advance(self, token: int) -> None:
        if self._matcher.consume_token(token):
            return
        if "doesn't satisfy the grammar" in (cause := _cause(self._matcher)):  # The engine's mistake.
            raise ValueError(f"its constraint cannot be followed any further ({cause})")
        # Some of llguidance's limits are met only when a reply reaches that part of its grammar.
        raise _refusal(self._field, cause)

    def allowed(self, after: list[int]) -> bytes:
        return self._mask_after(after, self._matcher.compute_logit_bias)

    def allowed_bits(self, after: list[int]) -> bytes:
        return self._mask_after(after, self._matcher.compute_bitmask)

    def count_allowed(self, tokens: list[int]) -> int:
        count = self._matcher.validate_tokens(list(takewhile(lambda token: token not in self._ends, tokens)))
        # llguidance's own count leaves out an end token that follows a grammar's last.
        return count + (
            count < len(tokens) and tokens[count] in self._ends and bool(self.allowed(tokens[:count])[tokens[count]])
        )

    def draft(self, otherwise: list[int]) -> list[int]:
        draft = self._matcher.compute_ff_tokens() or otherwise[: self.count_allowed(otherwise)]
        return [] if self._ends.intersection(draft) else draft

    def _mask_after(self, tokens: list[int], compute: Callable[[], bytes]) -> bytes:
        self._matcher.consume_tokens(tokens)
        mask = compute()
        self._matcher.rollback(len(tokens))
        return mask


class Grammars:
    """Compiles grammars for one model. Compiling is slow but releases the GIL, so other threads go on."""

    def __init__(self, vocabulary: Vocabulary, ends: frozenset[int], vocab_size: int) -> None:
        """Building llguidance's tokeniser holds the GIL for up to a second, so do this while the model loads."""
        self._vocabulary, self._ends = vocabulary, ends
        self._compile = lru_cache(32)(self._compile_anew)
        self._tokenizer: LLTokenizer | None = None
        with suppress(ValueError):
            size, eos = max(vocab_size, vocabulary.size), sorted(token for token in ends if token < vocab_size)
            self._tokenizer = LLTokenizer(vocabulary.as_json(), n_vocab=size, eos_token=eos)

    def for_job(self, job: GenerateJob, own: Format, *, is_thinking: bool) -> Grammar:
        """The job's grammar at its start. It is cached, so the caller must copy it for each choice."""
        field = job.constraint.field if job.constraint else "tools"
        try:
            source = _Writer(own, self._special_ids(own)).write(job, is_thinking)
            if len(source) > MAX_GRAMMAR_BYTES:
                raise ValueError(f"it takes {len(source)} bytes, over the limit of {MAX_GRAMMAR_BYTES}")
        except ValueError as error:
            raise _refusal(field, str(error)) from None
        except RecursionError:
            raise _refusal(field, "it is nested too deeply") from None
        if isinstance(compiled := self._compile(source), str):
            raise _refusal(field, compiled)
        return Grammar(compiled, self._ends, field)

    def _special_ids(self, own: Format) -> dict[str, int]:
        """The format's markers that are special tokens. A grammar can match those only by id, not by their text."""
        ids = {marker: self._vocabulary.id_of(marker) for marker in own.markers}
        return {
            text: token for text, token in ids.items() if token is not None and self._tokens().is_special_token(token)
        }

    def _tokens(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise ValueError("llguidance cannot read this model's tokeniser")
        return self._tokenizer

    def _compile_anew(self, source: str) -> LLMatcher | str:
        """Or why it cannot be, so that a refusal is cached too."""
        try:
            tokens = self._tokens()
            if not _is_small(source):
                try_apart(source, tokens.vocab_size)
            matcher = LLMatcher(tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            return str(error)
        matcher.compute_bitmask()  # The first mask is the slow one, and shows a grammar that matches nothing.
        if matcher.is_error():
            return _cause(matcher)
        # If what every reply begins with already meets a limit, a stream too can be refused with a real 400.
        opening = matcher.deep_copy()
        if forced := opening.compute_ff_bytes():
            opening.try_consume_tokens(tokens.tokenize_bytes(forced))
            opening.compute_bitmask()
        return _cause(opening) if opening.is_error() else matcher


def may_be_slow(job: GenerateJob) -> bool:
    """Whether the job has a grammar that could take seconds to compile."""
    if not (job.is_bound or any(tool.strict for tool in job.tools)):
        return False
    try:
        return not _is_small(msgspec.json.encode([job.constraint, [tool.parameters for tool in job.tools]]).decode())
    except RecursionError:
        return False  # It is refused at once.


def needs_grammar(job: GenerateJob, own: Format) -> bool:
    """An optional call of a strict tool can be constrained only if the format marks where a call starts."""
    is_strict = bool(own.opening) and any(tool.strict for tool in job.tools)
    return job.is_bound or is_strict


class _Writer:
    """Writes a job's grammar, in llguidance's form of Lark."""

    def __init__(self, own: Format, special_ids: dict[str, int]) -> None:
        self._own, self._special_ids = own, special_ids
        self._rules = ["ANY: /(?s:.*)/"]

    def write(self, job: GenerateJob, is_thinking: bool) -> str:
        own, options = self._own, []
        if job.tool_choice != "required":
            options.append(f"{self._literal(own.answer_start)} {self._answer(job.constraint)}")
        if job.tools:
            may_talk = not job.is_bound and not own.answer_start
            opening = self._up_to("talk", own.opening) if may_talk else self._literal(own.opening)
            options.append(f"{opening} {self._calls(job)}")
        thought = ""
        if own.thought:
            thought = self._up_to("thought", own.thought[1]) + ("" if own.answer_start else r" /\n{1,2}/?")
            thought = thought if is_thinking else f"({self._literal(own.thought[0])} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _answer(self, constraint: Constraint | None) -> str:
        if constraint is None:
            return "ANY"
        if constraint.kind == "json":
            return self._json("answer", constraint.value, is_lenient=False)
        if constraint.kind == "choice":
            self._rules.append(f"CHOICE: {' | '.join(json.dumps(one, ensure_ascii=False) for one in constraint.value)}")
            return "CHOICE"
        unanchored = re.sub(r"^\^|(?<!\\)\$$", "", constraint.value)  # It has to match the whole reply in any case.
        return f"/{regex_to_lark(unanchored, 'd')}/"

    def _calls(self, job: GenerateJob) -> str:
        own, calls = self._own, []
        for number, tool in enumerate(job.tools):
            if job.forced_tool in (None, tool.name):
                arguments = self._json(f"arguments{number}", _arguments_schema(tool), is_lenient=not tool.strict)
                calls.append(f"{self._literal(own.head.replace('NAME', tool.name))} {arguments}")
        self._rules.append(f"call: ({' | '.join(calls)}) {self._literal(own.tail)}")
        more = (
            f"({self._literal(own.between)} call)*"
            if own.between and job.parallel_calls and not job.forced_tool
            else ""
        )
        return f"call {more} {self._literal(own.closing)}"

    def _json(self, name: str, schema: dict[str, Any], *, is_lenient: bool) -> str:
        options = _ON_ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        self._rules.append(f"{name}: %json {json.dumps(schema | {'x-guidance': options})}")
        return name

    def _up_to(self, name: str, ending: str) -> str:
        """Any text, and then `ending`."""
        if ending.startswith(tuple(self._special_ids)):
            return f"ANY {self._literal(ending)}"
        self._rules.append(f"{name}[lazy]: ANY {json.dumps(ending)}")
        return name

    def _literal(self, text: str) -> str:
        special = "|".join(map(re.escape, self._special_ids))
        pieces = filter(None, re.split(f"({special})", text) if special else [text])
        return " ".join(
            f"<[{self._special_ids[one]}]>" if one in self._special_ids else json.dumps(one) for one in pieces
        )


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """A function takes the arguments that it lists, unless it says that it takes others."""
    is_listed = "properties" in tool.parameters or not tool.parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
    return {"type": "object"} | ({"additionalProperties": False} if is_listed else {}) | tool.parameters


def _is_small(source: str) -> bool:
    return len(source) <= (_SMALL_BYTES_WITH_PATTERNS if "patternProperties" in source else _SMALL_BYTES)


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: It cannot be enforced: {cause}.", field)


def _cause(matcher: LLMatcher) -> str:
    first = matcher.get_error().strip().partition("\n")[0]
    if "Current row has" in first:
        return "it allows too many alternatives at one point, as an object of over 500 optional properties does"
    return re.sub(r"^at \d+\(\d+\): ", "", first)[:300].rstrip(".")
