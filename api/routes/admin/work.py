"""`/v1/admin/batches` and `/v1/admin/jobs`: see and cancel any key's work. No prompt or reply is shown."""

import asyncio
import time
from typing import Annotated, Generic, Literal, TypeVar

from fastapi import APIRouter, Query, Request
from starlette.responses import Response
from typing_extensions import TypedDict

from api.batches.routes import BatchId
from api.batches.store import RUNNING, Batch, Batches
from api.gateway import Gateway
from api.http.admin import require_admin
from api.http.body import refusal, whole_number
from api.http.errors import json_response
from api.jobs.overview import Overview, read_overview
from api.jobs.stored import JobGoneError, StoredJob
from api.routes.jobs import JobId
from shared import audit
from shared.api_keys import ANYONE, GIVEN_KEY_NAME, id_of, read_stored
from shared.key_admin import NoSuchKeyError, find_id
from shared.queue.job_queue import JobQueue

T = TypeVar("T")

_USUAL_LIMIT, _HIGHEST_LIMIT = 100, 1000
# Of one model's queue, in search of one key's jobs.
_MOST_SEARCHED = 10_000

OfKey = Annotated[str | None, Query(description="Only this API key's, by its name or its id.")]
OfModel = Annotated[str | None, Query(description="Only this model's.")]
Limit = Annotated[str, Query(description=f"The most to list, from 1 to {_HIGHEST_LIMIT}.")]


class BatchOverview(TypedDict):
    id: str
    """The batch's id."""
    object: Literal["batch"]
    key: str
    """The id of the API key that made it."""
    key_name: str
    """That key's name."""
    models: list[str]
    """The models that its lines name. It is empty until its file has been read."""
    endpoint: str
    """The route that its lines go to."""
    status: str
    """Such as `in_progress`, `completed` or `cancelled`."""
    created: int
    """When it was made, in Unix time."""
    age: int
    """Seconds since then."""
    request_counts: dict[str, int]
    """Its lines: `total`, `completed` and `failed`."""
    total_tokens: int
    """The tokens that it has used so far."""


class JobOverview(TypedDict):
    id: str
    """The job's id."""
    object: Literal["job"]
    key: str
    """The id of the API key that made it."""
    key_name: str
    """That key's name."""
    model: str
    """The model whose queue it is in."""
    status: str
    """`queued`, `running`, `completed`, `failed` or `cancelled`."""
    worker: str | None
    """The worker that holds it."""
    batch: str | None
    """The batch that it is a line of."""
    created: int | None
    """When it was made, in Unix time."""
    age: int | None
    """Seconds since then."""


class Page(TypedDict, Generic[T]):
    object: Literal["list"]
    data: list[T]
    """At most `limit` of them."""
    has_more: bool
    """Some were left out."""


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Admin: activity"])
    router.include_router(_batch_routes(gateway))
    router.include_router(_job_routes(gateway))
    return router


def _batch_routes(gateway: Gateway) -> APIRouter:
    router, batches = APIRouter(prefix="/batches"), Batches(gateway.link)

    @router.get("", response_model=Page[BatchOverview])
    async def list_all_batches(key: OfKey = None, limit: Limit = str(_USUAL_LIMIT)) -> Response:
        """List every key's batches. The unfinished ones come first, and then the newest."""
        count, (names, key_id) = _count(limit), await _owners(gateway, key)
        owners = list(names) if key_id is None else [key_id]
        found = await batches.newest(owners, count + 1, only_theirs=key_id is not None)
        return _page([_show_batch(batch, names) for batch in found], count)

    @router.get("/{batch_id}", response_model=BatchOverview)
    async def read_any_batch(batch_id: BatchId) -> Response:
        """Read any key's batch. No prompt or reply is shown."""
        names, _ = await _owners(gateway)
        return json_response(_show_batch(await batches.get(None, batch_id), names))

    @router.delete("/{batch_id}", response_model=BatchOverview)
    async def cancel_any_batch(batch_id: BatchId, request: Request) -> Response:
        """Cancel any key's batch. Its owner keeps the results so far. One that has already ended stays as it is."""
        before, (names, _) = await batches.get(None, batch_id), await _owners(gateway)
        shown = _show_batch(await batches.cancel(before), names)
        if before.status in RUNNING:
            await _record(gateway, request, "batch.cancel", shown)
        return json_response(shown)

    return router


