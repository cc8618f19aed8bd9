"""Multiplies each expert's tokens by its weights, in one launch for all. An expert with no tokens is never read.

A program takes a tile: some of one expert's pairs, against one panel of its outputs. The grid has room for the most
tiles that any routing can make, so it does not depend on the routing, and the programs left over end at once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import (
    IS_INTERPRETED,
    await_inputs,
    check,
    has_tensor_cores,
    jit,
    launch,
    operand_type,
)
from worker.engine.cuda.kernels.layers import activated
from worker.engine.cuda.kernels.products import TILE_INPUTS
from worker.engine.cuda.kernels.routing import Routes
from worker.engine.cuda.kernels.widening import PANEL, constants_of, paired_type, widened
from worker.engine.decoder.source import ExpertMatrices
from worker.engine.decoder.spec import Activation, Clamp
from worker.engine.quantized.weight import PackedWeight

# Tiles are small while experts have few tokens each. Past this they never are, so the graphs compile both kinds.
_MOST_FEW_TOKENS = 512


class Stack(NamedTuple):
    """One projection of all the experts, as the kernel takes it."""

    data: torch.Tensor
    # [expert, output]
    bias: torch.Tensor | None
    # The layout of packed weights, or else the strides of [expert, output, input].
    form: Any
    strides: tuple[int, ...] | None
    outputs: int
    depth: int

    @classmethod
    def of(cls, matrices: ExpertMatrices, count: int) -> "Stack":
        weight, bias = matrices.weight, None if matrices.bias is None else matrices.bias.contiguous()
        if not isinstance(weight, PackedWeight):
            return cls(weight, bias, None, weight.stride(), *weight.shape[1:])
        packed = weight.packed
        if packed.order is not None:
            raise ValueError("the Triton kernels take no experts in act-order")
        form, (rows, depth) = constants_of(packed)["FORM"], packed.shape
        return cls(packed.data.view(torch.int32), bias, form, None, rows // count, depth)


@jit
def _expert_weights(
    data: tl.tensor,
    expert: tl.tensor,
    tile: tl.tensor,
    FORM: tl.constexpr,
    STRIDES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """[output, input], of this program's panel."""
    first, lanes = tl.program_id(1) * PANEL, tl.arange(0, PANEL)
    if FORM is None:
        outputs, inputs = (first + lanes)[:, None], (tile * INPUTS + tl.arange(0, INPUTS))[None, :]
        own = data + expert * STRIDES[0] + (outputs * STRIDES[1] + inputs * STRIDES[2])
        if OUTPUTS % PANEL == 0 and DEPTH % INPUTS == 0:
            weights = tl.load(own)
        else:
            weights = tl.load(own, (outputs < OUTPUTS) & (inputs < DEPTH), other=0.0)
    else:
        if OUTPUTS % PANEL == 0:
            panels, places = (expert * OUTPUTS + first) // PANEL, lanes[:, None, None]
        else:  # An expert may begin in the middle of a panel.
            rows = (expert * OUTPUTS + tl.minimum(first + lanes, OUTPUTS - 1))[:, None, None]
            panels, places = rows // PANEL, (rows % PANEL).to(tl.int32)
        weights = widened(
            data + panels * (FORM.row_slices // FORM.slices * FORM.size), places, tile, FORM, INPUTS, PAIRED
        )
    return weights


@jit
def _multiply_experts(
    x: tl.tensor,
    data: tl.tensor,
    bias: tl.tensor,
    gate_data: tl.tensor,
    gate_bias: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    FORM: tl.constexpr,
    STRIDES: tl.constexpr,
    GATE_FORM: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARPNESS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PANEL: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRED: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    numbers = tl.arange(0, EXPERTS)
    await_inputs(EARLY)
    tiles = (tl.load(counts + numbers, numbers < COUNT, other=0) + (TOKENS - 1)) // TOKENS
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert >= COUNT:
        return

    places = (tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0), 0)) * TOKENS + tl.arange(0, TOKENS)[None, :]
    is_real = places < tl.load(counts + expert)
    own = tl.load(pairs + expert * num_tokens + places, is_real, other=0).to(tl.int64)
    inputs = tl.arange(0, INPUTS)[:, None]
    rows = x + own // PAIRS_PER_ROW * DEPTH + inputs
    total, gate = tl.zeros((PANEL, TOKENS), tl.float32), tl.zeros((PANEL, TOKENS), tl.float32)
    for tile in range((DEPTH + INPUTS - 1) // INPUTS):
        is_given = is_real if DEPTH % INPUTS == 0 else is_real & (tile * INPUTS + inputs < DEPTH)
        given = tl.load(rows + tile * INPUTS, is_given, other=0.0).to(OPERAND)
        weights = _expert_weights(data, expert, tile, FORM, STRIDES, OUTPUTS, DEPTH, PANEL, INPUTS, PAIRED)
        total = tl.dot(weights.to(OPERAND), given, total, input_precision="ieee")
        if gate_data is not None:
            gates = _expert_weights(
                gate_data, expert, tile, GATE_FORM, GATE_STRIDES, OUTPUTS, DEPTH, PANEL, INPUTS, PAIRED
            )
            gate = tl.dot(gates.to(OPERAND), given, gate, input_precision="ieee")

    outputs = tl.program_id(1) * PANEL + tl.arange(0, PANEL)[:, None]
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0).to(tl.float32)
    if gate_bias is not None:
        gate += tl.load(gate_bias + expert * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0).to(tl.float32)
    if ACTIVATION == "clamp":
        gate = tl.minimum(gate, LIMIT)
        total = gate * activated(SHARPNESS * gate, "sigmoid") * (tl.minimum(tl.maximum(total, -LIMIT), LIMIT) + 1)
    elif gate_data is not None:
        total *= activated(gate, ACTIVATION)
    tl.store(out + own * OUTPUTS + outputs, total, is_real & (outputs < OUTPUTS))


