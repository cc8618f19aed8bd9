"""One reply to one prompt: takes tokens, gives text, and decides when it has ended."""

import dataclasses

import msgspec

from shared.chunks import Candidate, Delta, FinishReason, TokenScore
from shared.jobs import Job
from worker.engine.protocol import Output, Request, Score
from worker.text.detokenizer import Detokenizer
from worker.text.profile import TextProfile
from worker.text.prompts import Prompt
from worker.text.stops import StopFilter


class Choice:
    def __init__(self, index: int, job: Job, prompt: Prompt, profile: TextProfile, context_length: int) -> None:
        self.index = index
        self.prompt, self._images = prompt
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._job = job
        self._vocabulary = profile.vocabulary
        self._eos_ids = frozenset() if job.ignore_eos else profile.eos_ids
        room = context_length - len(self.prompt)
        self.limit = room if job.max_tokens is None else min(job.max_tokens, room)
        continues = profile.continues_prompt and not job.messages
        self._detokenizer = Detokenizer(profile.vocabulary, self.prompt if continues else ())
        self._stops = StopFilter(job.stop + profile.chat_stops if job.messages else job.stop)
        self._offset = 0
        asked = {name: value for name, value in msgspec.structs.asdict(job.sampling).items() if value is not None}
        self._sampling = dataclasses.replace(profile.default_sampling, **asked)

    def request(self) -> Request:
        job = self._job
        return Request(
            id=self,
            prompt=self.prompt,
            output=list(self.ids),
            sampling=self._sampling,
            seed=(job.seed, self.index),
            logprobs=job.logprobs,
            score_prompt=job.echo and job.logprobs is not None and not self.ids,
            images=self._images,
            adapter=job.adapter,
        )

    def replay(self, committed: Delta) -> None:
        """Reach the state of the worker that committed this, including any text that it was holding back."""
        if self._job.echo:
            self._echo(Delta(self.index), [])
        for token in committed.ids:
            self._push(token)
        self.finish_reason = committed.finish_reason

    def advance(self, output: Output) -> Delta:
        delta = Delta(self.index)
        if not self.ids:
            delta.cached_tokens = output.cached_tokens
            if self._job.echo:
                self._echo(delta, output.prompt_scores)
        if self.limit == 0:
            self.finish_reason = "length"
        for position, token in enumerate(output.tokens):
            if self.finish_reason:
                break
            delta.ids.append(token)
            if output.scores:
                delta.scores.append(self._score(token, output.scores[position], self._offset))
            delta.text += self._push(token)
        delta.finish_reason = self.finish_reason
        return delta

    def _push(self, token: int) -> str:
        self.ids.append(token)
        is_eos = token in self._eos_ids
        is_last = is_eos or len(self.ids) >= self.limit
        text = "" if is_eos else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        self._offset += len(text)
        text = self._stops.push(text)
        if is_last or self._stops.has_matched:
            self.finish_reason = "stop" if is_eos or self._stops.has_matched else "length"
            text += self._stops.flush()
        return text

    def _echo(self, delta: Delta, scores: list[Score]) -> None:
        given = self._job.prompts[self.index // self._job.n]
        delta.text = given if isinstance(given, str) else self._vocabulary.decode(given)
        self._offset = len(delta.text)
        if self._job.logprobs is None or len(scores) != len(self.prompt) - 1:
            return
        # A special token that the tokeniser added is not in the text, and one that the client sent is.
        detokenizer, offset = Detokenizer(self._vocabulary, keep_special=True), 0
        for token, score in zip(self.prompt, [None, *scores], strict=True):
            delta.scores.append(self._score(token, score, offset))
            piece = detokenizer.push(token)
            if token not in self._vocabulary.special_ids or delta.text.startswith(piece, offset):
                offset = min(offset + len(piece), len(delta.text))

    def _score(self, token: int, score: Score | None, offset: int) -> TokenScore:
        piece = self._vocabulary.piece
        if score is None:
            return TokenScore(Candidate(piece(token), None), [], offset)
        top = [Candidate(piece(other), logprob) for other, logprob in score.top]
        return TokenScore(Candidate(piece(token), score.logprob), top, offset)
