"""A request's spans, under OpenTelemetry's GenAI names.

The gateway makes them all once the request has ended, from the times in its job's chunks. So a worker that was killed
has its span like any other, and workers need neither the SDK nor a way to the collector.
"""

import asyncio
import logging
import threading
from importlib.metadata import version
from typing import Any

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context

from shared.jobs import EmbedJob, GenerateJob, Job
from shared.request_record import JobProgress, RequestRecord
from shared.timeline import now_ms

# A collector that is down must not hold up a restart.
_FLUSH_SECONDS = 3
_SAMPLING = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")
_OUTPUT_TYPES = {"draw": "image", "speak": "speech", "transcribe": "text"}
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

Attributes = dict[str, Any]


class Tracer:
    def __init__(self, exporters: list[str], protocol: str) -> None:
        """The SDK reads the other variables itself: the endpoint, its headers, the sampler and the resource."""
        for name in ("opentelemetry.baggage", "opentelemetry.trace.span"):
            logging.getLogger(name).setLevel(logging.ERROR)  # Their warnings quote a caller's malformed headers.
        own = version("baton-llm")
        resource = Resource.create({"service.name": "baton", "service.version": own})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in [_exporter(name, protocol) for name in exporters]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton", own)

    async def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)

    def trace(self, record: RequestRecord) -> None:
        carrier: dict[str, list[str]] = {}
        for header, value in record.headers:  # A proxy may add its tracestate as a line of its own.
            carrier.setdefault(header.decode("latin-1"), []).append(value.decode("latin-1"))
        caller, ended_at = propagate.extract(carrier, Context()), now_ms()
        method = record.method if record.method in _METHODS else "HTTP"
        # A model that is not served is the caller's text, and names of spans should be few.
        name = f"{_operation(record.job)} {record.model}" if record.job and record.progress else None
        name = name or f"{method} {record.route or ''}".rstrip()
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, start_time=_ns(record.started_at))
        if span.is_recording():
            record.trace_id = format_trace_id(span.get_span_context().trace_id)
            span.set_attributes(_known(_of_request(record)))
            # By the conventions, a request that is refused for its own fault is no error of the server's.
            status = record.status or 0
            if record.outcome not in ("completed", "client_left", "cancelled") and not 400 <= status < 500:
                span.set_status(StatusCode.ERROR, record.outcome)
            self._trace_job(record, set_span_in_context(span), ended_at)
        span.end(_ns(ended_at))

    def _trace_job(self, record: RequestRecord, parent: Context, ended_at: float) -> None:
        def child(
            name: str, start: float, end: float, attributes: Attributes, first_token: float | None = None
        ) -> None:
            start, end = min(start, ended_at), min(end, ended_at)
            span = self._tracer.start_span(name, parent, attributes=attributes, start_time=_ns(start))
            if first_token:
                span.add_event("first_token", timestamp=_ns(min(first_token, end)))
            span.end(_ns(max(start, end)))

        if record.found_model_at:
            child("load", record.routed_at, record.found_model_at, {})
        if not record.progress:
            return
        timeline, tally = record.progress.timeline, record.progress.tally
        if not timeline.attempts:
            child("load" if record.outcome == "no_worker" else "queue", timeline.queued_at, ended_at, {})
        for number, attempt in enumerate(timeline.attempts):
            if number:
                workers = {"baton.worker.from": timeline.attempts[number - 1].worker, "baton.worker": attempt.worker}
                child("takeover", attempt.queued_at, attempt.claimed_at, workers | {"baton.load_ms": attempt.load_ms})
            else:
                loaded_at = attempt.queued_at + attempt.load_ms
                if attempt.load_ms:
                    child("load", attempt.queued_at, loaded_at, {})
                child("queue", loaded_at, attempt.claimed_at, {})
            later = timeline.attempts[number + 1 : number + 2]
            tokens = (later[0].tokens_before if later else tally.completion_tokens) - attempt.tokens_before
            facts = {"baton.worker": attempt.worker, "baton.output_tokens": tokens, "baton.taken_over": bool(later)}
            child("worker", attempt.claimed_at, attempt.ended_at or ended_at, facts, attempt.first_output_at)