def multiply_experts(
    x: torch.Tensor, routes: Routes, stack: Stack, gate: Stack | None = None, activation: Activation | Clamp = "silu"
) -> torch.Tensor:
    """[pair, output], unwritten for padding. With a gate, `x` has a row for each token, and the result is
    activation(gate) * up. Without one it has a row for each pair."""
    (num_tokens, active), count = routes.experts.shape, len(routes.counts)
    num_pairs = num_tokens * active
    check(x, num_tokens if gate else num_pairs, stack.depth)
    if gate and (gate.outputs, gate.depth) != (stack.outputs, stack.depth):
        raise ValueError("the experts' gate and what it gates differ in size")
    is_few = num_pairs <= 8 * count and num_tokens <= _MOST_FEW_TOKENS
    if has_tensor_cores(x.device, x.dtype) or IS_INTERPRETED:
        # Weights that are interleaved with others need a register for each address.
        warps = 8 if stack.strides and 1 not in stack.strides else 4
        tokens, inputs, stages = 16 if is_few else 64, TILE_INPUTS, 3
    else:
        tokens, inputs, warps, stages = 16, 32, 8, 1
    used, out = min(count, num_pairs), x.new_empty(num_pairs, stack.outputs)
    clamp = activation if isinstance(activation, Clamp) else None
    launch(
        _multiply_experts,
        (used + (num_pairs - used) // tokens, triton.cdiv(stack.outputs, PANEL)),
        *(x, stack.data, stack.bias, gate and gate.data, gate and gate.bias, out, routes.pairs, routes.counts),
        num_tokens,
        FORM=stack.form,
        STRIDES=stack.strides,
        GATE_FORM=gate and gate.form,
        GATE_STRIDES=gate and gate.strides,
        ACTIVATION="clamp" if clamp else activation,
        LIMIT=clamp and clamp.limit,
        SHARPNESS=clamp and clamp.sharpness,
        PAIRS_PER_ROW=active if gate else 1,
        COUNT=count,
        OUTPUTS=stack.outputs,
        DEPTH=stack.depth,
        EXPERTS=triton.next_power_of_2(count),
        TOKENS=tokens,
        PANEL=PANEL,
        INPUTS=inputs,
        PAIRED=paired_type(x),
        OPERAND=operand_type(x.dtype),
        num_warps=warps,
        num_stages=stages,
    )
    return out
