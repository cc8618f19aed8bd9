"""The parts that every route shares, and the steps that come before a job is submitted."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from api.dialects.base import GenerationRequest
from api.dialects.openai.kept_responses import Conversations
from api.http.access import check_model
from api.http.images import read_images
from api.http.limits import Limiter
from api.jobs.follow import Terms, new_job_id
from api.jobs.submit import Relay
from api.results import Result
from shared.api_keys import ApiKey
from shared.jobs import Job
from shared.models.files import read_models_dir
from shared.models.registry import Catalog
from shared.redis.link import Link
from shared.settings import GatewaySettings
from shared.system.tasks import cancel


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        files = read_models_dir(settings.models_dir) if settings.models_dir else []
        self.settings = settings
        self.link = Link(settings.redis_url)
        self.catalog = Catalog(self.link, settings.queue_timeout, files)
        self.conversations = Conversations(self.link, settings.response_ttl)
        self.relay = Relay(self.link, settings)
        self.limiter = Limiter(self.link, settings.job_ttl, is_ending=lambda: self.relay.is_ending)

    async def prepare(self, job: Job, request: GenerationRequest, key: ApiKey) -> Job:
        """The job with all that its request refers to, addressed to its queue."""
        job = msgspec.structs.replace(job, key=key.id, priority=key.priority)
        job = await self.catalog.route(job, while_waiting=self.relay.refuse_if_ending)
        check_model(key, job)
        if urls := request.image_urls():
            job = msgspec.structs.replace(job, images=await read_images(urls, self.settings))
        if earlier := request.continues:
            job = await self.conversations.continued(job, earlier, key.id)
        await self.catalog.check(job)
        return job

    async def run(self, request: GenerationRequest, dialect: str, key: ApiKey) -> Result:
        """For a route that makes its reply out of several jobs."""
        job, job_id = await self.prepare(request.to_job(dialect), request, key), new_job_id()
        admission = await self.limiter.admit(key, job_id)
        reader = await self.relay.open(job_id, job, Terms(int(self.settings.job_ttl * 1000)), admission.settle)
        try:
            return await reader.read_whole()
        finally:
            self.relay.release(reader)

    @asynccontextmanager
    async def running(self, *duties: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Jobs may be opened inside this. `duties` run for as long."""
        tasks = list(map(asyncio.create_task, (self.catalog.keep_fresh(), self.limiter.keep_renewing(), *duties)))
        try:
            yield
        finally:
            self.relay.end_replies()
            await cancel(*tasks)
            await self.relay.close()
            await self.link.close()
