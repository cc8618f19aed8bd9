"""Learns a model's format from its chat template, by rendering small turns and seeing what goes around their texts."""

import dataclasses
import json
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from worker.text.formats import LEARNED, Format, Syntax, Tags, with_thought
from worker.text.profile import Chat, TextProfile
from worker.text.scanner import ID, KEY, NAME, TAG, words_of

Call = tuple[str, dict[str, Any]]

TEXT, THOUGHT = "ProbeText", "ProbeThought"
FIRST, SECOND = NAMES = ("probe_one", "probe_two")
_QUESTION, _VALUE, _NUMBER = "ProbeQuestion", "ProbeValue", 7391
_KEYS = ("probe_a", "probe_b")
_CALL: Call = (FIRST, {_KEYS[0]: _VALUE})
_SAMPLES = {"number": _NUMBER, "boolean": True, "null": None, "array": [_NUMBER], "object": {"probe_c": _NUMBER}}
# Templates differ in what they call reasoning, and in what turns it on.
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_SLOTS = {"probe_one": NAME, "probe_two": NAME, "probe_a": KEY, "probe_b": KEY, "probeid00": ID, "probeid01": ID}


def tools_with(properties: dict[str, Any]) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": properties, "required": []}
    functions = [{"name": name, "description": "A probe.", "parameters": parameters} for name in NAMES]
    return [{"type": "function", "function": function} for function in functions]


class Probe:
    """Renders a turn of the assistant, and gives the part of it that the model would write."""

    def __init__(self, profile: TextProfile) -> None:
        self._profile = profile
        self._tools = tools_with({key: {"type": "string", "description": "A probe."} for key in _KEYS})
        # Some templates refuse any tool.
        self._tools = self._tools if self._render([], {}) is not None else []
        self._ends = [text for token in profile.eos_ids if (text := profile.vocabulary.decode([token]))]
        # What a prompt ends with, where reasoning is left as it is and where it is on.
        self.prompts = [self._render([], options) or "" for options in ({}, _THINKING_ON)]
        # Some templates insist on a field for reasoning, and some on arguments as JSON text.
        self._usual_fields, self._takes_text = dict[str, str](), False
        if self.turn(TEXT) is None:
            self._usual_fields = {"reasoning_content": ""}
        turn = self.turn(calls=[_CALL]) or ""
        self._takes_text = FIRST not in turn or f"{{'{_KEYS[0]}'" in turn
        # What follows an answer.
        self.ending = self.reply(TEXT).partition(TEXT)[2].strip()

    def turn(self, text: str = "", calls: Iterable[Call] = (), thought: str = "") -> str | None:
        """All that follows the user's words. None if the template refuses it."""
        message: dict[str, Any] = {"role": "assistant", "content": text, **self._usual_fields}
        for number, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments) if self._takes_text else arguments}
            call = {"id": f"probeid0{number}", "type": "function", "function": function}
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
        return _last_tag(self.ending) if (self.turn(TEXT) or "").rstrip().endswith(TEXT + self.ending) else ""

    def is_token(self, text: str) -> bool:
        return self._profile.vocabulary.id_of(text) is not None

    def tokens_in(self, text: str) -> list[str]:
        """The vocabulary's added tokens, such as its special ones."""
        vocabulary = self._profile.vocabulary
        ids = dict.fromkeys(vocabulary.encode(text, add_special_tokens=False))
        pieces = (vocabulary.piece(token).decode(errors="replace") for token in ids)
        return [piece for piece in pieces if piece.strip() and self.is_token(piece)]

    def atoms(self, text: str) -> list[str]:
        """Tokens, tags, words and other characters. Texts are compared by these, so that none is cut in two."""
        tokens = sorted(self.tokens_in(text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), TAG.pattern, r"\w+", "."]), text, re.DOTALL)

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
        text = prompt if isinstance(prompt, str) else self._profile.vocabulary.decode(prompt)
        return text.rpartition(_QUESTION)[2] if _QUESTION in text else None


def shows_calls(probe: Probe) -> bool:
    """A template that only prints the API's own structure shows nothing of how its model writes a call."""
    reply = probe.reply(calls=[_CALL])
    return FIRST in reply and not re.search(r"""["']function["']: ?\{""", reply)


