"""Describes a chat template as FastChat's clients know one: a system text, two roles and two separators."""

import json
import os
import re
from typing import Any

from worker.text.profile import Chat, TextProfile

_NO_COLON_TWO = 5  # FastChat's style in which a turn is role + text + that role's separator.
_MARK = "\ue000"


def card_fields(profile: TextProfile) -> dict[str, str]:
    """For `/worker_get_conv_template`."""
    conversation = _describe(profile)
    return {"conversation": json.dumps(conversation) if conversation else ""}


def _describe(profile: TextProfile) -> dict[str, Any] | None:
    """Found by rendering a chat of marks, and reading what stands between them."""

    def around(*roles: str) -> list[str] | None:
        assert profile.chat_template
        try:
            prompt = profile.chat_template(Chat([{"role": role, "content": _MARK} for role in roles]))
        except Exception:
            return None
        pieces = prompt.split(_MARK)
        return pieces if len(pieces) == len(roles) + 1 else None

    if not profile.chat_template or not (plain := around("user", "assistant", "user")):
        return None
    start, _, between, reply_start = plain
    before, after = (around("system", "user") or ["", start])[:2]
    user = os.path.commonprefix([after[::-1], between[::-1]])[::-1]  # noqa: RUF071
    own = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", start, re.DOTALL)
    # The client's prompt will get the tokeniser's start token, so it must not hold one too.
    added = profile.vocabulary.decode(profile.vocabulary.encode("", add_special_tokens=True))
    system = (before + _MARK + after.removesuffix(user)).removeprefix(added)
    return {
        "system_template": system.replace("{", "{{").replace("}", "}}").replace(_MARK, "{system_message}"),
        "system_message": own[1] if own else "",
        "roles": [user, reply_start],
        "messages": [],
        "offset": 0,
        "sep_style": _NO_COLON_TWO,
        "sep": "",
        "sep2": between.removesuffix(user),
        "stop_str": profile.stops + profile.chat_stops or None,
        "stop_token_ids": sorted(profile.eos_ids),
    }
