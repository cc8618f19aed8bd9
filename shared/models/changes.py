"""Adds, changes and removes the models of a running fleet. Commands, routes and watched folders all come here."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from shared import audit
from shared.errors import Code, RequestError
from shared.models.definitions import Definition, Definitions
from shared.models.spec import ModelSpec
from shared.models.tags import match_name
from shared.queue.fleet import model_names, survey_model, waiting_jobs
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import folders
from shared.redis.link import Link, RedisFullError
from shared.redis.names import MODEL_NAME, MODELS, ModelKeys

MAX_MODELS = 1000
# Far longer than any worker takes to finish.
_MARK_SECONDS = 24 * 3600
# As in a request. A model file may go higher.
_HOTTEST = 2
_LONGEST_RECORDED = 80
_MERGED = ("defaults", "worker")


class Changes:
    def __init__(self, link: Link, who: str, *, is_quiet: bool = False) -> None:
        self._link, self._who, self._is_quiet = link, who, is_quiet
        self._definitions = Definitions(link)

    async def add(self, definition: Definition) -> Definition:
        def create(before: Definition | None) -> Definition:
            if before:
                raise _refusal(f"{definition.name} is already defined; change it, or choose another name.")
            return definition

        return await self.put(definition.name, create)

    async def edit(self, name: str, change: Callable[[Definition | None], Definition]) -> Definition:
        """As `put`, for a person, whose change a watched file would undo."""
        await self._refuse_if_watched(name)
        return await self.put(name, change)

    async def put(self, name: str, change: Callable[[Definition | None], Definition]) -> Definition:
        """`change` is given the definition as it is. It is called again if another change comes between."""
        while True:
            known = await self._definitions.read()
            after = change(before := known.get(name))
            after = after.model_copy(update={"changed_at": time.time(), "changed_by": self._who})
            _check_names(after, known)
            await self._check_served_names(after, known)
            if await self._definitions.write({name: after}, self._definitions.version):
                break
        await self._tidy_cards(before, after)
        if not before or (before.revision, before.spec.replicas) != (after.revision, after.spec.replicas):
            await self._record("model.change" if before else "model.add", name, _difference(before, after))
        return after

    async def remove(self, name: str, *, is_its_file: bool = False) -> None:
        """Its names are a 404 from now on. Its workers finish the replies that they have begun, and stop."""
        if not is_its_file:
            await self._refuse_if_watched(name)
        known, card = await self._definitions.read(), await self._card(name)
        owner = next((one.name for one in known.values() if name in one.names), card.get("base", name))
        if owner != name and "removed" not in card:
            raise _refusal(f"{name} is an alias or an adapter of {owner}; change or remove that model.")
        if name not in known and ("removed" in card or not (card or await self._has_workers(name))):
            raise not_found(name)
        others = [other for other in await model_names(self._link) if (await self._card(other)).get("base") == name]
        # The mark comes first: `baton up` writes its own definitions again if it finds them gone without it.
        await self._retire({name, *others, *(known[name].names if name in known else ())})
        await self._forget(name)
        queue, status = JobQueue(self._link, name), await survey_model(self._link, name)
        for worker in status.workers if status else ():
            await queue.drain(worker.id)
        await self._hide_failures(name)
        async for job in waiting_jobs(self._link, name):
            await queue.fail(job.id, Code.MODEL_NOT_FOUND, "The model has been removed.")
        await self._record("model.remove", name)

    async def withdraw(self, name: str) -> None:
        """Forget a definition, and no more. Workers that were started by hand go on serving."""
        definition, status = await self._forget(name), await survey_model(self._link, name)
        if definition and not (status and (status.waiting or status.count("ready") or status.count("loading"))):
            await self._delete_cards(definition.names)
        await self._record("model.withdraw", name)

    async def _has_workers(self, name: str) -> bool:
        return bool(MODEL_NAME.fullmatch(name) and await survey_model(self._link, name))

    async def _forget(self, name: str) -> Definition | None:
        while definition := (await self._definitions.read()).get(name):
            if await self._definitions.write({name: None}, self._definitions.version):
                break
        return definition

    async def _refuse_if_watched(self, name: str) -> None:
        definition = (await self._definitions.read()).get(name)
        if definition and definition.folder in {folder.id for folder in await folders(self._link).read()}:
            raise _refusal(f"{name} is defined by {definition.file}, which is watched; edit or delete that file.")

    async def _check_served_names(self, definition: Definition, known: dict[str, Definition]) -> None:
        """Workers that were started by hand have names too."""
        for name in definition.names:
            card = await self._card(name)
            if (owner := card.get("base", name)) == definition.name or owner in known or "removed" in card:
                continue
            if (status := await survey_model(self._link, owner)) and (status.count("ready") or status.count("loading")):
                raise _refusal(f"{name} is already served, by the workers of {owner}. Choose another name.")

    async def _tidy_cards(self, before: Definition | None, after: Definition) -> None:
        if before:
            await self._retire(set(before.names) - set(after.names))
        for name in after.names:
            await JobQueue(self._link, name).forget_removal()
        await self._hide_failures(after.name)
        status = await survey_model(self._link, after.name)
        if before and before.revision != after.revision and not (status and status.count("ready")):
            await self._delete_cards(after.names)  # They describe the model as it was, and could refuse its requests.
        with suppress(RedisFullError):
            await self._link.call("SADD", MODELS, *after.names)

    async def _hide_failures(self, name: str) -> None:
        keys, status = ModelKeys(name), await survey_model(self._link, name)
        for worker in status.workers if status else ():
            if worker.state == "failed":
                await self._link.call("DEL", keys.worker(worker.id))
        await self._link.call("HDEL", keys.card, "failed")

    async def _retire(self, names: Iterable[str]) -> None:
        """A card that was only deleted would be written again by a worker that is still running."""
        for name in names:
            await JobQueue(self._link, name).write_card({"removed": str(int(time.time()))})
            await self._link.call("EXPIRE", ModelKeys(name).card, _MARK_SECONDS)

    async def _delete_cards(self, names: Iterable[str]) -> None:
        for name in names:
            await self._link.call("DEL", ModelKeys(name).card)

    async def _card(self, name: str) -> dict[str, str]:
        return await JobQueue(self._link, name).read_card() if MODEL_NAME.fullmatch(name) else {}

    async def _record(self, action: str, name: str, details: str = "") -> None:
        await audit.record(self._link, self._who, action, name, details, is_quiet=self._is_quiet)


def merged(before: ModelSpec, changes: dict[str, Any]) -> ModelSpec:
    """`changes` has a model file's keys. `defaults` and `worker` change key by key, and None unsets a key."""
    if before.localai and changes.keys() & {"system_prompt", "defaults"}:
        raise _refusal(f"{before.name} came from one of LocalAI's files, which sets its prompt and its defaults.")
    values = before.model_dump()
    for name in _MERGED:
        own = values[name] | (changes.get(name) or {})
        changes = changes | {name: {key: value for key, value in own.items() if value is not None}}
    after = ModelSpec.model_validate(values | changes)
    if (after.defaults.temperature or 0) > max(before.defaults.temperature or 0, _HOTTEST):
        raise RequestError(Code.INVALID_REQUEST, f"temperature may be {_HOTTEST} at most.", "defaults.temperature")
    return after


