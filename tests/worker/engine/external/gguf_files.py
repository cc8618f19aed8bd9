"""Writes the SmolLM2 and SmolVLM checkpoints as llama.cpp reads them."""

import json

import gguf
from safetensors.torch import load_file


def language_model(path, folder, kind):
    """A writer that holds the model, in a type such as Q8_0. The caller may add to it, and then finishes it."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    config = config.get("text_config", config)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokeniser(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    packing = gguf.GGMLQuantizationType[kind]
    for name, tensor in load_file(folder / "model.safetensors").items():
        if _is_for_images(name):
            continue
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        values, own = tensor.float().numpy(), names.get_name(name.replace("text_model.", ""), try_suffixes=[".weight"])
        writer.add_tensor(own, *([values] if values.ndim == 1 else [gguf.quantize(values, packing), None, packing]))
    return writer


def projector(path, folder):
    """A writer that holds SmolVLM's vision model. To be quick, it cuts an image into one tile, at half the size."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "clip")
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"] // 2)
    writer.add_vision_preproc_image_size(vision["image_size"] // 2)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "position_embedding" in name:
            tensor = tensor.float().view(16, 2, 16, 2, -1).mean((1, 3)).flatten(0, 1)
        if _is_for_images(name):
            values = tensor.half() if tensor.ndim == 2 and "embeddings" not in name else tensor.float()
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), values.numpy())
    return writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokeniser(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    control = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | control
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _is_for_images(name):
    return "vision_model" in name or "connector" in name
