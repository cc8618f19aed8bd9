"""Constraints on a reply, enforced token by token by llguidance."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shared.errors import Code, RequestError
from shared.jobs import GenerateJob, Tool
from worker.text.formats import Format
from worker.text.grammar_trial import try_apart
from worker.text.grammar_writer import MAX_GRAMMAR_BYTES as MAX_GRAMMAR_BYTES
from worker.text.grammar_writer import write_grammar
from worker.text.keywords import enforceable
from worker.text.vocabulary import Vocabulary

# Up to these sizes a grammar is quick and safe to compile. The time for patternProperties is cubic in their number.
_SMALL_BYTES = 8192
_SMALL_BYTES_WITH_PATTERNS = 1024


class _Mistake(str):
    """Why llguidance refuses a grammar. Unlike one that is too costly, its parts may be tried again one by one."""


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
            compiled = self._compile(self._source(job, own, is_thinking))
            if isinstance(compiled, _Mistake) and job.tools:
                job = msgspec.structs.replace(job, tools=[_enforceable(tool, job) for tool in job.tools])
                compiled = self._compile(self._source(job, own, is_thinking))
            if isinstance(compiled, str):
                blamed = self._blame(job, own) if isinstance(compiled, _Mistake) else None
                raise blamed or _refusal(field, compiled)
        except ValueError as error:
            raise _refusal(field, str(error)) from None
        except RecursionError:
            raise _refusal(field, "it is nested too deeply") from None
        return Grammar(compiled, self._ends, field)

    def _source(self, job: GenerateJob, own: Format, is_thinking: bool) -> str:
        return write_grammar(job, own, self._special_ids(own), is_thinking=is_thinking)

    def _blame(self, job: GenerateJob, own: Format) -> RequestError | None:
        """The refusal of a tool whose schema cannot be compiled even alone. It is found by halves."""

        def cause(tools: list[Tool]) -> str | None:
            alone = msgspec.structs.replace(job, tools=tools, constraint=None, tool_choice="required")
            return compiled if isinstance(compiled := self._compile(self._source(alone, own, False)), str) else None

        tools = [tool for tool in job.tools if job.forced_tool in (None, tool.name)]
        while len(tools) > 1:
            first, second = tools[: len(tools) // 2], tools[len(tools) // 2 :]
            tools = first if cause(first) else second
        found = cause(tools) if tools else None
        return _refusal("tools", f"in the tool {tools[0].name}, {found}") if found else None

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
            return _Mistake(_cause(matcher))
        # If what every reply begins with already meets a limit, a stream too can be refused with a real 400.
        opening = matcher.deep_copy()
        if forced := opening.compute_ff_bytes():
            opening.try_consume_tokens(tokens.tokenize_bytes(forced))
            opening.compute_bitmask()
        opening.rollback(0)  # Drafts need that, and some of Lark's options rule it out.
        return _Mistake(_cause(opening)) if opening.is_error() else matcher


def may_be_slow(job: GenerateJob) -> bool:
    """Whether the job has a grammar that could take seconds to compile."""
    if not needs_grammar(job):
        return False
    if job.constraint and job.constraint.kind == "grammar":
        return True
    try:
        return not _is_small(msgspec.json.encode([job.constraint, [tool.parameters for tool in job.tools]]).decode())
    except RecursionError:
        return False  # It is refused at once.


def needs_grammar(job: GenerateJob) -> bool:
    return job.is_bound or any(tool.strict for tool in job.tools)


def _enforceable(tool: Tool, job: GenerateJob) -> Tool:
    """Without the keywords that llguidance cannot take. A strict tool is refused for one."""
    if job.forced_tool not in (None, tool.name):
        return tool
    schema, dropped = enforceable(tool.parameters)
    if dropped and tool.strict:
        raise _refusal("tools", f"the strict tool {tool.name} has the keyword {dropped[0]}")
    return msgspec.structs.replace(tool, parameters=schema)


def _is_small(source: str) -> bool:
    if "%lark" in source:  # A client's own grammar can be harmful in a few bytes.
        return False
    return len(source) <= (_SMALL_BYTES_WITH_PATTERNS if "patternProperties" in source else _SMALL_BYTES)


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: It cannot be enforced: {cause}.", field)


def _cause(matcher: LLMatcher) -> str:
    first = matcher.get_error().strip().partition("\n")[0]
    if "Current row has" in first:
        return "it allows too many alternatives at one point, as an object of over 500 optional properties does"
    return re.sub(r"^at \d+\(\d+\): ", "", first)[:300].rstrip(".")
