"""`/metrics`. Every figure is the whole fleet's, read from Redis, so each gateway gives the same."""

from collections.abc import Callable, Iterator
from typing import get_args

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from api.http.access import api_key_of
from api.http.errors import REFUSALS
from api.http.visibility import fleet_for
from shared.queue.fleet import Fleet, ModelStatus, WorkerState
from shared.queue.job_queue import BOUNDS_MS
from shared.redis.link import Link
from shared.redis.names import ERRORS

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


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet, errors: dict[bytes, bytes]) -> None:
        self._models, self._errors = fleet.models, errors

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"baton_{name}", meaning, labels=["model"])
            for model in self._models:
                gauge.add_metric([model.id], read(model))
            yield gauge
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"baton_{name}", meaning, labels=["model"])
            for model in self._models:
                counter.add_metric([model.id], model.totals.get(name, 0))
            yield counter
        for name, meaning in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"baton_{name}_seconds", meaning, labels=["model"])
            for model in self._models:
                histogram.add_metric([model.id], list(_buckets(model, name)), model.totals.get(f"{name}:ms", 0) / 1000)
            yield histogram
        yield from self._by_kind()

    def _by_kind(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily("baton_workers", "Workers.", labels=["model", "state"])
        ended = CounterMetricFamily(
            "baton_jobs_ended", "Jobs, by `completed` or their error.", labels=["model", "outcome"]
        )
        for model in self._models:
            for state in get_args(WorkerState):
                workers.add_metric([model.id, state], model.count(state))
            for name, count in model.totals.items():
                if name.startswith("ended:"):
                    ended.add_metric([model.id, name.removeprefix("ended:")], count)
        errors = CounterMetricFamily(
            "baton_error_responses", "Requests answered with an error status.", labels=["code"]
        )
        for code, amount in sorted(self._errors.items()):
            errors.add_metric([code.decode()], int(amount))
        return iter((workers, ended, errors))


_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], float]]] = {
    "jobs_waiting": ("Jobs that no worker holds.", lambda model: model.waiting),
    "jobs_running": ("Jobs that a worker holds.", lambda model: model.running),
    "oldest_wait_seconds": ("How long the oldest live request has waited.", lambda model: model.oldest_wait),
    "kv_pages": ("Pages in the workers' KV caches.", lambda model: sum(one.kv_pages for one in model.workers)),
    "kv_pages_used": ("Those that running jobs hold.", lambda model: sum(one.kv_pages_used for one in model.workers)),
}


def _buckets(model: ModelStatus, name: str) -> Iterator[tuple[str, float]]:
    total = 0
    for bound in BOUNDS_MS:
        total += model.totals.get(f"{name}:{bound}", 0)
        yield str(bound / 1000), total
    yield "+Inf", total + model.totals.get(f"{name}:inf", 0)


async def report_refusals(link: Link) -> None:
    for code, count in list((+REFUSALS).items()):
        REFUSALS[code] -= count  # First, since counting twice would be worse than missing some in an outage.
        await link.call("HINCRBY", ERRORS, code, count)


def metrics_routes(link: Link) -> APIRouter:
    router = APIRouter(tags=["Status"])

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        fleet = await fleet_for(api_key_of(request), link)
        collector = _FleetCollector(fleet, await link.call("HGETALL", ERRORS))
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
