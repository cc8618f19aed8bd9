"""Finds a model's files, on disk or on the hub, sees that they are whole, and fingerprints them."""

import hashlib
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shared.errors import FatalError
from shared.settings import PullSettings
from worker.engine.files import adapter_weights, digest_of, read_json, weight_files
from worker.engine.protocol import Report
from worker.loading.hub import HUB_ID, PIPELINE_INDEX, SHARD_NUMBER, download

_DESCRIBING = ["*config.json", "*token*", "vocab.*", "merges.txt", "modules.json", "[0-9]_*/*"]
_DESCRIBING += ["chat_template.*", "additional_chat_templates/*", "speaker_embeddings/**/*.npy"]
_GGML_SIGNATURES = (b"lmgg", b"fmgg", b"tjgg")
_WHISPER_VOCABULARIES = (51864, 51865, 51866)


def locate(source: str, report: Report, settings: PullSettings | None = None, *, with_weights: bool = True) -> Path:
    """A checkpoint's folder or a GGUF file, downloaded first if `source` is a hub id."""
    return _find(source, report, settings, partial(_check_model, source, with_weights), with_weights)


def locate_adapter(source: str, report: Report) -> Path:
    return _find(source, report, None, partial(_check_adapter, source), with_weights=True)


def _check_model(source: str, with_weights: bool, path: Path) -> None:
    if path.suffix == ".onnx" and path.is_file():
        if not voice_config(path).is_file():
            raise FatalError(f"{source} has no {voice_config(path).name} beside it, so it is not a Piper voice.")
    elif path.is_file():
        _check_gguf(path)
    elif is_pipeline(path):
        if not (shards := weight_files_of(path)):
            raise FatalError(f"{source} is a diffusers pipeline, but its folders have no weights.")
        for _, own in groupby(shards, lambda shard: shard.parent):
            _check_whole(list(own))
    elif not (path / "config.json").exists():
        ggufs = sorted(path.glob("*.gguf"))
        hint = f" To serve a GGUF file, name it: {ggufs[0]}." if ggufs else ""
        hint = " It is an adapter: give it to --lora." if (path / "adapter_config.json").exists() else hint
        hint = f" Name a voice, as in {source}:en_US-ljspeech-medium." if (path / "voices.json").exists() else hint
        raise FatalError(f"{source} has no config.json, so it is not a transformers checkpoint.{hint}")
    elif with_weights:
        if not (shards := weight_files(path)):
            raise FatalError(f"{source} has no weights: neither *.safetensors nor pytorch_model*.bin.")
        _check_whole(shards)


def _check_adapter(source: str, folder: Path) -> None:
    if not adapter_weights(folder) or read_json(folder / "adapter_config.json").get("peft_type") != "LORA":
        raise FatalError(f"{source} is not a LoRA adapter as PEFT saves it, with its config and its weights.")
    _check_whole(adapter_weights(folder))


def is_pipeline(folder: Path) -> bool:
    return (folder / PIPELINE_INDEX).is_file()


def voice_config(voice: Path) -> Path:
    return voice.with_name(f"{voice.name}.json")


def weight_files_of(path: Path) -> list[Path]:
    """Of a checkpoint, a pipeline, a GGUF file or a voice."""
    if path.is_file():
        return gguf_shards(path)
    if not is_pipeline(path):
        return weight_files(path)
    parts = sorted(part for part in path.iterdir() if part.is_dir())
    return [file for part in parts for file in sorted(part.glob("*.safetensors")) or sorted(part.glob("*.bin"))]


def gguf_shards(first: Path) -> list[Path]:
    if not (numbered := SHARD_NUMBER.search(first.name)):
        return [first]
    stem, count = first.name[: numbered.start()], int(numbered[1])
    return [first.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def fingerprint(paths: Iterable[Path], variant: object, *, with_weights: bool) -> str:
    """Covers weights, tokeniser, template and defaults, wherever the files lie and whatever a GGUF file is called."""
    digests = []
    for path in paths:
        described = (file for pattern in _DESCRIBING for file in path.glob(pattern))
        weights = weight_files(path) + adapter_weights(path) if with_weights else []
        if is_pipeline(path):
            parts = sorted(
                {*weight_files_of(path), *path.glob("*.json"), *path.glob("*/*.json"), *path.glob("*/*.txt")}
            )
            digests.append([(str(file.relative_to(path)), digest_of(file)) for file in parts])
            continue
        files = sorted({*weights, *described}) if path.is_dir() else [path]
        digests.append([(file.name if path.is_dir() else "", digest_of(file)) for file in files if file.is_file()])
    return hashlib.sha256(repr((digests, variant)).encode()).hexdigest()[:16]


def _find(
    source: str, report: Report, settings: PullSettings | None, check: Callable[[Path], None], with_weights: bool
) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        check(path)
        return path
    names_a_file = path.suffix in (".gguf", ".bin", ".onnx")
    if not (parts := HUB_ID.fullmatch(source)) or (names_a_file and not parts["file"]):
        raise FatalError(f"There is no {'file' if names_a_file else 'folder'} {source}.")

    def check_fetched(fetched: Path) -> None:
        if not fetched.exists():
            raise FatalError(f"{parts['repo']} has no file {parts['file'] or fetched.name}.")
        check(fetched)

    settings = settings or PullSettings.model_construct()
    return download(source, settings, report, check_fetched, with_weights=with_weights)


def _check_gguf(file: Path) -> None:
    with file.open("rb") as content:
        signature, vocab_size = content.read(4), int.from_bytes(content.read(4), "little")
    if signature == b"lmgg" and (vocab_size in _WHISPER_VOCABULARIES or "whisper" in file.name):
        raise FatalError(f"{file} is in whisper.cpp's format; serve the original, such as openai/whisper-base.")
    if signature in _GGML_SIGNATURES:
        raise FatalError(
            f"{file} is in the old GGML format, which llama.cpp no longer reads; convert it with llama.cpp's "
            f"`python convert_llama_ggml_to_gguf.py --input {file.name} --output {file.stem}.gguf`."
        )
    if signature != b"GGUF":
        raise FatalError(
            f"{file} is not a GGUF file; fetch it again or, for a checkpoint, give the folder that holds config.json."
        )
    if missing := [shard for shard in gguf_shards(file) if not shard.exists()]:
        raise FatalError(f"{missing[0]} is missing; fetch the model again.")


def _check_whole(shards: list[Path]) -> None:
    folder, suffix = shards[0].parent, shards[0].suffix
    for index in folder.glob(f"*model{suffix}.index.json"):
        if missing := sorted(set(read_json(index)["weight_map"].values()) - {shard.name for shard in shards}):
            raise FatalError(f"{folder / missing[0]} is missing; fetch the model again.")
    for shard in shards:
        if not _is_whole(shard):
            raise FatalError(f"{shard} is cut short or damaged; delete it, and fetch the model again.")


def _is_whole(shard: Path) -> bool:
    try:
        if shard.suffix == ".safetensors":
            with safe_open(shard, "numpy"):
                return True
        with shard.open("rb") as content:
            return content.read(1) == b"\x80" or zipfile.is_zipfile(content)  # torch once saved bare pickles.
    except (SafetensorError, OSError):
        return False
