"""GLM-4 in the `chatglm` layout, whose vocabulary is a tiktoken file."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import processors
from transformers import GlmConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from shared.errors import FatalError
from worker.engine.files import Checkpoint, read_tensors
from worker.layouts.common import Original, Tensors, renamed, split_qkv

_NAMES = {
    r"^transformer\.embedding\.word_embeddings": "model.embed_tokens",
    r"^transformer\.encoder\.final_layernorm": "model.norm",
    r"^transformer\.encoder\.": "model.",
    r"^transformer\.output_layer": "lm_head",
    r"\.self_attention\.dense\.": ".self_attention.o_proj.",
    r"\.self_attention\.": ".self_attn.",
    r"\.dense_h_to_4h\.": ".gate_up_proj.",
    r"\.dense_4h_to_h\.": ".down_proj.",
}
# The publisher's code makes these configurable, but the native class supports only these values.
_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "vision_config": None,
}
_START = ("[gMASK]", "<sop>")


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own loader caches the file by its path, and would go on using that copy after a change."""
        words = Path(tiktoken_url).read_bytes().split()
        return {base64.b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}


def matches(original: Original) -> bool:
    return original.config.get("model_type") == "chatglm"


def translate(original: Original, target: Path) -> Checkpoint:
    given = original.config
    if original.tokenizer_config.get("tokenizer_class") != "ChatGLM4Tokenizer":
        raise FatalError("Of the chatglm layout only GLM-4 is served, and this checkpoint has an older tokeniser.")
    if other := next((name for name, value in _FIXED.items() if given.get(name, value) != value), None):
        raise FatalError(f"This chatglm checkpoint sets {other}, which transformers' GLM class cannot follow.")
    heads, dim = given["num_attention_heads"], given["kv_channels"]
    kv_heads = given["multi_query_group_num"] if given.get("multi_query_attention") else heads
    GlmConfig(
        vocab_size=given["padded_vocab_size"],
        hidden_size=given["hidden_size"],
        intermediate_size=given["ffn_hidden_size"],
        num_hidden_layers=given["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=dim,
        max_position_embeddings=given["seq_length"],
        rms_norm_eps=given["layernorm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0 * given.get("rope_ratio", 1)},
        attention_bias=given.get("add_qkv_bias", False),
        eos_token_id=given["eos_token_id"],
        pad_token_id=given.get("pad_token_id"),
    ).save_pretrained(target)
    _tokenizer(original).save_pretrained(target)
    original.write_generation_config(target)

    def tensors() -> Tensors:
        sizes = [heads * dim, kv_heads * dim, kv_heads * dim]

        def split(fused: Any) -> Any:
            if given.get("multi_query_attention"):
                return fused.split(sizes)
            return [part.flatten(0, 1) for part in fused.unflatten(0, (heads, 3, dim)).unbind(1)]

        return split_qkv(renamed(read_tensors(original.shards), _NAMES), "query_key_value", split)

    return Checkpoint(target, original.shards, tensors)


def _tokenizer(original: Original) -> Any:
    backend = _Converter(str(original.folder / "tokenizer.model")).converted()  # type: ignore[no-untyped-call]
    backend.add_special_tokens(list(original.added_tokens.values()))
    start = [(token, backend.token_to_id(token)) for token in _START]
    backend.post_processor = processors.TemplateProcessing(single=[*_START, "$A"], special_tokens=start)
    template = original.tokenizer_config.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **original.special_tokens())
