"""Applies a model file to a model's text: its defaults, and its Go templates as LocalAI fills them in."""

import dataclasses
import json
import re
from typing import Any

from shared.models.localai.go_template import Struct, to_json
from shared.models.localai.schema import ModelFile
from worker.text.profile import Chat, ChatTemplate, TextProfile


def with_model_file(profile: TextProfile, file: ModelFile) -> TextProfile:
    parameters, templates = file.parameters, file.template
    template, source = profile.chat_template, profile.template_source
    if templates.renders_chat:
        template, source = _go_chat(file), "".join(one.source for one in templates.parsed.values())
    completion = templates.parsed.get("completion")
    return dataclasses.replace(
        profile,
        chat_template=template,
        template_source=source,
        # A Go template has a field for it.
        system_prompt="" if templates.renders_chat else file.system_prompt,
        frames_chat=profile.frames_chat or templates.renders_chat,
        completion_template=(lambda prompt: completion.render(_prompt_data(file, prompt))) if completion else None,
        default_sampling=dataclasses.replace(profile.default_sampling, **parameters.sampling),
        default_max_tokens=parameters.max_tokens if (parameters.max_tokens or 0) > 0 else None,
        default_seed=None if parameters.seed == -1 else parameters.seed,
        stops=file.stopwords,
        tidy=(lambda text: _tidied(text, file)) if file.cutstrings or file.trimspace or file.trimsuffix else None,
    )


def _go_chat(file: ModelFile) -> ChatTemplate:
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


def _prompt_data(file: ModelFile, text: str) -> Struct:
    unset = {"Instruction": "", "Functions": [], "MessageIndex": 0, "ReasoningEffort": "", "Metadata": {}}
    return Struct(unset, Input=text, SystemPrompt=file.system_prompt, SuppressSystemPrompt=False)


def _call(call: dict[str, Any], index: int) -> Struct:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Struct(index=index, id=call["id"], type="function", function=Struct(name=name, arguments=text))


def _tidied(text: str, file: ModelFile) -> str:
    for pattern in file.cutstrings:
        text = re.sub(pattern, "", text)
    for prefix in file.trimspace:
        text = text.removeprefix(prefix).strip()
    for suffix in file.trimsuffix:
        text = text.removesuffix(suffix).strip()
    return text
