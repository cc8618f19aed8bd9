"""The structures of csrc/, which says what their fields mean, and the checked addresses that go into them."""

from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.batch import Batch

PAGE_SIZE = 16
RANK_STEP = 4
MAX_TAPS = 8
MAX_KEY_DIM = 256


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(Structure):
    _fields_ = fields(c_void_p, "weights bias order adapters") + fields(
        c_int64, "format rows outputs depth group zero has_offsets scale_bytes max_rank"
    )


class CLora(Structure):
    _fields_ = fields(c_void_p, "down up") + fields(c_int64, "rank")


class CBatch(Structure):
    _fields_ = fields(
        c_void_p, "positions slots span_starts page_table state_reads state_writes coordinates horizons"
    ) + fields(c_int64, "num_tokens num_spans table_width max_window")

    @classmethod
    def of(cls, batch: Batch) -> "CBatch":
        tokens, (spans, width) = len(batch.ids), batch.page_table.shape
        struct = cls(
            ints("positions", batch.positions, tokens),
            ints("slots", batch.slots, tokens),
            ints("span_starts", batch.span_starts, spans + 1),
            ints("page_table", batch.page_table, spans, width),
            ints("state_reads", batch.state_reads, spans),
            ints("state_writes", batch.state_writes, tokens),
            ints("coordinates", batch.coordinates, tokens, 3),
            ints("horizons", batch.horizons, tokens),
            *(tokens, spans, width, batch.max_window),
        )
        struct.arrays = batch  # The fields are bare addresses, which would not keep the arrays alive.
        return struct


class CTokens(Structure):
    _fields_ = fields(c_void_p, "ids adapters wanted given") + fields(c_int64, "num_wanted num_given given_layers")


class CAttention(Structure):
    _fields_ = (
        fields(c_void_p, "pages")
        + fields(c_int64, "num_pages heads kv_heads dim window has_gate is_bidirectional is_reader")
        + fields(c_void_p, "sinks")
        + fields(c_float, "scale soft_cap")
    )


class CRecurrence(Structure):
    _fields_ = fields(c_void_p, "states filters filter_bias rates rate_bias norm") + fields(
        c_int64, "state_size channels taps key_heads value_heads key_dim value_dim"
    )


class CRope(Structure):
    _fields_ = fields(c_void_p, "frequencies axes") + fields(c_int64, "pairs interleaved") + fields(c_float, "scale")


class CActivation(Structure):
    _fields_ = fields(c_int64, "is_gelu") + fields(c_float, "limit sharpness")


class CFeedForward(Structure):
    _fields_ = fields(CMatrix, "gate up down") + fields(CActivation, "activation")


class CExperts(Structure):
    _fields_ = (
        fields(CMatrix, "router shared_gate")
        + fields(CFeedForward, "each")
        + fields(c_void_p, "router_norm input_norm output_norm shared_norm scales")
        + fields(c_int64, "active is_normalized")
    )


class CLayer(Structure):
    _fields_ = (
        ("inputs", CMatrix * 4),
        ("out", CMatrix),
        ("attention", CAttention),
        ("recurrence", CRecurrence),
        ("dense", CFeedForward),
        ("experts", CExperts),
        *fields(CMatrix, "input_gate input_out"),
        *fields(c_void_p, "mixer_norm query_norm key_norm post_mixer_norm mlp_norm post_mlp_norm input_norm"),
        *fields(c_int64, "rope values_are_keys normalizes_values"),
        ("output_scale", c_float),
    )


class CLayerInputs(Structure):
    _fields_ = (
        fields(CMatrix, "embedding projection")
        + fields(c_void_p, "norm")
        + fields(c_int64, "size image_id")
        + fields(c_float, "embedding_scale projection_scale")
    )


class CDecoder(Structure):
    _fields_ = (
        fields(c_void_p, "layers ropes final_norm")
        + fields(CMatrix, "embedding head")
        + fields(CLayerInputs, "layer_inputs")
        + fields(c_int64, "num_layers num_ropes hidden num_states num_adapters")
        + fields(c_float, "epsilon embedding_scale residual_scale")
        + fields(c_int64, "layers_done")
    )


def address(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Where a tensor's values start, if it is what the kernels will take it for."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        found = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        raise ValueError(f"the CPU kernels need {name} as contiguous {dtype} {shape}, not {found}")
    return tensor.data_ptr()


def ints(name: str, array: NDArray[np.int32] | None, *shape: int) -> int | None:
    """The same for an array of int32, if there is one."""
    if array is None:
        return None
    if array.dtype != np.int32 or array.shape != shape or not array.flags.c_contiguous:
        found = f"{array.dtype} {array.shape} with strides {array.strides}"
        raise ValueError(f"the CPU kernels need {name} as contiguous int32 {shape}, not {found}")
    return array.ctypes.data
