"""BERT and its kin, and the heads of rerankers, under transformers' names."""

import logging

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.translation import Translation

logger = logging.getLogger(__name__)

_SMALL = 2.0**-10


def bert(model: Translation) -> None:
    """XLM-RoBERTa's files say bert too. The converter drops its unused first positions, which makes it one."""
    layers, width, _, inner = _embeddings(model, "bert")
    positions = model.config["max_position_embeddings"]
    model.small("bert.embeddings.position_embeddings.weight", "position_embd.weight", positions, width)
    linears = {
        "attention.self.query": ("attn_q", width, width),
        "attention.self.key": ("attn_k", width, width),
        "attention.self.value": ("attn_v", width, width),
        "attention.output.dense": ("attn_output", width, width),
        "intermediate.dense": ("ffn_up", inner, width),
        "output.dense": ("ffn_down", width, inner),
    }
    for layer in range(layers):
        ours, theirs = f"bert.encoder.layer.{layer}", f"blk.{layer}"
        for name, (their_name, rows, depth) in linears.items():
            model.linear(f"{ours}.{name}", f"{theirs}.{their_name}", (rows, depth))
            model.bias(f"{ours}.{name}", f"{theirs}.{their_name}", rows)
        _layer_norm(model, f"{ours}.attention.output.LayerNorm", f"{theirs}.attn_output_norm")
        _layer_norm(model, f"{ours}.output.LayerNorm", f"{theirs}.layer_output_norm")


def nomic_bert(model: Translation) -> None:
    layers, width, _, inner = _embeddings(model, "nomic_bert")
    theta = model.positive("rope.freq_base", float, 10000.0)
    model.config["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
    for layer in range(layers):
        ours, theirs = f"nomic_bert.layers.{layer}", f"blk.{layer}"
        for kind, rows in zip("qkv", np.arange(3 * width).reshape(3, width), strict=True):
            model.linear(f"{ours}.self_attn.{kind}_proj", f"{theirs}.attn_qkv", (3 * width, width), rows)
        model.linear(f"{ours}.self_attn.o_proj", f"{theirs}.attn_output", (width, width))
        for kind, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            model.linear(f"{ours}.mlp.{kind}_proj", f"{theirs}.ffn_{kind}", shape)
        _layer_norm(model, f"{ours}.post_attention_layernorm", f"{theirs}.attn_output_norm")
        _layer_norm(model, f"{ours}.post_mlp_layernorm", f"{theirs}.layer_output_norm")


def score_head(model: Translation) -> None:
    width, labels = model.config["hidden_size"], model.rows_of("cls.output.weight")
    model.config["id2label"] = {"0": "score"}
    if model.architecture == "qwen3" and labels == 2:
        # The rows are for "yes" and "no". A softmax over two is the sigmoid of their difference.
        model.small("score.weight", "cls.output.weight", 2, width, change=lambda rows: rows[:1] - rows[1:])
        return
    if model.architecture != "bert" or labels != 1:
        raise UnsupportedError(f"it is a {model.architecture} classifier with {labels} labels")
    model.bias("classifier", "cls.output", 1)
    if "cls.weight" in model.header.tensors:
        model.small("bert.pooler.dense.weight", "cls.weight", width, width)
        model.bias("bert.pooler.dense", "cls", width)
        model.small("classifier.weight", "cls.output.weight", 1, width)
        return
    logger.warning("This file was converted without the model's pooling layer, so its scores are not the original's.")
    # llama.cpp then skips the layer, which transformers cannot. But its tanh changes nothing of values this small.
    model.weights["bert.pooler.dense.weight"] = lambda: torch.eye(width) * _SMALL
    model.weights["bert.pooler.dense.bias"] = lambda: torch.zeros(width)
    model.small("classifier.weight", "cls.output.weight", 1, width, change=lambda weight: weight / _SMALL)


def _embeddings(model: Translation, model_type: str) -> tuple[int, int, int, int]:
    if model.setting("attention.causal", bool, False):
        raise UnsupportedError(f"it is a {model.architecture} model whose attention is causal")
    _, width, heads, _ = sizes = model.sizes()
    if width % heads:
        raise model.header.wrong(f"its width of {width} cannot be shared among {heads} heads")
    same = {"head_count_kv": heads, "key_length": width // heads, "value_length": width // heads}
    if any(model.setting(f"attention.{name}", int, usual) != usual for name, usual in same.items()):
        raise UnsupportedError("its heads are of an unusual size")
    prefix, has_types = f"{model_type}.embeddings", "token_types.weight" in model.header.tensors
    types = model.rows_of("token_types.weight") if has_types else 1
    epsilon = model.positive("attention.layer_norm_epsilon", float)
    model.config |= {"model_type": model_type, "type_vocab_size": types, "layer_norm_eps": epsilon}
    model.linear(f"{prefix}.word_embeddings", "token_embd", (model.config["vocab_size"], width))
    if has_types:
        model.small(f"{prefix}.token_type_embeddings.weight", "token_types.weight", types, width)
    else:  # DistilBERT
        model.weights[f"{prefix}.token_type_embeddings.weight"] = lambda: torch.zeros(1, width)
    _layer_norm(model, f"{prefix}.LayerNorm", "token_embd_norm")
    return sizes


def _layer_norm(model: Translation, ours: str, theirs: str) -> None:
    for part in ("weight", "bias"):
        model.small(f"{ours}.{part}", f"{theirs}.{part}", model.config["hidden_size"])


ENCODERS = {"bert": bert, "nomic-bert": nomic_bert}
