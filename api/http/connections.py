"""Mends uvicorn's connections. It would wait without end for headers or for a client to read, and would lose the body
of a request that offers another protocol."""

import asyncio
import math
from typing import Any, ClassVar, cast

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.http.body import Share
from shared.errors import Code
from shared.request_record import RequestRecord
from shared.settings import GatewaySettings

MAX_HEADER_BYTES = 2**20


def protocol_with(settings: GatewaySettings) -> type[HttpToolsProtocol]:
    return type("Protocol", (_Protocol,), {"settings": settings})


class _Parser:
    """Declines an offer to upgrade, such as the `h2c` of Java's client. The parser stops at the end of such a
    request's headers, so a new one reads the request again without the offer."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self._protocol = protocol
        self._use(protocol.parser)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                if not self.is_offer():
                    raise
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self._use(HttpRequestParser(self._protocol))
                self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def is_offer(self) -> bool:
        return self._parser.should_upgrade() and self._parser.get_method() != b"CONNECT"

    def _use(self, parser: HttpRequestParser) -> None:
        self._parser = parser
        # Bound here, since uvicorn calls them for every request.
        self.get_method, self.get_http_version = parser.get_method, parser.get_http_version
        self.should_upgrade, self.should_keep_alive = parser.should_upgrade, parser.should_keep_alive

    def _head_without_offer(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.get_method(), self._protocol.url, self.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self._protocol.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])


class _Protocol(HttpToolsProtocol):
    settings: ClassVar[GatewaySettings]
    parser: Any
    _write_timer: asyncio.TimerHandle | None = None
    _timer: asyncio.TimerHandle | None = None
    _is_in_headers = False
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._stop_write_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_in_headers:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The request's headers are over the limit of {MAX_HEADER_BYTES} bytes.")
                return
        super().data_received(data)
        # Any byte stops uvicorn's keep-alive timer, be it of the next request or of a body that was refused.
        if self.cycle is None or self.cycle.response_complete:
            self._start_timer()

    def send_400_response(self, msg: str) -> None:
        """What is not HTTP never reaches the app, which logs every other request."""
        super().send_400_response(msg)
        record = RequestRecord("-", "-")
        record.status, record.failure, record.client = 400, Code.INVALID_REQUEST, self.client and self.client[0]
        record.finish()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_headers, self._header_bytes = True, 0

    def on_headers_complete(self) -> None:
        if self.parser.is_offer():
            return
        self._is_in_headers = False
        self._stop_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.parser.is_offer():
            return
        super().on_message_complete()
        if self.cycle is not None and self.cycle.response_complete:  # A refused body has ended, so it is idle again.
            self._stop_timer()
            self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def pause_writing(self) -> None:
        super().pause_writing()
        if (share := cast(Share | None, self.scope.get("share"))) and share.is_taken:
            self._check_reading(share, math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def _check_reading(self, share: Share, unsent_before: float) -> None:
        """A client may stop reading for as long as it likes, unless others are kept from the budget by that."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before or not share.keeps_others_waiting:
            self._write_timer = self.loop.call_later(self.settings.body_timeout, self._check_reading, share, unsent)
        else:
            self.transport.abort()

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self.settings.header_timeout, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
