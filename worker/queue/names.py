"""The names that a model is served under. Each belongs to one model at a time."""

import logging
from collections.abc import Callable, Collection

from shared import audit
from shared.errors import FatalError
from shared.queue.fleet import WorkerStatus, survey_model
from shared.queue.job_queue import Card, JobQueue
from shared.redis.link import Link
from shared.redis.names import MODELS
from worker.model import Model

logger = logging.getLogger(__name__)


class Names:
    def __init__(self, link: Link, model_name: str) -> None:
        self._link, self._own = link, model_name
        self._refused: set[str] = set()

    async def check(self, aliases: Collection[str], adapters: Collection[str], task: str | None = None) -> None:
        """Raises FatalError if something else is being served under one of these names, or under the model's own."""
        for peer in await self._workers_of(self._own) if aliases or adapters else []:
            for ours, theirs, what in ((aliases, peer.adapters, "an adapter"), (adapters, peer.aliases, "an alias")):
                if taken := [name for name in (theirs or "").split() if name in ours]:
                    message = f"{taken[0]} is already served, as {what} of {self._own}."
                    raise FatalError(f"{message} Choose another name, or drain the workers that have it first.")
        for name in (self._own, *aliases, *adapters):
            card = await JobQueue(self._link, name).read_card()
            owner = card.get("base", name)
            if owner != self._own and await self._is_serving(owner, name):
                raise FatalError(self._clash(name, owner))
            if name == self._own and task and card.get("task", task) != task and await self._is_ready(name):
                message = f"Workers are already serving {name} with --task {card['task']}, and this one would {task}."
                raise FatalError(f"{message} Give it another --name.")

    async def reclaim(self, others: Collection[str]) -> None:
        """To start a worker by hand is to serve its names again, even if they were removed."""
        for name in (self._own, *others):
            if await JobQueue(self._link, name).forget_removal():
                await audit.record(self._link, f"`baton worker` of {audit.operator()}", "model.serve_again", name)

    async def publish(self, model: Model | None, context_length: int, context_of: Callable[[str], int]) -> None:
        """An adapter or an alias has a card of its own, which sends gateways to this model's queue."""
        cards: dict[str, Card] = {}
        if model:
            own = model.engine.info.context_length  # Redis counts it among the contexts only once it is ready.
            common = model.card | {"base": self._own, "context_length": str(max(own, context_length))}
            cards = {name: common | {"adapter": ""} for name in model.aliases}
            for name in model.adapters:
                cards[name] = common | {"adapter": name, "context_length": str(max(own, context_of(name)))}
        for name, card in cards.items():
            queue = JobQueue(self._link, name)
            if name == self._own or not (owner := await queue.take_name(card, [self._own])):
                continue
            if not await self._is_serving(owner, name):
                await queue.take_name(card, [owner])
            elif name not in self._refused:
                self._refused.add(name)
                logger.error("%s", self._clash(name, owner))
        await self._link.call("SADD", MODELS, self._own, *cards)

    async def _is_serving(self, owner: str, name: str) -> bool:
        workers, card = await self._workers_of(owner), await JobQueue(self._link, owner).read_card()
        # The card has the aliases of only the last worker to write it, but an older worker states them nowhere else.
        lists = [owner, card.get("aliases"), *(names for one in workers for names in (one.aliases, one.adapters))]
        return bool(workers) and any(name in names.split() for names in lists if names)

    async def _workers_of(self, model: str) -> list[WorkerStatus]:
        status = await survey_model(self._link, model)
        return [worker for worker in status.workers if worker.state in ("loading", "ready")] if status else []

    async def _is_ready(self, model: str) -> bool:
        return bool((status := await survey_model(self._link, model)) and status.count("ready"))

    def _clash(self, name: str, owner: str) -> str:
        whose = "another model" if owner == name else f"an alias or an adapter of {owner}"
        return f"{name} is already served, as {whose}. Choose another name, or drain the workers of {owner} first."
