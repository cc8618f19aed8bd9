"""Runs Whisper on a batch of windows, and tries again where its text looks wrong."""

import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from ctranslate2 import DataType, StorageView
from faster_whisper.tokenizer import Tokenizer
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from shared.errors import Code, RequestError
from shared.media.transcription import Segment, Word
from worker.media.transcription.audio import RATE, Samples
from worker.media.transcription.segments import Hypothesis, finished, segments_of, spans_of, words_of
from worker.media.transcription.windows import WINDOW, Window

_HOP = RATE // 100
# Half of the decoder's positions are for the prompt, and half for the text.
_MAX_TOKENS = 224
# Whisper was trained on 30 s, but hears a clear, short clip with 15, at a third of the encoder's cost. It needs some
# silence after the speech to know that it should stop.
_SHORT_CONTEXT, _SHORT_CLIP = 15 * RATE, 11 * RATE
# Below this mean log-probability, the full context often hears better.
_SURE_WHEN_SHORT = -0.4
# In tokens a second, timestamps included.
_FASTEST_SPEECH = 7
_RETRY_TEMPERATURES = (0.2, 0.5, 0.8)


@dataclass(frozen=True)
class Options:
    """How all the windows of a recording are decoded."""

    # If it is to be detected, the first window with speech sets it, and the others wait for that.
    language: Future[str]
    candidates: list[str]
    translate: bool
    prompt: list[int]
    temperature: float
    times_segments: bool
    times_words: bool


class Item(NamedTuple):
    window: Window
    options: Options
    detects_language: bool = False

    @property
    def context(self) -> int:
        """The samples that the encoder is given, with the silence that is added."""
        return _SHORT_CONTEXT if len(self.window.samples) <= _SHORT_CLIP else WINDOW

    @property
    def shape(self) -> tuple[object, ...]:
        """Items can share a batch only if this is equal."""
        return self.context, len(self.options.prompt), self.options.times_segments, self.options.temperature


class Heard(NamedTuple):
    segments: list[Segment]
    words: list[Word]


