"""Fits a chat's history to its template, so that none is refused and all of its text reaches the model.

Probes at load show which mends a template needs. A chat that the template shows whole without them gets none.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import combinations

from worker.text.formats import Format
from worker.text.history import calls, turns
from worker.text.history.probes import num_lost, probe, shows_ids
from worker.text.history.turns import Messages
from worker.text.profile import Chat, ChatTemplate, TextProfile
from worker.text.thinking import with_own_switch

Mend = Callable[[Messages], Messages]

# In the order in which they are applied.
_MENDS: tuple[Mend, ...] = (
    turns.developer_as_system,
    turns.fold_late_system,
    turns.merge_assistants,
    calls.strays_to_user,
    calls.answer_calls,
    calls.results_in_order,
    calls.whole_arguments,
    turns.images_to_user,
    calls.name_results,
    calls.text_into_result,
    calls.text_before_calls,
    calls.one_call_a_turn,
    calls.as_harmony,
    calls.spelled_out,
    turns.fold_first_system,
    turns.merge_users,
    turns.fill_empty,
    turns.open_with_user,
    turns.end_with_user,
    turns.answer_results,
    turns.fill_reasoning,
    turns.as_one_turn,
    calls.short_ids,
    calls.names_in_ids,
    calls.as_glm4,
    calls.arguments_as_objects,
)
# What the models of a format were trained on, though their templates may take more.
_CONVENTIONS: dict[str, Mend] = {
    "Mistral": calls.short_ids,
    "Harmony": calls.as_harmony,
    "Llama 3": calls.one_call_a_turn,
    "GLM-4": calls.as_glm4,
}
# Probes, and the mends to try for each. A probe may rely on those before it.
_TRIALS: dict[str, tuple[Mend, ...]] = {
    "user assistant user": (turns.fill_reasoning, turns.as_one_turn),
    "user user": (turns.merge_users,),
    "user assistant assistant user": (turns.merge_assistants,),
    "system user": (turns.fold_first_system,),
    "system user assistant user": (turns.fold_first_system,),
    "developer user": (turns.developer_as_system,),
    "assistant user": (turns.open_with_user,),
    "system": (turns.open_with_user,),
    "user assistant": (turns.end_with_user,),
    "user.empty assistant.empty user": (turns.fill_empty,),
    "system user assistant system user": (turns.fold_late_system,),
    "system user assistant developer user": (turns.fold_late_system,),
    "system user system": (turns.fold_late_system,),
    "user call tool": (calls.arguments_as_objects, calls.short_ids, calls.names_in_ids, calls.name_results),
    "system user call tool": (turns.fold_first_system,),
    "user call tool user": (turns.answer_results,),
    "user call.twice tool tool assistant user": (calls.one_call_a_turn,),
    "user call.text tool assistant user": (calls.text_before_calls, calls.text_into_result),
    "user call.cut tool": (calls.whole_arguments,),
    "user call.list tool": (calls.whole_arguments,),
    "user call tool.empty": (turns.fill_empty,),
    "user call user": (calls.answer_calls,),
    "user call assistant user": (turns.merge_assistants, calls.answer_calls),
    "user assistant call tool assistant user": (turns.merge_assistants,),
    "user assistant tool": (calls.strays_to_user,),
    "user tool user": (calls.strays_to_user,),
    "user call tool tool": (calls.strays_to_user,),
    "system user call tool system": (turns.fold_late_system,),
    "user call system tool": (turns.fold_late_system,),
}
_IMAGE_TRIALS = ("system.image user", "user assistant.image user", "user call tool.image")
# These leave only texts of the user and the assistant in turn, which any template takes.
_PLAINEST = frozenset(
    {turns.fold_late_system, turns.merge_assistants, turns.images_to_user, calls.spelled_out, turns.fold_first_system}
    | {turns.merge_users, turns.fill_empty, turns.open_with_user, turns.end_with_user, calls.results_in_order}
)
_PLAIN_ROLES = re.compile(r"s?(ua)*u")


def fitted(profile: TextProfile, own: Format, *, knows_tools: bool) -> ChatTemplate:
    """The profile's template, able to take any chat. Unless it `knows_tools`, they are spelled out as text."""
    return _Fitted(profile, own, knows_tools=knows_tools)


