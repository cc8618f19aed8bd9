"""Gathers the facts for a model's card, from the headers of its files and from what has been loaded."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from shared.errors import FatalError
from shared.models.facts import Facts
from shared.models.spec import SamplingDefaults
from worker.engine.files import read_json, weight_files
from worker.engine.protocol import EngineInfo, Sampling, UnsupportedError
from worker.loading.checkpoint import gguf_shards
from worker.text.profile import TextProfile


def facts_of(path: Path, quantize: str | None, engine: EngineInfo, text: TextProfile) -> Facts:
    stored = _of_gguf(gguf_shards(path)) if path.is_file() else _of_checkpoint(path)
    generates = engine.task == "generate"
    return msgspec.structs.replace(
        stored,
        quantization=quantize.upper() if quantize else stored.quantization,
        embedding_length=engine.dimensions or stored.embedding_length,
        can_think=generates and text.reply_format.thought is not None,
        has_repetition_window=all(limit.name != "repetition_window" for limit in engine.sampling_limits),
        system_prompt=text.system_prompt,
        defaults=_defaults(text) if generates else {},
    )


def _of_checkpoint(folder: Path) -> Facts:
    config, shards = read_json(folder / "config.json"), weight_files(folder)
    weights = Counter[str]()
    for shard in (shard for shard in shards if shard.suffix == ".safetensors"):
        # A model that another server runs needs no weights here, so these may be mere pointers, as git leaves them.
        with suppress(SafetensorError, OSError), safe_open(shard, "numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                weights[tensor.get_dtype()] += prod(tensor.get_shape())
    is_pickled = any(shard.suffix == ".bin" for shard in shards)
    method = (config.get("quantization_config") or {}).get("quant_method", "")
    width = (config.get("text_config") or config).get("hidden_size", config.get("n_embd"))
    return Facts(
        family=str(config.get("model_type", "")),
        format="safetensors" if weights else "pytorch" if is_pickled else "",
        quantization=method.upper() or max(weights, key=weights.__getitem__, default=""),
        # A quantised checkpoint packs several weights into each number, and keeps scales beside them.
        parameters=0 if method else sum(count for kind, count in weights.items() if "F" in kind),
        weight_bytes=_size_of(shards) if weights or is_pickled else 0,
        embedding_length=width if isinstance(width, int) else 0,
    )


def _of_gguf(shards: list[Path]) -> Facts:
    from worker.gguf.header import read_header

    try:
        header = read_header(shards)
        family = header.get("general.architecture", str)
        return Facts(
            family=family,
            format="gguf",
            quantization=header.quantization(),
            parameters=sum(prod(stored.shape) for stored in header.tensors.values()),
            weight_bytes=_size_of(shards),
            embedding_length=header.get(f"{family}.embedding_length", int, 0),
        )
    except (UnsupportedError, FatalError):  # llama.cpp runs some files that we cannot read.
        return Facts(format="gguf", weight_bytes=_size_of(shards))


def _size_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _defaults(text: TextProfile) -> dict[str, Any]:
    own, neutral = asdict(text.default_sampling), asdict(Sampling())
    sampling = {name: own[name] for name in SamplingDefaults.model_fields if own[name] != neutral[name]}
    others = {"max_tokens": text.default_max_tokens, "seed": text.default_seed, "stop": text.stops or None}
    return sampling | {name: value for name, value in others.items() if value is not None}
