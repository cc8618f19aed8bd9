"""Traces, as an OTLP receiver gets them."""

import asyncio
import json
import signal
import sys
from itertools import pairwise

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from api.tracing.spans import Tracer
from bench.collector import Collector
from bench.harness.processes import BATON, wait_until
from bench.harness.stack import Gateway, flags
from bench.harness.workers import Quirks
from cli.embedded_redis import free_port
from shared.errors import install_line
from shared.jobs import GenerateJob
from shared.media.images import DrawJob
from shared.media.speech import SpeakJob
from shared.request_record import RequestRecord
from tests.api.test_request_record import line_of
from tests.client import Stream, http, post, story
from tests.team import bearer

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
ANY_JOB = {"model": "m", "dialect": "", "created": 0, "seed": 0}
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


def gateway_with(stack, environment, command=BATON, **settings):
    words = flags({"redis_url": stack.redis_url, "port": 0, "log_format": "json"} | settings)
    process = stack.run([*command, "api", *words], environment)
    return Gateway(process, int(process.wait_for_log(r"Listening on \S+ port (\d+)")[1]))


def plain(value):
    held = getattr(value, value.WhichOneof("value"))
    return list(map(plain, held.values)) if value.HasField("array_value") else held


def attributes(span):
    return {pair.key: plain(pair.value) for pair in span.attributes}


def trace_of(collector, response):
    """Its root, and the spans under that."""
    wanted = response.headers["x-request-id"]
    [root] = wait_until(lambda: [one for one in collector.spans if attributes(one).get("baton.request_id") == wanted])
    return root, [span for span in collector.spans if span.parent_span_id == root.span_id]


