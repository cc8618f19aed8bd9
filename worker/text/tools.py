"""Settles how a model writes its tool calls and its reasoning, and how it is told of tools."""

import dataclasses

from worker.text.formats import HERMES, LEARNED, Format, known_format, texts_of, unshown_calls, with_thought
from worker.text.history import fitted
from worker.text.learning import Learner
from worker.text.probing import SECOND, Probe, shows_calls, tools_with
from worker.text.profile import Chat, ChatTemplate, TextProfile
from worker.text.reading_back import reads_calls, reads_thought
from worker.text.scanner import ID


def with_tools(profile: TextProfile) -> TextProfile:
    """The same model, with its format known and its template able to take any chat."""
    if profile.chat_template is None:
        return profile
    probe, source = Probe(profile), profile.template_source
    frame, native = _formats_of(probe, source)
    # Told to write as Hermes does, a model may still write as it was trained to.
    trained = native.calls if native and native.name == LEARNED else unshown_calls(source, probe.is_token)
    calls = (*HERMES.calls, *(one for one in trained if not one.is_anchored))
    spelled_out = dataclasses.replace(frame, name=HERMES.name, calls=calls)

    own, declared = native or spelled_out, None if native else profile.declared_parser
    template = fitted(profile, own, knows_tools=True) if native or declared else None
    if not (template and _lists_tools(template)):
        own, declared, template = spelled_out, None, fitted(profile, spelled_out, knows_tools=False)
    ends = {token for end in own.ends if (token := profile.vocabulary.id_of(end)) is not None}
    return dataclasses.replace(
        profile,
        chat_template=template,
        reply_format=dataclasses.replace(own, tokens=tuple(probe.tokens_in("\n".join(texts_of(own))))),
        declared_parser=declared,
        eos_ids=profile.eos_ids | ends,
    )


def _formats_of(probe: Probe, source: str) -> tuple[Format, Format | None]:
    """How the model marks thoughts and answers; and its whole format, if one reads what its template writes."""
    learner, listed = Learner(probe, source), known_format(source)
    frame = learner.frame
    if reads_thought(probe, frame) is False:
        frame = with_thought(Format(LEARNED, ()), source, probe.is_token)
    if listed and not listed.thought:
        listed = dataclasses.replace(listed, thought=frame.thought)
    if not shows_calls(probe):
        return frame, listed
    learned = learner.format()
    if learned and not reads_calls(probe, learned):
        learned = None
    if not (listed and reads_calls(probe, listed)):
        return frame, learned
    # A forced call is written with the template's own tags, and with an id if the template has one.
    if learned and (learned.calls[0].tags or ID in learned.calls[0].head):
        listed = dataclasses.replace(listed, calls=tuple(dict.fromkeys([*learned.calls, *listed.calls])))
    return frame, listed


def _lists_tools(template: ChatTemplate) -> bool:
    try:
        return SECOND in template(Chat([{"role": "user", "content": "Hello"}], tools=tools_with({})))
    except Exception:
        return False
