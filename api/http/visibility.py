"""What an API key may see of the fleet."""

from api.http.access import may_use
from shared.api_keys import ApiKey
from shared.queue.fleet import Fleet, survey
from shared.redis.link import Link


async def fleet_for(api_key: ApiKey, link: Link) -> Fleet:
    """Without the models and adapters that the key may not use."""
    models = [model for model in (await survey(link)).models if may_use(api_key, model.id, None)]
    for worker in (worker for model in models for worker in model.workers if worker.adapters):
        names = [name for name in (worker.adapters or "").split() if may_use(api_key, name, None)]
        worker.adapters = " ".join(names) or None
    return Fleet(models=models)