def test_a_trace_follows_a_request_from_its_caller_through_load_queue_and_a_killed_worker(team, tiny):
    collector = team.stack.enter_context(Collector())
    gateway = gateway_with(team.stack, collector.environment | PROMPTLY, api_keys="hunter2")
    victim = team.stack.worker(tiny, Quirks(0.02, load_seconds=0.5), wait=False, speculate=False)
    body = story(
        None, 100, messages=[{"role": "user", "content": "my diary"}], temperature=0.5, stop="diary", user="bo"
    )
    stream = Stream(gateway, body, bearer("hunter2") | {"traceparent": f"00-{TRACE}-{CALLER}-01"}).started()
    workers = [team.stack.status_of(victim).id]
    victim.kill()
    workers.append(team.stack.status_of(team.worker()).id)
    _, prompt_tokens, _ = stream.outcome

    root, spans = trace_of(collector, stream.response)
    assert (root.name, root.kind, root.status.code) == ("chat tiny", root.SPAN_KIND_SERVER, 0)
    assert ({span.trace_id.hex() for span in (root, *spans)}, root.parent_span_id.hex()) == ({TRACE}, CALLER)
    line = line_of(gateway, stream.response)
    assert line["trace_id"] == TRACE
    assert {name[7:]: value for name, value in attributes(root).items() if name.startswith("gen_ai.")} == {
        "operation.name": "chat",
        "provider.name": "baton",
        "output.type": "text",
        "request.model": "tiny",
        "request.max_tokens": 100,
        "request.temperature": 0.5,
        "request.seed": 1,
        "request.stream": True,
        "response.id": stream.events[0]["id"],
        "response.model": "tiny",
        "response.finish_reasons": ["length"],
        "response.time_to_first_chunk": line["first_token_ms"] / 1000,
        "usage.input_tokens": prompt_tokens,
        "usage.output_tokens": 100,
        "usage.cache_read.input_tokens": 0,
    }
    assert [span.name for span in spans][-5:] == ["load", "queue", "worker", "takeover", "worker"]
    killed, heir = (attributes(span) for span in spans if span.name == "worker")
    assert [(one["baton.worker"], one["baton.taken_over"]) for one in (killed, heir)] == [
        (workers[0], True),
        (workers[1], False),
    ]
    assert 0 < killed["baton.output_tokens"] == 100 - heir["baton.output_tokens"] < 100
    times = [time for span in spans for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert all(one <= later for one, later in pairwise([root.start_time_unix_nano, *times, root.end_time_unix_nano]))
    assert spans[-3].start_time_unix_nano < spans[-3].end_time_unix_nano < spans[-1].start_time_unix_nano
    assert [word for word in (b"diary", b"hunter2") if word in b"".join(collector.exports)] == []


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_refusals_are_traced_but_not_polls_or_what_the_caller_left_out_and_stopping_sends_the_rest(team, protocol):
    collector = team.stack.enter_context(Collector(protocol))
    team.worker()
    gateway = gateway_with(team.stack, collector.environment | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    http.get(f"{gateway.url}/health")
    malformed = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "my diary", "baggage": "my diary"}
    post(gateway, story(tokens=1), {"traceparent": f"00-{TRACE}-{CALLER}-00"})
    unknown, failed = (
        post(gateway, story(model="none"), {"traceparent": "nonsense"}),
        post(gateway, story("!raise@1", seed=2**64 - 1), malformed),
    )
    gateway.process.signal(signal.SIGTERM)
    assert gateway.process.wait() == 0

    (refusal, none), (failure, spans) = trace_of(collector, unknown), trace_of(collector, failed)
    assert (refusal.name, attributes(refusal)["error.type"], none) == ("POST /v1/completions", "model_not_found", [])
    assert (failure.name, attributes(failure)["error.type"]) == ("text_completion tiny", "generation_failed")
    assert (refusal.status.code, failure.status.code) == (0, failure.status.STATUS_CODE_ERROR)
    assert [attributes(refusal)[name] for name in ("http.request.method", "url.scheme", "url.path")] == [
        "POST",
        "http",
        "/v1/completions",
    ]
    assert len(collector.spans) == 2 + len(spans)
    assert "diary" not in gateway.process.log


@pytest.mark.parametrize(
    ("job", "output"),
    [(DrawJob(**ANY_JOB, prompt="A cat"), "image"), (SpeakJob(**ANY_JOB, text="Hi", audio_format="wav"), "speech")],
)
def test_a_span_says_what_kind_of_output_was_asked_for_and_keeps_every_line_of_tracestate(monkeypatch, job, output):
    exporter, record = InMemorySpanExporter(), RequestRecord("POST", "/")
    monkeypatch.setattr("api.tracing.spans._exporter", lambda *_: exporter)
    record.job, parent = job, f"00-{TRACE}-{CALLER}-01".encode()
    record.headers = [(b"traceparent", parent), (b"tracestate", b"one=1"), (b"tracestate", b"two=2")]
    tracer = Tracer(["otlp"], "grpc")
    tracer.trace(record)
    asyncio.run(tracer.close())
    [span] = exporter.get_finished_spans()
    assert (span.attributes["gen_ai.output.type"], span.context.trace_state.to_header()) == (output, "one=1,two=2")


@pytest.mark.parametrize(("seed", "traced"), [(2**63 - 1, 2**63 - 1), (2**63, None)])
def test_a_seed_that_otlp_cannot_hold_is_left_out_of_its_span(monkeypatch, seed, traced):
    exporter, record = InMemorySpanExporter(), RequestRecord("POST", "/")
    monkeypatch.setattr("api.tracing.spans._exporter", lambda *_: exporter)
    record.job = GenerateJob(**ANY_JOB | {"seed": seed}, is_seeded=True)
    tracer = Tracer(["otlp"], "grpc")
    tracer.trace(record)
    asyncio.run(tracer.close())
    [span] = exporter.get_finished_spans()
    assert span.attributes.get("gen_ai.request.seed") == traced


def test_a_collector_that_is_down_fails_no_request_and_no_shutdown(team):
    team.worker()
    gateway = gateway_with(team.stack, PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert "trace_id" in line_of(gateway, post(gateway, story(tokens=1)))
    assert post(gateway, story(tokens=1)).is_success
    gateway.process.signal(signal.SIGTERM)
    assert gateway.process.wait() == 0


def test_without_the_extra_a_gateway_names_its_install_line_and_serves(team):
    lacking = "import sys; sys.modules['opentelemetry.sdk'] = None; from cli.main import main; main()"
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    gateway = gateway_with(team.stack, endpoint, [sys.executable, "-P", "-c", lacking])
    assert install_line("otel") in json.loads(gateway.process.log.splitlines()[0])["message"]
    assert http.get(f"{gateway.url}/v1/models").is_success


def test_nothing_of_tracing_is_imported_unless_it_is_asked_for(stack):
    code = """
import os, sys
from api.app import create_app
from api.gateway import Gateway
from shared.settings import GatewaySettings

os.environ["OTEL_SERVICE_NAME"] = "a name alone asks for nothing"
create_app(Gateway(GatewaySettings()))
for off in ({"OTEL_SDK_DISABLED": "true"}, {"OTEL_SDK_DISABLED": "", "OTEL_TRACES_EXPORTER": "none"}):
    os.environ.update(off, OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1")
    create_app(Gateway(GatewaySettings()))
ours = ("api.tracing.", "opentelemetry.sdk.trace", "opentelemetry.exporter", "grpc")
print([module for module in sys.modules if module.startswith(ours)])
"""
    process = stack.run([sys.executable, "-P", "-c", code])
    assert (process.wait(), process.log) == (0, "[]\n")
