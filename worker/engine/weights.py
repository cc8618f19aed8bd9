"""Reads a checkpoint into its transformers class."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from shared.errors import FatalError


def read_model(folder: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False
    )
    model: PreTrainedModel = loaded[0]
    report = loaded[1]
    # transformers fills these at random, and the model would still generate.
    if missing := sorted(report["missing_keys"]):
        raise FatalError(f"The checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    if mismatched := sorted(key for key, *_ in report["mismatched_keys"]):
        raise FatalError(f"The checkpoint's {mismatched[0]} does not have the shape that its config.json gives.")
    model.requires_grad_(False).eval()
    torch.nn.Module.to(model, device)
    return model
