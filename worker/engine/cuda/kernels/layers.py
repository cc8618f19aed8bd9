"""The kernels between a layer's products: residual with norm, and the gate."""

from typing import Literal

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import await_inputs, check, jit, launch, rows_per_program
from worker.engine.decoder.spec import Activation


@jit
def normed(x: tl.tensor, weight: tl.tensor, columns: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The RMS norm of each row, whose columns past SIZE are 0."""
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon) * tl.load(weight + columns, columns < SIZE, 0.0)


@jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        result = 1 / (1 + tl.exp(-gate))
    elif ACTIVATION == "silu":
        result = gate / (1 + tl.exp(-gate))
    else:  # GELU's tanh form is x * sigmoid(2u).
        result = gate / (1 + tl.exp(-1.59576912 * (gate + 0.044715 * gate * gate * gate)))
    return result


def row_blocks(size: int) -> dict[str, int]:
    """The constants of a kernel whose programs take whole rows."""
    block = triton.next_power_of_2(size)
    return {"SIZE": size, "ROWS": rows_per_program(1), "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


@jit
def _add_and_norm(
    change: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    post_weight: tl.tensor,
    weight: tl.tensor,
    num_rows: int,
    scale: float,
    sum_scale: float,
    epsilon: float,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, mask = rows * SIZE + columns, (rows < num_rows) & (columns < SIZE)
    if weight is not None:
        weights = tl.load(weight + columns, columns < SIZE)
    await_inputs(EARLY)
    x = tl.load(change + at, mask, other=0.0).to(tl.float32)
    if post_weight is not None:
        x = normed(x, post_weight, columns, epsilon, SIZE)
    if residual is not None:
        x = (x * scale + tl.load(residual + at, mask, other=0.0)) * sum_scale
        tl.store(residual + at, x, mask)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon) * weights
    tl.store(out + at, x, mask)


def add_and_norm(
    residual: torch.Tensor,
    change: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    *,
    post_weight: torch.Tensor | None = None,
    scale: float = 1.0,
    sum_scale: float = 1.0,
) -> torch.Tensor:
    """The float32 `residual` becomes (residual + post_norm(change) * scale) * sum_scale. Gives its RMS norm in the
    type of `change`, or without a weight the sum itself."""
    num_rows, size = residual.shape
    check(residual, num_rows, size, dtype=torch.float32)
    check(change, num_rows, size)
    if weight is not None:
        check(weight, size)
    out, blocks = torch.empty_like(change), row_blocks(size)
    arguments = (change, residual, out, post_weight, weight, num_rows, scale, sum_scale, epsilon)
    launch(_add_and_norm, (triton.cdiv(num_rows, blocks["ROWS"]),), *arguments, **blocks)
    return out


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    check(x, len(x), len(weight))
    out, blocks = torch.empty_like(x, dtype=dtype), row_blocks(len(weight))
    arguments = (x, None, out, None, weight, len(x), 1.0, 1.0, epsilon)
    launch(_add_and_norm, (triton.cdiv(len(x), blocks["ROWS"]),), *arguments, **blocks)
    return out


@jit
def _gate(
    gates: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    SIZE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    blocks = (SIZE + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < num_rows) & (columns < SIZE)
    gate_columns = columns if HEAD == SIZE else columns // HEAD * HEAD_STRIDE + columns % HEAD
    await_inputs(EARLY)
    gate = tl.load(gates + rows * GATES_STRIDE + gate_columns, mask).to(tl.float32)
    value = tl.load(values + rows * VALUES_STRIDE + columns, mask).to(tl.float32)
    tl.store(out + rows * SIZE + columns, activated(gate, ACTIVATION) * value, mask)


def gate(gates: torch.Tensor, values: torch.Tensor, activation: Activation | Literal["sigmoid"]) -> torch.Tensor:
    """activation(gates) * values. Each may be some columns of a wider tensor, and gates may be [token, head, dim]."""
    (num_rows, size), head = values.shape, gates.shape[-1]
    if len(gates) != num_rows or gates.numel() != values.numel() or (gates.stride(-1), values.stride(-1)) != (1, 1):
        raise ValueError(f"gates of {list(gates.shape)} do not fit values of {list(values.shape)}")
    out, rows, block = values.new_empty(num_rows, size), rows_per_program(1), min(triton.next_power_of_2(size), 1024)
    launch(
        _gate,
        (triton.cdiv(num_rows, rows) * triton.cdiv(size, block),),
        *(gates, values, out, num_rows),
        SIZE=size,
        GATES_STRIDE=gates.stride(0),
        VALUES_STRIDE=values.stride(0),
        HEAD=head,
        HEAD_STRIDE=gates.stride(-2),
        ACTIVATION=activation,
        ROWS=rows,
        BLOCK=block,
    )
    return out