class Learner:
    """Guesses a format. Whether the guess is right shows when the template's turns are read back with it."""

    def __init__(self, probe: Probe, source: str) -> None:
        self._probe = probe
        before = probe.reply(TEXT).partition(TEXT)[0] if TEXT in probe.reply(TEXT) else ""
        thought = self._find_thought(before)
        # How the model marks its thoughts and its answers: the format without its calls.
        self.frame = with_thought(Format(LEARNED, (), thought), source, probe.is_token)
        start = self._past_thought(before).lstrip("\n")
        # A template that shows neither thoughts nor calls may just lack a generation prompt.
        if start.strip() and (thought or shows_calls(probe)):
            end = probe.ending
            breaks = (end.removesuffix(probe.stop(is_answer_marked=True)), _first_element(end), *(thought or ())[1:])
            self.frame = dataclasses.replace(self.frame, answer_start=start, answer_end=end, other_breaks=breaks)

    def format(self) -> Format | None:
        """None if its calls have no shape that `Syntax` can describe."""
        try:
            return self._with_calls()
        except ValueError:
            return None

    def _find_thought(self, before_answer: str) -> tuple[str, str] | None:
        probe = self._probe
        reply, following, lead = probe.reply(TEXT, thought=THOUGHT), TEXT, before_answer
        if THOUGHT not in reply:  # Some templates keep reasoning only beside a call.
            reply, following = probe.reply(calls=[_CALL], thought=THOUGHT), FIRST
            lead = probe.reply(calls=[_CALL]).partition(FIRST)[0]
        found = re.match(f"(.*){THOUGHT}(.*?){following}", reply, re.DOTALL)
        if not found or "reasoning_content" in reply:  # A template may just print the whole message.
            return None
        opening, closing = found.groups()
        # What also comes before an answer without reasoning is no part of the closing, unless that leaves none.
        shared = probe.common_end(closing, lead)
        if closing.removesuffix(shared).strip():
            closing = closing.removesuffix(shared)
        elif following == FIRST or len(TAG.findall(closing)) > 1:
            closing = _first_element(closing)
        if not opening.strip():  # The prompt has opened it.
            prompt = probe.prompts[1].rstrip().removesuffix(closing.strip())
            opening = prompt[len(probe.common_start(prompt, probe.turn(TEXT, thought=THOUGHT) or "")) :]
            opening = opening.strip() or "".join(probe.atoms(prompt.rstrip())[-len(probe.atoms(closing.strip())) :])
        return (opening.strip("\n"), closing.strip()) if opening.strip() and closing.strip() else None

    def _past_thought(self, before: str) -> str:
        """Many templates write an empty thought where there was none."""
        return before.rpartition(self.frame.thought[1])[2] if self.frame.thought else before

    def _calls(self, *calls: Call, text: str = "") -> str:
        """The reply as a pattern, from its first call to the end of its last."""
        before, name, after = self._probe.reply(text, calls).partition(FIRST)
        reply = (before.partition(TEXT)[2] if text else self._past_thought(before).lstrip("\n")) + name + after
        reply = re.sub("|".join(_SLOTS), lambda found: _SLOTS[found[0]], reply)
        reply = re.sub(r'(?<=[":])[012](?=["<])', ID, reply)  # The call's number.
        stop = self._probe.stop(is_answer_marked=bool(self.frame.answer_start))
        return reply.rstrip().removesuffix(stop).rstrip()

    def _with_calls(self) -> Format:
        probe, own, one = self._probe, self.frame, self._calls(_CALL)
        if found := re.search(rf'\{{\s*"{KEY}":\s*"{_VALUE}"\s*\}}', one):
            tags, start, end = None, one[: found.start()], one[found.end() :]
        else:
            tags, start, end = self._tags(one)
        lead, named = start[: start.index(NAME)], start[start.index(NAME) :]
        syntax = Syntax("", start, end, tags=tags)
        two = self._calls(_CALL, (SECOND, _CALL[1]))
        body = one.removeprefix(lead).removesuffix(end)
        if two.count(body) == 2:
            joint = two.split(body)[1]
            before_name = probe.common_end(lead, joint)
            tail = probe.common_start(joint.removesuffix(before_name), end).rstrip()
            between = joint.removesuffix(before_name).removeprefix(tail)
            syntax = Syntax(lead.removesuffix(before_name), before_name + named, tail, between, end[len(tail) :], tags)
        # Some models end a turn that has calls with a token of its own.
        usual, end = _last_tag(probe.turn(TEXT) or ""), _last_tag(probe.turn(calls=[_CALL]) or "")
        if usual not in ("", end) and syntax.closing.strip() == end != "":
            own = dataclasses.replace(own, ends=(end,))
            syntax = dataclasses.replace(syntax, closing="") if probe.is_token(end) else syntax
        return self._placed(own, syntax)

    def _placed(self, own: Format, syntax: Syntax) -> Format:
        """With what says where its calls may start."""
        if own.answer_start:
            own = dataclasses.replace(own, always_answers=syntax.opening.startswith(own.answer_start))
            syntax = dataclasses.replace(syntax, opening=syntax.opening.removeprefix(own.answer_start))
            before, has_text, _ = self._probe.reply(TEXT, [_CALL]).partition(TEXT)
            lead = (syntax.opening + syntax.head).partition(NAME)[0]
            if has_text and FIRST not in before:
                bridge = self._calls(_CALL, text=TEXT).partition(NAME)[0].removesuffix(lead)
                starts = {self._past_thought(before)} - {own.answer_start, ""}
                own = dataclasses.replace(own, bridge=bridge, other_starts=tuple(starts))
        first = words_of(syntax.opening + syntax.head)[0]
        has_marker = TAG.search(first) or not (own.answer_start or first[0] in (NAME, "{", "["))
        is_anchored = bool(own.bridge.strip()) or not has_marker
        return dataclasses.replace(own, calls=(dataclasses.replace(syntax, is_anchored=is_anchored),))

    def _tags(self, one: str) -> tuple[Tags, str, str]:
        """How arguments are written one by one, and what comes before and after them."""
        probe = self._probe
        before, after = one.split(_VALUE)
        _, joint, _ = self._calls((FIRST, dict.fromkeys(_KEYS, _VALUE))).split(_VALUE)
        opening = probe.common_end(before, joint)
        closing = probe.common_start(joint.removesuffix(opening), after).rstrip()
        between = joint.removesuffix(opening).removeprefix(closing)
        start, end = before.removesuffix(opening), after.removeprefix(closing)
        if KEY not in opening or not closing:
            raise ValueError("no tags")

        def written(value: Any) -> str:
            return self._calls((FIRST, {_KEYS[0]: value})).removeprefix(start).removesuffix(end)

        backwards = probe.reply(calls=[(FIRST, dict.fromkeys(reversed(_KEYS), _VALUE))])
        tags = Tags(opening, closing, between, is_sorted=backwards.index(_KEYS[0]) < backwards.index(_KEYS[1]))
        if not written(_NUMBER).endswith(closing):  # The closing is only a string's quote.
            return (
                dataclasses.replace(tags, opening=opening.removesuffix(closing), closing="", quote=closing),
                start,
                end,
            )
        around = written(f"{_VALUE}<\n{_VALUE}").removeprefix(opening).removesuffix(closing).split(_VALUE)
        if around[0] and around[-1]:
            tags = dataclasses.replace(tags, escape=(around[0], around[-1]))
        item = re.escape(opening).replace(KEY, r"(\w+)")
        if found := re.match(re.escape(opening) + item, written([_NUMBER])):
            return dataclasses.replace(tags, item=found[1]), start, end
        if written(_NUMBER).startswith(opening):
            return tags, start, end
        typed = {name: written(value).rpartition(json.dumps(value))[0] for name, value in _SAMPLES.items()}
        return dataclasses.replace(tags, typed=tuple(item for item in typed.items() if item[1])), start, end


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _last_tag(text: str) -> str:
    found = re.search(rf"({TAG.pattern})\s*\Z", text)
    return found[1] if found else ""


def _first_element(text: str) -> str:
    """Its first tag; or its first two, where they stand around a word."""
    found = re.match(rf"\s*(?:{TAG.pattern})(?:\w+(?:{TAG.pattern}))?", text)
    return found[0] if found else text
