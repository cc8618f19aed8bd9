"""Speech to text, with Whisper on CTranslate2."""

import json
from pathlib import Path

from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.media.extras import require


def matches(path: Path) -> bool:
    try:
        config = json.loads((path / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and config.get("model_type") == "whisper"


def load(source: Source, defaults: Defaults) -> tuple[Engine, dict[str, str]]:
    require("speech", ["av", "ctranslate2", "faster_whisper", "onnxruntime"])
    with source.importing():
        from worker.media.transcription.build import build_engine

    return build_engine(source, defaults), {}
