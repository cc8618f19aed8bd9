"""Tiny diffusers pipelines with random weights. They draw noise, 64 by 64 unless asked otherwise."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

_WIDTH = 32
# Their classes are many, and are called here only with constants.
_diffusers: Any = diffusers
_transformers: Any = transformers


def write_tiny_pipeline(folder: Path) -> Path:
    """Stable Diffusion. Its scheduler draws new noise at each step, so a picture depends on more than its start."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = _diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(8, 16),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=_WIDTH,
            attention_head_dim=2,
            norm_num_groups=4,
        )
        scheduler = _diffusers.EulerAncestralDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
        )
        _diffusers.StableDiffusionPipeline(
            unet=unet,
            scheduler=scheduler,
            vae=_vae(),
            **_clip(),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ).save_pretrained(folder)
    return folder


def write_tiny_flux(folder: Path) -> Path:
    """A transformer, with flow matching and packed latents."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformer = _diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=_WIDTH,
            pooled_projection_dim=_WIDTH,
            axes_dims_rope=(4, 4, 8),
            guidance_embeds=True,
        )
        clip = _clip()
        t5 = _transformers.T5Config(
            vocab_size=len(clip["tokenizer"]), d_model=_WIDTH, d_kv=8, d_ff=_WIDTH, num_layers=1, num_heads=2
        )
        _diffusers.FluxPipeline(
            transformer=transformer,
            scheduler=_diffusers.FlowMatchEulerDiscreteScheduler(),
            vae=_vae(shift_factor=0.1, scaling_factor=0.4),
            **clip,
            text_encoder_2=_transformers.T5EncoderModel(t5),
            tokenizer_2=clip["tokenizer"],
        ).save_pretrained(folder)
    return folder


def _vae(**more: float) -> Any:
    return _diffusers.AutoencoderKL(
        block_out_channels=(4, 4, 4, 8),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=2,
        **more,
    )


def _clip() -> dict[str, Any]:
    letters = sorted(ByteLevel.alphabet())
    words = [
        "<|startoftext|>",
        "<|pad|>",
        "<|unk|>",
        "<|endoftext|>",
        *letters,
        *(f"{letter}</w>" for letter in letters),
    ]
    vocab = {word: number for number, word in enumerate(words)}
    config = _transformers.CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        num_hidden_layers=3,
        num_attention_heads=2,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=3,
    )
    tokenizer = _transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)
    return {"text_encoder": _transformers.CLIPTextModel(config), "tokenizer": tokenizer}
