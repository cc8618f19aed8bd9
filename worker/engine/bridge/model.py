"""Runs a stock transformers model class on packed batches, with our attention in place of its own."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from worker.engine.batching.attention import AttentionBackend, LayerAttention
from worker.engine.batching.batch import Batch, CacheSize, PagedModel
from worker.engine.batching.shape import AttentionShape
from worker.engine.batching.transfer import upload
from worker.engine.bridge.lora import Adapters
from worker.engine.protocol import UnsupportedError
from worker.loading.weights import input_device

_NAME = "baton"


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """What each layer of the model calls. `step` is ours: transformers passes unknown arguments down to here."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if "step" not in options:
        raise UnsupportedError("its layers do not pass arguments on to their attention")
    return options["step"](module, query, key, value, options)[None], None


AttentionInterface.register(_NAME, _attention)


def _call(
    model: PreTrainedModel,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    wanted: torch.Tensor | list[int],
    step: Callable[..., Any],
) -> torch.Tensor:
    """`tokens` is their ids, or their embeddings."""
    inputs = {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens[None]}
    output = model(**inputs, position_ids=positions[None], use_cache=False, logits_to_keep=wanted, step=step)
    logits: torch.Tensor = output.logits[0]
    return logits


def why_no_bridge(model: PreTrainedModel) -> str | None:
    """Why the model's own class cannot run on packed batches, as far as its config shows. It needs no weights."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        return "it has an encoder and a decoder"
    if unknown := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(unknown))} layers"
    if not model.is_backend_compatible():
        return "its class does not use transformers' attention interface"
    return None


def install_attention(model: PreTrainedModel) -> list[AttentionShape]:
    """Switch the model to our attention, and see from a trial token what each layer asks of it."""
    config, shapes = model.config.get_text_config(), []

    def observe(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any) -> torch.Tensor:
        if options.get("position_bias") is not None:
            raise UnsupportedError("its attention has a bias")
        if not getattr(module, "is_causal", True):
            raise UnsupportedError("its attention is not causal")
        if key.shape != value.shape:
            raise UnsupportedError("its keys and values differ in size")
        _, heads, dim = query.shape
        scale, window = options.get("scaling") or dim**-0.5, options.get("sliding_window")
        sinks = None if options.get("s_aux") is None else options["s_aux"].to(query.device, torch.float32, copy=True)
        shapes.append(
            AttentionShape(heads, key.shape[1], dim, scale, window, query.device, options.get("softcap"), sinks)
        )
        return torch.zeros_like(query)

    model.set_attn_implementation(_NAME)
    zero = torch.zeros(1, dtype=torch.int64, device=input_device(model))
    _call(model, zero, zero, [0], observe)
    if len(shapes) < config.num_hidden_layers:
        raise UnsupportedError("some of its layers are not attention")
    if (window := getattr(config, "sliding_window", None)) and not any(shape.window for shape in shapes):
        # Some classes put their window only in the mask, which we do not build.
        types = getattr(config, "layer_types", None) or ["sliding_attention"]
        if "sliding_attention" in types and window < config.max_position_embeddings:
            raise UnsupportedError("its sliding window is applied by a mask")
    return shapes


class BridgedModel(PagedModel):
    progress = 0

    def __init__(self, model: PreTrainedModel, attention: AttentionBackend, adapters: Adapters) -> None:
        self.page_size, self.shapes = attention.page_size, attention.shapes
        self._model, self._attention, self._adapters = model, attention, adapters
        self._device = input_device(model)

    def allocate(self, size: CacheSize) -> None:
        self._attention.allocate(size)

    def forward(self, batch: Batch) -> torch.Tensor:
        ids, positions = (upload(array, self._device).long() for array in (batch.ids, batch.positions))
        self._adapters.use_for(batch, self._device)
        # A split model ends on another device than it starts on, and a list can index a tensor on any.
        logits = self.run(
            self.embed(ids, batch.embeddings), positions, batch.wanted.tolist(), self._attention.prepare(batch)
        )
        return logits.to(self._attention.device, torch.float32).contiguous()

    def embed(self, ids: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
        """The ids themselves, unless some stand for rows of `given`."""
        if given is None:
            return ids
        tokens: torch.Tensor = self._model.get_input_embeddings()(ids.clamp(min=0))
        ids = ids.to(tokens.device)
        return tokens.where((ids >= 0)[:, None], given[:, 0].to(tokens)[(-1 - ids).clamp(min=0)])

    def run(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor | list[int], attend: LayerAttention
    ) -> torch.Tensor:
        layers = count()

        def step(_module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: Any) -> torch.Tensor:
            self.progress += 1
            return attend(next(layers), query, key, value)

        return _call(self._model, tokens, positions, wanted, step)


class LayerCount:
    """Counts the layers that a model has finished, so that a long forward pass can be told from a hung one."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.count = 0
        for stack in model.modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._on_layer)

    def _on_layer(self, *_: object) -> None:
        self.count += 1
