"""Reads a checkpoint's tokeniser, chat template and generation defaults through transformers."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import normalizers
from transformers import AutoTokenizer
from transformers.utils.chat_parsing.response_parser import ResponseParser

from shared.errors import FatalError
from shared.settings import WorkerSettings
from worker.engine.files import Checkpoint, read_json
from worker.engine.protocol import Sampling
from worker.loading.config import is_multimodal, read_config
from worker.text.processor import ImagePreprocessor, load_processor
from worker.text.profile import TextProfile
from worker.text.templates import jinja_template, joined
from worker.text.vocabulary import Vocabulary

_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def load_profile(
    folder: Path, settings: WorkerSettings, chat_template: str | None = None, tokenizer_class: Any = AutoTokenizer
) -> TextProfile:
    """`chat_template` is used in place of the model's own."""
    config = read_config(Checkpoint(folder, []), trust_remote_code=settings.trust_remote_code)
    processor = load_processor(folder, config, **_corrections(config)) if is_multimodal(config) else None
    tokenizer = processor.tokenizer if processor else _load_tokenizer(tokenizer_class, folder, config, settings)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    # Given no files, transformers builds a tokeniser that has only its special tokens.
    if len(tokenizer) <= len(vocabulary.special_ids):
        raise FatalError("The checkpoint has no tokeniser; it needs a tokenizer.json.")
    saved, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")

    defaults = {name: generation[name] for name in _DEFAULTS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0
    defaults["logit_bias"] = dict.fromkeys(generation.get("suppress_tokens") or (), -100.0)
    # Publishers put the end of a turn in any one of these.
    ends = [tokenizer.eos_token_id, saved.get("eos_token_id"), generation.get("eos_token_id")]
    source = chat_template or (processor and processor.chat_template) or tokenizer.chat_template
    images = processor and ImagePreprocessor(
        processor, config, max_pixels=settings.max_image_pixels, max_tiles=settings.max_image_tiles
    )
    return TextProfile(
        vocabulary=vocabulary,
        chat_template=jinja_template(tokenizer, source, takes_parts=bool(processor)) if source else None,
        eos_ids=frozenset(token for end in ends for token in _as_list(end)),
        bos_id=tokenizer.bos_token_id,
        default_sampling=msgspec.convert(defaults, Sampling),
        chat_stops=_as_list(generation.get("stop_strings")),
        frames_chat=bool(processor or config.is_encoder_decoder),
        continues_prompt=not config.is_encoder_decoder,
        images=images if settings.vision else None,
        template_source=joined(source),
        declared_parser=partial(ResponseParser, tokenizer.response_template) if tokenizer.response_template else None,
        pooling_prefix=_default_prompt(folder),
    )


def _load_tokenizer(tokenizer_class: Any, folder: Path, config: Any, settings: WorkerSettings) -> Any:
    options = _corrections(config) | {"trust_remote_code": settings.trust_remote_code}
    tokenizer: Any = tokenizer_class.from_pretrained(folder, config=config, **options)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise FatalError("The model's tokeniser cannot be run by the tokenizers library; it needs a tokenizer.json.")
    if read_json(folder / "sentence_bert_config.json").get("do_lower_case"):
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def _corrections(config: Any) -> dict[str, bool]:
    """Some of Mistral's tokenisers were published with a wrong pattern. transformers knows which, if it is asked."""
    return {"fix_mistral_regex": True} if config.model_type in ("mistral", "mistral3", "ministral", "pixtral") else {}


def _default_prompt(folder: Path) -> str:
    config = read_json(folder / "config_sentence_transformers.json")
    prompt = str((config.get("prompts") or {}).get(config.get("default_prompt_name"), ""))
    if prompt and not read_json(folder / "1_Pooling" / "config.json").get("include_prompt", True):
        raise FatalError("The model leaves its default prompt out of its pooling, which Baton cannot do.")
    return prompt


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
