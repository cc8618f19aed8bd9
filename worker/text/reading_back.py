"""Checks a format against a chat template: what the template writes must be read as what it was given."""

from typing import Any

from shared.chunks import Delta, merge
from shared.jobs import GenerateJob, Tool
from worker.text.formats import Format
from worker.text.parsing import Parser
from worker.text.probing import FIRST, NAMES, SECOND, TEXT, THOUGHT, Call, Probe
from worker.text.scanner import parsed
from worker.text.schemas import type_of

_ARGUMENTS: dict[str, Any] = {
    "text": 'Zoë\'s "big" <b> & co\n  next line',
    "digits": "12",
    "count": 12,
    "ratio": -0.5,
    "flag": False,
    "tags": ["a", "b c"],
    "place": {"city": "Oslo", "at": [1, 2], "is_far": True},
}


def reads_calls(probe: Probe, own: Format, arguments: dict[str, Any] = _ARGUMENTS) -> bool:
    """One call, one with no arguments, two, and one beside text, as far as the template writes them."""
    full, bare = (FIRST, arguments), (SECOND, dict[str, Any]())
    turns: list[tuple[str, list[Call]]] = [("", [full]), ("", [bare]), ("", [full, bare]), (TEXT, [full])]
    for number, (text, calls) in enumerate(turns):
        reply = probe.reply(text, calls)
        is_split = text and probe.ending and probe.ending in reply.partition(FIRST)[0]  # Into two turns.
        if number and (is_split or not all(name in reply for name, _ in calls)):
            continue
        found = _read(probe, own, reply, arguments)
        if [(call.name, parsed(call.arguments, None)) for call in found.calls] != calls:
            return False
        # Harmony's templates write the text beside a call as reasoning.
        if (found.text + found.reasoning).strip() != text * (TEXT in reply):
            return False
    return True


def reads_thought(probe: Probe, own: Format) -> bool | None:
    """None if the template writes no past reasoning."""
    for text, calls in [(TEXT, []), ("", [(SECOND, dict[str, Any]())])]:
        if THOUGHT in (reply := probe.reply(text, calls, THOUGHT)):
            before = (probe.turn(text, calls, THOUGHT) or "").rpartition(reply)[0]
            is_opened = reply.lstrip().startswith(THOUGHT) and any(
                own.after(one)[1] for one in (before, *probe.prompts)
            )
            found = _read(probe, own, reply, {}, is_thinking=is_opened)
            return found.reasoning == THOUGHT and found.text.strip().startswith(text)
    return None


def _read(probe: Probe, own: Format, reply: str, arguments: dict[str, Any], *, is_thinking: bool = False) -> Delta:
    for end in (*own.ends, probe.stop(is_answer_marked=bool(own.answer_start))):
        reply = reply.rstrip().removesuffix(end)
    schema = {"type": "object", "properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
    job = GenerateJob(model="", dialect="", created=0, seed=0, tools=[Tool(name, "", schema) for name in NAMES])
    parser = Parser(job, own, is_thinking=is_thinking)
    return merge([parser.feed(reply, is_last=False), parser.feed("", is_last=True)])[0]
