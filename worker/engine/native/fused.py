"""Runs the Llama-shaped families as one native call a step, with weights read out of the transformers model."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from worker.engine.batch import Batch
from worker.engine.native.attention import NativeAttention
from worker.engine.native.library import CBatch, CDecoder, CLayer, CMatrix, CRope
from worker.engine.native.packing import Packer
from worker.engine.protocol import UnsupportedError


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its modules show (biases, merged projections, QK norms)."""

    interleaved_rope: bool = False
    norm_offset: float = 0.0
    sandwich_norms: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "gemma2": Family(norm_offset=1.0, sandwich_norms=True),
    "gemma3_text": Family(norm_offset=1.0, sandwich_norms=True),
    "glm": Family(interleaved_rope=True),
}
_IS_GELU = {"silu": False, "gelu_pytorch_tanh": True}


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def can_fuse(config: Any) -> bool:
    return (
        config.model_type in FAMILIES
        and _activation(config) in _IS_GELU
        and config.hidden_size % 32 == 0
        and config.intermediate_size % 16 == 0
    )


class FusedModel:
    """Takes the model apart as it goes, so that the weights are never held twice."""

    def __init__(self, model: Any, attention: NativeAttention, packer: Packer) -> None:
        config, body = model.config, model.model
        self.page_size = attention.page_size
        self._attention, self._packer = attention, packer
        self._family = FAMILIES[config.model_type]
        self._kept: list[object] = []  # The structures hold bare addresses.

        rope_names = sorted({self._rope_name(body, index) for index in range(len(body.layers))})
        self._ropes = (CRope * len(rope_names))(*(self._rope(body.rotary_emb, name) for name in rope_names))
        self._layers = (CLayer * len(body.layers))()
        for index in range(len(body.layers)):
            self._layers[index] = self._layer(body.layers[index], rope_names.index(self._rope_name(body, index)))
            body.layers[index] = None

        self._logit_cap = getattr(config, "final_logit_softcapping", None)
        self._vocabulary = model.lm_head.out_features
        head = self._matrix(model.lm_head)
        is_tied = body.embed_tokens.weight is model.lm_head.weight
        self._decoder = CDecoder(
            layers=ctypes.addressof(self._layers),
            ropes=ctypes.addressof(self._ropes),
            final_norm=self._norm(body.norm),
            embedding=head if is_tied else self._matrix(body.embed_tokens),
            head=head,
            num_layers=len(self._layers),
            num_ropes=len(self._ropes),
            hidden=config.hidden_size,
            gelu=_IS_GELU[_activation(config)],
            epsilon=config.rms_norm_eps,
            embedding_scale=float(getattr(body.embed_tokens, "embed_scale", 1.0)),
        )

    @property
    def progress(self) -> int:
        return int(self._decoder.layers_done)

    def allocate(self, num_pages: int) -> None:
        self._attention.allocate(num_pages)
        for layer, attention in zip(self._layers, self._attention.layers, strict=True):
            layer.attention = attention

    def forward(self, batch: Batch) -> torch.Tensor:
        kernels, rows = self._packer.kernels, len(batch.wanted)
        logits = torch.empty(rows, self._decoder.head.outputs)
        ids, wanted = batch.ids.ctypes.data, batch.wanted.ctypes.data
        given = 0 if batch.embeddings is None else batch.embeddings.float().contiguous()
        kernels.run("run_decoder", self._decoder, CBatch.of(batch), ids, given, wanted, rows, logits, kernels.threads)
        if self._logit_cap:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        return logits[:, : self._vocabulary]

    def _layer(self, layer: Any, rope: int) -> CLayer:
        attention, mlp, sandwich = layer.self_attn, layer.mlp, self._family.sandwich_norms
        qkv = _merged(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        if sum(len(linear.weight) for linear in qkv) % 32:
            raise UnsupportedError("its attention's width is not a multiple of 32")
        # A vector of gates, then the vector that it gates, and so on.
        order = torch.arange(2 * mlp.down_proj.in_features).view(2, -1, self._packer.kernels.lanes).transpose(0, 1)
        return CLayer(
            qkv=self._matrix(*qkv),
            out=self._matrix(attention.o_proj),
            gate_up=self._matrix(*_merged(mlp, "gate_up_proj", "gate_proj", "up_proj"), order=order.flatten()),
            down=self._matrix(mlp.down_proj),
            attention_norm=self._norm(layer.input_layernorm),
            query_norm=self._norm(getattr(attention, "q_norm", None)),
            key_norm=self._norm(getattr(attention, "k_norm", None)),
            post_attention_norm=self._norm(layer.post_attention_layernorm if sandwich else None),
            mlp_norm=self._norm(layer.pre_feedforward_layernorm if sandwich else layer.post_attention_layernorm),
            post_mlp_norm=self._norm(layer.post_feedforward_layernorm if sandwich else None),
            rope=rope,
        )

    @staticmethod
    def _rope_name(body: Any, index: int) -> str:
        """The prefix of this layer's rotary buffers: Gemma 3 keeps one set for each type of layer."""
        return "" if hasattr(body.rotary_emb, "inv_freq") else f"{body.config.layer_types[index]}_"

    def _rope(self, rotary: Any, name: str) -> CRope:
        frequencies, scale = getattr(rotary, f"{name}inv_freq"), getattr(rotary, f"{name}attention_scaling")
        return CRope(self._floats(frequencies), len(frequencies), self._family.interleaved_rope, scale)

    def _matrix(self, *modules: Any, order: torch.Tensor | None = None) -> CMatrix:
        bias = None if getattr(modules[0], "bias", None) is None else torch.cat([module.bias for module in modules])
        matrix = self._packer.pack(*(module.weight for module in modules), bias=bias, order=order)
        self._kept.append(matrix)
        return matrix.struct

    def _norm(self, norm: Any) -> int | None:
        return None if norm is None else self._floats(norm.weight.float() + self._family.norm_offset)

    def _floats(self, values: torch.Tensor) -> int:
        copy = values.to(torch.float32, copy=True)
        self._kept.append(copy)
        return copy.data_ptr()


def _merged(module: Any, whole: str, *parts: str) -> list[Any]:
    """The projections that read the same input, whether the family merges them or not."""
    return [getattr(module, name) for name in ([whole] if hasattr(module, whole) else parts)]
