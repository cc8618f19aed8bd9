"""A checkpoint's config, as transformers reads it."""

from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from shared.errors import FatalError
from worker.engine.files import Checkpoint, read_json


def read_config(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    raw = read_json(checkpoint.folder / "config.json")
    if raw.get("model_type") not in CONFIG_MAPPING and not (trust_remote_code and "auto_map" in raw):
        problem = f"transformers has no model of the type {raw.get('model_type')!r}"
        if "auto_map" in raw:
            raise FatalError(f"{problem}; --trust-remote-code runs the code that comes with the checkpoint.")
        raise FatalError(f"{problem}, which this checkpoint's config.json gives.")
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
    if checkpoint.format:  # We read these weights ourselves, so transformers must not look for a package to do it.
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
    return config


def is_multimodal(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
