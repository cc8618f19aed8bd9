"""Models that speak: Piper's voices, and transformers' text-to-speech models."""

from pathlib import Path

from shared.errors import FatalError, RequestError
from shared.media.speech import Voices
from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.files import read_json
from worker.engine.protocol import Engine
from worker.media.extras import require

_SERVED = ("bark", "vits", "csm", "fastspeech2_conformer_with_hifigan")
# These need a vocoder, a speaker's embedding or a recording from elsewhere. They must not be taken for text models.
_NOT_SERVED = ("speecht5", "fastspeech2_conformer", "dia", "higgs_audio_v2", "parler_tts", "pocket_tts", "vibevoice")


def matches(path: Path) -> bool:
    return _model_type(path) in ("piper", *_SERVED, *_NOT_SERVED)


def load(source: Source, defaults: Defaults) -> tuple[Engine, dict[str, str]]:
    if (model_type := _model_type(source.path)) in _NOT_SERVED:
        raise FatalError(f"Baton cannot run {model_type} models; for speech, use a Piper voice, Bark or VITS.")
    for name in ("lora", "quantize"):
        if getattr(source.settings, name):
            raise FatalError(f"--{name} does not apply to a model that speaks.")
    require("speech", ["av", "onnxruntime", "piper"] if model_type == "piper" else ["av"])
    from worker.media.speech.engine import SpeechEngine, Synthesizer

    synthesizer: Synthesizer
    if model_type == "piper":
        from worker.media.speech.piper_voice import Piper

        synthesizer, fields = Piper(source.path, source.options), {"voice_file": source.path.name}
    else:
        with source.importing():
            from worker.media.speech.checkpoints import Bark, Pipeline

        source.report("loading weights")
        synthesizer, fields = (Bark if model_type == "bark" else Pipeline)(source.path, source.options), {}
    voices = synthesizer.voices
    try:
        voices = Voices(voices.names, voices.names[voices.speaker_id(defaults.voice)])
    except RequestError as error:
        raise FatalError(f"defaults.{error}") from None
    return SpeechEngine(synthesizer), voices.card_fields | fields


def _model_type(path: Path) -> str | None:
    if path.is_file():
        return "piper" if path.suffix == ".onnx" else None
    config = read_json(path / "config.json") if (path / "config.json").is_file() else None
    return config.get("model_type") if isinstance(config, dict) else None
