"""From a transformers checkpoint of Whisper to an engine."""

import tempfile
from pathlib import Path

import ctranslate2
import torch
from faster_whisper.vad import get_vad_model
from transformers import AutoTokenizer

from shared.errors import FatalError, RequestError, brief
from shared.models.spec import Defaults
from shared.settings import WorkerSettings, cache_dir
from worker.backends.source import Source
from worker.engine.fallbacks import Fallbacks
from worker.engine.protocol import EngineInfo, Report
from worker.loading.checkpoint import fingerprint
from worker.loading.hardware import available_cores
from worker.media.transcription.device import choose_device
from worker.media.transcription.engine import TranscriptionEngine
from worker.media.transcription.whisper import Whisper


def build_engine(source: Source, defaults: Defaults) -> TranscriptionEngine:
    settings = source.settings
    if source.adapters or settings.quantize == "int4":
        raise FatalError(f"{'--lora' if source.adapters else '--quantize int4'} does not apply to Whisper.")
    fallbacks = Fallbacks("auto")
    device, index = choose_device(settings.device, fallbacks)
    folder = converted(source.path, source.report)
    threads = settings.threads or available_cores()
    # Decoding gains little from more threads, so two batches on half the cores each finish sooner than one on all.
    lanes = 2 if device == "cpu" and threads % 2 == 0 else 1
    source.report("loading the weights")
    torch.set_num_threads(1)  # It only makes spectrograms, and its idle threads would spin on CTranslate2's cores.
    get_vad_model()  # Now, and not in the first request's step.
    try:
        model = ctranslate2.models.Whisper(
            str(folder),
            device,
            device_index=index,
            compute_type=_compute_type(settings, device),
            inter_threads=lanes,
            intra_threads=threads // lanes,
        )
        whisper = Whisper(model, folder / "tokenizer.json")
    except (RuntimeError, ValueError) as error:
        raise FatalError(f"CTranslate2 cannot run {source.given} on {device}: {brief(error)}.") from error
    try:
        whisper.language_codes([defaults.language] if defaults.language else [])
    except RequestError as error:
        raise FatalError(f"The model's definition has a wrong {error}") from None
    place = f"cuda:{index}" if device == "cuda" else device
    info = EngineInfo(
        "whisper", "ctranslate2", place, model.compute_type, 0, 0, task="transcribe", fallback=str(fallbacks)
    )
    batch_size = min(settings.max_batch, 8 if device == "cpu" else 16)
    return TranscriptionEngine(whisper, info, defaults, settings.max_audio_seconds, lanes, batch_size)


def converted(checkpoint: Path, report: Report) -> Path:
    """The checkpoint in CTranslate2's format, with its weights unrounded. It is made once."""
    folder = cache_dir() / "whisper" / fingerprint([checkpoint], ctranslate2.__version__, with_weights=True)
    if folder.is_dir():
        return folder
    report("converting the weights")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            made = Path(scratch, "model")
            ctranslate2.converters.TransformersConverter(str(checkpoint)).convert(str(made))
            AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer.save(str(made / "tokenizer.json"))
            made.rename(folder)
    except Exception as error:
        if not folder.is_dir():  # Otherwise another worker was quicker.
            raise FatalError(f"{checkpoint} cannot be converted into {folder.parent}: {brief(error)}.") from error
    return folder


def _compute_type(settings: WorkerSettings, device: str) -> str:
    if settings.quantize:
        return "int8"
    if settings.dtype != "auto":
        return settings.dtype
    return "int8" if device == "cpu" else "float16"
