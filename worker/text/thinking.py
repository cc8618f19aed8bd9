"""Passes on a request's wish to think, or not to, in the variable that its template reads."""

import dataclasses
from typing import Any

from worker.text.profile import Chat, ChatTemplate

# A variable, with its values for thinking and for not thinking.
_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("reasoning", True, False),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
)
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def with_own_switch(template: ChatTemplate) -> ChatTemplate:
    """Jobs say `enable_thinking` and `reasoning_effort`. Probes show what the template makes of those."""

    def prompt(**options: Any) -> object:
        try:
            return template(Chat([{"role": "user", "content": "Hi"}], options=options))
        except Exception:  # A template refuses a value with any exception it likes.
            return None

    def has_effect(name: str, on: Any, off: Any) -> bool:
        prompts = prompt(**{name: on}), prompt(**{name: off})
        # A template that only prints the effort would print any word.
        is_known = name != "reasoning_effort" or prompt(reasoning_effort="unheard_of") is None
        return None not in prompts and prompts[0] != prompts[1] and is_known

    switch = next((one for one in _SWITCHES if has_effect(*one)), None)
    efforts = {effort: shown for effort in _EFFORTS if (shown := prompt(reasoning_effort=effort)) is not None}
    ignores_effort = len(set(efforts.values())) == 1

    def render(chat: Chat) -> str:
        options = dict(chat.options)
        if (effort := options.get("reasoning_effort")) in _EFFORTS and efforts:
            asked = _EFFORTS.index(effort)
            options["reasoning_effort"] = min(efforts, key=lambda one: abs(_EFFORTS.index(one) - asked))
        thinks = options.get("enable_thinking", True if effort and ignores_effort else None)
        if switch and isinstance(thinks, bool):
            name, on, off = switch
            if name == "reasoning_effort" and not thinks:
                options[name] = off
            options.setdefault(name, on if thinks else off)
        return template(dataclasses.replace(chat, options=options))

    return render
