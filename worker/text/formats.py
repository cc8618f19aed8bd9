"""How a model writes its reasoning and its tool calls, as data.

`learning.py` learns a format from a chat template. Those listed here are for what templates do not show: the other ways
in which a family writes a call, and the families whose templates write none. Their texts are patterns (`scanner.py`).
"""

# ruff: noqa: RUF001  DeepSeek's markers have wide bars.

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from worker.text.scanner import ID, KEY, NAME, SKIP, TAG, words_of

# The name of any format that is not listed here.
LEARNED = "its own"
_OBJECT = re.compile(rf'([^{{{NAME}]*)\{{[^{{}}]*?"(\w+)":\s*"{NAME}",\s*"(\w+)":\s*')


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one: opening, value, closing, and any more after `between`."""

    opening: str
    closing: str = ""
    between: str = ""
    # Where the opening says what type the value has: that for each type but strings.
    typed: tuple[tuple[str, str], ...] = ()
    # Where there is no closing, values are literals as in Python, and a string stands between two of these.
    quote: str = ""
    # Where objects and lists are tags within tags: the key of a list's items.
    item: str = ""
    # What goes around a string that holds markup.
    escape: tuple[str, str] | None = None
    # The arguments come in the order of their names, and not of the schema.
    is_sorted: bool = False


@dataclass(frozen=True)
class Syntax:
    """One way to write calls: opening, head, arguments, tail, then any more after `between`, then closing."""

    opening: str
    head: str
    tail: str = ""
    between: str | None = None
    closing: str = ""
    # Without these, the arguments are a JSON object.
    tags: Tags | None = None
    # No marker says where it starts, so it counts only at the start of a message.
    is_anchored: bool = False

    @cached_property
    def as_object(self) -> tuple[str, str, str] | None:
        """If a call is one JSON object: what comes before that, and the keys of the name and of the arguments."""
        found = _OBJECT.fullmatch(self.head)
        return (found[1], found[2], found[3]) if found and not self.tags else None

    @cached_property
    def is_marked(self) -> bool:
        """Whether it has a tag. Without one, only the name of a tool tells a call from an answer."""
        return bool(re.search(r"<|\[[A-Z]", self.opening + self.head))


@dataclass(frozen=True)
class Format:
    name: str
    # All are read. A forced call is written in the first.
    calls: tuple[Syntax, ...]
    # What comes before and after reasoning.
    thought: tuple[str, str] | None = None
    # Some formats mark the answer too. `bridge` leads from an answer to a call.
    answer_start: str = ""
    answer_end: str = ""
    bridge: str = ""
    # An answer comes before the calls even when it is empty.
    always_answers: bool = False
    # What else is read as the start of reasoning, as the start of an answer, and as the end of a message.
    other_thoughts: tuple[str, ...] = ()
    other_starts: tuple[str, ...] = ()
    other_breaks: tuple[str, ...] = ()
    # Tokens that end a turn, beside the model's own.
    ends: tuple[str, ...] = ()
    # Tokens of the model that are part of these texts, and do not look like tags.
    tokens: tuple[str, ...] = ()

    @cached_property
    def breaks(self) -> tuple[str, ...]:
        """After one of these, a new message of the same reply may begin. The longest comes first."""
        found = {self.answer_end, self.bridge, *self.other_breaks}
        return tuple(sorted(filter(words_of, found), key=lambda one: (-len(one), one)))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The texts that mark its calls and thoughts. Those that are special tokens are kept in a reply's text."""
        return tuple(dict.fromkeys([*TAG.findall("\n".join(texts_of(self))), *self.tokens]))

    def within_answer(self) -> "Format":
        """For a reply whose answer the prompt has begun."""
        return dataclasses.replace(self, thought=None, answer_start="", always_answers=False)

    def after(self, prompt: str) -> tuple["Format", bool]:
        """For the reply to `prompt`; and whether that starts inside a thought."""
        ending = prompt.rstrip()
        if self.answer_start and prompt.endswith(self.answer_start):
            return self.within_answer(), False
        if not self.thought:
            return self, False
        # A template turns reasoning off by writing an empty thought.
        if ending.endswith(self.thought[1]) and not self.answer_start:
            return dataclasses.replace(self, thought=None), False
        return self, ending.endswith(self.thought[0])


