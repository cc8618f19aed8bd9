"""Finds out how a model writes its tool calls and its reasoning."""

import dataclasses

from worker.text.formats import HERMES, known_format, with_thought
from worker.text.history import fitted
from worker.text.profile import Chat, TextProfile

_PROBE = "probe_for_tools"


def with_tools(profile: TextProfile) -> TextProfile:
    """The same model, with its format known and its template able to take any chat."""
    source, vocabulary = profile.template_source, profile.vocabulary
    if profile.chat_template is None:
        return profile
    function = {"name": _PROBE, "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
    trial = Chat([{"role": "user", "content": "Hello"}], tools=[{"type": "function", "function": function}])
    known, declared = known_format(source), profile.declared_parser
    try:
        prompt = fitted(profile, known or HERMES, knows_tools=True)(trial)
    except Exception:
        prompt = ""
    knows_tools = bool(known or declared) and _PROBE in (
        prompt if isinstance(prompt, str) else vocabulary.decode(prompt)
    )
    if not knows_tools:
        known, declared = HERMES, None
    own = with_thought(known or HERMES, source, lambda text: vocabulary.id_of(text) is not None)
    ends = {token for end in own.ends if (token := vocabulary.id_of(end)) is not None}
    return dataclasses.replace(
        profile,
        chat_template=fitted(profile, own, knows_tools=knows_tools),
        reply_format=own,
        declared_parser=None if known else declared,
        eos_ids=profile.eos_ids | ends,
    )
