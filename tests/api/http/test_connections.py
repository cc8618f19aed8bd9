"""Slow, silent and stalled connections are closed, and those that make progress are not."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPResponse

import pytest

from api.http.budget import LARGE_BYTES
from api.http.connections import MAX_HEADER_BYTES
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from bench.neighbours.clients import dawdle
from tests.client import Stream, post, story

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: gateway\r\ncontent-length: %d\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nhost: gateway\r\n\r\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny):
    with Stack(tmp_path_factory.mktemp("connections")) as stack:
        stack.redis()
        stack.worker(tiny, Quirks(step_seconds=0.005), worker_ttl=20)
        yield stack


@pytest.fixture(scope="module")
def gateway(fleet):
    return fleet.gateway(header_timeout=1.5, body_timeout=1.5, max_inflight_bytes=2)


def test_connections_that_get_nowhere_are_closed_and_a_longer_stream_is_not(gateway):
    stream = Stream(gateway, story(tokens=500)).started()
    kinds = {
        "silent": (b"", b""),
        "slow headers": (b"", HEAD % 9),
        "slow second request": (HEALTH, HEAD % 9),
        "slow body": (HEAD % 999, b" " * 99),
        "stalled body": (HEAD % 2**22 + b" " * 2**21, b""),
        "slow body that was refused": (HEAD % 2**40, b" " * 99),
    }
    with ThreadPoolExecutor(len(kinds)) as pool:
        outcomes = dict(zip(kinds, pool.map(lambda kind: dawdle(gateway.port, *kind, 20), kinds.values()), strict=True))
    assert outcomes == dict.fromkeys(kinds, "closed")
    assert stream.outcome[2] == 500


def test_a_stalled_body_holds_up_no_other_and_is_told_why_it_was_dropped(fleet, gateway):
    patient = fleet.gateway(body_timeout=600, max_inflight_bytes=2)
    with (
        socket.create_connection(("127.0.0.1", patient.port), 20) as held,
        socket.create_connection(("127.0.0.1", gateway.port), 20) as dropped,
    ):
        for connection in (held, dropped):
            connection.sendall(HEAD % 2**22 + b" " * 2**21)
        assert post(patient, story(tokens=1, padding=" " * LARGE_BYTES)).status_code == 200
        assert b"The request body stalled" in dropped.makefile("rb").read()


def test_a_body_may_take_any_time_as_long_as_it_keeps_coming(gateway):
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=20)) as connection:

        def slowly():
            for _ in range(20):
                yield b" " * 16384
                assert not select.select([connection.sock], [], [], 0.1)[0], "the gateway gave up"
            yield json.dumps(story(tokens=1)).encode()

        connection.request("POST", "/v1/completions", slowly())
        assert connection.getresponse().status == 200


def test_a_large_request_whose_reply_is_not_read_does_not_keep_its_room(gateway):
    body = story("a" * 1900, 0, echo=True, logprobs=20, n=8, padding=" " * LARGE_BYTES)
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=60)) as deaf:
        deaf.request("POST", "/v1/completions", json.dumps(body))
        unread = deaf.getresponse()
        assert unread.status == 200
        assert post(gateway, story(tokens=1, padding=" " * LARGE_BYTES)).status_code == 200
        unread.close()


def test_an_idle_connection_is_closed_after_the_keep_alive_timeout(fleet):
    assert dawdle(fleet.gateway(keep_alive_timeout=1, header_timeout=600).port, HEALTH, b"", 20) == "closed"


def test_headers_without_end_are_cut_off(fleet):
    port = fleet.gateway(header_timeout=600).port
    with socket.create_connection(("127.0.0.1", port), 20) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nlong: " + b"a" * 2 * MAX_HEADER_BYTES)
        assert b"headers are over the limit" in connection.makefile("rb").read()


def test_a_large_request_may_pause_its_reading_while_nobody_waits_for_its_room(gateway):
    body = story("a" * 1900, 0, echo=True, logprobs=20, n=8, padding=" " * LARGE_BYTES)
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=60)) as pausing:
        pausing.request("POST", "/v1/completions", json.dumps(body))
        reply = pausing.getresponse()
        for _ in range(4):  # Each takes as long as the body's timeout, by the gateway's own clock.
            assert dawdle(gateway.port, b"", b"", 20) == "closed"
        assert len(json.load(reply)["choices"]) == 8


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("piece", [1, 10**6], ids=["byte by byte", "at once"])
def test_an_offer_to_upgrade_is_declined_and_its_body_is_read(gateway, is_chunked, piece):
    body = json.dumps(story(tokens=3)).encode()
    framing = b"transfer-encoding: chunked" if is_chunked else b"content-length: %d" % len(body)
    sent = b"POST /v1/completions HTTP/1.1\r\nhost: gateway\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    sent += b"HTTP2-Settings: AAEAAEAA\r\n%b\r\n\r\n" % framing
    sent += b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body
    with socket.create_connection(("127.0.0.1", gateway.port), 10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):  # The connection stays good.
            for start in range(0, len(sent), piece):
                connection.sendall(sent[start : start + piece])
            with HTTPResponse(connection) as response:
                response.begin()
                assert (response.status, json.load(response)["usage"]["completion_tokens"]) == (200, 3)
