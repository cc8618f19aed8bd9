"""One reply to one prompt: takes tokens, gives text, and decides when it has ended."""

import dataclasses
from collections.abc import Callable

import msgspec

from shared.chunks import Candidate, Delta, FinishReason, TokenScore
from shared.jobs import GenerateJob
from worker.engine.protocol import Output, Request, Sampling, Score
from worker.text.detokenizer import Detokenizer
from worker.text.grammar import Grammar
from worker.text.parsing import DeclaredParser, Parser
from worker.text.profile import TextProfile
from worker.text.prompts import Prompt


def sampling_of(job: GenerateJob, profile: TextProfile) -> Sampling:
    """The job's, with the model's defaults for what it leaves unset."""
    asked = {name: value for name, value in msgspec.structs.asdict(job.sampling).items() if value is not None}
    asked["logit_bias"] = profile.default_sampling.logit_bias | job.sampling.logit_bias
    return dataclasses.replace(profile.default_sampling, **asked)


class Choice:
    def __init__(
        self,
        index: int,
        job: GenerateJob,
        prompt: Prompt,
        profile: TextProfile,
        context_length: int,
        new_parser: Callable[[], Parser | DeclaredParser | None],
        grammar: Grammar | None,
    ) -> None:
        """`grammar` is at its start, and is shared with the job's other choices."""
        self.index = index
        self.prompt, self._images = prompt
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._job, self._profile, self._vocabulary = job, profile, profile.vocabulary
        room, asked = context_length - len(self.prompt), profile.max_tokens_of(job)
        self.limit = room if asked is None else min(asked, room)
        self._new_parser, self._shared_grammar = new_parser, grammar
        self._parser: Parser | DeclaredParser | None = None
        self._grammar: Grammar | None = None
        self._is_prepared = False
        self._offset = 0

    def prepare(self) -> None:
        """Make what it needs in order to run. That can be large, so a choice that waits for a slot goes without."""
        if self._is_prepared:
            return
        job, profile, vocabulary = self._job, self._profile, self._vocabulary
        self._parser, self._grammar = self._new_parser(), self._shared_grammar and self._shared_grammar.copy()
        # The model's own stop words would cut a constrained reply short of its grammar.
        stops = job.stop + ([] if job.is_bound else profile.stops + (profile.chat_stops if job.messages else []))
        self._stops = profile.stop_filter(job, stops)
        # A special token is never in the text, so one that is given as a stop string is matched by its id.
        self._stop_ids = {token: stop for stop in stops if (token := vocabulary.id_of(stop)) in vocabulary.special_ids}
        self._end_ids = {*(() if job.ignore_eos else profile.eos_ids), *job.stop_token_ids, *self._stop_ids}
        if job.suffix is not None and profile.infill and not job.ignore_eos:
            self._end_ids |= profile.infill.end_ids
        markers = self._parser.markers if self._parser else ()
        kept = vocabulary.special_ids if markers is None else frozenset(map(vocabulary.id_of, markers))
        continues = profile.continues_prompt and (job.is_continued or not job.messages)
        self._detokenizer = Detokenizer(vocabulary, self.prompt if continues else (), keep=kept)
        self._is_prepared = True

    def request(self) -> Request:
        self.prepare()
        job, profile = self._job, self._profile
        return Request(
            id=self,
            prompt=self.prompt,
            output=list(self.ids),
            sampling=sampling_of(job, profile),
            seed=(job.seed if job.is_seeded or profile.default_seed is None else profile.default_seed, self.index),
            logprobs=job.logprobs,
            score_prompt=job.echo and job.logprobs is not None and not self.ids,
            images=self._images,
            adapter=job.adapter,
            salt=job.api_key_id,
            constraint=self._grammar,
            max_tokens=self.limit,
            is_seeded=job.is_seeded or profile.default_seed is not None,
            shares_prompt=job.n > 1,
        )

    def replay(self, committed: Delta) -> None:
        """Reach the state of the worker that committed this, including any text that it was holding back."""
        if not committed.finish_reason:
            self.prepare()
            if self._job.echo:
                self._echo(Delta(self.index), [])
            for token in committed.ids:
                self._push(token, Delta(self.index))
        self.finish_reason = committed.finish_reason

    def advance(self, output: Output) -> Delta:
        self.prepare()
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
            self._push(token, delta)
        delta.finish_reason = self.finish_reason
        if self.finish_reason:
            self._parser = self._grammar = None
        return delta

    def _push(self, token: int, delta: Delta) -> None:
        self.ids.append(token)
        is_end = token in self._end_ids
        is_last = is_end or len(self.ids) >= self.limit
        if self._grammar and token not in self._end_ids - self._profile.eos_ids:
            self._grammar.advance(token)
        text = "" if is_end else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        self._offset += len(text)
        has_calls = False
        if parser := self._parser:
            found = parser.feed(text, is_last=is_last)
            text, has_calls, is_end = found.text, parser.parts.num_calls > 0, is_end or parser.parts.is_full
            delta.reasoning += found.reasoning
            delta.reasoning_tokens += bool(found.reasoning)
            delta.calls += found.calls
        text = self._stops.push(text)
        if is_last or is_end or self._stops.matched:
            self.finish_reason = (
                "length" if not (is_end or self._stops.matched) else "tool_calls" if has_calls else "stop"
            )
            delta.stop = self._stops.matched or self._stop_ids.get(token)
            text += self._stops.flush()
        delta.text += text

    def _echo(self, delta: Delta, scores: list[Score]) -> None:
        given = self._job.prompts[self.index // self._job.n]
        delta.text = given if isinstance(given, str) else self._vocabulary.decode(given)
        self._offset = len(delta.text)
        if self._job.logprobs is None or len(scores) != len(self.prompt) - 1:
            return
        # A special token that the tokeniser added is not in the text, and one that the client sent is.
        detokenizer, offset = Detokenizer(self._vocabulary, keep=self._vocabulary.special_ids), 0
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
