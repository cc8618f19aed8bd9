"""Images in the batching engine: a vision model is split into its language model and the tower that embeds tiles."""

import dataclasses
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from worker.engine.batching.batch import Batch
from worker.engine.batching.sequence import Span, Tile
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import LayerCount
from worker.engine.protocol import Request, UnsupportedError
from worker.loading.placement import torch_dtype_for
from worker.loading.weights import input_device

# (model type, vision type) of the models whose tiles are embedded apart, as runs of plain tokens of equal length.
_TILED = {
    ("idefics3", "idefics3_vision"),
    ("smolvlm", "smolvlm_vision"),
    ("internvl", "internvl_vision"),
    ("llava", "clip_vision_model"),
    ("llava", "siglip_vision_model"),
}


def check_separable(config: Any, *, needs_images: bool) -> None:
    if type(config.get_text_config()) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError("its language model has no class of its own")
    if needs_images and (config.model_type, type(config.vision_config).model_type) not in _TILED:
        raise UnsupportedError("its images are more than runs of plain tokens (--no-vision would leave them out)")


def take_language_model(model: Any) -> PreTrainedModel:
    """Moves the decoder and the output layer out of a vision model, into their own class."""
    decoder = model.get_decoder()
    with torch.device("meta"):
        language: PreTrainedModel = AutoModelForCausalLM.from_config(decoder.config)
    language.set_submodule(language.base_model_prefix, decoder)
    language.set_output_embeddings(model.get_output_embeddings())
    model.set_submodule(next(name for name, module in model.named_modules() if module is decoder), torch.nn.Identity())
    model.set_output_embeddings(torch.nn.Identity())
    language.eval()
    return language


class VisionTower:
    def __init__(self, model: Any, adapters: Adapters) -> None:
        """`model` is what `take_language_model` has left."""
        self._adapters = adapters
        self._device = input_device(model)
        if self._device.type == "cpu" and torch_dtype_for(self._device) == torch.float32:
            torch.nn.Module.float(model)
        for tensor in model.parameters():
            if type(tensor) is torch.nn.Parameter:
                tensor.data = tensor.data.clone()  # A view would keep the checkpoint's whole file mapped.
        self._model = model
        self.progress = LayerCount(model)

    def tiles_of(self, request: Request) -> list[Tile]:
        if request.images is None:
            return []
        inputs, digests = request.images.inputs, request.images.digests
        positions = np.flatnonzero(np.array(request.prompt) == self._model.config.image_token_id)
        leading = inputs["pixel_values"].shape[:-3]  # The dimensions before channel, height and width index tiles.
        per_tile = {
            name: tensor.reshape(len(digests), *[1] * len(leading), *tensor.shape[len(leading) :])
            for name, tensor in inputs.items()
            if name.startswith("pixel_")
        }
        return [
            Tile(int(run[0]), int(run[-1]) + 1, digest, {name: tensor[index] for name, tensor in per_tile.items()})
            for index, (run, digest) in enumerate(zip(np.split(positions, len(digests)), digests, strict=True))
        ]

    def embed(self, batch: Batch, spans: list[Span]) -> Batch:
        """Only tiles that the step reaches are embedded, so one that is in the prefix cache never is."""
        pieces, count = [], 0
        for span, offset in zip(spans, batch.span_starts.tolist(), strict=False):
            for tile in span.sequence.tiles:
                start, end = max(tile.start, span.start), min(tile.end, span.end)
                if start < end:
                    self._adapters.use(span.sequence.request.adapter)
                    embeddings = self._embed(tile) if tile.embeddings is None else tile.embeddings
                    tile.embeddings = embeddings if end < tile.end else None
                    pieces.append(embeddings[start - tile.start : end - tile.start])
                    first = offset + start - span.start
                    batch.ids[first : first + end - start] = -1 - np.arange(count, count + end - start)
                    count += end - start
        return dataclasses.replace(batch, embeddings=torch.cat(pieces)) if pieces else batch

    def _embed(self, tile: Tile) -> torch.Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in tile.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        features = self._model.get_image_features(**inputs, return_dict=True).pooler_output
        embeddings: torch.Tensor = features[0].reshape(tile.end - tile.start, 1, -1)
        return embeddings
