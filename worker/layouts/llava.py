"""LLaVA-1.5 as its authors saved it: a Llama with a projector, which names its CLIP but does not hold it."""

from pathlib import Path
from typing import Any

import torch
from transformers import CLIPVisionConfig, LlavaConfig, LlavaImageProcessorPil, LlavaProcessor

from shared.errors import FatalError
from shared.models.templates import NAMED_TEMPLATES
from worker.engine.files import Checkpoint, read_json, read_tensors, weight_files
from worker.layouts.common import Original, Tensors, native_config, read_tokenizer, renamed

_NAMES = {
    r"^model\.mm_projector\.0": "model.multi_modal_projector.linear_1",
    r"^model\.mm_projector\.2": "model.multi_modal_projector.linear_2",
    r"^model\.(?=embed_tokens|layers|norm)": "model.language_model.",
    r"^(model\.vision_tower\.vision_tower\.)?vision_model\.": "model.vision_tower.",
}


def matches(original: Original) -> bool:
    return "mm_vision_tower" in original.config and original.config.get("model_type") in ("llava", "llava_llama")


def translate(original: Original, target: Path) -> Checkpoint:
    given = original.config
    if given.get("mm_projector_type") != "mlp2x_gelu" or given.get("image_aspect_ratio") == "anyres":
        raise FatalError("Of LLaVA's original layouts only 1.5 is served; use this model's llava-hf conversion.")
    beside = original.folder / given["mm_vision_tower"]
    clip = beside if beside.is_dir() else original.locate(given["mm_vision_tower"])
    described = read_json(clip / "config.json")
    vision = CLIPVisionConfig(**described.get("vision_config", described))
    strategy: Any = "default" if given.get("mm_vision_select_feature", "patch") == "patch" else "full"

    tokenizer = read_tokenizer(original, "<image>")
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    vocab_size = max(given["vocab_size"], image_token + 1)
    LlavaConfig(
        vision_config=vision,
        text_config=native_config("llama", given, vocab_size=vocab_size),
        image_token_index=image_token,
        vision_feature_layer=given.get("mm_vision_select_layer", -2),
        vision_feature_select_strategy=strategy,
    ).save_pretrained(target)
    LlavaProcessor(
        LlavaImageProcessorPil.from_pretrained(clip, do_pad=given.get("image_aspect_ratio") == "pad"),
        tokenizer,
        patch_size=vision.patch_size,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=1,
        chat_template=NAMED_TEMPLATES["llava_v1"],
    ).save_pretrained(target)
    original.write_generation_config(target)

    def tensors() -> Tensors:
        tower = {name: tensor for name, tensor in read_tensors(weight_files(clip)).items() if "vision_model." in name}
        # A fine-tuned vision tower in the checkpoint replaces the stock one.
        found = renamed(tower, _NAMES) | renamed(read_tensors(original.shards), _NAMES)
        for name in {"model.language_model.embed_tokens.weight", "lm_head.weight"} & found.keys():
            # The original has no id for <image>. An average row is never a likely token.
            filler = found[name].mean(dim=0, keepdim=True).expand(vocab_size - given["vocab_size"], -1)
            found[name] = torch.cat([found[name], filler])
        return found

    return Checkpoint(target, original.shards + weight_files(clip), tensors)
