"""What the fleet looks like now, for `/v1/fleet` and `baton status`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from shared.errors import Code, Failure
from shared.queue.job_queue import JobQueue
from shared.queue.nodes import FolderStatus, NodeStatus, folders, nodes
from shared.redis.link import Link
from shared.redis.names import MODEL_NAME, MODELS

WorkerState = Literal["loading", "ready", "draining", "failed"]


class WorkerStatus(BaseModel):
    id: str = Field(description="What `baton drain` takes.")
    state: WorkerState = Field(description="Only a ready worker takes new jobs.")
    host: str = Field(description="Its machine's name. Empty unless the caller is an admin.")
    pid: int = Field(description="Its process id. 0 unless the caller is an admin.")
    running: int = Field(description="Jobs that it holds.")
    served: int = Field(0, description="Jobs that it has finished.")
    capacity: int = Field(0, description="Its `--max-batch`.")
    progress: str | None = Field(None, description="What it is doing, while it loads.")
    error: str | None = Field(None, description="Why it failed.")
    engine: str | None = Field(None, description="batching, stock, pooling or external.")
    path: str | None = Field(None, description="How the engine runs this model, such as fused or llama.cpp.")
    fallback: str | None = Field(None, description="The faster ways that it had to give up, and why.")
    device: str | None = Field(None, description="Where it computes, such as cpu or cuda:0.")
    dtype: str | None = Field(None, description="The type of its weights.")
    adapters: str | None = Field(None, description="The names of its LoRA adapters, with spaces between.")
    aliases: str | None = Field(None, exclude=True)
    fingerprint: str | None = Field(None, description="A hash of its weights, tokeniser and template.")
    context_length: int | None = Field(None, description="The longest prompt and reply that it can hold.")
    node: str | None = Field(None, description="The node that started it.")
    revision: str | None = Field(None, description="Of the model's definition, if it follows that.")
    differences: str | None = Field(None, description="How its own settings differ from the definition.")
    kv_pages: int = Field(0, description="Pages in its cache of keys and values.")
    kv_pages_used: int = Field(0, description="Pages that running jobs hold.")


class ModelStatus(BaseModel):
    id: str = Field(description="The model's name.")
    waiting: int = Field(description="Jobs that no worker holds.")
    running: int = Field(description="Jobs that workers hold.")
    workers: list[WorkerStatus] = Field(description="Those that are alive, or have lately failed.")
    oldest_wait: float = Field(0, description="Seconds that the oldest waiting job, batches aside, has waited.")
    totals: dict[str, int] = Field({}, description="The counts behind /metrics.")

    def count(self, state: WorkerState) -> int:
        return sum(worker.state == state for worker in self.workers)


class Fleet(BaseModel):
    models: list[ModelStatus] = Field(description="Each model's queue and workers.")
    nodes: list[NodeStatus] = Field([], description="The machines that start workers. Only an admin sees them.")
    folders: list[FolderStatus] = Field([], description="Those that are watched for model files.")


async def model_names(link: Link) -> list[str]:
    names = (name.decode(errors="replace") for name in await link.call("SMEMBERS", MODELS))
    return sorted(name for name in names if MODEL_NAME.fullmatch(name))


async def survey_model(link: Link, model: str) -> ModelStatus | None:
    """None if nothing is left of the model but its name, or that name is served from another model's queue."""
    has_card, unfinished, oldest_ms, totals, found = await JobQueue(link, model).survey()
    workers = [
        WorkerStatus.model_validate(
            {name: value for name, value in fields.items() if value} | {"id": worker_id, "running": running}
        )
        for worker_id, running, fields in found
    ]
    if not (has_card or unfinished or workers):
        return None
    running = sum(worker.running for worker in workers)
    return ModelStatus(
        id=model,
        waiting=max(unfinished - running, 0),
        running=running,
        workers=workers,
        oldest_wait=oldest_ms / 1000,
        totals={name: int(count) for name, count in sorted(totals.items()) if name != "v"},
    )


async def survey_models(link: Link) -> list[ModelStatus]:
    models = await asyncio.gather(*(survey_model(link, model) for model in await model_names(link)))
    return list(filter(None, models))


async def survey(link: Link) -> Fleet:
    return Fleet(models=await survey_models(link), nodes=await nodes(link).read(), folders=await folders(link).read())


class WaitingJob(NamedTuple):
    id: str
    api_key_id: str
    # If its reply has begun: what a worker needs in order to go on with it.
    fingerprint: str


async def waiting_jobs(link: Link, model: str) -> AsyncIterator[WaitingJob]:
    queue = JobQueue(link, model)
    async for page in queue.unfinished_ids():
        for job_id in page:
            owner, *fields = await link.call("HMGET", queue.keys.job(job_id), "owner", "key", "fingerprint")
            if not owner:
                yield WaitingJob(job_id, *((field or b"").decode() for field in fields))


def failed_to_load(model: str, cause: str | None, api_key_id: str) -> str:
    return f"{model} failed to load. {_told(cause, api_key_id)}"


def _told(cause: str | None, api_key_id: str) -> str | None:
    """A cause can name a path or an address, so it goes only to the callers of a gateway that checks no keys."""
    return "An admin can see why in `baton status`." if api_key_id else cause


async def explain_wait(queue: JobQueue, job_id: str, seconds: float) -> tuple[Failure, bool]:
    """Why no worker has taken a job for so long, and whether one that might take it is still loading."""
    link, model = queue.link, queue.model
    needs = await link.call("HMGET", queue.keys.job(job_id), "fingerprint", "adapter", "min_context", "key")
    fingerprint, adapter, min_context, api_key_id = (need.decode() if need else "" for need in needs)
    workers = status.workers if (status := await survey_model(link, model)) else []
    ready = [worker for worker in workers if worker.state == "ready"]
    if not await link.call("EXISTS", queue.keys.ready):
        # A killed worker's key outlasts it. If it had room, a job found its doorbell shut and took it out of this set.
        ready = [one for one in ready if await link.call("HGET", queue.keys.worker(one.id), "subscribed") != b"1"]
    alike = [worker for worker in ready if fingerprint in ("", worker.fingerprint)]
    adapted = [worker for worker in alike if not adapter or adapter in (worker.adapters or "").split()]
    waited = f"for {seconds:g} s"
    if not ready:
        causes = [f" One failed: {_told(worker.error, api_key_id)}" for worker in workers if worker.error]
        failure = Failure(Code.NO_WORKER, f"No worker for {model} was running {waited}.{''.join(causes[-1:])}")
    elif not alike:
        message = "The worker that began this reply is gone, and the model has changed since."
        failure = Failure(Code.MODEL_CHANGED, message)
    elif not adapted:
        failure = Failure(Code.NO_WORKER, f"No worker that has the adapter {adapter} was running {waited}.")
    elif all(worker.context_length and worker.context_length < int(min_context or 0) for worker in adapted):
        message = f"No worker with a context of {min_context} tokens, which this request needs, was running {waited}."
        failure = Failure(Code.CONTEXT_LENGTH_EXCEEDED, message)
    else:
        failure = Failure(Code.QUEUE_TIMEOUT, f"Every worker for {model} was busy {waited}.")
    is_fetched = any(model in node.models and node.models[model].progress for node in await nodes(link).read())
    return failure, is_fetched or any(worker.state == "loading" for worker in workers)
