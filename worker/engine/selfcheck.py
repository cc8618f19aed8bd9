"""Checks a way of running a model against transformers' own forward pass, on a short input."""

import torch
from transformers import PreTrainedModel

from worker.engine.batch import Batch, PagedModel
from worker.engine.protocol import Request, UnsupportedError
from worker.engine.sequence import Sequence, Span

PAGES = 4


class SelfCheck:
    def __init__(self, model: PreTrainedModel, tokens: list[int]) -> None:
        """Call this while the model is still as transformers loaded it. `tokens` are 6 to 32 ids of ordinary text."""
        self._tokens = tokens
        self._expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float()
        # Rounding alone moves 16-bit logits by a few percent, while a wrong layout or mask leaves nothing of them.
        self._tolerance = 0.002 if model.dtype == torch.float32 else 0.2

    def verify(self, model: PagedModel, *, is_quantized: bool) -> None:
        """Run the input twice over in one batch, split at different places, and then go on from the cache."""
        model.allocate(PAGES)
        length = len(self._tokens)
        first, second = self._sequence(range(2)), self._sequence(range(3, 1, -1))
        steps = [
            [Span(first, 0, 3, []), Span(second, 0, length - 1, [])],
            [Span(first, 3, length, []), Span(second, length - 1, length, [])],
        ]
        logits = torch.cat([model.forward(Batch.of(spans, model.page_size)) for spans in steps])
        expected = self._expected[[position for spans in steps for span in spans for position in span.wanted]]
        logits, expected = (values - values.mean(dim=-1, keepdim=True) for values in (logits, expected))
        error = float((logits - expected).norm() / expected.norm().clamp(min=1e-9))
        if not error <= (0.3 if is_quantized else self._tolerance):
            raise UnsupportedError(f"its logits differ from transformers' own by {error:.1%}")

    def _sequence(self, pages: range) -> Sequence:
        sequence = Sequence(Request(None, self._tokens, score_prompt=True))
        sequence.pages.extend(pages[: -(-len(self._tokens) // 16)])
        return sequence
