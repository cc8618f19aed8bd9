"""Checkpoints with random weights. `python -m bench.harness.checkpoints FOLDER` writes the large one."""

import sys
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
    return model.eval()


def write_tiny(folder: Path, model_type: str = "llama", seed: int = 0, **changes: Any) -> Path:
    torch.manual_seed(seed)
    stirred(AutoModelForCausalLM.from_config(tiny_config(model_type, **changes))).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_large(folder: Path) -> Path:
    """A Llama of 1.46B parameters with the layers of Qwen2.5-1.5B and the vocabulary size of SmolLM2."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 49152}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", max_position_embeddings=8192, **sizes, **heads)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(write_large(Path(sys.argv[1])))
