"""Chooses the engine for a transformers checkpoint, and builds it."""

import dataclasses
import logging
from typing import Any

import torch
import transformers

from shared.errors import FatalError
from worker.engine.batching.build import load_batching
from worker.engine.batching.sizing import context_limit, spare_gpu_memory
from worker.engine.bridge.lora import Adapters
from worker.engine.fallbacks import Fallbacks
from worker.engine.files import Checkpoint, read_json
from worker.engine.options import EngineOptions
from worker.engine.pooling.build import load_pooling
from worker.engine.protocol import Engine, EngineInfo, Report, UnsupportedError
from worker.engine.stock.engine import Budget, StockEngine
from worker.loading.config import is_multimodal, read_config
from worker.loading.placement import Placement, free_memory, place, release_memory
from worker.loading.weights import Weights

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_engine(checkpoint: Checkpoint, options: EngineOptions, sample: list[int], report: Report) -> Engine:
    """Call this on the thread that will run the engine. `sample` is a few ids of ordinary text, for self-checks."""
    torch.set_num_threads(options.threads or torch.get_num_threads())
    config = read_config(checkpoint, trust_remote_code=options.trust_remote_code)
    task = _task_of(checkpoint, config) if options.task == "auto" else options.task
    weights = Weights(checkpoint, _auto_class(config, task), options, report)
    fallbacks = Fallbacks(options.path)
    if task == "generate":
        engine = _load_generating(checkpoint, weights, options, sample, fallbacks)
    else:
        engine = load_pooling(checkpoint, weights, task, options, sample, fallbacks)
    engine.info = dataclasses.replace(engine.info, fallback=str(fallbacks))
    return engine


def _load_generating(
    checkpoint: Checkpoint, weights: Weights, options: EngineOptions, sample: list[int], fallbacks: Fallbacks
) -> Engine:
    config = weights.meta_model.config
    context_length = context_limit(config.get_text_config(), options.max_model_len)
    if options.engine != "stock":
        weights.report("preparing kernels")
        try:
            placement = place(config, options, fallbacks, wants_kernels=True, saved_format=checkpoint.format)
            return load_batching(weights, placement, options, context_length, sample, fallbacks)
        except UnsupportedError as error:
            if options.engine == "batching" or options.path != "auto":
                way = "batching engine" if options.path == "auto" else f"{options.path} path"
                raise FatalError(f"The {way} cannot run this {config.model_type} model: {error}.") from None
            fallbacks.add("the batching engine to the stock engine, which is slower", str(error))
        release_memory()
    elif options.path not in ("auto", "eager"):
        raise FatalError(f"--path is {options.path}, but the stock engine has only the eager path.")
    placement = place(config, options, fallbacks, wants_kernels=False, saved_format=checkpoint.format)
    return _load_stock(checkpoint, weights, placement, options, context_length, sample)


def _task_of(checkpoint: Checkpoint, config: Any) -> str:
    architecture = "".join(config.architectures or ())
    if "ForSequenceClassification" in architecture:
        return "rerank"
    is_encoder = architecture.endswith(("ForMaskedLM", "ForPreTraining", "Model")) and "LMHead" not in architecture
    return "embed" if is_encoder or (checkpoint.folder / "modules.json").exists() else "generate"


def _auto_class(config: Any, task: str) -> Any:
    if task == "rerank":
        return transformers.AutoModelForSequenceClassification
    if task == "embed":
        has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    if is_multimodal(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _load_stock(
    checkpoint: Checkpoint,
    weights: Weights,
    placement: Placement,
    options: EngineOptions,
    context_length: int,
    sample: list[int],
) -> StockEngine:
    config, decoder_start = weights.meta_model.config, []
    if config.is_encoder_decoder:
        # Older checkpoints keep these in config.json, from which the config's class drops them.
        saved = read_json(checkpoint.folder / "generation_config.json") or read_json(checkpoint.folder / "config.json")
        given = config.to_dict() | saved
        start = given.get("decoder_start_token_id", given.get("bos_token_id"))
        decoder_start = [token for token in (start, given.get("forced_bos_token_id")) if token is not None]
    model = weights.read(placement)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' SDPA leaves soft-capping out.
    lacks = frozenset({"score_prompt"} if decoder_start else ())
    vocab_size = config.get_text_config(decoder=True).vocab_size
    info = EngineInfo("stock", "eager", *placement.labels, context_length, vocab_size, lacks=lacks)
    engine = StockEngine(info, model, Adapters(model, options.adapters), decoder_start)
    sample = sample[: max(context_length - 2, 2)]
    if not engine.can_interleave(sample):
        logger.info("This model keeps its state in its layers, so it runs one sequence at a time.")
        engine.info = dataclasses.replace(info, capacity=1)
        return engine
    engine.forks_prompts = engine.can_fork(sample)
    if options.kv_cache_tokens:
        engine.budget = Budget(options.kv_cache_tokens)
    else:
        engine.budget = Budget(_memory_for_caches(placement.device, options), *engine.measure(sample))
    return engine


def _memory_for_caches(device: torch.device, options: EngineOptions) -> float:
    if device.type == "cuda":  # The other half is for reading a prompt, which this engine does in one pass.
        return spare_gpu_memory(device, options) / 2
    return free_memory(device) * options.cpu_memory_utilization
