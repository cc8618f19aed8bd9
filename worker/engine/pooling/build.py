"""Builds the pooling engine, on prepacked weights where they give transformers' own answers."""

import dataclasses

import torch

from shared.errors import FatalError, brief
from worker.engine.batching.sizing import context_limit
from worker.engine.bridge.lora import Adapters
from worker.engine.cpu.modules import pack_modules
from worker.engine.cpu.packing import Packer
from worker.engine.fallbacks import Fallbacks
from worker.engine.files import Checkpoint, read_json
from worker.engine.options import EngineOptions
from worker.engine.pooling.engine import PoolingEngine
from worker.engine.pooling.heads import EmbeddingHead, ScoreHead
from worker.engine.protocol import EngineInfo, Request, UnsupportedError
from worker.loading.placement import Placement, place, why_no_kernels
from worker.loading.weights import Weights


def load_pooling(
    checkpoint: Checkpoint, weights: Weights, task: str, options: EngineOptions, sample: list[int], fallbacks: Fallbacks
) -> PoolingEngine:
    if options.path not in ("auto", "packed", "eager"):
        kind = "an embedding model" if task == "embed" else "a reranking model"
        raise FatalError(
            f"--path is {options.path}, but this is {kind}, which runs only on the packed or eager path; "
            "try --path auto."
        )
    config, folder = weights.meta_model.config, checkpoint.folder
    if options.dtype == "auto" and (options.device == "cpu" or not torch.cuda.is_available()):
        options = dataclasses.replace(options, dtype="float32")  # Stored vectors must stay comparable with new ones.
    placement = place(config, options, fallbacks, wants_kernels=True, saved_format=checkpoint.format)
    if options.path == "packed" and (obstacle := why_no_kernels(placement, options)):
        raise FatalError(f"--path is packed, but {obstacle}.")
    head = EmbeddingHead(folder) if task == "embed" else ScoreHead(folder)
    longest = min(
        context_limit(config, None), read_json(folder / "tokenizer_config.json").get("model_max_length", 2**30)
    )
    trained_to = read_json(folder / "sentence_bert_config.json").get("max_seq_length") or longest
    context_length = context_limit(config, options.max_model_len) if options.max_model_len else min(longest, trained_to)
    budget = options.max_step_tokens or (16384 if placement.device.type == "cuda" else 1024)

    def build(placement: Placement) -> PoolingEngine:
        model = weights.read(placement, unused=("pooler.",))
        path = "packed" if placement.kernels else "eager"
        info = EngineInfo("pooling", path, *placement.labels, int(context_length), config.vocab_size, task=task)
        engine = PoolingEngine(info, model, head, Adapters(model, options.adapters), budget)
        if placement.kernels:
            trial = [Request(None, sample[:context_length]), Request(None, sample[:3])]
            expected = engine.run(trial)
            try:
                pack_modules(model, Packer(placement.kernels))
                error = float((engine.run(trial) - expected).norm() / expected.norm())
            except Exception as failure:
                raise UnsupportedError(brief(failure)) from None
            if not error < (0.001 if placement.labels[1] == "float32" else 0.3):
                raise UnsupportedError(f"its output differs from transformers' own by {error:.1%}")
        return engine

    try:
        return build(placement)
    except UnsupportedError as error:
        fallbacks.add("the packed path", str(error))
    return build(dataclasses.replace(placement, kernels=None))
