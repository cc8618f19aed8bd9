"""Renders small turns through a chat template, to see what its model writes."""

import json
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from worker.text.profile import Chat, TextProfile
from worker.text.scanner import TAG

Call = tuple[str, dict[str, Any]]

TEXT, THOUGHT, VALUE = "ProbeText", "ProbeThought", "ProbeValue"
IDS = ("probeid00", "probeid01")
FIRST, SECOND = NAMES = ("probe_one", "probe_two")
_QUESTION = "ProbeQuestion"
KEYS = ("probe_a", "probe_b")
CALL: Call = (FIRST, {KEYS[0]: VALUE})
# Templates differ in what they call reasoning, and in what turns it on.
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THINKING_ON = {"enable_thinking": True, "thinking": True}


def tools_with(properties: dict[str, Any]) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": properties, "required": []}
    functions = [{"name": name, "description": "A probe.", "parameters": parameters} for name in NAMES]
    return [{"type": "function", "function": function} for function in functions]


class Probe:
    """Renders a turn of the assistant, and gives the part of it that the model would write."""

    def __init__(self, profile: TextProfile) -> None:
        self._profile = profile
        self._tokens = sorted(filter(str.strip, profile.vocabulary.added_tokens), key=lambda one: (-len(one), one))
        self._tools = tools_with({key: {"type": "string", "description": "A probe."} for key in KEYS})
        # Some templates refuse any tool.
        self._tools = self._tools if self._render([], {}) is not None else []
        self._ends = [text for token in profile.eos_ids if (text := profile.vocabulary.decode([token]))]
        # What a prompt ends with, where reasoning is left as it is and where it is on.
        self.prompts = [self._render([], options) or "" for options in ({}, _THINKING_ON)]
        # Some templates insist on a field for reasoning, and some on arguments as JSON text.
        self._usual_fields, self._takes_text = dict[str, str](), False
        if self.turn(TEXT) is None:
            self._usual_fields = {"reasoning_content": ""}
        turn = self.turn(calls=[CALL]) or ""
        self._takes_text = FIRST not in turn or f"{{'{KEYS[0]}'" in turn
        # What follows an answer.
        self.ending = self.reply(TEXT).partition(TEXT)[2].strip()

    def turn(self, text: str = "", calls: Iterable[Call] = (), thought: str = "") -> str | None:
        """All that follows the user's words. None if the template refuses it."""
        message: dict[str, Any] = {"role": "assistant", "content": text, **self._usual_fields}
        for number, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments) if self._takes_text else arguments}
            call = {"id": IDS[number], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if thought:
            return self._render([message | dict.fromkeys(_THOUGHT_FIELDS, thought)], _THINKING_ON)
        return self._render([message], {})

    def reply(self, text: str = "", calls: Iterable[Call] = (), thought: str = "") -> str:
        """The turn from where the prompt ends, up to a token that would end the reply."""
        turn, prompt = self.turn(text, calls, thought) or "", self.prompts[bool(thought)]
        shared = self.common_start(turn, prompt)
        reply = turn[len(shared) :]
        # The prompt may go on where a past turn does not, as with an empty thought, and then meet it again.
        last = [atom for atom in self.atoms(prompt[len(shared) :]) if TAG.fullmatch(atom)][-1:]
        if last and not thought and last[0] in re.split("Probe|probe_", reply)[0]:
            reply = reply.partition(last[0])[2]
        return min((reply.partition(end)[0] for end in self._ends), key=len, default=reply)

    def stop(self, *, is_answer_marked: bool) -> str:
        """The text that ends a turn, where no token is known to. A marked answer has tags of its own before that."""
        if not is_answer_marked:
            return self.ending
        return last_tag(self.ending) if (self.turn(TEXT) or "").rstrip().endswith(TEXT + self.ending) else ""

    def is_token(self, text: str) -> bool:
        return self._profile.vocabulary.id_of(text) is not None

    def tokens_in(self, text: str) -> list[str]:
        """The vocabulary's added tokens, such as its special ones. The longest comes first."""
        return [token for token in self._tokens if token in text]

    def atoms(self, text: str) -> list[str]:
        """Tokens, tags, words and other characters. Texts are compared by these, so that none is cut in two."""
        return re.findall("|".join([*map(re.escape, self.tokens_in(text)), TAG.pattern, r"\w+", "."]), text, re.DOTALL)

    def common_start(self, one: str, other: str) -> str:
        return "".join(_shared(self.atoms(one), self.atoms(other)))

    def common_end(self, one: str, other: str) -> str:
        shared = "".join(_shared(self.atoms(one)[::-1], self.atoms(other)[::-1])[::-1])
        return shared.lstrip('">')  # These close what came before.

    def _render(self, turns: list[dict[str, Any]], options: dict[str, Any]) -> str | None:
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        chat = Chat(messages, tools=self._tools, options=options, adds_generation_prompt=not turns)
        assert self._profile.chat_template
        try:
            prompt = self._profile.chat_template(chat)
        except Exception:  # A template is a program, and refuses a chat with any exception it likes.
            return None
        return prompt.rpartition(_QUESTION)[2] if _QUESTION in prompt else None


def shows_calls(probe: Probe) -> bool:
    """A template that only prints the API's own structure shows nothing of how its model writes a call."""
    reply = probe.reply(calls=[CALL])
    return FIRST in reply and not re.search(r"""["']function["']: ?\{""", reply)


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def last_tag(text: str) -> str:
    found = re.search(rf"({TAG.pattern})\s*\Z", text)
    return found[1] if found else ""