def _exporter(name: str, protocol: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER may be otlp, console or none, and not {name!r}")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL may be http/protobuf or grpc, and not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _operation(job: Job) -> str:
    if isinstance(job, GenerateJob):
        return "chat" if job.messages else "text_completion"
    return "embeddings" if isinstance(job, EmbedJob) else job.kind


def _of_request(record: RequestRecord) -> Attributes:
    api_key, timings = record.api_key, record.timings()
    attributes = {
        "http.request.method": record.method if record.method in _METHODS else "_OTHER",
        "http.route": record.route,
        "url.scheme": record.scheme,
        "url.path": record.path,
        "http.response.status_code": record.status,
        "client.address": record.client,
        "error.type": None if record.outcome == "completed" else str(record.outcome),
        "user.id": record.end_user or None,
        "gen_ai.request.model": record.model,
        "baton.request_id": record.id or None,
        "baton.key.name": (api_key and api_key.name) or None,
        "baton.key.id": (api_key and api_key.id) or None,
        "baton.attached": record.has_attached or None,
        **{f"baton.{name}": timings.get(name) for name in ("queue_ms", "load_ms", "takeovers")},
    }
    if record.job:
        attributes |= _of_job(record.job)
    if record.job and record.progress and record.progress.timeline.attempts:
        attributes |= {
            "gen_ai.response.id": record.reply_id,
            "gen_ai.response.model": record.job.adapter or record.job.model,
        }
        if record.job.uses_engine:
            attributes |= _of_reply(record.job, record.progress, timings.get("first_token_ms"))
    return attributes


def _of_job(job: Job) -> Attributes:
    """Stop strings are left out, with all else that a user wrote."""
    asked: Attributes = {"stream": job.is_streamed or None}
    attributes: Attributes = {"gen_ai.operation.name": _operation(job), "gen_ai.provider.name": "baton"}
    if isinstance(job, GenerateJob):
        asked |= {name: getattr(job.sampling, name) for name in _SAMPLING}
        asked |= {"max_tokens": job.max_tokens, "choice.count": job.n if job.n != 1 else None}
        asked["seed"] = job.seed if job.is_seeded else None
        attributes["gen_ai.output.type"] = "json" if job.constraint and job.constraint.kind == "json" else "text"
    elif isinstance(job, EmbedJob):
        attributes["gen_ai.embeddings.dimension.count"] = job.dimensions
    else:
        attributes["gen_ai.output.type"] = _OUTPUT_TYPES.get(job.kind)
    return attributes | {f"gen_ai.request.{name}": value for name, value in asked.items()}


def _of_reply(job: Job, progress: JobProgress, first_token_ms: int | None) -> Attributes:
    tally = progress.tally
    attributes: Attributes = {"gen_ai.usage.input_tokens": tally.prompt_tokens}
    if isinstance(job, GenerateJob):
        attributes |= {
            "gen_ai.usage.output_tokens": tally.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": tally.cached_tokens,
            "gen_ai.usage.reasoning.output_tokens": tally.reasoning_tokens or None,
            "gen_ai.response.finish_reasons": progress.finish_reasons or None,
            "gen_ai.response.time_to_first_chunk": None if first_token_ms is None else first_token_ms / 1000,
        }
    return attributes


def _known(attributes: Attributes) -> Attributes:
    """An integer that OTLP cannot hold, such as a large seed, would have the exporter log a traceback."""
    return {
        name: value
        for name, value in attributes.items()
        if value is not None and not (type(value) is int and abs(value) >= 2**63)
    }


def _ns(milliseconds: float) -> int:
    return int(milliseconds * 1e6)
