"""InternVL 2, 2.5 and 3 in the `internvl_chat` layout."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import GotOcr2ImageProcessorPil, InternVLConfig
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from shared.errors import FatalError
from shared.models.templates import chat_template
from worker.engine.files import Checkpoint, read_tensors
from worker.layouts.common import Original, Tensors, native_config, read_tokenizer, renamed, split_qkv

_NAMES = {
    r"^vision_model\.embeddings\.class_embedding": "vision_model.embeddings.cls_token",
    r"^vision_model\.embeddings\.position_embedding": "vision_model.embeddings.position_embeddings",
    r"^vision_model\.embeddings\.patch_embedding": "vision_model.embeddings.patch_embeddings.projection",
    r"^vision_model\.encoder\.layers": "vision_model.encoder.layer",
    r"\.attn\.proj\.": ".attn.projection_layer.",
    r"\.ls(\d)$": r".lambda_\1",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"^mlp1\.0": "model.multi_modal_projector.layer_norm",
    r"^mlp1\.1": "model.multi_modal_projector.linear_1",
    r"^mlp1\.3": "model.multi_modal_projector.linear_2",
    # InternLM2 is a Llama under other names.
    r"\.tok_embeddings\.": ".embed_tokens.",
    r"\.attention\.wo\.": ".self_attn.o_proj.",
    r"\.attention\.wqkv\.": ".self_attn.wqkv.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"^language_model\.(output|lm_head)\.": "lm_head.",
    r"^language_model\.model\.": "model.language_model.",
    r"\.attn\.qkv\.": ".attn.fused_qkv.",
    r"\.attn\.": ".attention.",
    r"^vision_model\.": "model.vision_tower.",
}
_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<IMG_VIDEO>",
}
# For each of the publisher's templates: the system message that it was trained with, and what surrounds a turn.
_SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)
_TEMPLATES = {
    "Hermes-2": (_SYSTEM_2, "<|im_start|>{}\n", "<|im_end|>"),
    "internlm2-chat": (_SYSTEM_2, "<|im_start|>{}\n", "<|im_end|>"),
    "phi3-chat": (_SYSTEM_2, "<|{}|>\n", "<|end|>"),
    "internvl2_5": (_SYSTEM_2_5, "<|im_start|>{}\n", "<|im_end|>\n"),
}


def matches(original: Original) -> bool:
    return original.config.get("model_type") == "internvl_chat"


def translate(original: Original, target: Path) -> Checkpoint:
    given = original.config
    if given.get("ps_version") != "v2" or given.get("template") not in _TEMPLATES:
        raise FatalError(f"InternVL is served from version 2 on, with one of the templates {', '.join(_TEMPLATES)}.")
    tokenizer = read_tokenizer(original, *_TOKENS.values(), **_TOKENS)
    tokenizer.save_pretrained(target)
    config = _config(given, tokenizer.context_image_token_id)
    config.save_pretrained(target)

    side = given.get("force_image_size") or given["vision_config"]["image_size"]
    GotOcr2ImageProcessorPil(
        size={"height": side, "width": side},
        max_patches=given.get("max_dynamic_patch", 6) if given.get("dynamic_image_size") else 1,
        image_mean=IMAGENET_DEFAULT_MEAN,
        image_std=IMAGENET_DEFAULT_STD,
    ).save_pretrained(target)
    tile_tokens = int((side // given["vision_config"]["patch_size"] * config.downsample_ratio) ** 2)
    (target / "processor_config.json").write_text(json.dumps({"image_seq_length": tile_tokens}))

    system, start, end = _TEMPLATES[given["template"]]
    turns = {role: (start.format(role), end) for role in ("system", "user", "assistant")}
    template = chat_template(system, turns, start.format("assistant"), image="<IMG_CONTEXT>\n")
    (target / "chat_template.jinja").write_text(template, encoding="utf-8")
    original.write_generation_config(target, eos_token_id=tokenizer.convert_tokens_to_ids(end.strip()))

    def split_groups(fused: torch.Tensor) -> list[torch.Tensor]:
        """InternLM2 stores each KV head's query heads, then its key head, then its value head."""
        text = config.text_config
        groups = fused.unflatten(0, (text.num_key_value_heads, -1, text.head_dim))
        return [part.flatten(0, 2) for part in (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])]

    def tensors() -> Tensors:
        found = split_qkv(renamed(read_tensors(original.shards), _NAMES), "wqkv", split_groups)
        return split_qkv(found, "fused_qkv", lambda fused: fused.chunk(3))

    return Checkpoint(target, original.shards, tensors)


def _config(given: dict[str, Any], image_token: int) -> Any:
    language, vision = given["llm_config"], given["vision_config"]
    if language["model_type"] == "internlm2":
        text = native_config("llama", language, attention_bias=language.get("bias", True))
    else:
        text = native_config(language["model_type"], language)
    tower = native_config(
        "internvl_vision",
        vision,
        attention_bias=vision.get("qkv_bias", False),
        use_qk_norm=vision.get("qk_normalization", True),
        norm_type=vision.get("norm_type", "rms_norm"),
    )
    return InternVLConfig(
        vision_config=tower,
        text_config=text,
        image_token_id=image_token,
        downsample_ratio=given.get("downsample_ratio", 0.5),
        vision_feature_layer=given.get("select_layer", -1),
        tie_word_embeddings=text.tie_word_embeddings,
    )
