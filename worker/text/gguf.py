"""The tokeniser and chat template inside a GGUF file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.reader import read_gguf_metadata

from worker.engine.protocol import Sampling
from worker.text.profile import TextProfile
from worker.text.templates import jinja_template, joined
from worker.text.vocabulary import Vocabulary

# (text, whether to add special tokens) -> ids
Tokenize = Callable[[str, bool], list[int]]
# The publisher's defaults, by llama.cpp's names and ours.
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class ServedVocabulary(Vocabulary):
    """Asks llama.cpp to tokenise. A GGUF file only names its pre-tokeniser, and only llama.cpp has them all."""

    is_remote = True

    def __init__(self, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        super().__init__(tokenizer)
        self._tokenize = tokenize

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._tokenize(text, add_special_tokens)


def load_gguf_profile(
    file: Path, tokenize: Tokenize, eos_ids: frozenset[int], chat_template: str | None
) -> TextProfile:
    architecture, description, config = get_gguf_tokenizer(str(file))
    backend, _ = convert_gguf_tokenizer(architecture, description)
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=config["bos_token"], eos_token=config["eos_token"]
    )
    facts, _ = read_gguf_metadata(str(file))
    source: Any = chat_template or config.get("chat_template")
    if source and not chat_template and (for_tools := facts.get("tokenizer.chat_template.tool_use")):
        source = {"default": source, "tool_use": for_tools}
    given = {ours: facts.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    # A vision model's template may pass over a content that is a plain string.
    takes_parts = "image" in joined(source)
    return TextProfile(
        vocabulary=ServedVocabulary(backend, tokenize),
        chat_template=jinja_template(tokenizer, source, takes_parts=takes_parts) if source else None,
        eos_ids=eos_ids,
        bos_id=description.get("bos_token_id"),
        frames_chat=True,
        default_sampling=Sampling(**{name: value for name, value in given.items() if value is not None}),
        template_source=joined(source),
    )
