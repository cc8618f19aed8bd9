"""Images in the batching engine: a vision model is split into its language model and the tower that embeds tiles."""

import dataclasses
import math
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

from worker.engine.batching.batch import Batch
from worker.engine.batching.sequence import Sequence, Span, Tile
from worker.engine.batching.tiles import tiles_reached, with_coordinates_and_horizons
from worker.engine.bridge.embedding_cache import EmbeddingCache
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import LayerCount
from worker.engine.bridge.pausing import PausingPass
from worker.engine.bridge.vision_families import vision_family
from worker.engine.protocol import Request, UnsupportedError
from worker.loading.placement import torch_dtype_for
from worker.loading.weights import input_device

# Language models with no class of their own. Qwen3's serves, as it only puts an output layer after its decoder.
_IN_QWEN3_CLASS = ("qwen3_vl_text", "qwen3_vl_moe_text")


def check_separable(config: Any, *, needs_images: bool) -> None:
    text = config.get_text_config()
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING and text.model_type not in _IN_QWEN3_CLASS:
        raise UnsupportedError("its language model has no class of its own")
    if needs_images and not vision_family(config):
        raise UnsupportedError("its images are more than runs of plain tokens (--no-vision would leave them out)")


def why_images_need_spec(config: Any) -> str | None:
    family = vision_family(config)
    if family and family.needs_spec:
        return "its images run only on the fused and triton paths (--no-vision would leave them out)"
    return None


def take_language_model(model: Any) -> PreTrainedModel:
    """Moves the decoder and the output layer out of a vision model, into their own class."""
    decoder = model.get_decoder()
    is_borrowed = decoder.config.model_type in _IN_QWEN3_CLASS
    with torch.device("meta"):
        config = AutoConfig.for_model("qwen3", num_hidden_layers=1) if is_borrowed else decoder.config
        language: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    if is_borrowed:
        language.config = decoder.config
    language.set_submodule(language.base_model_prefix, decoder)
    language.set_output_embeddings(model.get_output_embeddings())
    model.set_submodule(next(name for name, module in model.named_modules() if module is decoder), torch.nn.Identity())
    model.set_output_embeddings(torch.nn.Identity())
    language.eval()
    return language


class VisionTower:
    def __init__(self, model: Any, adapters: Adapters) -> None:
        """`model` is what `take_language_model` has left."""
        family = vision_family(model.config)
        assert family
        for name in family.unused:
            setattr(model.base_model, name, None)
        self._family, self._adapters, self._recent = family, adapters, EmbeddingCache()
        self._device = input_device(model)
        if self._device.type == "cpu" and torch_dtype_for(self._device) == torch.float32:
            torch.nn.Module.float(model)
        for tensor in chain(model.parameters(), model.buffers()):
            if type(tensor) in (torch.nn.Parameter, torch.Tensor):
                tensor.data = tensor.data.clone()  # A view would keep the checkpoint's whole file mapped.
        self._model = model
        self.progress = LayerCount(model)
        self._paused: tuple[Tile, PausingPass] | None = None
        PausingPass.add_pauses(model)

    def tiles_of(self, request: Request) -> list[Tile]:
        if request.images is None:
            return []
        family = self._family
        inputs = family.cut(request.images.inputs)
        positions = np.flatnonzero(np.array(request.prompt) == family.config.image_token_id)
        areas = np.cumsum([family.area(one) for one in inputs])
        runs = np.split(positions, areas[:-1] * len(positions) // areas[-1])
        return [
            Tile(int(run[0]), int(run[-1]) + 1, digest, one, None, family.is_bidirectional, family.grid(one))
            for run, digest, one in zip(runs, request.images.digests, inputs, strict=True)
        ]

    def embed(self, batch: Batch, spans: list[Span]) -> Batch:
        """Adds its images' embeddings, positions and masks to a step. Only tiles that the step reaches are embedded."""
        if not any(span.sequence.tiles for span in spans):
            return batch
        pieces, count = [], 0
        for span, tile, start, end, rows in tiles_reached(batch, spans):
            pieces.append(self._take(span.sequence, tile, start, end))
            batch.ids[rows] = -1 - np.arange(count, count + end - start)
            count += end - start
        batch = with_coordinates_and_horizons(batch, spans)
        return dataclasses.replace(batch, embeddings=torch.cat(pieces)) if pieces else batch

    def trial(self, language: PreTrainedModel, shape: tuple[int, int]) -> tuple[Tile, dict[str, Any]] | None:
        """For the start-up check: a tile to lay over texts of this shape, whose tokens stay as they are, and the
        arguments that give `language` transformers' own positions or masks for it. None if it changes neither."""
        family, grid = self._family, (2, (shape[1] - 4) // 2)
        if not (family.has_grid or family.is_bidirectional):
            return None
        tile = Tile(2, 2 + math.prod(grid), b"", {}, None, family.is_bidirectional, grid if family.has_grid else None)
        is_image = torch.zeros(shape, dtype=torch.int64, device=input_device(language))
        is_image[:, tile.start : tile.end] = 1
        return tile, family.layout(self._model, language, is_image, grid)

    def prepare(self, sequence: Sequence, tile: Tile, seconds: float = math.inf) -> bool:
        """Work on a tile for about this long. True if it now has the embeddings of the tokens not yet computed."""
        request, count = sequence.request, tile.end - max(tile.start, sequence.num_computed)
        key = (tile.digest, request.adapter, request.salt)
        if tile.embeddings is None or len(tile.embeddings) < count:  # After a preemption, it may start earlier.
            tile.embeddings = self._recent.last_rows(key, count)
        if tile.embeddings is None:
            self._adapters.use(request.adapter)
            tile.embeddings = self._advance(tile, seconds)
            if tile.embeddings is not None:
                self._recent.put(key, tile.embeddings)
        return tile.embeddings is not None

    def forget(self, sequence: Sequence) -> None:
        if self._paused and any(tile is self._paused[0] for tile in sequence.tiles):
            self._cancel()

    def _take(self, sequence: Sequence, tile: Tile, start: int, end: int) -> torch.Tensor:
        """The embeddings of the tile's tokens between these positions."""
        self.prepare(sequence, tile)
        rest: torch.Tensor = tile.embeddings
        if end == tile.end:
            tile.embeddings = None
        return rest[start - tile.end :][: end - start].to(self._device)

    def _advance(self, tile: Tile, seconds: float) -> torch.Tensor | None:
        if self._paused and self._paused[0] is not tile:
            self._cancel()  # A paused pass holds all its activations, so there is only ever one.
        if not self._paused and seconds == math.inf:
            return self._embed(tile)
        paused, self._paused = self._paused or (tile, PausingPass(partial(self._embed, tile))), None
        if (embeddings := paused[1].advance(seconds)) is None:
            self._paused = paused
        return embeddings

    def _cancel(self) -> None:
        if self._paused:
            self._paused[1].cancel()
        self._paused = None

    def _embed(self, tile: Tile) -> torch.Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in tile.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._model.dtype)
        features = self._family.features(self._model.get_image_features(**inputs, return_dict=True))
        return torch.stack([one.reshape(tile.end - tile.start, -1) for one in features], dim=1)
