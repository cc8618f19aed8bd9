"""gpt-oss's experts as they are published: two 4-bit floats to a byte, the first in its low half.

    <projection>_blocks  uint8 [experts, outputs, inputs / 32, 16]
    <projection>_scales  uint8 [experts, outputs, inputs / 32]
    <projection>_bias    [experts, outputs]

In gate_up_proj, the gate's outputs and the up projection's alternate.
"""

from typing import Any

import torch

from shared.errors import FatalError
from worker.engine.files import Checkpoint, read_tensors
from worker.engine.quantized.blocks import MXFP4, SLICE, Blocks, LazyMatrix, powers_of_two

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SIGN = ".experts.down_proj_blocks"


def has_mxfp4_experts(config: dict[str, Any], checkpoint: Checkpoint) -> bool:
    given = config.get("quantization_config")
    is_said = config.get("model_type") == "gpt_oss" and isinstance(given, dict) and given.get("quant_method") == "mxfp4"
    return is_said and any(name.endswith(_SIGN) for name in read_tensors(checkpoint.shards))


def read_mxfp4(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's tensors, with its experts as the tall matrices of quantized/experts.py."""
    tensors = read_tensors(checkpoint.shards)
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith(_SIGN)]:
        for merged, kinds in _PARTS.items():
            name = f"{module}.{merged}"
            codes, scales, bias = (_take(tensors, f"{name}_{part}") for part in ("blocks", "scales", "bias"))
            is_bytes = codes.dtype == scales.dtype == torch.uint8 and scales.ndim == 3
            if not is_bytes or codes.shape != (*scales.shape, SLICE // 2) or bias.shape != scales.shape[:2]:
                raise _damaged(f"the parts of its {name} are of the wrong shape or type")
            for place, kind in enumerate(kinds):
                rows = slice(place, None, len(kinds))
                tensors[f"{module}.{kind}.weight"] = _matrix(
                    name, codes.flatten(0, 1)[rows], scales.flatten(0, 1)[rows]
                )
                tensors[f"{module}.{kind}.bias"] = bias.flatten()[rows]
    return tensors


def _matrix(name: str, codes: torch.Tensor, scales: torch.Tensor) -> LazyMatrix:
    def read(rows: slice) -> Blocks:
        if not powers_of_two(scales[rows]).isfinite().all():
            raise _damaged(f"its {name} has scales that are not finite")
        pairs = codes[rows]
        return Blocks(torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1), scales[rows].contiguous())

    return LazyMatrix(MXFP4, (len(scales), scales.shape[1] * SLICE), read)


def _take(tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    if name not in tensors:
        raise _damaged(f"it has no {name}")
    return tensors.pop(name)


def _damaged(problem: str) -> FatalError:
    return FatalError(f"This mxfp4 checkpoint is damaged or mislabelled: {problem}.")
