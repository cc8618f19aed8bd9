"""Reads those of LocalAI's model files whose back end hears, speaks or draws."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from shared.errors import FatalError
from shared.media.speech import PIPER_VOICE
from shared.models.spec import Defaults, ModelSpec, Section, as_hub_id, find_source, one_or_more, worker_settings
from shared.models.yaml_entries import Entry
from shared.settings import ModelName

_WHISPER_SIZE = re.compile(r"(tiny|base|small|medium)(\.en)?|large(-v[23])?(-turbo)?|turbo")
_A_VOICE = "a Piper voice such as rhasspy/piper-voices:en_US-ljspeech-medium"
_A_PIPELINE = "a diffusers pipeline, which is a folder or a hub id with a model_index.json"


class UnreadableError(FatalError):
    """The file is sound, but Baton cannot run the weights that it names."""


class _Parameters(Section):
    model: str = ""
    language: str = ""
    translate: bool | None = None
    negative_prompt: str = ""
    seed: int | None = None


class _Speech(Section):
    voice: str = ""


class _Diffusers(Section):
    pipeline_type: str = ""
    scheduler_type: str = ""
    cfg_scale: float | None = Field(None, ge=0, le=100)
    clip_skip: int | None = Field(None, ge=0, le=12)
    control_net: str = ""
    clip_model: str = ""


class _File(Section):
    name: ModelName
    aliases: Annotated[list[ModelName], one_or_more] = []
    source: str = ""
    parameters: _Parameters = _Parameters()
    threads: int | None = Field(None, ge=0)
    tts: _Speech = _Speech()
    step: int | None = Field(None, ge=0, le=1000)
    cfg_scale: float | None = Field(None, ge=0, le=100)
    lora_adapter: str = ""
    diffusers: _Diffusers = _Diffusers()
    worker: dict[str, Any] = {}


def is_media(backend: str) -> bool:
    return _finder_of(backend) is not None


def import_media(entry: Entry, backend: str) -> ModelSpec:
    file: _File = entry.validate(_File, entry.named)
    find, given = _finder_of(backend), file.source or file.parameters.model
    assert find
    for key in ("control_net", "clip_model"):  # Without it, the pictures would be another model's.
        if getattr(file.diffusers, key):
            raise UnreadableError(f"{entry.place('diffusers', key)}: Baton does not support it; take it out.")
    if file.lora_adapter:
        raise UnreadableError(f"{entry.place('lora_adapter')}: merge it into the pipeline, and name that.")
    source = find_source(entry, file.source) if file.source else find(entry, given)
    spec = ModelSpec(
        **file.model_dump(include={"name", "aliases", "worker"}),
        source=source,
        defaults=_defaults(file),
        path=entry.path,
        localai={},
    )
    spec.worker = worker_settings(entry, spec, threads=file.threads)
    return spec


def _defaults(file: _File) -> Defaults:
    """To LocalAI, an empty text and 0 mean that a value is unset."""
    parameters, diffusers = file.parameters, file.diffusers
    return Defaults(
        language=None if parameters.language in ("", "auto") else parameters.language,
        translate=parameters.translate,
        voice=file.tts.voice or None,
        steps=file.step or None,
        guidance=file.cfg_scale or diffusers.cfg_scale or None,
        negative_prompt=parameters.negative_prompt or None,
        seed=None if parameters.seed == -1 else parameters.seed,
        scheduler=diffusers.scheduler_type or None,
        pipeline=diffusers.pipeline_type or None,
        clip_skip=diffusers.clip_skip or None,
    )


def _whisper_cpp(entry: Entry, given: str) -> str:
    if _has(entry, given, "model.safetensors") or given.startswith("openai/whisper-"):
        return find_source(entry, given)
    raise _unreadable(entry, given, "is in whisper.cpp's format", _whisper_like(given))


def _faster_whisper(entry: Entry, given: str) -> str:
    """Its stock models are conversions of OpenAI's."""
    size = re.sub(r"^(Systran|guillaumekln)/faster-whisper-", "", given)
    if _WHISPER_SIZE.fullmatch(size) and not (entry.path.parent / given).exists():
        return _whisper_like(size)
    if _has(entry, given, "model.safetensors") or given.startswith("openai/whisper-"):
        return find_source(entry, given)
    raise _unreadable(entry, given, "is a conversion for faster-whisper", "the checkpoint that it was made from")


def _piper(entry: Entry, given: str) -> str:
    voice = Path(given).name.removesuffix(".onnx")
    if not (entry.path.parent / given).exists() and PIPER_VOICE.fullmatch(voice):
        return f"rhasspy/piper-voices:{voice}"
    return find_source(entry, given)


def _bark(entry: Entry, given: str) -> str:
    return find_source(entry, given) if "/" in given or _has(entry, given, "config.json") else "suno/bark"


def _diffusers(entry: Entry, given: str) -> str:
    if (as_hub_id(given) or given).endswith((".safetensors", ".ckpt", ".gguf")):
        raise _unreadable(entry, given, "is a single file of weights", _A_PIPELINE)
    return find_source(entry, given)


def _needs(instead: str) -> Callable[[Entry, str], str]:
    def refuse(entry: Entry, given: str) -> str:
        raise _unreadable(entry, given, f"is for the back end {entry.data['backend']}", instead)

    return refuse


# The first that matches part of a back end's name is taken, since builds are named like cuda12-whisper.
_FINDERS: dict[str, Callable[[Entry, str], str]] = {
    "faster-whisper": _faster_whisper,
    "whisperx|moonshine|parakeet|nemo|-asr|voxtral": _needs("a Whisper checkpoint such as openai/whisper-base"),
    "whisper": _whisper_cpp,
    "piper": _piper,
    "bark-cpp": _needs("suno/bark-small"),
    "bark": _bark,
    "coqui|kokoro|chatterbox|tts|vibevoice|vall-e|musicgen|mlx-audio": _needs(_A_VOICE),
    "diffusers": _diffusers,
    "stablediffusion|tinydream": _needs(_A_PIPELINE),
}


def _finder_of(backend: str) -> Callable[[Entry, str], str] | None:
    return next((find for pattern, find in _FINDERS.items() if re.search(pattern, backend)), None)


def _whisper_like(given: str) -> str:
    size = found[0] if (found := _WHISPER_SIZE.search(given)) else "base"
    return f"openai/whisper-{ {'turbo': 'large-v3-turbo', 'large': 'large-v3'}.get(size, size) }"


def _has(entry: Entry, folder: str, name: str) -> bool:
    return (entry.path.parent / folder / name).is_file()


def _unreadable(entry: Entry, given: str, why: str, instead: str) -> UnreadableError:
    place = entry.place("parameters", "model")
    return UnreadableError(f"{place}: {given or 'it'} {why}, which Baton cannot read. Add `source:` with {instead}.")
