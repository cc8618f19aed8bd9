"""What an API key may see of the fleet."""

from api.http.access import may_use
from shared.api_keys import ApiKey
from shared.queue.fleet import Fleet, WorkerStatus, survey, survey_model, survey_models
from shared.queue.job_queue import Card
from shared.redis.link import Link

# These can name a machine, a path on it, or another server's address.
_FOR_ADMINS = {"host": "", "pid": 0, **dict.fromkeys(("node", "progress", "fallback", "differences"))}


async def fleet_for(api_key: ApiKey, link: Link) -> Fleet:
    """Without the models and adapters that the key may not use. Only an admin is told of the machines."""
    if api_key.runs_fleet:
        return await survey(link)
    models = [model for model in await survey_models(link) if may_use(api_key, model.id, None)]
    for model in models:
        model.workers = [_as_seen(worker, api_key) for worker in model.workers]
    return Fleet(models=models)


async def fleet_by_own_names(api_key: ApiKey, link: Link, cards: dict[str, Card]) -> Fleet:
    """A key that has only an alias or an adapter of a model sees that model's queue under this name."""
    fleet = await fleet_for(api_key, link)
    for name, card in cards.items():
        base = card.get("base")
        if base and not may_use(api_key, base, None) and (status := await survey_model(link, base)):
            workers = [_as_seen(worker, api_key) for worker in status.workers]
            fleet.models.append(status.model_copy(update={"id": name, "workers": workers}))
    return fleet


def _as_seen(worker: WorkerStatus, api_key: ApiKey) -> WorkerStatus:
    adapters = " ".join(name for name in (worker.adapters or "").split() if may_use(api_key, name, None))
    changes: dict[str, object] = {"adapters": adapters or None, "id": api_key.worker_id(worker.id)}
    if not api_key.is_admin:
        changes |= _FOR_ADMINS | {"error": worker.error and "It failed; an admin can see why."}
    return worker.model_copy(update=changes)
