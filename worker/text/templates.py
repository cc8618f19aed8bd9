"""Chat templates in Jinja, rendered by transformers."""

from datetime import UTC, datetime
from inspect import signature
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from shared.errors import FatalError
from shared.models.templates import NAMED_TEMPLATES, names_a_file
from shared.system.text_files import read_text
from worker.text.profile import Chat, ChatTemplate

# A template's date must be the job's, or a worker that takes over after midnight would render another prompt.
# Templates are given only plain data, so their clock function is replaced by a macro that reads a table.
_DATE_DIRECTIVES = [f"%{flag}{letter}" for letter in "aAbBcdDeFHIjmMpSTxXyYzZ" for flag in ("", "-")]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for directive, value in job_clock.items() %}{% set now.text = now.text.replace(directive, value) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}{{ '' }}"
)


def read_template(given: str) -> str:
    """What `--chat-template` gives: a template, the file that holds one, or the name of one of FastChat's."""
    from transformers.utils.chat_template_utils import render_jinja_template

    source = read_text(Path(given).expanduser()) if names_a_file(given) else NAMED_TEMPLATES.get(given, given)
    try:
        render_jinja_template([], chat_template=source)  # With no chats to render, this only compiles it.
    except TemplateSyntaxError as error:
        raise FatalError(f"--chat-template has a mistake in line {error.lineno}: {error.message}") from None
    return source


def jinja_template(tokenizer: Any, sources: str | dict[str, str], *, takes_parts: bool = False) -> ChatTemplate:
    """A model may have a second template for tools. One that `takes_parts`, as a vision model's does, may pass over a
    content that is a plain string."""
    named = {"default": sources} if isinstance(sources, str) else sources
    knows_developer = "'developer'" in named["default"] or '"developer"' in named["default"]
    reserved = {"messages", "job_clock", "conversations", *signature(tokenizer.apply_chat_template).parameters}
    no_tools = list[Any]() if _loops_over_tools(tokenizer, named["default"]) else None
    needs_parts = takes_parts and not _reads_strings(tokenizer, named["default"])

    def adapt(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "developer" and not knows_developer:
            message = message | {"role": "system"}
        if needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def render(chat: Chat) -> str:
        if taken := reserved & chat.options.keys():
            raise ValueError(f"chat_template_kwargs may not set {min(taken)}")
        source = named.get("tool_use" if chat.tools else "default", named["default"])
        options = chat.options | {"chat_template": source, "tokenize": False}
        options |= {
            "continue_final_message" if chat.is_continued else "add_generation_prompt": chat.adds_generation_prompt
        }
        if "strftime_now" in source:
            moment = datetime.fromtimestamp(chat.now, UTC)
            clock = {directive: moment.strftime(directive) for directive in _DATE_DIRECTIVES}
            options |= {"chat_template": _FIXED_CLOCK + source, "job_clock": clock}
        messages = list(map(adapt, chat.messages))
        prompt: str = tokenizer.apply_chat_template(messages, tools=chat.tools or no_tools, **options)
        return prompt

    return render


def _loops_over_tools(tokenizer: Any, source: str) -> bool:
    """A template that was written only for tools may loop over them without asking whether there are any."""
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], chat_template=source, tokenize=False)
    except Exception as error:
        return isinstance(error, TypeError)
    return False


def _reads_strings(tokenizer: Any, source: str) -> bool:
    """Whether the template renders a content that is a plain string. If so, strings must not be wrapped as parts:
    such templates often print a system message or a tool's result as it is."""
    marks = {"user": "\ue000\ue001", "assistant": "\ue002\ue003"}
    chat = [{"role": role, "content": mark} for role, mark in marks.items()]
    try:
        prompt = tokenizer.apply_chat_template(chat, chat_template=source, tokenize=False)
    except Exception:
        return False
    return all(mark in prompt for mark in marks.values())


def joined(sources: str | dict[str, str] | None) -> str:
    return "".join(sources.values()) if isinstance(sources, dict) else sources or ""