class _Fitted:
    def __init__(self, profile: TextProfile, own: Format, *, knows_tools: bool) -> None:
        assert profile.chat_template
        self._template, self._system_prompt, self._knows_tools = (
            with_own_switch(profile.chat_template),
            profile.system_prompt,
            knows_tools,
        )
        usual: set[Mend] = {calls.spelled_out}
        if knows_tools:
            usual = {_CONVENTIONS.get(own.name, calls.arguments_as_objects), calls.arguments_as_objects}
        elif num_lost(self._template, probe("system user")) != 0:
            usual |= self._learned({calls.spelled_out}, {"system user": (turns.fold_first_system,)})
        image_trials = dict.fromkeys(_IMAGE_TRIALS if profile.images else (), (turns.images_to_user,))
        self._usual, self._mends = usual, self._learned(usual, _TRIALS | image_trials)
        if not shows_ids(partial(self._render, self._mends)):
            self._usual, self._mends = usual | {calls.results_in_order}, self._mends | {calls.results_in_order}
        self._takes_plain = num_lost(partial(self._render, usual), probe("system user assistant user")) == 0

    def __call__(self, chat: Chat) -> str:
        if self._takes_plain and _is_plain(chat):
            return self._render(self._usual, chat)
        plainest = _PLAINEST | (self._mends & {turns.fill_reasoning, turns.as_one_turn})
        ways = [partial(self._render, mends) for mends in (self._usual, self._mends, plainest)]
        try:
            return _best(ways, chat)
        except Exception:
            if chat.tools and self._knows_tools:
                simple = dataclasses.replace(chat, tools=list(map(calls.with_simple_schema, chat.tools)))
                if num_lost(ways[-1], dataclasses.replace(simple, is_continued=False)) is not None:
                    chat = simple
            if not (chat.is_continued and chat.messages[1:] and isinstance(start := chat.messages[-1]["content"], str)):
                return _best(ways, chat)
            # transformers cannot continue a message that the template changes.
            return _best(ways, dataclasses.replace(chat, messages=chat.messages[:-1], is_continued=False)) + start

    def _learned(self, mends: set[Mend], trials: dict[str, tuple[Mend, ...]]) -> set[Mend]:
        """For each probe, the fewest changes with which the template shows it whole."""
        for shape, options in trials.items():
            chat = probe(shape)
            # Only the arguments' mend is ever taken away: some templates want them as text.
            open_options = [one for one in options if (one in mends) == (one is calls.arguments_as_objects)]
            changes = (set(some) for size in range(len(options) + 1) for some in combinations(open_options, size))
            candidates = (mends ^ change for change in changes)
            mends = next((one for one in candidates if num_lost(partial(self._render, one), chat) == 0), mends)
        return mends

    def _render(self, mends: Collection[Mend], chat: Chat) -> str:
        messages, tools = calls.paired(turns.with_one_system(chat.messages, self._system_prompt)), chat.tools
        if tools and not self._knows_tools:
            messages, tools = calls.with_instructions(messages, tools), []
        for mend in _MENDS:
            if mend in mends and not (chat.is_continued and mend is turns.end_with_user):
                messages = mend(messages)
        if tools and calls.as_glm4 in mends:  # Its oldest template looks for them in a message.
            messages = [messages[0] | {"tools": tools}, *messages[1:]]
        return self._template(dataclasses.replace(chat, messages=messages, tools=tools))


def _is_plain(chat: Chat) -> bool:
    if chat.tools or not all(one["content"] and "tool_calls" not in one for one in chat.messages):
        return False
    has_images = any(one["role"] != "user" and not isinstance(one["content"], str) for one in chat.messages)
    return not has_images and bool(_PLAIN_ROLES.fullmatch("".join(one["role"][0] for one in chat.messages)))


def _best(ways: list[partial[str]], chat: Chat) -> str:
    """The first way that loses nothing, or else the one that loses least. Raises what the first raises if all fail."""
    lossy: list[tuple[float, int]] = []
    for number, way in enumerate(ways):
        if (lost := num_lost(way, chat)) == 0:
            with suppress(Exception):
                return way(chat)
        else:
            lossy.append((math.inf if lost is None else lost, number))
    for _, number in sorted(lossy):
        with suppress(Exception):
            return ways[number](chat)
    return ways[0](chat)
