"""Checks a way of running a model against transformers' own forward pass, row by row, before it serves."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from worker.engine.batching.batch import NO_WINDOW, Batch, CacheSize, PagedModel, StepSize
from worker.engine.batching.sequence import NO_STATE, Sequence, Span, Tile
from worker.engine.batching.tiles import with_coordinates_and_horizons
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.vision import VisionTower
from worker.engine.protocol import Request, UnsupportedError
from worker.engine.sampling import drawing
from worker.engine.sampling.drawing import GREEDY, Draw
from worker.engine.sampling.penalties import Adjustment
from worker.engine.sampling.sampler import SamplingKernels
from worker.loading.placement import torch_dtype_for
from worker.loading.weights import input_device

_PAGE = 16
# The length of the texts, and of the windows. On a CPU they only just pass a page, since every token adds to a
# worker's start. On a GPU they are long enough for attention to be split, and to skip keys.
_SIZES = {"cpu": (21, 7), "cuda": (230, 37)}
_SHORT_SPAN = 8
_STATES = 6
_MOST_COLUMNS = 8192
# A text's first token can have activations so large that transformers' own 16-bit logits for it are a quarter off,
# whatever the text. So its row may differ this many times as much as the others.
_FIRST_TOKEN_SLACK = 2


class _InFloat32(TorchFunctionMode):
    """torch is very slow to multiply a 16-bit type that the processor lacks, so this widens a slice at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = func in (linear, torch.Tensor.matmul) and type(args[1]) in (torch.nn.Parameter, torch.Tensor)
        if not is_plain or kwargs or args[1].ndim != 2 or args[1].dtype == torch.float32:
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1] if func is linear else args[1].T, args[2] if len(args) > 2 else None
        out = torch.cat([linear(x.float(), rows.float()) for rows in weight.split(512)], dim=-1)
        return (out if bias is None else out + bias).to(x.dtype)


@contextmanager
def _in_float32(model: PreTrainedModel) -> Iterator[None]:
    decoder: Any = model.base_model  # The class around it may be borrowed from a family without experts.
    chosen = decoder.get_experts_implementation()
    decoder.set_experts_implementation("eager")  # One plain product for each expert, which can be widened.
    try:
        with _InFloat32():
            yield
    finally:
        decoder.set_experts_implementation(chosen)


class _Text(NamedTuple):
    tokens: list[int]
    adapter: str | None
    # transformers' own, after each token.
    logits: torch.Tensor
    # Its tokens there have the positions and masks of an image.
    tile: Tile | None = None


_Step = list[tuple[Span, _Text]]


