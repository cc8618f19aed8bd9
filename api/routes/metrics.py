"""`/metrics`. Every figure is the whole fleet's, read from Redis, so each gateway gives the same."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from api.http.access import api_key_of
from api.http.errors import REFUSALS
from api.http.visibility import fleet_for
from shared.errors import Code
from shared.queue.fleet import ModelStatus, WorkerState
from shared.queue.job_queue import BOUNDS_MS, JobQueue, Traffic
from shared.redis.link import Link
from shared.redis.names import ERRORS
from shared.usage import COUNTS, Query, Row, read_usage

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the jobs that workers have accepted.",
    "completion_tokens": "Tokens generated.",
    "cached_tokens": "Prompt tokens that came from a prefix cache.",
    "takeovers": "Times that a worker went on with a job that had been begun before.",
}
_HISTOGRAMS = {
    "first_token": "From a job's queueing to its first token.",
    "between_tokens": "From one token of a job to its next.",
}
_WAIT = {"wait": "From a job's queueing until a worker takes it, with any loading of its model."}
# These are given from zero, since Prometheus sees no increase in a series that starts at one.
_OUTCOMES = ("completed", Code.GENERATION_FAILED, Code.JOB_KILLED_WORKERS, Code.NO_WORKER, Code.QUEUE_TIMEOUT)
_ENDED = "Jobs, by `completed` or their error."
_BATCH = "batch:"


@dataclass(eq=False)
class _FleetCollector(Collector):
    models: list[ModelStatus]
    traffic: list[Traffic]
    errors: dict[bytes, bytes]
    # By key and model. None for a caller who may not see it.
    usage: list[Row] | None

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"baton_{name}", meaning, labels=["model"])
            for model in self.models:
                gauge.add_metric([model.id], read(model))
            yield gauge
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"baton_{name}", meaning, labels=["model"])
            for model in self.models:
                counter.add_metric([model.id], model.totals.get(name, 0))
            yield counter
        for name, meaning in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"baton_{name}_seconds", meaning, labels=["model"])
            for model in self.models:
                histogram.add_metric([model.id], *_histogram(model.totals, name))
            yield histogram
        yield from self._by_kind()
        yield from self._by_traffic()
        if self.usage is not None:
            yield from _by_key(self.usage)

    def _by_traffic(self) -> Iterator[Metric]:
        """The same figures, with the lines of batches apart from live requests."""
        labels = ["model", "traffic"]
        waiting, running = (
            GaugeMetricFamily(f"baton_traffic_{name}", _GAUGES[name][0], labels=labels)
            for name in ("jobs_waiting", "jobs_running")
        )
        for model, jobs in zip(self.models, self.traffic, strict=True):
            waiting.add_metric([model.id, "live"], jobs.waiting - jobs.batch_waiting)
            waiting.add_metric([model.id, "batch"], jobs.batch_waiting)
            running.add_metric([model.id, "live"], jobs.running - jobs.batch_running)
            running.add_metric([model.id, "batch"], jobs.batch_running)
        yield from (waiting, running)
        parts = [([model.id, traffic], totals) for model in self.models for traffic, totals in _split(model.totals)]
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"baton_traffic_{name}", meaning, labels=labels)
            for values, totals in parts:
                counter.add_metric(values, totals.get(name, 0))
            yield counter
        for name, meaning in (_HISTOGRAMS | _WAIT).items():
            histogram = HistogramMetricFamily(f"baton_traffic_{name}_seconds", meaning, labels=labels)
            for values, totals in parts:
                histogram.add_metric(values, *_histogram(totals, name))
            yield histogram
        ended = CounterMetricFamily("baton_traffic_jobs_ended", _ENDED, labels=[*labels, "outcome"])
        for values, totals in parts:
            for outcome, count in (dict.fromkeys(_OUTCOMES, 0) | _outcomes(totals)).items():
                ended.add_metric([*values, outcome], count)
        yield ended

    def _by_kind(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily("baton_workers", "Workers.", labels=["model", "state"])
        ended = CounterMetricFamily("baton_jobs_ended", _ENDED, labels=["model", "outcome"])
        for model in self.models:
            for state in get_args(WorkerState):
                workers.add_metric([model.id, state], model.count(state))
            for outcome, count in _outcomes(model.totals).items():
                ended.add_metric([model.id, outcome], count)
        errors = CounterMetricFamily(
            "baton_error_responses", "Requests answered with an error status.", labels=["code"]
        )
        counted = {code.decode(): int(amount) for code, amount in self.errors.items()}
        for code, amount in sorted((dict.fromkeys(map(str, Code), 0) | counted).items()):
            errors.add_metric([code], amount)
        return iter((workers, ended, errors))


_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], float]]] = {
    "jobs_waiting": ("Jobs that no worker holds.", lambda model: model.waiting),
    "jobs_running": ("Jobs that a worker holds.", lambda model: model.running),
    "oldest_wait_seconds": ("How long the oldest live request has waited.", lambda model: model.oldest_wait),
    "kv_pages": ("Pages in the workers' KV caches.", lambda model: sum(one.kv_pages for one in model.workers)),
    "kv_pages_used": ("Those that running jobs hold.", lambda model: sum(one.kv_pages_used for one in model.workers)),
}


def _by_key(usage: list[Row]) -> Iterator[Metric]:
    for name in COUNTS:
        meaning = f"{name.replace('_', ' ').capitalize()} of each API key."
        counter = CounterMetricFamily(f"baton_key_{name}", meaning, labels=["model", "key_id", "key_name"])
        for row in usage:
            counter.add_metric([str(row[label]) for label in ("model", "key", "name")], int(row.get(name) or 0))
        yield counter


def _split(totals: dict[str, int]) -> Iterator[tuple[str, dict[str, int]]]:
    batch = {name.removeprefix(_BATCH): count for name, count in totals.items() if name.startswith(_BATCH)}
    yield "live", {name: count - batch.get(name, 0) for name, count in totals.items()}
    yield "batch", batch


def _outcomes(totals: dict[str, int]) -> dict[str, int]:
    return {name.removeprefix("ended:"): count for name, count in totals.items() if name.startswith("ended:")}


def _histogram(totals: dict[str, int], name: str) -> tuple[list[tuple[str, float]], float]:
    """Its buckets, and its sum."""
    buckets: list[tuple[str, float]] = []
    total = 0
    for bound in BOUNDS_MS:
        total += totals.get(f"{name}:{bound}", 0)
        buckets.append((str(bound / 1000), total))
    return [*buckets, ("+Inf", total + totals.get(f"{name}:inf", 0))], totals.get(f"{name}:ms", 0) / 1000


async def report_refusals(link: Link) -> None:
    for code, count in list((+REFUSALS).items()):
        REFUSALS[code] -= count  # First, since counting twice would be worse than missing some in an outage.
        await link.call("HINCRBY", ERRORS, code, count)


def metrics_routes(link: Link) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Read metrics. They are in Prometheus' text format. An admin is also shown the use by key."""
        api_key = api_key_of(request)
        models = (await fleet_for(api_key, link)).models
        traffic = await asyncio.gather(*(JobQueue(link, model.id).traffic() for model in models))
        usage = (await read_usage(link, Query())).rows if api_key.runs_fleet else None
        collector = _FleetCollector(models, traffic, await link.call("HGETALL", ERRORS), usage)
        # Thousands of keys take long enough to write that streams would feel it.
        return Response(await asyncio.to_thread(generate_latest, collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
