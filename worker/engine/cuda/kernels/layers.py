"""The kernels between a layer's products: residual with norm, and the gate."""

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import await_inputs, check, jit, launch, rows_per_program
from worker.engine.decoder.spec import Activation


@jit
def _add_and_norm(
    change: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    post_weight: tl.tensor,
    weight: tl.tensor,
    num_rows: int,
    scale: float,
    epsilon: float,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, mask = rows * SIZE + columns, (rows < num_rows) & (columns < SIZE)
    weights = tl.load(weight + columns, columns < SIZE)
    await_inputs(EARLY)
    x = tl.load(change + at, mask, other=0.0).to(tl.float32) * scale
    if post_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon) * tl.load(post_weight + columns, columns < SIZE, 0.0)
    x += tl.load(residual + at, mask, other=0.0)
    tl.store(residual + at, x, mask)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon) * weights, mask)


def add_and_norm(
    residual: torch.Tensor,
    change: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    *,
    post_weight: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Adds `change` to the float32 `residual`, scaled or under its own norm, and gives the sum's RMS norm."""
    num_rows, size = residual.shape
    check(residual, num_rows, size, dtype=torch.float32)
    check(change, num_rows, size)
    check(weight, size)
    out, rows, block = torch.empty_like(change), rows_per_program(1), triton.next_power_of_2(size)
    arguments = (change, residual, out, post_weight, weight, num_rows, scale, epsilon)
    warps = min(max(block // 256, 1), 16)
    launch(
        _add_and_norm, (triton.cdiv(num_rows, rows),), *arguments, SIZE=size, ROWS=rows, BLOCK=block, num_warps=warps
    )
    return out


@jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    SIZE: tl.constexpr,
    IS_GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    blocks = (SIZE + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < num_rows) & (columns < SIZE)
    await_inputs(EARLY)
    gate = tl.load(gate_up + rows * (2 * SIZE) + columns, mask).to(tl.float32)
    up = tl.load(gate_up + rows * (2 * SIZE) + SIZE + columns, mask).to(tl.float32)
    # GELU's tanh form is x * sigmoid(2u), so both activations are a sigmoid gate.
    sharpened = 1.59576912 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(out + rows * SIZE + columns, gate / (1 + tl.exp(-sharpened)) * up, mask)


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """activation(first half of each row) * second half"""
    num_rows, size = len(gate_up), gate_up.shape[1] // 2
    check(gate_up, num_rows, 2 * size)
    out, rows, block = gate_up.new_empty(num_rows, size), rows_per_program(1), min(triton.next_power_of_2(size), 1024)
    grid = (triton.cdiv(num_rows, rows) * triton.cdiv(size, block),)
    launch(_gate, grid, gate_up, out, num_rows, SIZE=size, IS_GELU=activation == "gelu_tanh", ROWS=rows, BLOCK=block)
    return out