class Whisper:
    """Any number of threads may use it at once."""

    def __init__(self, model: Any, tokenizer_file: Path) -> None:
        self._model, self._features = model, WhisperFeatureExtractor(feature_size=model.n_mels)
        self._vocabulary = tokenizers.Tokenizer.from_file(str(tokenizer_file))
        self._vocabulary.encode_special_tokens = True  # A prompt's "<|endoftext|>" is only text.
        known = [code for code in LANGUAGES if self._vocabulary.token_to_id(f"<|{code}|>")]
        self.languages: list[str] = known if model.is_multilingual else ["en"]
        self._plain = Tokenizer(self._vocabulary, multilingual=False)
        # What it takes on this machine to hear one second of silence.
        self.cpu_seconds = self.prove()

    def prove(self) -> float:
        started = time.process_time()
        encoded = self._encode(np.zeros(RATE, np.float32), RATE)
        self._model.generate(StorageView.from_array(encoded), [[self._plain.sot]], beam_size=1, max_length=8)
        return time.process_time() - started

    def language_codes(self, given: list[str]) -> list[str]:
        """From codes, names, or tags such as en-US. "auto" asks for nothing."""
        codes = []
        for written in given:
            name = written.strip().lower()
            code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
            if code in self.languages:
                codes.append(code)
            elif name not in ("", "auto"):
                problem = f"This model does not know {written[:32]!r}. It knows {', '.join(sorted(self.languages))}"
                raise RequestError(Code.INVALID_REQUEST, f"language: {problem}.", "language")
        return codes

    def prompt_tokens(self, prompt: str) -> list[int]:
        """Of a long one, the end."""
        if not prompt.strip():
            return []
        tokens = [token for token in self._plain.encode(" " + prompt.strip()) if token < self._plain.eot]
        return [self._plain.sot_prev, *tokens[-(_MAX_TOKENS - 5) :]]

    def hear(self, batch: list[Item]) -> list[Heard]:
        try:
            encoded = [self._encode_and_detect(item) for item in batch]
        finally:
            for item in batch:
                if item.detects_language:
                    item.options.language.cancel()  # If it is still unset, no other batch must wait for it.
        first = batch[0].options
        hypotheses = self._generate(batch, encoded, first.temperature, with_times=first.times_segments)
        return [self._finish(*each) for each in zip(batch, encoded, hypotheses, strict=True)]

    def _encode_and_detect(self, item: Item) -> Samples:
        encoded = self._encode(item.window.samples, item.context)
        if item.detects_language:
            ranked = self._model.detect_language(StorageView.from_array(encoded))[0]
            codes = (token.strip("<|>") for token, _ in ranked)
            item.options.language.set_result(next(code for code in codes if code in item.options.candidates))
        return encoded

    def _encode(self, samples: Samples, context: int) -> Samples:
        """One at a time, since a batch is no quicker on a CPU, and its attention takes 70 MB or more for each."""
        features = self._features(samples, sampling_rate=RATE, max_length=context, return_tensors="np").input_features
        encoded = self._model.encode(StorageView.from_array(np.ascontiguousarray(features)), to_cpu=True)
        # NumPy has no bfloat16.
        return np.array(encoded.to(DataType.float32) if encoded.dtype == DataType.bfloat16 else encoded)

    def _tokenizer(self, options: Options) -> Tokenizer:
        task = "translate" if options.translate else "transcribe"
        return Tokenizer(self._vocabulary, self._model.is_multilingual, task, options.language.result())

    def _generate(
        self, batch: list[Item], encoded: list[Samples], temperature: float, *, with_times: bool
    ) -> list[Hypothesis]:
        ending = [] if with_times else [self._plain.no_timestamps]
        results = self._model.generate(
            StorageView.from_array(np.concatenate(encoded)),
            [[*item.options.prompt, *self._tokenizer(item.options).sot_sequence, *ending] for item in batch],
            beam_size=1,
            max_length=2 * _MAX_TOKENS,
            return_scores=True,
            return_no_speech_prob=True,
            sampling_topk=0 if temperature else 1,
            sampling_temperature=max(temperature, 0.01) if temperature else 1,
        )
        hypotheses = []
        for result in results:
            tokens = result.sequences_ids[0]
            # The score is a mean that leaves out the end token, which Whisper's thresholds count.
            mean = result.scores[0] * len(tokens) / (len(tokens) + 1) if tokens else 0.0
            hypotheses.append(Hypothesis(tokens, self._plain.decode(tokens), temperature, mean, result.no_speech_prob))
        return hypotheses

    def _finish(self, item: Item, encoded: Samples, hypothesis: Hypothesis) -> Heard:
        window, options, tokenizer = item.window, item.options, self._tokenizer(item.options)
        if item.context < WINDOW and _is_doubtful_when_short(hypothesis, window):
            encoded = self._encode(window.samples, WINDOW)
            hypothesis = self._generate([item], [encoded], options.temperature, with_times=options.times_segments)[0]
        if len(hypothesis.tokens) >= _MAX_TOKENS - 1 and not options.times_segments:
            # It ran out of room. Timestamps tell how far it got.
            hypothesis = self._generate([item], [encoded], options.temperature, with_times=True)[0]
        if not options.temperature:
            hypothesis = self._retry_hotter(item, encoded, hypothesis)
        if hypothesis.is_silence:
            return Heard([], [])
        spans, rest = finished(spans_of(hypothesis.tokens, tokenizer), window)
        segments, words = segments_of(spans, hypothesis, window, tokenizer), []
        if options.times_words and (tokens := [token for segment in segments for token in segment.tokens]):
            size = len(window.samples) - (len(rest.samples) if rest else 0)
            aligned = self._model.align(
                StorageView.from_array(encoded), tokenizer.sot_sequence, [tokens], max(size // _HOP, 20)
            )
            words = words_of(tokens, aligned[0].alignments, window, tokenizer)
        more = self.hear([Item(rest, options)])[0] if rest else Heard([], [])
        return Heard(segments + more.segments, words + more.words)

    def _retry_hotter(self, item: Item, encoded: Samples, first: Hypothesis) -> Hypothesis:
        tried = [first]
        for temperature in _RETRY_TEMPERATURES:
            if tried[-1].is_silence or not (_is_a_loop(tried[-1], item.window) or tried[-1].is_unsure):
                return tried[-1]
            tried += self._generate([item], [encoded], temperature, with_times=True)
        return max(tried, key=lambda hypothesis: (not _is_a_loop(hypothesis, item.window), hypothesis.avg_logprob))


def _is_a_loop(hypothesis: Hypothesis, window: Window) -> bool:
    """People repeat themselves too, as in a list, and a retry may drop that. A loop does so word for word, or says
    more than there was time for."""
    seconds = sum(end - start for start, end in window.speech) / RATE
    is_too_long = len(hypothesis.tokens) >= min(_MAX_TOKENS - 1, _FASTEST_SPEECH * seconds)
    letters = re.sub(r"\W", "", hypothesis.text.lower())
    return hypothesis.is_repetitive and (is_too_long or bool(re.search(r"(.{12,}?)\1", letters)))


def _is_doubtful_when_short(hypothesis: Hypothesis, window: Window) -> bool:
    """When a short context fails, Whisper is unsure, says nothing, or says the clip again."""
    words = re.findall(r"\w+", hypothesis.text.lower())
    runs = list(zip(words, words[1:], words[2:], strict=False)) if len(words) > 5 else words
    is_too_fast = len(hypothesis.tokens) > 8 + 12 * len(window.samples) / RATE
    is_repeated = len(set(runs)) < len(runs) or hypothesis.is_repetitive
    return not words or is_repeated or is_too_fast or hypothesis.avg_logprob < _SURE_WHEN_SHORT
