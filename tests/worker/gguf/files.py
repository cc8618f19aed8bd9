"""Writes tiny random models as GGUF files, by the conventions of llama.cpp's converter."""

import io
import json
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import ByteLevelBPETokenizer

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it runs back to the quiet forest.",
    "A relay team passes the baton 4 times in 400 metres; yes or no? Judge whether the document meets the query.",
    "Workers read jobs from a queue, and write their replies in chunks that a gateway streams to its clients.",
]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"
QUANTIZED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
# The gguf package cannot round to these. For random blocks: where each half-precision scale lies, and a fitting value.
_K_SCALES = {
    "Q2_K": {80: 3e-3, 82: 4.5e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.55e-3},
    "Q6_K": {208: 3e-5},
}


class Written(NamedTuple):
    path: object
    # The same model in transformers, with the file's weights dequantised.
    twin: object


def blocks_of(values, kind):
    """As the file holds them. For a K-quant, they are random."""
    if kind not in _K_SCALES:
        return gguf.quantize(values, Type[kind])
    generator, size = np.random.default_rng(abs(int(values.flat[-1] * 1e6))), gguf.GGML_QUANT_SIZES[Type[kind]][1]
    blocks = generator.integers(0, 256, (values.size // 256, size), np.uint8)
    for place, scale in _K_SCALES[kind].items():
        blocks[:, place : place + 2] = (generator.uniform(0.9, 1.1, (len(blocks), 1)) * scale).astype("<f2").view("u1")
    return blocks.reshape(*values.shape[:-1], -1)


@cache
def byte_level():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 320, 1, False, ["<s>", "<|im_end|>", "<|endoftext|>"])
    return tokenizer


@cache
def pieces(kind):
    settings = {"vocab_size": 80, "model_type": "unigram", "hard_vocab_limit": False}
    if kind == "llama":
        settings = {"vocab_size": 384, "model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
        settings["normalization_rule_name"] = "identity"
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, num_threads=1, **settings
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def vocabulary(kind):
    """The file's `tokenizer.ggml.*`."""
    if kind == "gpt2":
        state = json.loads(byte_level().to_str())["model"]
        tokens = sorted(state["vocab"], key=state["vocab"].get)
        own = {"pre": "gpt-2", "merges": list(map(" ".join, state["merges"])), "bos_token_id": 0, "eos_token_id": 2}
        types = [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * (len(tokens) - 3)
    elif kind == "bert":
        letters = "abcdefghijklmnopqrstuvwxyz"
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁the", "▁fox", "ing", *letters, *(f"▁{one}" for one in letters)]
        own = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
        types = [TokenType.CONTROL] * 4 + [TokenType.NORMAL] * (len(tokens) - 4)
    else:
        model, ids = pieces(kind), range(len(pieces(kind)))
        tokens, own = list(map(model.id_to_piece, ids)), {"scores": list(map(model.get_score, ids))}
        types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
        types += [TokenType.BYTE if model.is_byte(token) else TokenType.NORMAL for token in ids[3:]]
        if kind == "t5":
            table = ModelProto.FromString(model.serialized_model_proto()).normalizer_spec.precompiled_charsmap
            own |= {"precompiled_charsmap": table, "add_space_prefix": True, "remove_extra_whitespaces": True}
            own |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    values = own | {"model": kind, "tokens": tokens, "token_type": list(map(int, types))}
    return {f"tokenizer.ggml.{name}": value for name, value in values.items()}


def write_file(path, architecture, metadata, tensors, **options):
    """`tensors` are (data, type). A value of None leaves its key or its tensor out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in ((name, given) for name, given in tensors.items() if given):
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_model(
    path,
    architecture="llama",
    *,
    config=(),
    settings=(),
    metadata=(),
    tensors=(),
    kinds=("F32",),
    tokenizer="gpt2",
    auto_class="AutoModelForCausalLM",
    tensors_of=None,
    **options,
):
    """`config` is for transformers, and `settings` say the same under the architecture's name in the file. The
    matrices take each of `kinds` in turn."""
    torch.manual_seed(0)
    described, width = vocabulary(tokenizer), 256 if _K_SCALES.keys() & kinds else 64
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(described["tokenizer.ggml.tokens"]), "max_position_embeddings": 512}
    sizes |= {"model_type": architecture, "initializer_range": 0.8 / width**0.5, "pad_token_id": 0, "eos_token_id": 2}
    is_encoder = "bert" in architecture
    sizes |= {} if is_encoder else {"num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    own = transformers.AutoConfig.for_model(**sizes | dict(config))
    twin = getattr(transformers, auto_class).from_config(own, attn_implementation="eager").eval().requires_grad_(False)
    facts = {"block_count": own.num_hidden_layers, "context_length": 512, "embedding_length": width}
    facts |= {"feed_forward_length": 2 * width, "attention.head_count": 4}
    if is_encoder:
        facts |= {"attention.layer_norm_epsilon": own.layer_norm_eps, "attention.causal": False}
    else:
        facts |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    described |= {f"{architecture}.{name}": value for name, value in (facts | dict(settings)).items()}
    described |= {"tokenizer.chat_template": TEMPLATE, **dict(metadata)}
    stored = (tensors_of or _tensors)(twin, architecture, kinds) | dict(tensors)
    return Written(write_file(path, architecture, described, stored, **options), twin)


def _tensors(twin, architecture, kinds):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stored = gguf.get_tensor_name_map(number, twin.config.num_hidden_layers), {}
    for name, weight in twin.named_parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        is_packed = weight.ndim == 2 and not any(word in name for word in ("position", "token_type", "classifier"))
        kind = kinds[sum(len(one.shape) == 2 for one, _ in stored.values()) % len(kinds)] if is_packed else "F32"
        data = blocks_of(weight.numpy().copy(), kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, Type[kind])))
        if architecture in ("llama", "granite") and ("q_proj" in name or "k_proj" in name):
            heads = 4 if "q_proj" in name else 2
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            data = data + 1
        if twin.config.model_type == "xlm-roberta" and "position" in name:
            data = data[twin.config.pad_token_id + 1 :]
        if their_name := _name_in_file(name, names, architecture):
            stored[their_name] = (data, kind)
    for layer in range(twin.config.num_hidden_layers * (architecture == "nomic-bert")):
        parts = [stored.pop(f"blk.{layer}.attn_{kind}.weight") for kind in "qkv"]
        stored[f"blk.{layer}.attn_qkv.weight"] = (np.concatenate([data for data, _ in parts]), parts[0][1])
    return stored


def _name_in_file(name, names, architecture):
    if "pooler" in name:
        return None
    if architecture == "nomic-bert" and name.startswith("layers."):
        _, layer, *_, module, part = name.split(".")
        own = {"o_proj": "attn_output", "post_attention_layernorm": "attn_output_norm"}
        own |= {"post_mlp_layernorm": "layer_output_norm", **{f"{kind}_proj": f"attn_{kind}" for kind in "qkv"}}
        return f"blk.{layer}.{own.get(module, 'ffn_' + module.removesuffix('_proj'))}.{part}"
    name = name.removeprefix("bert.").removeprefix("roberta.")
    name = name.replace("classifier.weight", "classifier.out_proj.weight")
    name = name.replace("classifier.bias", "classifier.out_proj.bias")
    return names.get_name(name, try_suffixes=[".weight", ".bias"])