def _job_routes(gateway: Gateway) -> APIRouter:
    router, link = APIRouter(prefix="/jobs"), gateway.link

    async def find(job_id: str) -> tuple[StoredJob, Overview]:
        stored = await StoredJob.find(link, gateway.registry, job_id)
        if not (stored and (overview := await read_overview(stored.queue, job_id))):
            raise JobGoneError
        return stored, overview

    async def first_of(model: str, key_id: str | None, count: int) -> tuple[list[Overview], bool]:
        """At least `count`, if there are so many. Also says whether some were left unread."""
        found: dict[str, Overview] = {}  # A job that is queued again meanwhile is met twice.
        queue, searched = JobQueue(link, model), 0
        async for ids in queue.unfinished_ids():
            if len(found) >= count or searched >= _MOST_SEARCHED:
                return list(found.values()), True
            page = await asyncio.gather(*(read_overview(queue, job_id, key_id) for job_id in ids))
            found |= {job.id: job for job in page if job and job.status in ("queued", "running")}
            searched += len(ids)
        return list(found.values()), False

    @router.get("", response_model=Page[JobOverview])
    async def list_all_jobs(key: OfKey = None, model: OfModel = None, limit: Limit = str(_USUAL_LIMIT)) -> Response:
        """List every key's jobs. These are the ones that are queued or running, oldest first."""
        count, (names, key_id) = _count(limit), await _owners(gateway, key)
        await gateway.registry.refresh()
        queue = model and gateway.registry.cards.get(model, {}).get("base", model)
        if queue and queue not in gateway.registry.queues:
            raise gateway.registry.not_found(queue, ANYONE)
        found = [await first_of(name, key_id, count) for name in ([queue] if queue else gateway.registry.queues)]
        jobs = sorted((job for own, _ in found for job in own), key=lambda job: job.created or 0)
        return _page([_show_job(job, names) for job in jobs], count, has_more=any(is_cut for _, is_cut in found))

    @router.get("/{job_id}", response_model=JobOverview)
    async def read_any_job(job_id: JobId) -> Response:
        """Read any key's job. No prompt or reply is shown."""
        (_, overview), (names, _) = await find(job_id), await _owners(gateway)
        return json_response(_show_job(overview, names))

    @router.delete("/{job_id}", response_model=JobOverview)
    async def cancel_any_job(job_id: JobId, request: Request) -> Response:
        """Cancel any key's job. Its client gets the error `cancelled`. One that has already ended stays as it is."""
        (stored, overview), (names, _) = await find(job_id), await _owners(gateway)
        if overview.status in ("queued", "running"):
            await stored.cancel("An admin cancelled the job.")
            await _record(gateway, request, "job.cancel", _show_job(overview, names))
            # A reader that hears of the cancellation may delete the job at once.
            gone = overview._replace(status="cancelled", worker=None)
            overview = await read_overview(stored.queue, job_id) or gone
        return json_response(_show_job(overview, names))

    return router


async def _owners(gateway: Gateway, only: str | None = None) -> tuple[dict[str, str], str | None]:
    """The name of every key that this gateway knows, by its id; and the id of the key that `only` names."""
    stored = await read_stored(gateway.link)
    names = dict.fromkeys(map(id_of, gateway.settings.api_keys), GIVEN_KEY_NAME) | stored.names()
    if only is None or only in names:
        return names, only
    if not (key_id := find_id(stored, only)):
        raise NoSuchKeyError
    return names, key_id


async def _record(gateway: Gateway, request: Request, action: str, shown: BatchOverview | JobOverview) -> None:
    owner = f"of {shown['key_name']} ({shown['key']})" if shown["key"] else ""
    await audit.record(gateway.link, await require_admin(request), action, shown["id"], owner)


def _count(limit: str) -> int:
    if not 1 <= (count := whole_number(limit)) <= _HIGHEST_LIMIT:
        raise refusal("limit", f"It must be from 1 to {_HIGHEST_LIMIT}")
    return count


def _page(found: list[T], count: int, *, has_more: bool = False) -> Response:
    return json_response(Page(object="list", data=found[:count], has_more=has_more or len(found) > count))


def _show_batch(batch: Batch, names: dict[str, str]) -> BatchOverview:
    owner, created = batch.api_key.id, batch.number("created_at")
    return {
        "id": batch.id,
        "object": "batch",
        "key": owner,
        "key_name": names.get(owner, batch.api_key.name or GIVEN_KEY_NAME),
        "models": batch.fields.get("models", "").split(),
        "endpoint": batch.fields["endpoint"],
        "status": batch.status,
        "created": created,
        "age": max(int(time.time()) - created, 0),
        "request_counts": {name: batch.number(name) for name in ("total", "completed", "failed")},
        "total_tokens": batch.number("prompt_tokens") + batch.number("completion_tokens"),
    }


def _show_job(job: Overview, names: dict[str, str]) -> JobOverview:
    return {
        "id": job.id,
        "object": "job",
        "key": job.api_key_id,
        "key_name": names.get(job.api_key_id, GIVEN_KEY_NAME),
        "model": job.model,
        "status": job.status,
        "worker": job.worker,
        "batch": job.batch_id,
        "created": job.created,
        "age": None if job.created is None else max(int(time.time()) - job.created, 0),
    }
