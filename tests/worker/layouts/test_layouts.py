"""Each original layout is written here from a native model, with the publisher's names, and must then equal it."""

import base64
import io
import json
import pydoc_data.topics

import pytest
import sentencepiece
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

from bench.harness.checkpoints import stirred, tiny_config
from shared.errors import FatalError
from shared.jobs import Sampling
from tests.worker.support import about, assert_same_reply, job_of, load, noise, prompt_of, run_jobs, saved
from tests.worker.vision_checkpoints import SQUARE, TOWER

CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Name a class."},
]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "vocab_size": 500,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PICTURE = noise(64, 32)


def write(folder, tensors, *, shards=1, **files):
    folder.mkdir(exist_ok=True)
    for number in range(shards):
        part = {name: tensor.clone() for name, tensor in list(tensors.items())[number::shards]}
        save_file(part, folder / f"model-{number + 1:05}-of-{shards:05}.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_sentencepiece(folder, **options):
    file, lines = io.BytesIO(), pydoc_data.topics.topics["class"].splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=file,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def under(state, prefix, new_prefix=""):
    return {new_prefix + name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def check(model, twin, job, **inputs):
    [reply] = run_jobs(model, job)
    assert model.engine.info.name == "fused"
    # The output layer may have gained a row for an image token, which takes a little of the probability.
    assert_same_reply(reply, twin, {"input_ids": torch.tensor([prompt_of(model, job)])} | inputs, tolerance=5e-3)


def text_of(model, job):
    return model.text.vocabulary.decode(prompt_of(model, job))


def test_llava_1_5_equals_its_native_twin(tmp_path):
    vision = hf.CLIPVisionConfig(**TOWER)
    config = hf.LlavaConfig(vision_config=vision, text_config=tiny_config(**SIZES), image_token_index=499)
    twin = stirred(hf.LlavaForConditionalGeneration(config))
    state, folder, clip = twin.state_dict(), tmp_path / "llava", tmp_path / "clip"
    crop = {"size": 32, "crop_size": 32, "feature_extractor_type": "CLIPFeatureExtractor"}
    tower = under(state, "model.vision_tower.", "vision_model.") | {"text_model.final_layer_norm.bias": torch.ones(1)}
    write(clip, tower, config={"model_type": "clip", "vision_config": TOWER}, preprocessor_config=crop)
    tensors = under(state, "model.language_model.", "model.") | under(state, "lm_head.", "lm_head.")
    tensors |= under(state, "model.multi_modal_projector.linear_1.", "model.mm_projector.0.")
    tensors |= under(state, "model.multi_modal_projector.linear_2.", "model.mm_projector.2.")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    original = {"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"], "image_aspect_ratio": "pad"}
    original |= {"mm_vision_tower": str(clip), "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2}
    write(folder, {}, shards=0, config=SIZES | original | {"rope_scaling": None})
    torch.save(tensors, folder / "pytorch_model.bin")
    pieces = write_sentencepiece(folder)

    model, job = load(folder), job_of(messages=[about(None, "What is it?")], images=[saved(PICTURE)], logprobs=0)
    assert text_of(model, job).endswith(f"human's questions. USER: {'<image>' * 16}\nWhat is it? ASSISTANT:")
    assert text_of(model, job_of(messages=CHAT)).endswith("USER: Hello ASSISTANT: Hi</s>USER: Name a class. ASSISTANT:")
    assert prompt_of(model, job_of(prompts=["A class, né 2"])) == [1, *pieces.encode("A class, né 2")]

    padded = Image.new("RGB", (64, 64), tuple(int(value * 255) for value in hf.image_utils.OPENAI_CLIP_MEAN))
    padded.paste(PICTURE, (0, 16))
    pixels = hf.CLIPImageProcessorPil(size=32, crop_size=32)(padded, return_tensors="pt").pixel_values
    check(model, twin, job, pixel_values=pixels, input_ids=torch.tensor([prompt_of(model, job)]).clamp(max=499))


def internvit(state):
    tensors = {
        "vision_model.embeddings.class_embedding": state["embeddings.cls_token"],
        "vision_model.embeddings.position_embedding": state["embeddings.position_embeddings"],
    } | under(state, "embeddings.patch_embeddings.projection.", "vision_model.embeddings.patch_embedding.")
    names = {
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_1": "ls1",
        "lambda_2": "ls2",
        "mlp": "mlp",
    }
    names |= {
        "attention.projection_layer": "attn.proj",
        "attention.q_norm": "attn.q_norm",
        "attention.k_norm": "attn.k_norm",
    }
    for number in range(TOWER["num_hidden_layers"]):
        layer, prefix = under(state, f"encoder.layer.{number}."), f"vision_model.encoder.layers.{number}."
        for native, own in names.items():
            tensors |= under(layer, native, prefix + own)
        for kind in under(layer, "attention.q_proj."):
            tensors[f"{prefix}attn.qkv.{kind}"] = torch.cat([layer[f"attention.{x}_proj.{kind}"] for x in "qkv"])
    return tensors


def internlm2(state):
    tensors = {
        "model.tok_embeddings.weight": state["model.embed_tokens.weight"],
        "output.weight": state["lm_head.weight"],
    }
    tensors["model.norm.weight"] = state["model.norm.weight"]
    names = {
        "self_attn.o_proj": "attention.wo",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    names |= {"mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2", "mlp.up_proj": "feed_forward.w3"}
    for prefix in ("model.layers.0.", "model.layers.1."):
        tensors |= {f"{prefix}{own}.weight": state[f"{prefix}{native}.weight"] for native, own in names.items()}
        q, k, v = (state[f"{prefix}self_attn.{x}_proj.weight"].split(16) for x in "qkv")
        tensors[f"{prefix}attention.wqkv.weight"] = torch.cat([q[0], q[1], k[0], v[0], q[2], q[3], k[1], v[1]])
    return tensors


@pytest.mark.parametrize(
    ("language", "tower"),
    [
        ("internlm2", {"qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"}),
        ("qwen2", {"qkv_bias": False, "qk_normalization": True, "norm_type": "rms_norm"}),
    ],
)
def test_internvl2_equals_its_native_twin(tmp_path, language, tower):
    vision = hf.InternVLVisionConfig(
        **TOWER, attention_bias=tower["qkv_bias"], use_qk_norm=tower["qk_normalization"], norm_type=tower["norm_type"]
    )
    sizes = SIZES | {"vocab_size": 503, "rope_theta": 1e6, "tie_word_embeddings": False}
    text = tiny_config("llama" if language == "internlm2" else language, **sizes)
    config = hf.InternVLConfig(vision_config=vision, text_config=text, image_token_id=502, tie_word_embeddings=False)
    twin = stirred(hf.InternVLForConditionalGeneration(config))
    state = twin.state_dict()
    decoder = under(state, "model.language_model.", "model.") | under(state, "lm_head.", "lm_head.")
    tensors = under(internlm2(decoder) if language == "internlm2" else decoder, "", "language_model.")
    tensors |= internvit(under(state, "model.vision_tower."))
    for native, number in {"layer_norm": 0, "linear_1": 1, "linear_2": 3}.items():
        tensors |= under(state, f"model.multi_modal_projector.{native}.", f"mlp1.{number}.")
    added = {3: "<|im_end|>", 4: "<|im_start|>", 500: "<img>", 501: "</img>", 502: "<IMG_CONTEXT>"}
    original = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoModel": "modeling_internvl_chat.InternVLChatModel"},
        "llm_config": sizes
        | {"model_type": language, "bias": False, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
        "vision_config": TOWER | tower | {"model_type": "intern_vit_6b", "hidden_act": "gelu", "layer_norm_eps": 1e-6},
        "template": "internlm2-chat",
        "ps_version": "v2",
        "dynamic_image_size": True,
        "max_dynamic_patch": 12,
    }
    tokens = {"added_tokens_decoder": {number: {"content": token, "special": True} for number, token in added.items()}}
    write(
        tmp_path,
        tensors,
        shards=33,
        config=original,
        tokenizer_config=tokens | {"tokenizer_class": "InternLM2Tokenizer"},
    )
    pieces = write_sentencepiece(tmp_path, add_dummy_prefix=False, user_defined_symbols=["[UNUSED_0]", "[UNUSED_1]"])

    progress = []
    model, job = (
        load(tmp_path, progress.append),
        job_of(messages=[about(None, "What?")], images=[saved(PICTURE)], logprobs=0),
    )
    assert [line for line in progress if "shard" in line] == [f"reading shard {n} of 33" for n in range(1, 34)]
    turn = f"<|im_end|><|im_start|>user\n<img>{'<IMG_CONTEXT>' * 12}</img>\nWhat?<|im_end|><|im_start|>assistant\n"
    assert text_of(model, job).startswith("<s><|im_start|>system\n")
    assert text_of(model, job).endswith(turn)
    assert prompt_of(model, job_of(prompts=["A class<|im_end|>"])) == [1, *pieces.encode("A class"), 3]
    assert model.text.eos_ids == {2, 3}

    statistics = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
    tiles = [PICTURE.crop((0, 0, 32, 32)), PICTURE.crop((32, 0, 64, 32)), PICTURE]
    pixels = hf.GotOcr2ImageProcessorPil(size=SQUARE, **statistics)(tiles, return_tensors="pt").pixel_values
    check(model, twin, job, pixel_values=pixels)


def write_chatglm(folder, twin, **changes):
    state = twin.state_dict()
    tensors = {
        "transformer.embedding.word_embeddings.weight": state["model.embed_tokens.weight"],
        "transformer.encoder.final_layernorm.weight": state["model.norm.weight"],
        "transformer.output_layer.weight": state["lm_head.weight"],
        "transformer.rotary_pos_emb.inv_freq": torch.ones(4),
    }
    names = {"self_attn.o_proj": "self_attention.dense", "mlp.gate_up_proj": "mlp.dense_h_to_4h"}
    names |= {"mlp.down_proj": "mlp.dense_4h_to_h"} | {
        name: name for name in ("input_layernorm", "post_attention_layernorm")
    }
    for number in range(2):
        layer, prefix = under(state, f"model.layers.{number}."), f"transformer.encoder.layers.{number}."
        tensors |= {f"{prefix}{own}.weight": layer[f"{native}.weight"] for native, own in names.items()}
        for kind in ("weight", "bias"):
            fused = torch.cat([layer[f"self_attn.{x}_proj.{kind}"] for x in "qkv"])
            tensors[f"{prefix}self_attention.query_key_value.{kind}"] = fused
    config = {"model_type": "chatglm", "hidden_size": 64, "ffn_hidden_size": 96, "kv_channels": 16, "num_layers": 2}
    config |= {"num_attention_heads": 4, "multi_query_attention": True, "multi_query_group_num": 2, "rope_ratio": 500}
    config |= {"padded_vocab_size": 288, "seq_length": 2048, "layernorm_epsilon": 1.5625e-07, "add_qkv_bias": True}
    config |= {"eos_token_id": [260, 263], "pad_token_id": 260, "rmsnorm": True, "add_bias_linear": False}
    special = enumerate(["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>"], 260)
    tokenizer = {
        "tokenizer_class": "ChatGLM4Tokenizer",
        "eos_token": "<|endoftext|>",
        "added_tokens_decoder": {number: {"content": token, "special": True} for number, token in special},
        "chat_template": "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{m.content}}{% endfor %}<|assistant|>",
    }
    write(folder, tensors, shards=2, config=config | changes, tokenizer_config=tokenizer)
    ranked = [*(bytes([byte]) for byte in range(256)), b"ll", b"He", b"Hell", b"Hello"]
    (folder / "tokenizer.model").write_text(
        "".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(ranked))
    )
    return folder


def test_glm_4_equals_its_native_twin(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    twin = stirred(hf.GlmForCausalLM(tiny_config("glm", vocab_size=288, rope_parameters=rope)))
    model = load(write_chatglm(tmp_path, twin))
    assert prompt_of(model, job_of(messages=CHAT[:1])) == [261, 262, 263, ord("\n"), 259, 264]
    assert prompt_of(model, job_of(prompts=["Hello ll"])) == [261, 262, 259, ord(" "), 256]
    assert model.text.eos_ids == {260, 263}
    check(model, twin, job_of(messages=CHAT, logprobs=0))
    with pytest.raises(FatalError, match="sets rmsnorm"):
        load(write_chatglm(tmp_path, twin, rmsnorm=False))


@pytest.mark.parametrize("saved_once", [True, False])
def test_mobillama_equals_its_native_twin(tmp_path, saved_once):
    twin = stirred(hf.LlamaForCausalLM(tiny_config(**SIZES)))
    twin.model.layers[1].mlp = twin.model.layers[0].mlp
    tensors = {name: tensor for name, tensor in twin.state_dict().items() if not (saved_once and "1.mlp" in name)}
    code = {"AutoModelForCausalLM": "modelling_mobillama.MobiLlamaForCausalLM"}
    write(tmp_path, tensors, config=SIZES | {"model_type": "llama", "auto_map": code, "rope_scaling": None})
    write_sentencepiece(tmp_path)
    model, job = load(tmp_path), job_of(messages=CHAT, logprobs=0)
    assert prompt_of(model, job).count(1) == 1
    assert text_of(model, job).endswith(
        "\n### Human: Hello\n### Assistant: Hi\n### Human: Name a class.\n### Assistant:"
    )
    check(model, twin, job)

    marks = {model.text.vocabulary.encode(f"a{mark}", add_special_tokens=False)[-1]: 50.0 for mark in "\n#"}
    [reply] = run_jobs(model, job_of(messages=CHAT, max_tokens=200, sampling=Sampling(temperature=2, logit_bias=marks)))
    assert (reply.finish_reason, "\n###" in reply.text) == ("stop", False)
