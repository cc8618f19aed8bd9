"""What a gateway knows of the models."""

import asyncio

from shared.models.registry import Registry
from shared.queue.fleet import model_names
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.redis.names import MODELS
from shared.settings import GatewaySettings


async def test_callers_see_a_model_that_came_during_an_earlier_reading_and_share_one_more(stack, monkeypatch):
    readings, has_read, may_go_on = [], asyncio.Event(), asyncio.Event()

    async def held_up(link):
        readings.append(names := await model_names(link))
        has_read.set()
        await may_go_on.wait()
        return names

    async def listed():
        await registry.refresh()
        return list(registry.cards)

    monkeypatch.setattr("shared.models.registry.model_names", held_up)
    registry = Registry(link := Link(stack.redis().url), GatewaySettings())
    earlier = asyncio.create_task(listed())
    await has_read.wait()
    await JobQueue(link, "new").write_card({"context_length": "8"})
    await link.call("SADD", MODELS, "new")
    later = asyncio.gather(*(listed() for _ in range(3)))
    may_go_on.set()
    assert (await earlier, await later, len(readings)) == ([], [["new"]] * 3, 2)
    await link.close()
