"""Tiny vision models with random weights, in transformers' own layout."""

import json

import torch
import transformers as hf

from bench.harness.checkpoints import byte_tokenizer, stirred, tiny_config

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.2,
}
SQUARE = {"height": 32, "width": 32}


def write_vision(folder, family):
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    config, image_processor, options, image_token = FAMILIES[family](tokenizer)
    stirred(hf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer.chat_template = (
        "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image_token}' }}}}"
        "{% endfor %}<|end|>\n{% endfor %}<|start|>assistant\n"
    )
    tokenizer.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options))
    return folder


def name_tokens(tokenizer, **tokens):
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    tokenizer._set_model_specific_special_tokens(tokens)
    tokenizer.init_kwargs |= tokens


def llava(tokenizer):
    name_tokens(tokenizer, image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TOWER), text_config=tiny_config(vocab_size=259), image_token_index=258
    )
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, hf.LlavaImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE), options, "<image>"


def internvl(tokenizer):
    ends = {"start_image_token": "<img>", "end_image_token": "</img>"}
    name_tokens(tokenizer, context_image_token="<IMG_CONTEXT>", **ends, video_token="<video>")
    config = hf.InternVLConfig(
        vision_config=hf.InternVLVisionConfig(**TOWER),
        text_config=tiny_config("qwen2", vocab_size=262),
        image_token_id=258,
        tie_word_embeddings=False,
    )
    return config, hf.GotOcr2ImageProcessorPil(size=SQUARE), {"image_seq_length": 4}, "<IMG_CONTEXT>"


def gemma3(tokenizer):
    name_tokens(tokenizer, image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    config = hf.Gemma3Config(
        vision_config=hf.SiglipVisionConfig(**TOWER),
        text_config=tiny_config("gemma3_text", vocab_size=261, tie_word_embeddings=False),
        mm_tokens_per_image=4,
        image_token_index=258,
        boi_token_index=259,
        eoi_token_index=260,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    return config, hf.Gemma3ImageProcessorPil(size=SQUARE), {"image_seq_length": 4}, "<boi>"


def qwen2_vl(tokenizer):
    name_tokens(tokenizer, image_token="<image>", video_token="<video>", vision_start_token="<vision>")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.2},
        text_config=tiny_config("qwen2_vl_text", vocab_size=261, rope_parameters=rope).to_dict(),
        image_token_id=258,
        video_token_id=259,
        vision_start_token_id=260,
    )
    return config, hf.Qwen2VLImageProcessorPil(), {}, "<vision><image>"


FAMILIES = {build.__name__: build for build in (llava, internvl, gemma3, qwen2_vl)}
