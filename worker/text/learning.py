"""Learns a model's format from its chat template, by seeing what goes around the texts of a probe."""

import dataclasses
import json
import re
from typing import Any

from worker.text.formats import LEARNED, Format, Syntax, Tags, with_thought
from worker.text.probing import (
    CALL,
    FIRST,
    IDS,
    KEYS,
    NAMES,
    SECOND,
    TEXT,
    THOUGHT,
    VALUE,
    Call,
    Probe,
    last_tag,
    shows_calls,
)
from worker.text.scanner import ID, KEY, NAME, TAG, words_of

_NUMBER = 7391
_SAMPLES = {"number": _NUMBER, "boolean": True, "null": None, "array": [_NUMBER], "object": {"probe_c": _NUMBER}}
_SLOTS = dict.fromkeys(NAMES, NAME) | dict.fromkeys(KEYS, KEY) | dict.fromkeys(IDS, ID)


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
            reply, following = probe.reply(calls=[CALL], thought=THOUGHT), FIRST
            lead = probe.reply(calls=[CALL]).partition(FIRST)[0]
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
        probe, own, one = self._probe, self.frame, self._calls(CALL)
        if found := re.search(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}', one):
            tags, start, end = None, one[: found.start()], one[found.end() :]
        else:
            tags, start, end = self._tags(one)
        lead, named = start[: start.index(NAME)], start[start.index(NAME) :]
        syntax = Syntax("", start, end, tags=tags)
        two = self._calls(CALL, (SECOND, CALL[1]))
        body = one.removeprefix(lead).removesuffix(end)
        if two.count(body) == 2:
            joint = two.split(body)[1]
            before_name = probe.common_end(lead, joint)
            tail = probe.common_start(joint.removesuffix(before_name), end).rstrip()
            between = joint.removesuffix(before_name).removeprefix(tail)
            syntax = Syntax(lead.removesuffix(before_name), before_name + named, tail, between, end[len(tail) :], tags)
        # Some models end a turn that has calls with a token of its own.
        usual, end = last_tag(probe.turn(TEXT) or ""), last_tag(probe.turn(calls=[CALL]) or "")
        if usual not in ("", end) and syntax.closing.strip() == end != "":
            own = dataclasses.replace(own, ends=(end,))
            syntax = dataclasses.replace(syntax, closing="") if probe.is_token(end) else syntax
        return self._placed(own, syntax)

    def _placed(self, own: Format, syntax: Syntax) -> Format:
        """With what says where its calls may start."""
        if own.answer_start:
            own = dataclasses.replace(own, always_answers=syntax.opening.startswith(own.answer_start))
            syntax = dataclasses.replace(syntax, opening=syntax.opening.removeprefix(own.answer_start))
            before, has_text, _ = self._probe.reply(TEXT, [CALL]).partition(TEXT)
            lead = (syntax.opening + syntax.head).partition(NAME)[0]
            if has_text and FIRST not in before:
                bridge = self._calls(CALL, text=TEXT).partition(NAME)[0].removesuffix(lead)
                starts = {self._past_thought(before)} - {own.answer_start, ""}
                own = dataclasses.replace(own, bridge=bridge, other_starts=tuple(starts))
        first = words_of(syntax.opening + syntax.head)[0]
        has_marker = TAG.search(first) or not (own.answer_start or first[0] in (NAME, "{", "["))
        is_anchored = bool(own.bridge.strip()) or not has_marker
        return dataclasses.replace(own, calls=(dataclasses.replace(syntax, is_anchored=is_anchored),))

    def _tags(self, one: str) -> tuple[Tags, str, str]:
        """How arguments are written one by one, and what comes before and after them."""
        probe = self._probe
        before, after = one.split(VALUE)
        _, joint, _ = self._calls((FIRST, dict.fromkeys(KEYS, VALUE))).split(VALUE)
        opening = probe.common_end(before, joint)
        closing = probe.common_start(joint.removesuffix(opening), after).rstrip()
        between = joint.removesuffix(opening).removeprefix(closing)
        start, end = before.removesuffix(opening), after.removeprefix(closing)
        if KEY not in opening or not closing:
            raise ValueError("no tags")

        def written(value: Any) -> str:
            return self._calls((FIRST, {KEYS[0]: value})).removeprefix(start).removesuffix(end)

        backwards = probe.reply(calls=[(FIRST, dict.fromkeys(reversed(KEYS), VALUE))])
        tags = Tags(opening, closing, between, is_sorted=backwards.index(KEYS[0]) < backwards.index(KEYS[1]))
        if not written(_NUMBER).endswith(closing):  # The closing is only a string's quote.
            tags = dataclasses.replace(tags, opening=opening.removesuffix(closing), closing="", quote=closing)
            return tags, start, end
        around = written(f"{VALUE}<\n{VALUE}").removeprefix(opening).removesuffix(closing).split(VALUE)
        if around[0] and around[-1]:
            tags = dataclasses.replace(tags, escape=(around[0], around[-1]))
        item = re.escape(opening).replace(KEY, r"(\w+)")
        if found := re.match(re.escape(opening) + item, written([_NUMBER])):
            return dataclasses.replace(tags, item=found[1]), start, end
        if written(_NUMBER).startswith(opening):
            return tags, start, end
        typed = {name: written(value).rpartition(json.dumps(value))[0] for name, value in _SAMPLES.items()}
        return dataclasses.replace(tags, typed=tuple(item for item in typed.items() if item[1])), start, end


def _first_element(text: str) -> str:
    """Its first tag; or its first two, where they stand around a word."""
    found = re.match(rf"\s*(?:{TAG.pattern})(?:\w+(?:{TAG.pattern}))?", text)
    return found[0] if found else text
