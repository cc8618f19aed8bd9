"""The tokeniser and chat template inside a GGUF file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer, get_gguf_tokenizer

from worker.text.profile import TextProfile
from worker.text.templates import jinja_template
from worker.text.vocabulary import Vocabulary

# (text, whether to add special tokens) -> ids
Tokenize = Callable[[str, bool], list[int]]


class ServedVocabulary(Vocabulary):
    """A GGUF file only names its rules for splitting text, and llama.cpp alone knows them all. So it is asked."""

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
    source = chat_template or config.get("chat_template")
    return TextProfile(
        vocabulary=ServedVocabulary(backend, tokenize),
        chat_template=jinja_template(tokenizer, source) if source else None,
        eos_ids=eos_ids,
        bos_id=description.get("bos_token_id"),
        frames_chat=True,
        template_source=source or "",
    )