def not_found(name: str) -> RequestError:
    return RequestError(Code.MODEL_NOT_FOUND, f"There is no model {name[:200]!r}.", "model")


def _refusal(message: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, message)


def _check_names(definition: Definition, known: dict[str, Definition]) -> None:
    if definition.name not in known and len(known) >= MAX_MODELS:
        raise _refusal(f"A fleet may have {MAX_MODELS} models; remove one first.")
    owners = {name: other.name for other in known.values() if other.name != definition.name for name in other.names}
    # Requests ignore case and `:latest`. Files and command lines have always been able to tell such names apart.
    had = known[definition.name].names if definition.name in known else []
    for name in definition.names:
        taken = match_name(name, owners)
        if taken and (taken == name or not (definition.folder or definition.node or name in had)):
            raise _refusal(f"The name {taken} belongs to the model {owners[taken]}.")


def _difference(before: Definition | None, after: Definition) -> str:
    """Enough to take a change back by hand, but for long texts and for what may hold a secret."""

    def flat(spec: ModelSpec) -> dict[str, Any]:
        own = spec.model_dump(exclude=set(_MERGED), exclude_defaults=True)
        return own | spec.defaults.model_dump(exclude_defaults=True) | spec.worker

    def described(name: str) -> str:
        old, new = (str(values.get(name, "unset")) for values in (was, now))
        if name in ("engine_api_key", "engine_url", "llama_arguments", "system_prompt"):
            return name
        if name != "source" and max(len(old), len(new)) > _LONGEST_RECORDED:
            return name
        return f"{name}={new} (was {old})" if name in was else f"{name}={new}"

    was, now = flat(before.spec if before else ModelSpec(name=after.name)), flat(after.spec)
    return ", ".join(described(name) for name in sorted(was | now) if was.get(name) != now.get(name))
