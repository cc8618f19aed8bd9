"""What only LocalAI's model files ask for: Go templates, filled in as LocalAI does, and the tidying of replies."""

import dataclasses
import json
import re
from typing import Any

from shared.jobs import GenerateJob
from shared.models.localai.go_template import Struct, to_json
from shared.models.localai.importer import Prompting
from worker.text.profile import Chat, ChatTemplate, TextProfile
from worker.text.stops import StopFilter


def with_localai(profile: TextProfile, said: dict[str, Any]) -> TextProfile:
    """`said` is a ModelSpec's `localai`."""
    file = Prompting.model_validate(said)
    templates = file.template
    if templates.renders_chat:
        source = "".join(one.source for one in templates.parsed.values())
        # A Go template has a field for the system prompt, so none is added to the messages.
        profile = dataclasses.replace(
            profile, chat_template=_go_chat(file), template_source=source, system_prompt="", frames_chat=True
        )
    if completion := templates.parsed.get("completion"):
        profile = dataclasses.replace(
            profile, completion_template=lambda one: completion.render(_prompt_data(file, one))
        )

    def stop_filter(job: GenerateJob, stops: list[str]) -> StopFilter:
        # Tidying would cut a constrained reply short of its grammar.
        return StopFilter(stops) if job.is_bound or job.is_streamed else _Tidying(stops, file)

    is_tidied = file.cutstrings or file.trimspace or file.trimsuffix
    return dataclasses.replace(profile, stop_filter=stop_filter) if is_tidied else profile


class _Tidying(StopFilter):
    """Holds back a whole reply, so that `cutstrings`, `trimspace` and `trimsuffix` can be applied to it."""

    def __init__(self, stops: list[str], file: Prompting) -> None:
        super().__init__(stops)
        self._file, self._pieces = file, list[str]()

    def push(self, text: str) -> str:
        self._pieces.append(super().push(text))
        return ""

    def flush(self) -> str:
        text = "".join(self._pieces) + super().flush()
        for pattern in self._file.cutstrings:
            text = re.sub(pattern, "", text)
        for prefix in self._file.trimspace:
            text = text.removeprefix(prefix).strip()
        for suffix in self._file.trimsuffix:
            text = text.removesuffix(suffix).strip()
        return text


def _go_chat(file: Prompting) -> ChatTemplate:
    templates = file.template.parsed

    def turn(message: dict[str, Any], index: int, count: int) -> str:
        role, content = message["role"].replace("developer", "system"), message["content"]
        if not isinstance(content, str):
            raise ValueError("a Go template has no place for an image")
        calls = [_call(call, number) for number, call in enumerate(message.get("tool_calls", ()))]
        if calls and file.roles.get("assistant_function_call"):
            role = "assistant_function_call"
        label = file.roles.get(role, "")
        if "chat_message" not in templates:
            return "\n".join(
                filter(None, [content and label + content, f"{label} {to_json(calls)}".lstrip() if calls else ""])
            )
        fields = {"Role": label, "RoleName": role, "Content": content, "FunctionCall": calls or None, "Function": False}
        fields |= {"FunctionName": message.get("name", ""), "MessageIndex": index, "LastMessage": index == count - 1}
        return templates["chat_message"].render(Struct(fields, SystemPrompt=file.system_prompt))

    def render(chat: Chat) -> str:
        if chat.is_continued:
            return render(dataclasses.replace(chat, messages=chat.messages[:-1], is_continued=False)) + str(
                chat.messages[-1]["content"]
            )
        turns = (turn(message, index, len(chat.messages)) for index, message in enumerate(chat.messages))
        text = file.template.join_chat_messages_by_character.join(filter(None, turns))
        outer = (chat.tools and templates.get("function")) or templates.get("chat")
        data = _prompt_data(file, text)
        data["Functions"] = [Struct({"description": "", "strict": False} | tool["function"]) for tool in chat.tools]
        data["ReasoningEffort"] = chat.options.get("reasoning_effort", "")
        has_system = any(message["role"] in ("system", "developer") for message in chat.messages)
        data["SuppressSystemPrompt"] = has_system and "chat_message" not in templates
        return outer.render(data) if outer else text

    return render


def _prompt_data(file: Prompting, text: str) -> Struct:
    unset = {"Instruction": "", "Functions": [], "MessageIndex": 0, "ReasoningEffort": "", "Metadata": {}}
    return Struct(unset, Input=text, SystemPrompt=file.system_prompt, SuppressSystemPrompt=False)


def _call(call: dict[str, Any], index: int) -> Struct:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Struct(index=index, id=call["id"], type="function", function=Struct(name=name, arguments=text))
