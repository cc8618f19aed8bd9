"""Reads a checkpoint into its transformers class."""

import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from shared.errors import FatalError, NoRoomError, brief
from worker.engine.files import Checkpoint, read_tensors
from worker.engine.options import EngineOptions
from worker.engine.protocol import Report
from worker.engine.quantized.blocks import LazyMatrix
from worker.engine.quantized.experts import experts_in, with_experts_stacked
from worker.engine.quantized.modules import StandIns, fill, slots_to_round
from worker.engine.quantized.store import Store
from worker.engine.quantized.weight import Products
from worker.loading.config import read_config
from worker.loading.placement import Placement, check_fit

_GIB = 2**30
_MOST_TO_COPY = 2**20
_PACKAGES = {"gptq": "optimum gptqmodel", "awq": "gptqmodel", "bitsandbytes": "bitsandbytes"}


class Weights:
    """A checkpoint as one of transformers' auto classes takes it."""

    def __init__(self, checkpoint: Checkpoint, auto_class: Any, options: EngineOptions, report: Report) -> None:
        self._checkpoint, self._options, self.report = checkpoint, options, report
        self.mapped_bytes = 0
        # The model's modules and shapes, without any weights in memory.
        with torch.device("meta"):
            self.meta_model = auto_class.from_config(self._config(), trust_remote_code=options.trust_remote_code)

    def read(self, placement: Placement, *, unused: tuple[str, ...] = ()) -> PreTrainedModel:
        """Weights whose names begin with one of `unused` may be missing."""
        checkpoint, file_bytes = self._checkpoint, sum(shard.stat().st_size for shard in self._checkpoint.shards)
        tensors = checkpoint.tensors() if checkpoint.tensors else None
        check_fit(self.meta_model, file_bytes + _growth(tensors or {}, placement), placement, self._options)
        try:
            if placement.products:
                return self._read_packed(tensors, placement, placement.products, unused)
            if file_bytes < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 2:
                self._read_ahead()
            model = self._load(tensors, placement, unused)
            if not placement.is_split and model.device != placement.device:
                torch.nn.Module.to(model, placement.device)
            return model
        except torch.OutOfMemoryError as error:  # The check is an estimate, and other programs may share the GPU.
            cause = brief(error)
        # Raised here, it keeps no hold on what was loaded, and so leaves the room to llama.cpp.
        raise NoRoomError(f"The model's weights do not fit on {placement.labels[0]}: {cause}.")

    def _read_packed(
        self, tensors: dict[str, Any] | None, placement: Placement, products: Products, unused: tuple[str, ...]
    ) -> PreTrainedModel:
        dtype = torch.float32 if placement.packs_floats else placement.dtype
        if quantize := self._options.quantize:
            # In the type that they were saved in, the weights stay in their file until each is rounded.
            saved = self._config().dtype
            read_as = saved if saved in (torch.float16, torch.bfloat16) else dtype
            if experts_in(self.meta_model):
                tensors = with_experts_stacked(tensors or read_tensors(self._checkpoint.shards), self.meta_model)
            stand_ins = StandIns(tensors or {}, self.meta_model, read_as, packs_floats=False)
            model = self._load(stand_ins.tensors or None, replace(placement, dtype=read_as), unused)
            slots = slots_to_round(model, quantize, stand_ins.slots_of_experts(model))
        else:
            assert tensors
            tensors = with_experts_stacked(tensors, self.meta_model)
            read_as, stand_ins = dtype, StandIns(tensors, self.meta_model, dtype, packs_floats=placement.packs_floats)
            model = self._load(stand_ins.tensors, replace(placement, dtype=dtype), unused)
            slots = stand_ins.slots(model, placement.device)
        variant = f"{type(model).__name__} {placement.quantization} {read_as if quantize else placement.packs_floats}"
        store = Store(self._options.cache_dir, self._checkpoint.shards, variant, products.panel, self.report)
        fill(slots, store.packed([slot.matrix for slot in slots], placement.device), products, dtype)
        self.mapped_bytes = store.mapped_bytes
        _detach(model, read_as, dtype, placement.device, stand_ins.widened)
        torch.nn.Module.to(model, placement.device)
        return model

    def _load(self, tensors: dict[str, Any] | None, placement: Placement, unused: tuple[str, ...]) -> PreTrainedModel:
        previous_hook = transformers_logging.set_tqdm_hook(self._follow)
        try:
            model, found = type(self.meta_model).from_pretrained(
                None if tensors else self._checkpoint.folder,
                config=self._config(),
                state_dict=tensors,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # On a GPU it would run code from the hub, and fail with no network.
                **placement.loading_arguments(self._options),
            )
        except ImportError as error:
            raise FatalError(_missing_package(error, placement.quantization)) from error
        finally:
            transformers_logging.set_tqdm_hook(previous_hook)
        # transformers fills these at random, and the model would still generate.
        if missing := sorted(name for name in found["missing_keys"] if not name.startswith(unused)):
            raise FatalError(f"The checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        if mismatched := sorted(name for name, *_ in found["mismatched_keys"]):
            raise FatalError(f"The checkpoint's {mismatched[0]} does not have the shape that its config.json gives.")
        model.requires_grad_(False).eval()
        assert isinstance(model, PreTrainedModel)
        return model

    def _config(self) -> Any:
        """A model writes to its config, so each gets its own."""
        return read_config(self._checkpoint, trust_remote_code=self._options.trust_remote_code)

    def _read_ahead(self) -> None:
        """Read the shards into the page cache in order, which is much faster than loading's scattered reads."""
        shards = self._checkpoint.shards
        for number, shard in enumerate(shards, 1):
            self.report(f"reading shard {number} of {len(shards)}")
            # This copies nothing. Mapping the file would hold the GIL throughout, and stop the heartbeat.
            with shard.open("rb") as file, Path(os.devnull).open("wb") as nowhere, suppress(OSError):
                for offset in range(0, shard.stat().st_size, _GIB):
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _GIB)

    def _follow(self, new_bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        def reporting(items: list[Any]) -> Iterator[Any]:
            for number, item in enumerate(items):
                if len(self._checkpoint.shards) > 1:
                    self.report(f"loading weights, {number * 10 // len(items) * 10}%")
                yield item

        is_ours = options.get("desc") == "Loading weights"
        return reporting(list(arguments[0])) if is_ours else new_bar(*arguments, **options)


def _growth(tensors: dict[str, Any], placement: Placement) -> int:
    """The bytes that a file's plain matrices gain, or lose, by taking the model's type."""
    if placement.packs_floats:
        return 0
    return sum(
        math.prod(one.shape) * (placement.dtype.itemsize - one.format.itemsize)
        for one in tensors.values()
        if isinstance(one, LazyMatrix) and isinstance(one.format, torch.dtype)
    )


def _detach(
    model: PreTrainedModel, read_as: torch.dtype, dtype: torch.dtype, device: torch.device, done: set[torch.Tensor]
) -> None:
    """Give what was not packed its final type, in memory of its own. It would keep all of its file mapped."""
    for tensor in {*model.parameters(), *model.buffers()} - done:
        # Experts that cannot be stacked are left in the file, since they are large. The move to a GPU is a copy itself.
        stays = device.type != "cpu" or (tensor.ndim == 3 and tensor.numel() > _MOST_TO_COPY)
        tensor.data = tensor.data.to(dtype if tensor.dtype == read_as else tensor.dtype, copy=not stays)
    model.config.dtype = model.config.get_text_config().dtype = dtype


def input_device(model: PreTrainedModel) -> torch.device:
    """Where to put the model's input. If the first weights are offloaded, that is the CPU: accelerate moves it."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    return torch.device("cpu") if device.type == "meta" else device


def _missing_package(error: ImportError, quantization: str | None) -> str:
    named = re.search(r"pip install (?:-U )?([\w.\[\]-]+)", str(error))
    if packages := _PACKAGES.get(quantization or "") or (named and named[1]):
        return f"This checkpoint needs {packages}; install it with: pip install {packages}."
    return f"The model needs a package that is not installed: {brief(error)}."
