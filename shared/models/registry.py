"""The models that are served, remembered so that few requests need a look-up and an emptied Redis can be refilled."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from shared.api_keys import ApiKey
from shared.errors import Code, RedisCallError, RequestError
from shared.jobs import Abilities, Job
from shared.models.definitions import Definition, Definitions
from shared.models.files import scan_models_dir
from shared.models.fit import card_for_all, overflow
from shared.models.tags import match_name
from shared.queue.fleet import failed_to_load, model_names, survey_model
from shared.queue.job_queue import Card, JobQueue
from shared.redis.link import Link, RedisFullError
from shared.redis.names import MODEL_NAME, MODELS
from shared.settings import GatewaySettings


class Registry:
    def __init__(self, link: Link, settings: GatewaySettings) -> None:
        """A defined model is known before it has a worker, so that its requests wait for one."""
        self.definitions = Definitions(link)
        # Every name that may have jobs, even if it is no longer served.
        self.queues: list[str] = []
        # Those of --models-dir, until Redis has their definitions.
        specs, _ = scan_models_dir(settings.models_dir) if settings.models_dir else ([], {})
        self._in_files: dict[str, Card] = {spec.name: {} for spec in specs}
        self._in_files |= {alias: {"base": spec.name} for spec in specs for alias in spec.aliases}
        self.cards = dict(self._in_files)
        self._removed: set[str] = set()
        # Kept, since each remembers its model's contexts.
        self._queues: dict[str, JobQueue] = {}
        self._link = link
        self._queue_timeout = settings.queue_timeout
        self._refreshing: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        """Ends with a reading that began after this call. Callers that overlap share it."""
        if self._refreshing and not self._refreshing.done():  # It may have missed what the caller has seen.
            await asyncio.shield(self._refreshing)
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._read_cards())
            self._refreshing.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._refreshing)

    async def route(self, job: Job, api_key: ApiKey, while_waiting: Callable[[], None]) -> Job:
        """The job, addressed to the queue that serves its model."""
        if not job.model:
            await self.refresh()
            cards = self.cards_for(api_key).items()
            able = [name for name, card in cards if card.get("task") == job.task and "base" not in card]
            job = msgspec.structs.replace(job, model=able[0] if len(able) == 1 else self.name_of("", api_key))
        job = msgspec.structs.replace(job, model=await self._wait_for(job.model, api_key, while_waiting))
        card = self.cards[job.model]
        if base := card.get("base"):
            job = msgspec.structs.replace(job, model=base, alias=job.model, adapter=card.get("adapter") or None)
        return job

    async def check(self, job: Job, run: Callable[..., Awaitable[Any]]) -> None:
        """Refuse what no worker need see. `run` calls a function whose work grows with the job."""
        if not (queue := self.queue_of(job.model)).contexts.has_had_workers:  # One may have come just now.
            await _freshen(queue)
        card = self.cards.get(job.name, {})
        if card.get("vocab_size"):
            await run(job.check, Abilities.of(card))
            if await run(overflow, job, card := self.card_of(job.name)):
                # A card speaks for one worker, so the others are asked about before anything is refused.
                status = await survey_model(self._link, job.model)
                await _freshen(queue)
                awaited = queue.contexts.longest(job.adapter)
                card = card_for_all(card, status.workers if status else [], job.adapter, awaited)
                if failure := await run(overflow, job, card):
                    raise RequestError.of(failure)
            return
        status = await survey_model(self._link, job.model)
        if status and status.workers and status.count("failed") == len(status.workers):
            raise RequestError(Code.NO_WORKER, failed_to_load(job.model, status.workers[-1].error, job.api_key_id))

    async def _wait_for(self, model: str, api_key: ApiKey, while_waiting: Callable[[], None]) -> str:
        """Gives its served name. While no model is known at all, the first worker may be on its way."""
        deadline = time.monotonic() + self._queue_timeout
        while not (name := await self.find(model, api_key)):
            if self.cards or self._removed or not MODEL_NAME.fullmatch(model):
                raise self.not_found(model, api_key)
            if time.monotonic() > deadline:
                message = f"No worker for {model}, or any other model, appeared in {self._queue_timeout:g} s."
                raise RequestError(Code.NO_WORKER, message)
            await asyncio.sleep(0.2)
            while_waiting()
        return name

    async def find(self, asked: str, api_key: ApiKey) -> str | None:
        """The served name that `asked` stands for, even if this key may not use it."""
        if not (name := self._match(asked, api_key)):
            await self.refresh()
        return name or self._match(asked, api_key)

    def _match(self, asked: str, api_key: ApiKey) -> str | None:
        if asked in self.cards:
            return asked
        if not MODEL_NAME.fullmatch(asked.removesuffix(":latest")):
            return None
        return match_name(asked, self.cards_for(api_key)) or match_name(asked, self.cards)

    def cards_for(self, api_key: ApiKey) -> dict[str, Card]:
        """A key that may use a model may use its aliases, but its adapters only by their own names. A model that has
        only ever failed to start is left out, though a request for it is still told why."""
        allowed = api_key.models
        return {
            name: card
            for name, card in self.cards.items()
            if allowed is None or name in allowed or (card.get("base") in allowed and not card.get("adapter"))
            if not self._has_failed(name)
        }

    def name_of(self, asked: str, api_key: ApiKey) -> str:
        """No name at all stands for the only model, if there is only one."""
        cards = self.cards_for(api_key)
        models = [name for name, card in cards.items() if "base" not in card]
        name = self._match(asked, api_key) if asked else models[0] if len(models) == 1 else None
        if name is None or name not in cards:
            raise self.not_found(asked, api_key)
        return name

    def card_of(self, name: str) -> Card:
        """For an alias, its model's. An adapter keeps its own context, since only some workers may have it."""
        card = self.cards[name]
        context = card.get("context_length") if card.get("adapter") else None
        own = {"context_length": context} if context else {}
        return card | self.cards.get(card.get("base", name), {}) | own

    def queue_of(self, model: str) -> JobQueue:
        if model not in self._queues:
            self._queues[model] = JobQueue(self._link, model)
        return self._queues[model]

    async def sync_contexts(self) -> None:
        """Apart from `refresh`, which requests wait for: a Cluster holds up a script while its model's slot moves."""
        names = {name for name, card in self.cards.items() if "base" not in card}
        names |= {name for name, queue in self._queues.items() if queue.contexts.lapses_at}  # Its card may be lost.
        self._queues = {name: self.queue_of(name) for name in names}
        await asyncio.gather(*(queue.sync_contexts() for queue in self._queues.values()))

    def not_found(self, model: str, api_key: ApiKey) -> RequestError:
        served = ", ".join(self.cards_for(api_key)) or "none"
        message = f"The model {model[:200]!r} is not served here. Those that are: {served}."
        message = message if model else f"The request names no model. Those that are served: {served}."
        return RequestError(Code.MODEL_NOT_FOUND, message, "model")

    async def _read_cards(self) -> None:
        defined = _cards_of((await self.definitions.read()).values())
        listed = await model_names(self._link)
        # A name that has left the set was lost with Redis's data. A card deleted on its own is a retired model.
        lost = {name: card for name, card in self.cards.items() if name not in listed and "context_length" in card}
        queues = [JobQueue(self._link, name) for name in (*listed, *lost)]
        await asyncio.gather(*(queue.write_card(lost[queue.model], if_lost=True) for queue in queues[len(listed) :]))
        found = await asyncio.gather(*(queue.read_card() for queue in queues))
        stored = {queue.model: card for queue, card in zip(queues, found, strict=True) if card}
        self._removed = removed = {name for name, card in stored.items() if "removed" in card}
        self._in_files = {name: card for name, card in self._in_files.items() if name not in defined}
        cards = self._in_files | defined
        for name, card in stored.items():
            # Where a name has passed to another model, its card is the old owner's.
            is_current = name not in defined or defined[name].get("base") == card.get("base")
            if is_current and removed.isdisjoint((name, card.get("base"))):
                cards[name] = card
            elif name in self._in_files and name in removed:
                del cards[name]
        self.cards = dict(sorted(cards.items()))
        self.queues = sorted({*listed, *cards})
        if unlisted := {*lost, *defined, *self._in_files} - {*listed}:
            with suppress(RedisFullError):
                await self._link.call("SADD", MODELS, *unlisted)

    def _has_failed(self, name: str) -> bool:
        card = self.cards.get(self.cards[name].get("base", name), {})
        return "failed" in card and "context_length" not in card


async def _freshen(queue: JobQueue) -> None:
    with suppress(RedisCallError):  # The copy will do. Submitting has its own retries, and reports an outage.
        await queue.sync_contexts()


def _cards_of(definitions: Iterable[Definition]) -> dict[str, Card]:
    """What is known of each name before a worker has loaded its model."""
    cards: dict[str, Card] = {}
    for one in definitions:
        created = {"created": str(int(one.changed_at))}
        cards[one.name] = created
        cards |= {alias: created | {"base": one.name} for alias in one.spec.aliases}
        cards |= {adapter: created | {"base": one.name, "adapter": adapter} for adapter in one.adapters}
    return cards
