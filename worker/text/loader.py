"""Reads a checkpoint's tokeniser, chat template and generation defaults through transformers."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer

from shared.errors import FatalError
from worker.engine.protocol import Sampling
from worker.text.profile import ChatTemplate, TextProfile
from worker.text.vocabulary import Vocabulary

_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# A template's date must be the job's, or a worker that takes over after midnight would render another prompt.
# Templates are given only plain data, so their clock function is replaced by a macro that reads a table.
_DATE_DIRECTIVES = [f"%{flag}{letter}" for letter in "aAbBcdDeFHIjmMpSTxXyYzZ" for flag in ("", "-")]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for directive, value in job_clock.items() %}{% set now.text = now.text.replace(directive, value) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}{{ '' }}"
)


def load_profile(folder: Path) -> TextProfile:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise FatalError("The model's tokeniser cannot be run by the tokenizers library; it needs a tokenizer.json.")
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    # Given no files, transformers builds a tokeniser that has only its special tokens.
    if len(tokenizer) <= len(vocabulary.special_ids):
        raise FatalError("The checkpoint has no tokeniser; it needs a tokenizer.json.")
    config, generation = _read_json(folder / "config.json"), _read_json(folder / "generation_config.json")

    defaults = {name: generation[name] for name in _DEFAULTS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0
    # Publishers put the end of a turn in any one of these.
    ends = [tokenizer.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id")]
    eos_ids = {token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])}
    return TextProfile(
        vocabulary=vocabulary,
        chat_template=_chat_template(tokenizer) if tokenizer.chat_template else None,
        eos_ids=frozenset(eos_ids),
        bos_id=tokenizer.bos_token_id,
        default_sampling=msgspec.convert(defaults, Sampling),
    )


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _chat_template(tokenizer: Any) -> ChatTemplate:
    source = tokenizer.get_chat_template()
    knows_developer = "'developer'" in source or '"developer"' in source
    reads_clock = "strftime_now" in source
    # A model can ask that control tokens in messages be read as plain text. That takes transformers' own tokenising.
    tokenize = bool(tokenizer.sanitize_control_tokens)

    def render(messages: list[dict[str, Any]], now: int) -> str | list[int]:
        if not knows_developer:
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        options: dict[str, Any] = {"chat_template": source, "tokenize": tokenize, "return_dict": False}
        if reads_clock:
            moment = datetime.fromtimestamp(now, UTC)
            clock = {directive: moment.strftime(directive) for directive in _DATE_DIRECTIVES}
            options |= {"chat_template": _FIXED_CLOCK + source, "job_clock": clock}
        prompt: str | list[int] = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        return prompt

    return render
