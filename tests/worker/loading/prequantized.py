"""Writes a checkpoint as AutoGPTQ, GPTQModel, AutoAWQ or compressed-tensors would, and its dequantised twin."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Recipe:
    method: str = "gptq"
    bits: int = 4
    group: int = 32
    symmetric: bool = False
    act_order: bool = False
    # GPTQ's: gptq or gptq_v2.
    version: str = "gptq"
    scale_type: torch.dtype = torch.float16

    def config(self, ignored=()):
        if self.method == "gptq":
            more = {"sym": self.symmetric, "desc_act": self.act_order, "checkpoint_format": self.version}
            return {"quant_method": "gptq", "bits": self.bits, "group_size": self.group} | more
        if self.method == "awq":
            more = {"version": "GEMM", "zero_point": True, "modules_to_not_convert": list(ignored) or None}
            return {"quant_method": "awq", "bits": self.bits, "group_size": self.group} | more
        weights = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric}
        weights |= {"strategy": "channel"} if self.group < 0 else {"strategy": "group", "group_size": self.group}
        weights |= {"actorder": "group" if self.act_order else None}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
        more = {"format": "pack-quantized", "ignore": ["lm_head", *(f"re:.*{name}" for name in ignored)]}
        return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def words_of(values, bits):
    """Each row as one stream of bits, lowest first, cut into int32."""
    stream = (values.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(
        len(values), -1
    )
    stream = np.ascontiguousarray(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))))
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view("<i4"))


def quantised(weight, recipe):
    """A layer's tensors by their last names, and the weights that they stand for."""
    (rows, depth), bits, top = weight.shape, recipe.bits, 2**recipe.bits - 1
    groups = torch.arange(depth) // (recipe.group if recipe.group > 0 else depth)
    if recipe.act_order:  # Layers that read the same input get the same order, as they do from a real calibration.
        groups = groups[torch.randperm(depth, generator=torch.Generator().manual_seed(depth))]
    members = [weight[:, groups == number].float() for number in range(int(groups.max()) + 1)]
    low = torch.stack([one.amin(1) for one in members], 1).clamp(max=0)
    high = torch.stack([one.amax(1) for one in members], 1).clamp(min=1e-3)
    if recipe.symmetric:
        low, high = -high.maximum(-low), high.maximum(-low)
    scales = ((high - low) / top).to(recipe.scale_type)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if recipe.symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    twin = scales[:, groups].float() * (codes - zeros[:, groups])

    if recipe.method == "gptq":
        packed_zeros = words_of(zeros.T, bits)
        if recipe.version == "gptq" and bits == 3:
            packed_zeros = words_of((zeros.T - 1) % 8, bits)
        elif recipe.version == "gptq":
            packed_zeros = packed_zeros - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
        parts = {"qweight": words_of(codes, bits).T, "qzeros": packed_zeros, "scales": scales.T, "g_idx": groups.int()}
    elif recipe.method == "awq":
        interleaved = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        parts = {"qweight": words_of(codes[interleaved].T, 4), "qzeros": words_of(zeros[interleaved].T, 4)}
        parts |= {"scales": scales.T}
    else:
        parts = {"weight_packed": words_of(codes, bits), "weight_scale": scales}
        parts |= {"weight_shape": torch.tensor(weight.shape)}
        parts |= {} if recipe.symmetric else {"weight_zero_point": words_of(zeros.T, bits).T}
        parts |= {"weight_g_idx": groups.int()} if recipe.act_order else {}
    return {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}, twin


def write_pair(source, target, recipe, *, ignored=(), layers=("_proj",)):
    """The quantised checkpoint's folder, and its twin's."""
    plain, tensors = load_file(source / "model.safetensors"), {}
    for name, weight in list(plain.items()):
        layer = name.removesuffix(".weight")
        if layer.endswith(layers) and not layer.endswith(ignored):
            parts, plain[name] = quantised(weight, recipe)
            tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        else:
            tensors[name] = weight
    folders = target / "quantised", target / "twin"
    for folder, own in zip(folders, (tensors, plain), strict=True):
        folder.mkdir(parents=True)
        for file in source.glob("*.j*"):
            shutil.copyfile(file, folder / file.name)
        save_file(own, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": recipe.config(ignored)}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders
