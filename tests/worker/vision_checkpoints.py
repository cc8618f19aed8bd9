"""Tiny vision models with random weights, under the key names and in the files of the published ones."""

import json
from functools import partial

import torch
import transformers as hf
from safetensors.torch import save_file

from bench.harness.checkpoints import byte_tokenizer, stirred, tiny_config
from tests.worker.engine.support import FAMILIES as DECODERS
from tests.worker.engine.support import GEMMA4, HYBRIDS, MIXTURES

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
    model = stirred(hf.AutoModelForImageTextToText.from_config(config))
    if family.startswith("gemma4"):  # A trained one never writes a placeholder, which transformers reads as padding.
        model.lm_head.weight.data[[config.image_token_id, config.audio_token_id, config.video_token_id]] = 0
    model.save_pretrained(folder)
    if family.startswith("qwen3"):
        save_file(as_qwen_publishes(model.state_dict(), family), folder / "model.safetensors", {"format": "pt"})
    tokenizer.chat_template = (
        "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image_token}' }}}}"
        "{% endfor %}<|end|>\n{% endfor %}<|start|>assistant\n"
    )
    tokenizer.save_pretrained(folder)
    if isinstance(image_processor, dict):
        (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    elif image_processor:
        image_processor.save_pretrained(folder)
    if options is not None:
        (folder / "processor_config.json").write_text(json.dumps(options))
    return folder


def as_qwen_publishes(tensors, family):
    """A layer's experts are stacked, and Qwen3-VL's are transposed. Qwen3.5 has a layer for predicting further
    tokens, which transformers does not."""
    if family.startswith("qwen3_5"):
        return tensors | {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64)}
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}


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
        text_config=tiny_config("gemma3_text", vocab_size=261, **DECODERS["gemma3_text"]),
        mm_tokens_per_image=16,
        image_token_index=258,
        boi_token_index=259,
        eoi_token_index=260,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    return config, hf.Gemma3ImageProcessorPil(size=SQUARE), {"image_seq_length": 16}, "<boi>"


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


def qwen3(model_type, text, tokenizer):
    names = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": names})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    tower |= {"patch_size": 8, "num_position_embeddings": 16, "initializer_range": 0.2}
    if model_type.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = [0, 1]
    else:
        rope["partial_rotary_factor"] = 0.5
    config = hf.AutoConfig.for_model(
        model_type,
        vision_config=tower,
        text_config=tiny_config(f"{model_type}_text", vocab_size=262, rope_parameters=rope, **text).to_dict(),
        image_token_id=258,
        video_token_id=259,
        vision_start_token_id=260,
        vision_end_token_id=261,
    )
    image_processor = {
        "size": {"longest_edge": 2**24, "shortest_edge": 1024},
        "patch_size": 8,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    return config, image_processor, None, "<|vision_start|><|image_pad|><|vision_end|>"


def gemma4(model_type, text, tokenizer):
    images = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    name_tokens(tokenizer, **images, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    tokenizer.pad_token = tokenizer.eos_token
    tower = {"patch_size": 4, "pooling_kernel_size": 3, "initializer_range": 0.2}
    if model_type == "gemma4":
        tower |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
        tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
        tower |= {"use_clipped_linears": True, "standardize": True}
        audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    else:
        tower |= {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
        audio = {"audio_embed_dim": 32}
    config = hf.AutoConfig.for_model(
        model_type,
        vision_config=tower,
        audio_config=audio,
        text_config=tiny_config(f"{model_type}_text", vocab_size=265, pad_token_id=0, **text),
        image_token_id=258,
        boi_token_id=259,
        eoi_token_id=260,
        audio_token_id=261,
        video_token_id=264,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    name = type(config).__name__.removesuffix("Config")
    sizes = {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70}
    options = {
        "processor_class": f"{name}Processor",
        "image_processor": {"image_processor_type": f"{name}ImageProcessor", **sizes},
        "video_processor": {"video_processor_type": f"{name}VideoProcessor", **sizes},
        "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
        "image_seq_length": 70,
    }
    return config, None, options, "<|image|>"


_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_UNIFIED = ("sliding_window", "global_head_dim", "layer_types", "attention_k_eq_v", "num_global_key_value_heads")
FAMILIES = {build.__name__: build for build in (llava, internvl, gemma3, qwen2_vl)} | {
    "qwen3_vl": partial(qwen3, "qwen3_vl", {"num_hidden_layers": 3}),
    "qwen3_vl_moe": partial(qwen3, "qwen3_vl_moe", MIXTURES["qwen3_moe"] | {"moe_intermediate_size": 96}),
    "qwen3_5": partial(qwen3, "qwen3_5", HYBRIDS["qwen3_5_text"]),
    "qwen3_5_moe": partial(qwen3, "qwen3_5_moe", HYBRIDS["qwen3_5_moe_text"]),
    "gemma4_small": partial(gemma4, "gemma4", GEMMA4["small"] | {"vocab_size_per_layer_input": 265}),
    "gemma4_large": partial(gemma4, "gemma4", GEMMA4["large"] | _BOTH_WAYS),
    "gemma4_unified": partial(gemma4, "gemma4_unified", {name: GEMMA4["large"][name] for name in _UNIFIED}),
}