def texts_of(data: object) -> Iterator[str]:
    """Every text in a format."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, tuple | Format | Syntax | Tags):
        for part in data if isinstance(data, tuple) else (getattr(data, one.name) for one in dataclasses.fields(data)):
            yield from texts_of(part)


_NAMED = f'{{"name": "{NAME}", "arguments": '
_BARE = Syntax("", f'{{"name": "{NAME}", "parameters": ', "}", is_anchored=True)
_MISTRAL_NAMES = Syntax("", f"[TOOL_CALLS]{NAME}[ARGS]", between="")
_MISTRAL_IDS = Syntax("", f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", between="")
_MISTRAL_LISTS = Syntax("[TOOL_CALLS][", _NAMED, "}", ", ", "]")

HERMES = Format(
    "Hermes",
    (
        Syntax("", f"<tool_call>\n{_NAMED}", "}\n</tool_call>", "\n"),
        Syntax(
            "",
            f"<tool_call>\n<function={NAME}>",
            "\n</function>\n</tool_call>",
            "\n",
            tags=Tags(f"\n<parameter={KEY}>\n", "\n</parameter>"),
        ),
        Syntax(
            "",
            f"<tool_call>{NAME}",
            "</tool_call>",
            "",
            tags=Tags(f"<arg_key>{KEY}</arg_key><arg_value>", "</arg_value>"),
        ),
    ),
)
LLAMA3 = Format(
    "Llama 3", (_BARE, dataclasses.replace(_BARE, opening=";")), other_breaks=("<|python_tag|>",), ends=("<|eom_id|>",)
)
MISTRAL = Format("Mistral", (_MISTRAL_NAMES, _MISTRAL_IDS, _MISTRAL_LISTS))
GLM4 = Format(
    "GLM-4",
    (Syntax("", f"{NAME}\n", between="<|assistant|>", is_anchored=True),),
    bridge="<|assistant|>",
    other_starts=("\n",),
    ends=("<|observation|>",),
)
HARMONY = Format(
    "Harmony",
    (
        Syntax("", f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>", is_anchored=True),
        Syntax("", f"{SKIP}to=functions.{NAME}{SKIP}<|message|>", is_anchored=True),
        Syntax("", f"{SKIP}to={NAME}{SKIP}<|message|>", is_anchored=True),
    ),
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer_start="<|channel|>final<|message|>",
    other_thoughts=(f"{SKIP}analysis{SKIP}<|message|>",),
    other_starts=(f"{SKIP}<|message|>",),
    other_breaks=("<|end|>", "<|call|>"),
    ends=("<|call|>", "<|return|>"),
)

# A listed format is suggested by a string in a chat template. The first match wins.
_SIGNS = {
    "<|channel|>": HARMONY,
    "<tool_call>": HERMES,
    "[ARGS]": MISTRAL,
    "[TOOL_CALLS]": Format("Mistral", (_MISTRAL_LISTS, _MISTRAL_NAMES, _MISTRAL_IDS)),
    "<|start_header_id|>ipython": LLAMA3,
    "<|python_tag|>": LLAMA3,
    "[gMASK]": GLM4,
}
_PYTHON = Syntax(
    "<|tool_call_start|>[", f"{NAME}(", ")", ", ", "]<|tool_call_end|>", Tags(f"{KEY}=", "", ", ", quote='"')
)
# Calls that models write though their templates do not, by a string in the template or a token in the vocabulary.
_UNSHOWN = {
    "<|tool_call_start|>": _PYTHON,  # LFM2
    "List of tools: ": _PYTHON,
    "<|tool_calls_section_begin|>": Syntax(  # Kimi K2
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>functions.{NAME}:{ID}<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "<｜tool▁calls▁begin｜>": Syntax(  # DeepSeek R1
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",
        "\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁end｜>",
    ),
    "<|tool_call|>": Syntax("<|tool_call|>[", _NAMED, "}", ", ", "]"),  # Granite 3
    "functools[": Syntax("functools[", _NAMED, "}", ", ", "]"),  # FireFunction
}


class _Thought(NamedTuple):
    opening: str
    closing: str
    # What the answer after it stands between.
    around_answer: tuple[str, str] | None = None


# Many templates drop past reasoning, and so do not show how it is written. A row's closing markers are its sign.
_THOUGHTS = (
    _Thought("<think>", "</think>", ("<response>", "</response>")),
    _Thought("<think>", "</think>", ("<answer>\n", "</answer>")),
    _Thought("<think>", "</think>"),
    _Thought("◁think▷", "◁/think▷"),
    _Thought("[THINK]", "[/THINK]"),
    _Thought("<|channel>thought", "<channel|>"),
    _Thought("<|inner_prefix|>", "<|inner_suffix|>"),
    _Thought("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("\n", "[END FINAL RESPONSE]")),
    _Thought("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)


def known_format(template: str) -> Format | None:
    return next((known for sign, known in _SIGNS.items() if sign in template), None)


def unshown_calls(template: str, is_token: Callable[[str], bool]) -> tuple[Syntax, ...]:
    return tuple(dict.fromkeys(one for sign, one in _UNSHOWN.items() if sign in template or is_token(sign)))


def with_thought(known: Format, template: str, is_token: Callable[[str], bool]) -> Format:
    """With the listed markers of reasoning that the template or the vocabulary has, unless it has its own."""
    for opening, closing, around in () if known.thought else _THOUGHTS:
        if all(sign in template or is_token(sign) for sign in (closing, *(around or ())[1:])):
            starts, breaks = (*known.other_starts, *(around or ())[:1]), (*known.other_breaks, *(around or ())[1:])
            return dataclasses.replace(known, thought=(opening, closing), other_starts=starts, other_breaks=breaks)
    return known
