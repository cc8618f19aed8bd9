"""Checkpoints with random weights. `python -m bench.harness.checkpoints FOLDER` writes one for benchmarks."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

logging.disable_progress_bar()

_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
THINKING_TEMPLATE = (
    _TEMPLATE + "{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"
)
_TINY = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    # Large weights make each token depend on its whole context, so that a wrong page or position shows.
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_WORD = re.compile("Ġ[a-z]+")
_QWEN = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    # The layers of Qwen2.5-1.5B, and the vocabulary of SmolLM2.
    "llama-1.5b": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    },
    # Qwen3.5-0.8B's text model. Every fourth layer is attention, and the rest are gated delta layers.
    "qwen3.5-0.8b": {
        **_QWEN,
        "model_type": "qwen3_5_text",
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    # The same with attention in every layer.
    "qwen3-0.8b": {**_QWEN, "model_type": "qwen3"},
    # Gemma 4 26B-A4B's pattern of layers and its window. Each layer's keys and values are a 32nd as wide as there.
    "gemma4-narrow": {
        "model_type": "gemma4_text",
        "vocab_size": 49152,
        "hidden_size": 64,
        "intermediate_size": 128,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 30,
        "sliding_window": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "num_global_key_value_heads": 1,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "max_position_embeddings": 32768,
    },
}


def byte_tokenizer() -> Any:
    """One token for each byte, so random replies are full of broken and split characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|end|>", chat_template=_TEMPLATE
    )


def tiny_config(model_type: str = "llama", **changes: Any) -> Any:
    return AutoConfig.for_model(model_type, **(_TINY | changes))


@torch.no_grad()
def stirred(model: Any) -> Any:
    """Norms and biases start as constants, which would hide a mix-up among them."""
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)
    return model.eval()


def write_tiny(folder: Path, model_type: str = "llama", seed: int = 0, **changes: Any) -> Path:
    torch.manual_seed(seed)
    stirred(AutoModelForCausalLM.from_config(tiny_config(model_type, **changes))).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def padded_tokenizer(vocab_size: int) -> Any:
    """SmolLM2's, which llama.cpp's converter knows, filled up with tokens that no text is split into."""
    tokenizer: Any = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["model"]["vocab"] |= {f"unused{number}": number for number in range(len(tokenizer), vocab_size)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        chat_template=tokenizer.chat_template,
    )


def whole_words(tokenizer: Any) -> list[int]:
    """Any run of these tokens is split into the same ones again, as a trained model's reply nearly always is."""
    words = {number: f" {token[1:]}" for token, number in tokenizer.get_vocab().items() if _WORD.fullmatch(token)}
    split = tokenizer(list(words.values()), add_special_tokens=False).input_ids
    return [number for number, ids in zip(words, split, strict=True) if ids == [number]]


@torch.no_grad()
def write_shaped(folder: Path, model_type: str, **sizes: Any) -> Path:
    """In bfloat16. Its greedy replies are whole words, so a chat's next turn begins with the tokens of the last."""
    tokenizer = padded_tokenizer(sizes["vocab_size"])
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **ids, **sizes), dtype=torch.bfloat16)
    scales = torch.full((sizes["vocab_size"], 1), 0.25, dtype=torch.bfloat16)
    scales[whole_words(tokenizer)] = 1
    model.get_output_embeddings().weight *= scales
    if model_type == "gemma4_text":  # It does not scale its attention scores, so rounding would grow at every layer.
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", default="llama-1.5b", choices=SHAPES)
    arguments = parser.parse_args()
    write_shaped(arguments.folder, **SHAPES[arguments.shape])


if __name__ == "__main__":
    main()
