"""Checks a way of running a model against transformers' own forward pass, on a short input."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import cycle, islice
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from worker.engine.batch import Batch, PagedModel
from worker.engine.placement import torch_dtype_for
from worker.engine.protocol import Request, UnsupportedError
from worker.engine.sequence import Sequence, Span
from worker.engine.weights import input_device


class _InFloat32(TorchFunctionMode):
    """torch is very slow to multiply a 16-bit type that the processor lacks, so this widens a slice at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not linear or kwargs or type(args[1]) is not torch.nn.Parameter or args[1].dtype == torch.float32:
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        out = torch.cat([linear(x.float(), rows.float()) for rows in weight.split(512)], dim=-1)
        return (out if bias is None else out + bias).to(x.dtype)


class SelfCheck:
    def __init__(self, model: PreTrainedModel, sample: list[int], context_length: int) -> None:
        """Call this while the model is still as transformers loaded it. `sample` is a few ids of ordinary text."""
        # Enough to cross a page, and on a GPU to be too large a step for a graph.
        device = input_device(model)
        length = max(min(300 if device.type == "cuda" else 20, context_length), 6)
        self._tokens = tokens = list(islice(cycle(sample), length))
        model.set_attn_implementation("eager")  # transformers' SDPA leaves soft-capping out.
        with _InFloat32() if device.type == "cpu" and torch_dtype_for(device) != model.dtype else nullcontext():
            self._expected = model(input_ids=torch.tensor([tokens], device=device), use_cache=False).logits[0].float()
        # Rounding alone moves 16-bit logits by a few percent, while a wrong layout or mask leaves nothing of them.
        self._tolerance = 0.002 if model.dtype == torch.float32 else 0.2

    def verify(self, model: PagedModel, *, is_quantized: bool) -> None:
        """Run the input twice over in one batch, split at different places, and then go on from the cache."""
        length = len(self._tokens)
        pages = -(-length // model.page_size)
        model.allocate(2 * pages)
        first, second = self._sequence(range(pages)), self._sequence(reversed(range(pages, 2 * pages)))
        steps = [
            [Span(first, 0, 3, []), Span(second, 0, length - 2, [])],
            [Span(first, 3, length - 1, []), Span(second, length - 2, length - 1, [])],
            [Span(first, length - 1, length, []), Span(second, length - 1, length, [])],
        ]
        logits = torch.cat([model.forward(Batch.of(spans, model.page_size)) for spans in steps])
        expected = self._expected[[position for spans in steps for span in spans for position in span.wanted]]
        logits, expected = (values - values.mean(dim=-1, keepdim=True) for values in (logits, expected))
        error = float((logits - expected).norm() / expected.norm().clamp(min=1e-9))
        if not error <= (0.3 if is_quantized else self._tolerance):
            raise UnsupportedError(f"its logits differ from transformers' own by {error:.1%}")

    def _sequence(self, pages: Iterable[int]) -> Sequence:
        sequence = Sequence(Request(None, self._tokens, score_prompt=True))
        sequence.pages.extend(pages)
        return sequence