class _Probe:
    """A test sequence, which is fed one of the texts a span at a time."""

    def __init__(self, text: _Text, pages: Iterator[int], length: int, states: Iterable[int] = ()) -> None:
        """It writes its recurrent state to two slots in turn, so that its last token can be repeated."""
        self.text, self.position, self._length = text, 0, length
        self._slots, self._state_at = cycle(list(islice(states, 2)) or [NO_STATE]), {0: NO_STATE}
        self._sequence = Sequence(
            Request(None, text.tokens[:length], adapter=text.adapter), [text.tile] if text.tile else None
        )
        self._sequence.pages.extend(islice(pages, -(-length // _PAGE)))

    def advance(self, count: int, *, wanted: int | None = None) -> tuple[Span, _Text]:
        """A span of the next `count` tokens, with logits for the last `wanted`. At the end it repeats the last."""
        self.position = min(self.position + count, self._length)
        span = Span(self._sequence, self.position - count, self.position)
        span.wanted = range(span.end - (count if wanted is None else wanted), span.end)
        span.state_read = self._state_at[span.start]
        if span.end not in self._state_at:
            span.state_writes[span.end - 1] = self._state_at[span.end] = next(self._slots)
        return span, self.text


class SelfCheck:
    def __init__(
        self,
        model: PreTrainedModel,
        adapters: Adapters,
        sample: list[int],
        context_length: int,
        *,
        is_quantized: bool,
        vision: VisionTower | None = None,
    ) -> None:
        """Call this while the model is still as transformers loaded it. `sample` is a few ids of ordinary text."""
        device, config = input_device(model), model.config.get_text_config()
        self._device, (length, window) = device, _SIZES[device.type]
        self.length = max(min(length, context_length), 8)
        own_window = getattr(config, "sliding_window", None)
        self._window = window if own_window and window < own_window < context_length else NO_WINDOW
        stride = -(-config.vocab_size // _MOST_COLUMNS)
        self._columns = slice((config.vocab_size - 1) % stride, None, stride)
        # Rounding moves a row of 16-bit logits by up to a tenth, while a wrong page, mask or row leaves little of it.
        self._tolerance = 0.4 if is_quantized else 0.002 if model.dtype == torch.float32 else 0.25

        self.is_mixture = any("expert" in name for name, _ in model.named_modules())
        texts = [
            _text(sample, number, self.length) for number in range(3 if self.is_mixture or device.type == "cuda" else 2)
        ]
        # transformers' default is SDPA where the class has it. That ignores a soft cap, but its eager attention
        # overflows 16 bits on Qwen2, so eager is the reference only where it must be.
        has_soft_cap = getattr(config, "attn_logit_softcapping", None)
        model.set_attn_implementation("eager" if has_soft_cap else model.get_correct_attn_implementation(None))
        is_slow = device.type == "cpu" and torch_dtype_for(device) != model.dtype
        with _narrowed(config, self._window), _in_float32(model) if is_slow else nullcontext():
            self._plain = self._adapted = self._run_reference(model, texts, None)
            self._tiled: list[_Text] = []
            if trial := vision and vision.trial(model, (len(texts), self.length)):
                tile, layout = trial
                self._tiled = [text._replace(tile=tile) for text in self._run_reference(model, texts, None, **layout)]
            for name in adapters.names[-1:]:
                adapters.use(name)
                self._adapted = self._run_reference(model, texts, name)
                adapters.use(None)
        # Much of each row of logits is the same for any input. Errors are measured against the rest of the row.
        self._common = torch.cat([text.logits for text in self._plain]).mean(dim=0)

    def cache_size(self, most_tokens: int = 0) -> CacheSize:
        """What the model must have allocated, for graphs of up to `most_tokens`."""
        return CacheSize(3 * -(-self.length // _PAGE) + -(-most_tokens // _SHORT_SPAN), states=_STATES)

    def verify(self, model: PagedModel) -> None:
        self._verify(model, self._plain_steps)

    def verify_graphs(self, model: PagedModel, sizes: list[StepSize]) -> None:
        self._verify(model, partial(self._graph_steps, sizes))

    def _verify(self, model: PagedModel, steps_for: Callable[[int], Iterator[_Step]]) -> None:
        """A row fails only if it is wrong with every text. A real fault spoils it whatever the text, whereas
        rounding can spoil it for one text, by routing a token to another expert."""
        least = torch.tensor(torch.inf)
        for shift in range(len(self._plain)):
            errors = [self._errors(model, step) for step in steps_for(shift)]
            least = least.minimum(torch.cat(errors))
            if least.max() <= self._tolerance:
                return
        rows = [(row, step) for step, own in enumerate(errors, 1) for row in range(1, len(own) + 1)]
        place = "row {} of step {}".format(*rows[int(least.argmax())])
        raise UnsupportedError(f"its logits differ from transformers' own by {float(least.max()):.1%}, in {place}")

    def _texts(self, shift: int, *, has_adapter: bool) -> list[_Text]:
        sources = (self._adapted if has_adapter else self._plain, self._plain, self._plain)
        return [texts[(number + shift) % len(texts)] for number, texts in enumerate(sources)]

    def _plain_steps(self, shift: int) -> Iterator[_Step]:
        """Three sequences of different lengths: prefill, then prefill beside decode, then decode alone."""
        length, texts, pages = self.length, self._texts(shift, has_adapter=True), _shuffled(self.cache_size().pages)
        long, middle, short = map(_Probe, texts, [pages] * 3, (length, length - 2, 5), [_shuffled(_STATES)] * 3)
        yield [long.advance(3), middle.advance(length - 5), short.advance(2)]
        yield [middle.advance(1), long.advance(length - 5), short.advance(1)]
        yield [short.advance(1), middle.advance(1), long.advance(1)]
        yield [long.advance(1), short.advance(1), middle.advance(1)]
        if self._tiled:
            tiled = _Probe(self._tiled[shift], _shuffled(self.cache_size().pages), length, _shuffled(_STATES))
            yield [tiled.advance(length - 1)]
            yield [tiled.advance(1)]

    def _graph_steps(self, sizes: list[StepSize], shift: int) -> Iterator[_Step]:
        """For each graph, a step that fills it: three sequences that decode, and new ones for the rest."""
        for has_adapter in sorted({size.has_adapters for size in sizes}):
            pages, states = _shuffled(self.cache_size(max(size.tokens for size in sizes)).pages), _shuffled(_STATES)
            probes = [_Probe(text, pages, self.length, states) for text in self._texts(shift, has_adapter=has_adapter)]
            yield [one.advance(self.length * part // 8, wanted=1) for one, part in zip(probes, (6, 5, 1), strict=True)]
            free = list(pages)
            yield from (self._filling(size, probes, iter(free)) for size in sizes if size.has_adapters == has_adapter)

    def _filling(self, size: StepSize, probes: list[_Probe], pages: Iterator[int]) -> _Step:
        longest = self.length if size.has_prefill else _SHORT_SPAN
        step = [probe.advance(1) for probe in probes[: size.tokens]]
        counts = [min(longest, size.tokens - done) for done in range(len(step), size.tokens, longest)]
        wanted = max((size.wanted - len(step)) // max(len(counts), 1), 1)
        for count, probe in zip(counts, cycle(probes)):
            step.append(_Probe(probe.text, pages, count).advance(count, wanted=min(wanted, count)))
        return step

    def _run_reference(
        self, model: PreTrainedModel, texts: list[list[int]], adapter: str | None, **layout: Any
    ) -> list[_Text]:
        logits = model(input_ids=torch.tensor(texts, device=input_device(model)), use_cache=False, **layout).logits
        return [_Text(tokens, adapter, self._comparable(rows)) for tokens, rows in zip(texts, logits, strict=True)]

    def _comparable(self, logits: torch.Tensor) -> torch.Tensor:
        rows = logits[:, self._columns].float().cpu()
        return rows - rows.mean(dim=-1, keepdim=True)

    def _errors(self, model: PagedModel, step: _Step) -> torch.Tensor:
        spans = [span for span, _ in step]
        batch = with_coordinates_and_horizons(Batch.of(spans, model.page_size, max_window=self._window), spans)
        logits = model.forward(_as_pending(batch, self._device) if model.is_asynchronous else batch)
        expected = torch.cat([text.logits[span.wanted.start : span.wanted.stop] for span, text in step])
        sizes = (expected - self._common).norm(dim=-1).maximum(expected.norm(dim=-1) / 2)
        sizes *= torch.tensor([1 if place else _FIRST_TOKEN_SLACK for span in spans for place in span.wanted])
        errors: torch.Tensor = (self._comparable(logits) - expected).norm(dim=-1) / sizes.clamp(min=1e-9)
        return errors


def verify_sampling(kernels: SamplingKernels, vocab_size: int, device: torch.device) -> None:
    """Compare the sampler's kernels with the torch version. This also compiles them before the first request."""
    if kernels is drawing:
        return
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, vocab_size, generator=generator) * 4
    counts = torch.randint(0, 4, (1, vocab_size), generator=generator, dtype=torch.int32)
    masks = torch.randint(2**31, (1, -(-vocab_size // 32)), generator=generator, dtype=torch.int32).numpy() | 1
    rules = [Adjustment(1, 0, 0, 1.3, 0.4, 0.2)]
    expected, adjusted = logits.clone(), logits.to(device, copy=True)
    drawing.adjust(expected, rules, counts, masks)
    kernels.adjust(adjusted, rules, counts.to(device), masks)
    for draws in ([GREEDY] * 3, [GREEDY, Draw(1.5, seed=(1, 2)), Draw(2.0, 0.9, 0.01, 40, (3, 4))]):
        if kernels.draw(adjusted.clone(), draws).tolist() != drawing.draw(expected, draws).tolist():
            raise UnsupportedError("its sampler draws other tokens than torch's")


def _text(sample: list[int], number: int, length: int) -> list[int]:
    """The `number`-th test text. It keeps the sample's first token, which may be BOS. It is not periodic, because
    a model could then predict it even if a fault had lost some of its pages."""
    rest = sample[1:] or sample
    tokens = [sample[0], *rest[7 * number :], *rest[: 7 * number]]
    return (tokens + random.Random(number).choices(rest, k=length))[:length]


def _as_pending(batch: Batch, device: torch.device) -> Batch:
    """The same step, with each span's last token coming from the device, as it does after a draw."""
    places = batch.span_starts[:0:-1] - 1
    drawn = torch.tensor(batch.ids[places].tolist(), device=device)
    batch.ids[places], batch.pending_rows[places] = 0, range(len(places))
    return replace(batch, drawn=drawn)


@contextmanager
def _narrowed(config: Any, window: int) -> Iterator[None]:
    """Narrow the reference model's sliding window, which transformers reads from the config on each pass."""
    if window == NO_WINDOW:
        yield
        return
    own, config.sliding_window = config.sliding_window, window
    try:
        yield
    finally:
        config.sliding_window = own


def _shuffled(count: int) -> Iterator[int]:
    """Numbers of pages or slots in random order, to catch a kernel that assumes a sequence's are consecutive."""
    return iter(random.Random(0).sample(range(count), count))
